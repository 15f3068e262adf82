"""The manifest (`CORPUS.json`): what a corpus holds, what it was made from, and its checksums."""

from __future__ import annotations

import os
from typing import Annotated, Any

import msgspec
import xxhash

from tokenmill.core import remote
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.core.formats import upgrade_json
from tokenmill.corpus.index import damaged

FORMAT = "tokenmill-corpus"
VERSION = 1
CHUNK_BYTES = 1 << 20

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
# Names become parts of paths, so a manifest cannot point outside its own folder.
Name = Annotated[str, msgspec.Meta(pattern=r"\A[\w-][\w.-]*\Z")]
Suffix = Annotated[str, msgspec.Meta(pattern=r"\A[\w-]*\Z")]


class FileSums(msgspec.Struct, frozen=True):
    size: Count
    chunks: str  # The XXH3-64 of each CHUNK_BYTES of the file, in hexadecimal, end to end.

    def __post_init__(self) -> None:
        if len(self.chunks) != 16 * -(-self.size // CHUNK_BYTES):
            raise ValueError("a file's checksums do not cover its size")


class ShardEntry(msgspec.Struct, frozen=True):
    suffix: Suffix  # The shard's files are CORPUS + suffix + "." + a key of `files`.
    documents: Count
    sequences: Count
    tokens: Count
    content: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]  # See `content_hash`.
    files: dict[Name, FileSums]

    def __post_init__(self) -> None:
        if not {"bin", "idx"} <= self.files.keys():
            raise ValueError("a shard lists no `bin` or no `idx`")


class InputEntry(msgspec.Struct, frozen=True):
    """A run of documents from one input. `path` is None where nobody knows it."""

    path: str | None
    first_document: Count


class TokenizerEntry(msgspec.Struct, frozen=True):
    fingerprint: str
    vocab_size: Count
    special_ids: dict[str, Count]
    files: dict[Name, FileSums]  # In the folder CORPUS.tokenizer.

    def __post_init__(self) -> None:
        if any(value >= self.vocab_size for value in self.special_ids.values()):
            raise ValueError("a special id is outside the vocabulary")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    documents: Count
    tokens: Count
    dtype: str
    counts: dict[str, Count]  # What the build skipped or noticed.
    build: dict[str, Any]  # The call: its `inputs` (path, size, time) and its `options`.
    appends: list[dict[str, Any]] = []  # The calls that added documents since.
    framing: list[str] | None = None  # The options that added special tokens, if known.
    shard_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None  # Appends cut by it too.
    tokenizer: TokenizerEntry | None
    inputs: list[InputEntry]
    shards: Annotated[list[ShardEntry], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        edges = [*(entry.first_document for entry in self.inputs), self.documents]
        if edges != sorted(edges):
            raise ValueError("its inputs are out of order")
        if not all(isinstance(c.get("options", {}), dict) for c in (self.build, *self.appends)):
            raise ValueError("the options of its build are not an object")

    @property
    def chat_options(self) -> dict[str, Any] | None:
        """The options that begin with `chat`, of the first call that added conversations."""
        for call in (self.build, *self.appends):
            options = call.get("chat") or call.get("options", {})  # A merge has its sources'.
            if isinstance(options, dict) and options.get("chat"):
                return {name: x for name, x in options.items() if name.startswith("chat")}
        return None

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


def read_manifest(corpus_path: str) -> Manifest | None:
    """The manifest, or None for a bare pair, beside which `CORPUS.json` may be anyone's file."""
    path = f"{corpus_path}.json"
    if (file := remote.open_if_present(path)) is None:
        return None
    with storage_errors(path), file:
        head = file.read(128)
        if FORMAT.encode() not in head and not remote.exists(f"{corpus_path}.origins"):
            return None
        return parse_manifest(head + file.read(), path)


def manifest_stamp(path: StrPath) -> str | None:
    """Tells one manifest from another, readable or not. None if there is none."""
    if (file := remote.open_if_present(os.fspath(path))) is None:
        return None
    with storage_errors(path), file:
        return xxhash.xxh3_128_hexdigest(file.read())


def parse_manifest(content: bytes, path: str) -> Manifest:
    try:
        return msgspec.json.decode(upgrade_json(content, path, version=VERSION), type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, str(error)) from None
