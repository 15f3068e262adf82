"""The search index on disk (`CORPUS.index`): a header, then suffix arrays of runs of documents.

Pieces are only ever added at the end, and the header says how many bytes of them count.
"""

from __future__ import annotations

import os
import shlex
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.core import remote
from tokenmill.core.arrays import Bytes, Tokens
from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath
from tokenmill.core.formats import require_version
from tokenmill.core.keys import digest
from tokenmill.corpus.index import damaged
from tokenmill.corpus.mapping import map_file, release
from tokenmill.corpus.store import Store

VERSION = 1
_MAGIC = b"tokenmill index\n"
_HEADER = struct.Struct("<16sQQ16s")  # Magic, version, the bytes that count, the corpus's key.
_PIECE = struct.Struct("<6q2Q")  # The fields of `PieceHeader`.
HEADER_BYTES = _HEADER.size + 8  # Each header is followed by its own checksum.
_PIECE_BYTES = _PIECE.size + 8
_UNFINISHED = bytes(16)
_DOCUMENTS_AT_ONCE = 1 << 20


class PieceHeader(NamedTuple):
    first_document: int
    documents: int
    tokens: int
    least_id: int
    shift: int  # The suffixes that begin with id t are in bucket `(t - least_id) >> shift`.
    buckets: int
    content: int  # A hash of the tokens, and of where documents end.
    checksum: int  # Of the arrays that follow.

    @property
    def words(self) -> int:
        """Of 32 bits: the suffixes, each bucket's start and then the end, and a bit per token."""
        return self.tokens + self.buckets + 1 + -(-self.tokens // 32)


class PieceText(NamedTuple):
    tokens: Tokens
    last_tokens: Any  # The place of each document's last token.
    ends: Any  # The same as a bit for each token, in words of 32.

    @property
    def content(self) -> int:
        return xxhash.xxh3_64_intdigest(self.ends, xxhash.xxh3_64_intdigest(self.tokens.data))


def piece_text(store: Store, first_document: int, documents: int) -> PieceText | None:
    """None unless the documents exist, and their tokens lie in one shard."""
    stop_document = first_document + documents
    if stop_document > store.num_documents:
        return None
    start, stop = store.token_offsets(np.array([first_document, stop_document])).tolist()
    number = int(np.searchsorted(store.first_tokens[1:-1], start, side="right"))
    shard, base = store.shards[number], int(store.first_tokens[number])
    if not base <= start < stop <= base + shard.num_tokens:
        return None
    is_last = np.zeros(-(-(stop - start) // 32) * 32, bool)
    for first in range(first_document, stop_document, _DOCUMENTS_AT_ONCE):
        last = min(first + _DOCUMENTS_AT_ONCE, stop_document)
        offsets = store.token_offsets(np.arange(first, last + 1)) - start
        if (np.diff(offsets) < 0).any() or offsets[-1] > stop - start:
            raise damaged(f"{shard.prefix}.idx", "its sequences are out of order")
        is_last[offsets[offsets > 0] - 1] = True
    ends = np.packbits(is_last, bitorder="little").view("<u4")
    return PieceText(shard.tokens[start - base : stop - base], np.flatnonzero(is_last), ends)


def corpus_key(store: Store) -> bytes:
    """While this stays the same, the pieces need not be compared with the tokens."""
    stamps = []
    if store.manifest is None and store.has_files and not remote.is_url(store.path):
        # The fingerprint of a large bare pair is only a sample of it.
        stamps = [os.stat(f"{store.path}.{end}").st_ctime_ns for end in ("bin", "idx")]
    text = digest(store.fingerprint, store.dtype.str, store.first_tokens.tolist(), stamps)
    return xxhash.xxh3_128_digest(text.encode())


def header_bytes(size: int, key: bytes = _UNFINISHED) -> bytes:
    return _sealed(_HEADER.pack(_MAGIC, VERSION, size, key))


def piece_header_bytes(header: PieceHeader) -> bytes:
    return _sealed(_PIECE.pack(*header))


def _sealed(header: bytes) -> bytes:
    return header + xxhash.xxh3_64_digest(header)


def _unsealed(layout: struct.Struct, content: Bytes, start: int) -> tuple[Any, ...] | None:
    sealed = content[start : start + layout.size + 8].tobytes()
    whole = len(sealed) == layout.size + 8 and sealed == _sealed(sealed[:-8])
    return layout.unpack(sealed[:-8]) if whole else None


@dataclass(frozen=True)
class SuffixFile:
    path: Path
    content: Bytes
    key: bytes
    pieces: list[PieceHeader]
    starts: list[int]  # The byte at which each piece's arrays begin.
    damage: str | None  # What ended the reading of pieces early.

    @classmethod
    def open(cls, path: Path) -> SuffixFile:
        """Reads the headers alone."""
        content = map_file(str(path))
        if not _MAGIC.startswith(content[: len(_MAGIC)].tobytes()):
            raise DataError(
                f"{path} is not a search index of tokenmill, or is damaged at its start. Remove "
                "or rename it."
            )
        if (header := _unsealed(_HEADER, content, 0)) is None:
            return cls(path, content, _UNFINISHED, [], [], "its header fails its checksum")
        _, version, size, key = header
        require_version(version, path, version=VERSION)
        pieces, starts, at, damage = list[PieceHeader](), [], HEADER_BYTES, None
        while at < size:
            fields = _unsealed(_PIECE, content, at)
            piece = PieceHeader(*fields) if fields else None
            if not piece or not _plausible(piece, pieces):
                damage = f"the header of piece {len(pieces)} is cut off or fails its checksum"
                break
            if (at := at + _PIECE_BYTES + 4 * piece.words) > len(content):
                damage = f"it has {len(content):,} bytes, and its header says {size:,}"
                break
            pieces.append(piece)
            starts.append(at - 4 * piece.words)
        return cls(path, content, _UNFINISHED if damage else key, pieces, starts, damage)

    def size_of(self, pieces: int) -> int:
        """The bytes of a file with only so many of the pieces."""
        last = pieces - 1
        return self.starts[last] + 4 * self.pieces[last].words if pieces else HEADER_BYTES

    def intact(self, number: int) -> bool:
        arrays = self.content[self.starts[number] : self.size_of(number + 1)]
        checksum = xxhash.xxh3_64_intdigest(arrays.data)
        release(arrays)
        return checksum == self.pieces[number].checksum

    def fits(self, number: int, store: Store) -> bool:
        """Whether the piece was made from the tokens that the corpus now has there."""
        piece = self.pieces[number]
        text = piece_text(store, piece.first_document, piece.documents)
        return text is not None and (len(text.tokens), text.content) == (
            piece.tokens,
            piece.content,
        )


def _plausible(piece: PieceHeader, earlier: list[PieceHeader]) -> bool:
    first = earlier[-1].first_document + earlier[-1].documents if earlier else 0
    counts = piece.documents, piece.tokens, piece.buckets
    return piece.first_document == first and min(counts) > 0 and 0 <= piece.shift < 64


def index_paths(corpus_path: str, folder: StrPath | None = None) -> list[Path]:
    """Where the index may lie, best first. Outside the corpus's folder its name tells the path."""
    place = xxhash.xxh32_hexdigest(os.fsencode(remote.absolute(corpus_path)))
    name = f"{os.path.basename(corpus_path)}-{place}.index"
    if folder is not None:
        return [Path(folder, name)]
    cached = remote.cache_folder() / "indexes" / name
    return [cached] if remote.is_url(corpus_path) else [Path(f"{corpus_path}.index"), cached]


def verify_indexes(store: Store) -> Iterator[str]:
    """What was checked, a line for each index that the corpus has. Damage raises an error."""
    for path in index_paths(store.path):
        if store.remote or not path.is_file():
            continue
        file = SuffixFile.open(path)
        numbers = range(len(file.pieces))
        broken = (f"piece {n} fails its checksum" for n in numbers if not file.intact(n))
        damage = file.damage or next(broken, None)
        current = file.key == corpus_key(store)
        fits = all(file.fits(number, store) for number in numbers)
        if current and not fits:
            damage = damage or "it was made from other tokens than the corpus has"
        if damage:
            raise DataError(
                f"{path} is damaged: {damage}. The corpus itself is sound. Mend the index with: "
                f"tokenmill index {shlex.quote(store.path)}"
            )
        if fits and sum(piece.tokens for piece in file.pieces) == store.num_tokens:
            yield f"Search index: all {len(file.content):,} bytes of {path} match."
        else:
            yield f"Search index: {path} is out of date. The next search brings it up to date."
