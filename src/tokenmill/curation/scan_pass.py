"""The pass that reads the text once, on threads or Ray, and appends its measures to files."""

from __future__ import annotations

import functools
import io
import logging
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from tokenmill.core import remote
from tokenmill.core.errors import DataError, StorageError
from tokenmill.core.files import sync_folder
from tokenmill.core.keys import digest
from tokenmill.corpus.summed import sync_files
from tokenmill.curation.options import ScanProgress
from tokenmill.curation.scanning import Measured, Scanner
from tokenmill.curation.store import (
    DOCUMENT,
    SCAN_FILES,
    VERSION,
    CurationStore,
    Place,
    Scan,
    ScanCall,
    damaged,
    name_of,
)
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.journal import Bookmark, Journal
from tokenmill.jobs.passes import Finished, Pass
from tokenmill.jobs.receipts import Receipt, SpanTask
from tokenmill.jobs.storage import ObjectStore, SharedDisk, Storage, remove_parts
from tokenmill.readers.records import (
    LINE_BITS,
    SKIPS_SHOWN,
    Input,
    InputBlock,
    MemberNames,
    member_path,
)
from tokenmill.readers.tally import Tally

_log = logging.getLogger(__name__)


class ScanEntry(Bookmark, frozen=True):
    sizes: dict[str, int] = {}  # noqa: RUF012 - of the staged files.
    places: int = 0
    last_place: Place | None = None
    scan: Scan | None = None  # Once staged.


@dataclass(frozen=True, kw_only=True)
class ScanJob:
    inputs: list[Input]
    call: ScanCall
    scanner: Scanner
    store: CurationStore
    journal: Journal
    tally: Tally
    workers: int
    progress: Callable[[ScanProgress], None] | None


def scan(job: ScanJob, entry: ScanEntry, cluster: Callable[[], Cluster] | None) -> Scan:
    """Goes on from `entry`, and leaves the files in the curation's folder."""
    if entry.scan is None:
        if cluster and entry.sizes:
            _log.warning("The interrupted curation ran on threads. Ray starts from the beginning.")
            job.journal.start_over(entry := ScanEntry(), 1)
        criteria, stamps = job.scanner.criteria, [each.stamp for each in job.call.inputs]
        wanted, on_bad = job.scanner.wanted, criteria.on_bad_record
        reading = Pass(job.inputs, stamps, wanted, on_bad, job.journal, entry, job.tally)
        if cluster:
            sink = _FromParts(job)
            setup = cluster().share((criteria, job.scanner.finder))
            place = sink.storage, sink.folder, criteria.reading.encoding
            reading.run(reading.on_ray(cluster(), ScanSpan(), setup, *place), sink)
        else:
            reading.run(
                reading.on_threads(job.scanner, job.workers, "read"), _ScanFiles(job, entry)
            )
        staged = [job.journal.stage(0) / kind for kind in SCAN_FILES]
        names = {file.name: name_of(file, file.name) for file in staged}
        job.store.trusted.update(names.values())
        done = Scan(job.call, names, list(criteria.quality.columns), job.tally.lines())
        job.journal.save(entry := ScanEntry(scan=done, state="staged"), [])
    assert entry.scan is not None
    for kind, name in entry.scan.files.items():
        if kind in SCAN_FILES and (file := job.journal.stage(0) / kind).exists():
            os.replace(file, job.store.folder / name)
    sync_folder(job.store.folder)
    return entry.scan


