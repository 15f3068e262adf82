"""Joins parts into a corpus's files. The driver lays them out, and workers write their ranges."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.core.arrays import offsets_of
from tokenmill.corpus.documents import join_hashes
from tokenmill.corpus.index import index_parts
from tokenmill.corpus.manifest import CHUNK_BYTES, FileSums, ShardEntry
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.storage import Storage, Target
from tokenmill.prepare.cluster.parts import Run, cut_part, read_exactly

_RANGE_BYTES = 32 * CHUNK_BYTES
_MOST_RANGES = 10_000  # Of one file: S3 takes no more parts in an upload.


class Segment(NamedTuple):
    """A stretch of a final file: `given` bytes, or else a column of a run."""

    size: int
    given: bytes = b""
    path: str = ""
    column: str = ""
    place: tuple[int, int] = (0, 0)
    base: int = 0  # The lines, tokens or sequences that precede the run.


class Written(NamedTuple):
    target: Target
    sums: FileSums
    tags: list[str]  # What the target answered for each range.


@dataclass
class ShardPlan:
    runs: list[tuple[Run, int]] = field(default_factory=list)  # With the lines before each.
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    content: int = 0

    def add(self, run: Run, lines: int) -> None:
        self.runs.append((run, lines))
        self.content = join_hashes(self.content, self.documents, run.content)
        self.documents += run.documents
        self.sequences += run.sequences
        self.tokens += run.tokens

    def entry(self, suffix: str, files: dict[str, FileSums]) -> ShardEntry:
        counts = self.documents, self.sequences, self.tokens
        return ShardEntry(suffix, *counts, f"{self.content:016x}", files)

    def files(self, dtype: np.dtype[Any]) -> dict[str, list[Segment]]:
        runs = [run for run, _ in self.runs]
        header, zero = index_parts(dtype, self.sequences, self.documents, tuple, ())

        def column(name: str, source: str, bases: Any, divisor: int = 1) -> list[Segment]:
            return [
                Segment(run.columns[source][1] // divisor, b"", run.path, name, place, base)
                for run, base in zip(runs, bases, strict=False)
                if (place := run.columns[source])[1]
            ]

        none = [0] * len(runs)
        tokens = accumulate((run.tokens for run in runs), initial=0)
        sequences = accumulate((run.sequences for run in runs), initial=0)
        masks = {"mask": column("copy", "mask", none)} if "mask" in runs[0].columns else {}
        return {
            "bin": column("copy", "tokens", none),
            "idx": [
                Segment(len(header), header),
                *column("lengths", "lengths", none, 2),
                *column("pointers", "lengths", tokens),
                Segment(len(zero), zero),
                *column("boundaries", "sequence_counts", sequences),
            ],
            **masks,
            "origins": column("lines", "lines", [lines for _, lines in self.runs]),
        }


@dataclass(frozen=True)
class Assembler:
    cluster: Cluster
    storage: Storage
    dtype: np.dtype[Any]

    def shards(self, parts: list[tuple[Run, int]], size: int | None) -> list[ShardPlan]:
        shards = [ShardPlan()]
        for part, lines in parts:
            runs = [part]
            if size is not None and (room := max(size - shards[-1].tokens, 0)) < part.tokens:
                runs = self.cluster.call(cut_part, self.storage, part, self.dtype, room, size)
            for number, run in enumerate(runs):
                if number:
                    shards.append(ShardPlan())
                shards[-1].add(run, lines)
        return shards

    def write(self, files: dict[str, list[Segment]]) -> dict[str, Written]:
        """Write the file at each path."""
        sizes = {path: sum(each.size for each in files[path]) for path in files}
        targets = {path: self.storage.begin(path, sizes[path]) for path in files}

        def calls() -> Iterator[tuple[Any, ...]]:
            for path, segments in files.items():
                edges = list(accumulate((each.size for each in segments), initial=0))
                for number, start in enumerate(starts := _range_starts(sizes[path])):
                    stop = min(start + starts.step, sizes[path])
                    first, last = bisect_right(edges, start) - 1, bisect_left(edges, stop)
                    content = self.storage, self.dtype, segments[first:last], edges[first]
                    yield targets[path], number, start, stop, *content

        written = {}
        with closing(self.cluster.in_order(write_range, calls())) as results:
            for path, size in sizes.items():
                done = [next(results) for _ in _range_starts(size)]
                sums = FileSums(size, "".join(chunks for chunks, _ in done))
                written[path] = Written(targets[path], sums, [tag for _, tag in done])
            next(results, None)
        return written


def _range_starts(size: int) -> range:
    """Ranges hold whole chunks, so that each has its own checksums."""
    return range(0, size or 1, _RANGE_BYTES * (size // (_RANGE_BYTES * _MOST_RANGES) + 1))


def write_range(
    target: Target,
    number: int,
    start: int,
    stop: int,
    storage: Storage,
    dtype: np.dtype[Any],
    segments: list[Segment],
    at: int,
) -> tuple[str, str]:
    """Write the bytes from `start` to `stop` of `segments`, which begin at `at`, and sum them."""
    hasher, sums = xxhash.xxh3_64(), []

    def chunks(at: int) -> Iterator[memoryview]:
        filled = 0
        for segment in segments:
            wanted = max(start - at, 0), min(stop - at, segment.size)
            rest, at = memoryview(_content(storage, dtype, segment, *wanted)), at + segment.size
            while rest:
                chunk, rest = rest[: CHUNK_BYTES - filled], rest[CHUNK_BYTES - filled :]
                hasher.update(chunk)
                yield chunk
                if not (filled := (filled + len(chunk)) % CHUNK_BYTES):
                    sums.append(hasher.hexdigest())
                    hasher.reset()
        if filled:
            sums.append(hasher.hexdigest())

    tag = target.write(number, start, chunks(at))
    return "".join(sums), tag


def _content(
    storage: Storage, dtype: np.dtype[Any], segment: Segment, start: int, stop: int
) -> bytes:
    if segment.given:
        return segment.given[start:stop]
    if segment.column == "copy":
        return read_exactly(storage, segment.path, segment.place[0] + start, stop - start)
    values: Any = np.frombuffer(read_exactly(storage, segment.path, *segment.place), "<i8")
    if segment.column == "pointers":
        values = (offsets_of(values)[:-1] + segment.base) * dtype.itemsize
    elif segment.column == "boundaries":
        values = values.cumsum() + segment.base
    else:
        values = values + segment.base
    content: bytes = values.astype("<i4" if segment.column == "lengths" else "<i8").tobytes()
    return content[start:stop]
