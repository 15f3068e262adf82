"""A curation on disk: a manifest, and files of rows that are named by their checksums.

The manifest is written last, so a folder always holds one whole curation, or none.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from tokenmill.core import remote
from tokenmill.core.errors import DataError
from tokenmill.core.files import atomic_write, storage_errors
from tokenmill.core.formats import upgrade_json
from tokenmill.corpus.origins import Origin
from tokenmill.curation.words import SIGNATURE_VALUES
from tokenmill.jobs.journal import StampedInput
from tokenmill.readers.records import LINE_BITS

VERSION = 1
MANIFEST = "curation.json"
CHUNK_ROWS = 1 << 17
_FILE_NAME = r"\A[a-z]+-[0-9a-f]{32}\.bin\Z"

# A row for each record, in the order of the inputs. `line` includes an archive's member.
DOCUMENT = np.dtype(
    [
        ("line", "<i8"),
        ("check", "<u8"),  # A hash of the text as it was read.
        ("digest", "<u8", 2),  # Of the cleaned text.
        ("place", "<i4"),
        ("size", "<u4"),
        ("cleaned_size", "<u4"),
        ("hits", "<u4"),
        ("english", "<f4"),
        ("where", "<u2"),  # From 1, the first condition that fails; or BAD.
        ("filter", "<u2"),
    ]
)
BAD = 0xFFFF
VERDICT = np.dtype(
    [
        ("line", "<i8"),
        ("check", "<u8"),
        ("twin_line", "<i8"),
        ("place", "<i4"),
        ("twin_place", "<i4"),  # -1 without a twin.
        ("detail", "<i4"),  # The equal values of two signatures, or an item among those found.
        ("reason", "<u4"),  # 0 if it is kept.
    ]
)
SIGNATURE, HIT = np.dtype(("<u2", SIGNATURE_VALUES)), np.dtype("<i4")
SCAN_FILES = ("documents", "measures", "signatures", "hits", "places")
FileName = Annotated[str, msgspec.Meta(pattern=_FILE_NAME)]


class Place(NamedTuple):
    """An input, or a member of one. The input of a twin in an earlier curation is -1."""

    input: int
    path: str


class ScanCall(msgspec.Struct, frozen=True):
    inputs: list[StampedInput]
    options: dict[str, Any]


class Scan(msgspec.Struct, frozen=True):
    call: ScanCall
    files: dict[str, FileName]
    columns: list[str]  # Of the measures.
    notes: list[str]  # How the files were read, and what was left out.


class FunnelRow(msgspec.Struct):
    step: str
    reason: str
    documents: int = 0
    bytes: int = 0


class DuplicateCluster(msgspec.Struct, frozen=True):
    path: str
    line: int
    copies: int  # That were dropped.


class FoundItem(msgspec.Struct, frozen=True):
    path: str
    line: int
    text: str  # Its start.
    documents: int


class CurationManifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "tokenmill-curation"
    version: int = VERSION
    scan: Scan
    settings: dict[str, Any]
    decided_by: dict[str, Any]  # The rest of what the verdicts depend on.
    verdicts: FileName
    funnel: list[FunnelRow]  # By the number of the reason.
    cleaned_bytes: int  # Of the kept documents.
    input_rows: list[int]  # Where each input's rows start, and then their total.
    shared_lines: list[int]  # The inputs in which a line holds several records.
    earlier_places: list[str]
    clusters: list[DuplicateCluster]
    items: list[FoundItem]
    warnings: list[str]


def origin_of(path: str, line: int) -> Origin:
    return Origin(path, line % (1 << LINE_BITS))


@dataclass(frozen=True)
class RowFile:
    """Rows are read and never mapped, so that they leave the process's memory again."""

    path: str  # Or a URL.
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return os.path.getsize(self.path) // self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Any:
        size = self.dtype.itemsize
        if remote.is_url(self.path):
            return np.frombuffer(remote.read(self.path, start * size, stop * size), self.dtype)
        with storage_errors(self.path):
            rows = np.fromfile(self.path, self.dtype, stop - start, offset=start * size)
        if len(rows) < stop - start:
            raise damaged(self.path, "it is cut short")
        return rows

    def chunks(self) -> Iterator[tuple[int, Any]]:
        for start in range(0, total := len(self), CHUNK_ROWS):
            yield start, self.rows(start, min(start + CHUNK_ROWS, total))


def damaged(path: object, cause: str) -> DataError:
    return DataError(f"{path} is damaged: {cause}. Restore it, or curate again with --overwrite.")


def name_of(file: Path, kind: str) -> str:
    checksum = xxhash.xxh3_128()
    with storage_errors(file), file.open("rb") as opened:
        while chunk := opened.read(1 << 20):
            checksum.update(chunk)
    return f"{kind}-{checksum.hexdigest()}.bin"


class CurationStore:
    """`folder` is on this machine. For a URL it holds copies."""

    def __init__(self, path: str) -> None:
        self.path = remote.absolute(path).rstrip("/")
        self.folder = remote.working_path(f"{self.path}/{MANIFEST}").parent
        self._remote = remote.is_url(self.path)
        self.trusted: set[str] = set()  # The files whose checksums are known to hold.

    def read_manifest(self) -> CurationManifest | None:
        path = f"{self.path}/{MANIFEST}"
        with storage_errors(path):
            if not remote.is_file(path):
                return None
            content = remote.read(path) if self._remote else Path(path).read_bytes()
        try:
            content = upgrade_json(content, path, version=VERSION)
            return msgspec.json.decode(content, type=CurationManifest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(path, str(error)) from None

    def file(self, name: str) -> Path:
        """On this machine, and whole."""
        local = self.folder / name
        if name in self.trusted:
            return local
        if self._remote and not local.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with remote.open_file(f"{self.path}/{name}") as far, atomic_write(local) as copy:
                shutil.copyfileobj(far, copy, 1 << 20)
        if not local.exists():
            raise damaged(self.path, f"{name} is missing")
        if name_of(local, name.partition("-")[0]) != name:
            if self._remote:
                local.unlink()
            raise damaged(f"{self.path}/{name}", "its checksum differs")
        self.trusted.add(name)
        return local

    def rows(self, scan: Scan, kind: str) -> RowFile:
        dtypes = {"documents": DOCUMENT, "signatures": SIGNATURE, "hits": HIT}
        dtype = dtypes.get(kind) or np.dtype(("<i4", (len(scan.columns),)))
        return RowFile(str(self.file(scan.files[kind])), dtype)

    def places(self, scan: Scan) -> list[Place]:
        return msgspec.json.Decoder(Place).decode_lines(
            self.file(scan.files["places"]).read_bytes()
        )

    def publish(self, manifest: CurationManifest) -> None:
        """Its files are in `folder` already. Those of an earlier curation go."""
        names = {*manifest.scan.files.values(), manifest.verdicts}
        content = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        if self._remote:
            there = remote.listing(self.path)
            for name in names - there.keys():
                remote.upload(self.folder / name, f"{self.path}/{name}")
            remote.write(f"{self.path}/{MANIFEST}", content)
            for name in filter(is_own_file, there.keys() - names):
                remote.remove(f"{self.path}/{name}")
        else:
            with atomic_write(self.folder / MANIFEST) as file:
                file.write(content)
        for name in filter(is_own_file, set(os.listdir(self.folder)) - names):
            (self.folder / name).unlink()


def is_own_file(name: str) -> bool:
    return bool(re.match(_FILE_NAME, name))
