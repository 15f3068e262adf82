"""Finds each document's earlier twin, by sorting keys on disk a partition at a time.

Documents are numbered through those that earlier curations kept, and then this one's records.
"""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.native import NativeKernel
from tokenmill.curation import store
from tokenmill.curation.store import RowFile
from tokenmill.curation.words import SIGNATURE_VALUES

_PARTITION_KEYS = 1 << 21
_RECALL = 0.9  # The least share of pairs at the threshold that meet in a band.
_DIGEST = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8")])
_U = np.uint64
_band_keys, _confirm, _gather = (
    NativeKernel(f"{__package__}.kernels", name) for name in ("band_keys", "confirm", "gather")
)


class Spill:
    """Values on disk, in numbered partitions."""

    def __init__(self, folder: Path, name: str, dtype: Any) -> None:
        self._stem, self._dtype = folder / name, dtype

    def add(self, partitions: Any, values: Any) -> None:
        """`partitions` must not fall."""
        firsts = np.flatnonzero(np.diff(partitions, prepend=-1))
        for first, part in zip(firsts, np.split(values, firsts[1:]), strict=False):
            with open(f"{self._stem}-{partitions[first]}", "ab") as file:
                file.write(part.tobytes())

    def take(self, partition: int) -> Any:
        if not os.path.exists(path := f"{self._stem}-{partition}"):
            return np.empty(0, self._dtype)
        values = np.fromfile(path, self._dtype)
        os.remove(path)
        return values