class _ScanFiles:
    """The sink on threads."""

    def __init__(self, job: ScanJob, entry: ScanEntry) -> None:
        self._job, self._entry = job, entry
        self._files: dict[str, BinaryIO] = {}
        self._places, self._last = entry.places, entry.last_place

    def open(self) -> None:
        stage = self._job.journal.stage(0)
        stage.mkdir(exist_ok=True)
        for kind in SCAN_FILES:
            self._files[kind] = file = (stage / kind).open("ab")
            if file.tell() < (size := self._entry.sizes.get(kind, 0)):
                raise damaged(stage / kind, "it is cut short")
            file.seek(file.truncate(size))

    def add(self, done: Finished[Measured]) -> None:
        self.append(done.result.arrays, done.input, done.members, done.joined)

    def append(
        self, arrays: dict[str, Any], input: int, members: MemberNames, joined: range
    ) -> None:
        rows = arrays["documents"]
        numbers, which = np.unique(rows["line"] >> LINE_BITS, return_inverse=True)
        places = []
        for number in numbers.tolist():
            own = joined[number] if joined else input
            place = Place(own, member_path(self._job.inputs[own].path, members.get(number, "")))
            if place != self._last:
                self._files["places"].write(msgspec.json.encode(place) + b"\n")
                self._places, self._last = self._places + 1, place
            places.append(self._places - 1)
        rows["place"] = np.array(places, np.int32)[which]
        if joined:
            rows["line"] %= 1 << LINE_BITS
        for kind, array in arrays.items():
            self._files[kind].write(array.tobytes())

    @property
    def _documents(self) -> int:
        return self._files["documents"].tell() // DOCUMENT.itemsize if self._files else 0

    def snapshot(self) -> tuple[ScanEntry, list[Path]]:
        for file in self._files.values():
            file.flush()
        sizes = {kind: file.tell() for kind, file in self._files.items()}
        entry = replace(self._entry, sizes=sizes, places=self._places, last_place=self._last)
        return entry, [Path(file.name) for file in self._files.values()]

    def resumable(self, *, hurried: bool) -> bool:
        return self._job.scanner.watch.surely_unchanged(hurried=hurried)

    def worth_keeping(self) -> bool:
        return self._documents > 0

    def report(self, bytes_read: int, total_bytes: int | None) -> None:
        if self._job.progress:
            self._job.progress(ScanProgress(bytes_read, total_bytes, self._documents))

    def finish(self) -> None:
        job = self._job
        if not self._documents:
            names = job.inputs[0].name + (" or the other inputs" if len(job.inputs) > 1 else "")
            left_out = "".join(f" {line}" for line in job.tally.left_out_lines())
            raise DataError(f"There are no documents in {names}.{left_out} Check the input.")
        if (name := job.scanner.watch.changed()) and job.workers > 1:
            _warn_of_state(name)
        sync_files(_ScanFiles.snapshot(self)[1])

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _warn_of_state(name: str) -> None:
    _log.warning(
        "The filter %s changed as it ran. If its verdicts depend on the texts before, they depend "
        "on timing too: pass --workers 1, without Ray, for a repeatable curation.",
        name,
    )


class ScanPart(msgspec.Struct):
    """The measures of one block."""

    checksum: str
    members: MemberNames


class ScanReceipt(Receipt):
    path: str = ""
    parts: list[ScanPart] = []  # noqa: RUF012
    changed_filter: str | None = None


@functools.lru_cache(1)
def _scanner(setup: bytes) -> Scanner:
    """Made once for each worker process, from what the driver of this job has just pickled."""
    return Scanner(*pickle.loads(setup))


class ScanSpan:
    receipt_type = ScanReceipt

    def run(self, setup: bytes, task: SpanTask, blocks: Iterator[InputBlock]) -> ScanReceipt:
        scanner, receipt = _scanner(setup), ScanReceipt(path=task.path)
        for block in blocks:
            measured, content = scanner(block), io.BytesIO()
            receipt.bad += measured.bad[: SKIPS_SHOWN - len(receipt.bad)]
            if receipt.bad and scanner.criteria.on_bad_record == "fail":
                return receipt
            np.savez(content, **measured.arrays)
            task.storage.write(f"{task.path}.{len(receipt.parts)}", [content.getbuffer()])
            checksum = xxhash.xxh3_128_hexdigest(content.getbuffer())
            receipt.parts.append(ScanPart(checksum, block.members))
        receipt.changed_filter = scanner.watch.changed()
        return receipt

    def is_intact(self, task: SpanTask, receipt: ScanReceipt) -> bool:
        try:
            for _ in _parts(task.storage, receipt) if receipt.path == task.path else ():
                pass
        except (DataError, StorageError):
            return False
        return receipt.path == task.path and not receipt.changed_filter


def _parts(storage: Storage, receipt: ScanReceipt) -> Iterator[tuple[bytes, MemberNames]]:
    for number, part in enumerate(receipt.parts):
        content = storage.read(path := f"{receipt.path}.{number}")
        if xxhash.xxh3_128_hexdigest(content) != part.checksum:
            raise DataError(f"{path} changed after a worker wrote it. Run this again.")
        yield content, part.members


class _FromParts(_ScanFiles):
    """The sink on Ray. Every run joins all parts anew, since each span has its own receipt."""

    def __init__(self, job: ScanJob) -> None:
        super().__init__(job, ScanEntry())
        self.storage: Storage = SharedDisk()
        self.folder, self._warned = str(job.journal.stage(0).absolute() / "parts"), False
        if remote.is_url(job.store.path):  # Beyond the journal's reach, so the name says whose.
            name = digest(msgspec.json.encode(job.call).decode(), VERSION)
            self.storage, self.folder = ObjectStore(), f"{job.store.path}/scan.partial/parts-{name}"

    def open(self) -> None:
        super().open()
        if remote.is_url(self.folder):
            remove_parts(*self.folder.rsplit("/", 1))
        else:
            os.makedirs(self.folder, exist_ok=True)

    def add(self, done: Finished[Any]) -> None:
        if done.result.changed_filter and not self._warned:
            self._warned = True
            _warn_of_state(done.result.changed_filter)
        for content, members in _parts(self.storage, done.result):
            self.append(dict(np.load(io.BytesIO(content))), done.input, members, range(0))

    def snapshot(self) -> tuple[ScanEntry, list[Path]]:
        return ScanEntry(), []

    def resumable(self, *, hurried: bool) -> bool:
        return True

    def worth_keeping(self) -> bool:
        return True