class Candidates:
    """Pairs of a record and an earlier document, by the record's chunk."""

    def __init__(self, folder: Path, name: str, earlier: int) -> None:
        self._spill, self._earlier = Spill(folder, name, np.int64), earlier
        self._shift = 62 - store.CHUNK_ROWS.bit_length()

    def add(self, later: Ints, sooner: Ints) -> None:
        own = later >= self._earlier
        chunks, rows = np.divmod(later[own] - self._earlier, store.CHUNK_ROWS)
        order = np.argsort(chunks, kind="stable")
        self._spill.add(chunks[order], (rows << self._shift | sooner[own])[order])

    def take(self, start: int) -> tuple[Ints, Ints]:
        """Those of the chunk at `start`, sorted: rows in the chunk, and numbers of documents."""
        pairs = self._spill.take(start // store.CHUNK_ROWS)
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        return pairs >> self._shift, pairs & (1 << self._shift) - 1


def _leaders(repeats: Any) -> Ints:
    """For places that each repeat the key before or not, the first place of each one's key."""
    return np.maximum.accumulate(np.where(repeats, 0, np.arange(len(repeats))))


def exact_candidates(
    chunks: Iterable[tuple[Ints, Any]], total: int, earlier: int, folder: Path
) -> Candidates:
    """From rising numbers and their digests. A pair's second may have a pair of its own."""
    found, spill = Candidates(folder, "exact", earlier), Spill(folder, "digests", _DIGEST)
    partitions = math.ceil(total / _PARTITION_KEYS)

    def firsts_of(rows: Any) -> Any:
        rows = rows[np.argsort(rows["high"], kind="stable")]
        repeats = np.zeros(len(rows), bool)
        repeats[1:] = (np.diff(rows["high"]) == 0) & (np.diff(rows["low"]) == 0)
        found.add(rows["number"][repeats], rows["number"][_leaders(repeats)[repeats]])
        return rows[~repeats]

    for numbers, digests in chunks:  # A chunk spills each text once, so no partition swells.
        rows = np.empty(len(numbers), _DIGEST)
        rows["high"], rows["low"], rows["number"] = digests[:, 0], digests[:, 1], numbers
        rows = firsts_of(rows)
        spill.add((rows["high"] >> _U(32)).astype(np.int64) * partitions >> 32, rows)
    for partition in range(partitions):
        firsts_of(spill.take(partition))
    return found


def band_rows(similarity: float) -> int:
    """The widest bands, which make the fewest false candidates, that miss few true ones."""
    widths = range(1, 33)
    missed = {rows: (1 - similarity**rows) ** (SIGNATURE_VALUES // rows) for rows in widths}
    return max((rows for rows in widths if missed[rows] <= 1 - _RECALL), default=1)


def near_candidates(
    chunks: Iterable[tuple[Ints, Any]], total: int, earlier: int, folder: Path, similarity: float
) -> Candidates:
    """From rising numbers and their signatures. In a bucket, a document meets the first and the
    one before it, so a bucket of any size costs linear time.
    """
    found, spill = Candidates(folder, "near", earlier), Spill(folder, "bands", np.uint64)
    rows, partitions = band_rows(similarity), math.ceil(total / _PARTITION_KEYS)
    bands, bits = SIGNATURE_VALUES // rows, _U(total.bit_length())

    def firsts_of(keys: Any) -> Any:
        """A key has its document's number in its low bits."""
        keys.sort()
        repeats = np.zeros(len(keys), bool)
        repeats[1:] = keys[1:] >> bits == keys[:-1] >> bits
        if len(later := np.flatnonzero(repeats)):
            numbers = (keys & (_U(1) << bits) - _U(1)).astype(np.int64)
            leaders = _leaders(repeats)[later]
            found.add(numbers[later], numbers[later - 1])
            found.add(numbers[later[leaders < later - 1]], numbers[leaders[leaders < later - 1]])
        return keys[~repeats]

    for numbers, signatures in chunks:
        keys = np.empty(len(numbers), np.uint64)
        for band in range(bands):
            _band_keys(signatures, band * rows, rows, keys)
            firsts = firsts_of(keys >> bits << bits | numbers.astype(np.uint64))
            within = (firsts >> _U(44)).astype(np.int64) * partitions >> 20
            spill.add(band * partitions + within, firsts)
    for partition in range(bands * partitions):
        firsts_of(spill.take(partition))
    return found


class _Descriptors(NamedTuple):
    earlier: int  # Their number.
    earlier_signatures: int
    signatures: int
    twins: int


class Confirmer:
    """Decides the candidates in input order, each against a document that stays."""

    def __init__(
        self, earlier: RowFile, signatures: RowFile, twins: RowFile, opened: Callable[[str], int]
    ) -> None:
        files = (opened(each.path) for each in (earlier, signatures, twins))
        self._files, self._name = _Descriptors(len(earlier), *files), signatures.path

    def __call__(
        self, start: int, size: int, candidates: Candidates, similarity: float
    ) -> tuple[Ints, Ints]:
        """For the chunk at `start`: each twin or -1, and how many values the two have equal."""
        rows, others = candidates.take(start)
        first, least = self._files.earlier + start, math.ceil(similarity * SIGNATURE_VALUES - 1e-9)
        twins, equal = np.full(size, -1), np.zeros(size, np.int64)
        room = np.empty((2, SIGNATURE_VALUES), np.uint16), np.empty(1, np.int64)
        if not _confirm(self._files, first, rows + first, others, least, twins, equal, *room):
            raise OSError(errno.EIO, os.strerror(errno.EIO), self._name)
        return twins, equal


def gather(file: RowFile, numbers: Ints) -> Any:
    """The rows at `numbers`."""
    wanted, which = np.unique(numbers, return_inverse=True)
    out = np.empty((len(wanted), file.dtype.itemsize), np.uint8)
    with open(file.path, "rb") as opened:
        if len(wanted) and not _gather(opened.fileno(), wanted, out):
            raise OSError(errno.EIO, os.strerror(errno.EIO), file.path)
    return np.frombuffer(out, file.dtype)[which]


def count_copies(copies: Spill, twins: Ints) -> None:
    numbers, sizes = np.unique(twins, return_counts=True)
    copies.add(numbers // store.CHUNK_ROWS, np.stack([numbers, sizes], axis=1))


def largest_clusters(copies: Spill, total: int, count: int) -> Iterator[tuple[int, int]]:
    """(Copies, document), largest first, from what `count_copies` has spilled."""
    best: list[tuple[int, int]] = []
    for chunk in range(math.ceil(total / store.CHUNK_ROWS)):
        pairs = copies.take(chunk)
        sizes = np.bincount(pairs[:, 0] % store.CHUNK_ROWS, pairs[:, 1]).astype(np.int64)
        top = np.argsort(-sizes, kind="stable")[:count].tolist()
        best += [(-int(sizes[row]), chunk * store.CHUNK_ROWS + row) for row in top if sizes[row]]
        best = sorted(best)[:count]
    return ((-size, number) for size, number in best)
