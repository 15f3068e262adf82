"""A series of rows that is planned one window at a time, and finding a sample in it."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.order.permutation import Keys, permute, subkeys
from tokenmill.order.pieces import Pieces

_T = TypeVar("_T")
Ranges = tuple[Ints, Ints]  # Starts and stops in a corpus's token stream.


class Rows(NamedTuple):
    """A window's rows, in any order: the fields of `Pieces`, less the keys."""

    starts: Ints
    stops: Ints
    row_offsets: Ints
    flags: Ints

    @property
    def num_rows(self) -> int:
        return len(self.row_offsets) - 1

    def take(self, rows: Ints) -> Rows:
        pieces, row_offsets = pieces_of(self.row_offsets, rows)
        return Rows(self.starts[pieces], self.stops[pieces], row_offsets, self.flags[pieces])

    def shuffled(self, key: int) -> Rows:
        return self.take(shuffled(self.num_rows, key))


class Unread(NamedTuple):
    """What is left of an epoch, as ranges of the stream in `num_windows` windows."""

    epoch: int
    num_windows: int  # 0 if the epoch has not begun.
    ranges: Callable[[int], Ranges]


def pieces_of(row_offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The numbers of the pieces of `rows`, and the row offsets into those."""
    firsts = row_offsets[rows]
    counts = row_offsets[rows + 1] - firsts
    return ranges_of(firsts, counts), offsets_of(counts)


def shuffled(size: int, key: int) -> Ints:
    """A whole permutation. The sort keys are distinct, so every sort gives the same one."""
    return np.argsort(subkeys(key, np.arange(size, dtype=np.int64))).astype(np.int64, copy=False)


def permuted(indices: Ints, size: int, key: int, *, back: bool = False) -> Ints:
    return permute(indices, size, np.full(len(indices), key, np.uint64), back=back)


def joined(parts: Sequence[Pieces]) -> Pieces:
    if len(parts) == 1:
        return parts[0]
    none = np.empty(0, np.int64)
    counts = np.concatenate([none, *(np.diff(part.row_offsets) for part in parts)])
    return Pieces(
        np.concatenate([none, *(part.starts for part in parts)]),
        np.concatenate([none, *(part.stops for part in parts)]),
        offsets_of(counts),
        np.concatenate([none.astype(np.uint64), *(part.keys for part in parts)]),
        np.concatenate([none, *(part.flags for part in parts)]),
    )


def merged(starts: Ints, stops: Ints, *, touching: bool) -> Ranges:
    """Sorted ranges, with those that overlap joined, and on request those that only touch."""
    if not len(starts):
        return starts, stops
    by_start = np.argsort(starts, kind="stable")
    starts, reach = starts[by_start], np.maximum.accumulate(stops[by_start])
    apart = starts[1:] >= reach[:-1] + touching
    return starts[np.append(True, apart)], reach[np.append(apart, True)]


class Recent(Generic[_T]):
    """The last results of a function of a number. Threads share them; a pickle leaves them out."""

    def __init__(self, function: Callable[[int], _T], size: int = 2) -> None:
        self._function, self._size = function, size
        self._results: dict[int, _T] = {}
        self._lock = threading.Lock()

    def __call__(self, number: int) -> _T:
        if (result := self._results.get(number)) is not None:
            return result
        with self._lock:
            if (result := self._results.get(number)) is None:
                result = self._function(number)
                self._results = dict([*self._results.items(), (number, result)][-self._size :])
            return result

    def __reduce__(self) -> tuple[object, ...]:
        return Recent, (self._function, self._size)


class Marks:
    """Where windows begin, counted in items, for windows whose sizes are costly to learn.

    A mark is a window's number and its first item. A search walks on from the nearest mark.
    """

    def __init__(self, size_of: Callable[[int], int]) -> None:
        self._size_of = size_of
        self._marks = [(0, 0)]

    def add(self, window: int, first: int) -> None:
        marks = self._marks  # Replaced and never changed, since threads share it.
        if (window, first) not in marks:
            marks = sorted([*marks, (window, first)])
            if len(marks) > 64:
                kept = {marks[0], *marks[::2], (window, first)}
                marks = sorted(kept)
            self._marks = marks

    def before(self, item: int) -> tuple[int, int]:
        marks = self._marks
        return marks[bisect_right(marks, item, key=lambda mark: mark[1]) - 1]

    def first_of(self, window: int) -> int:
        marks = self._marks
        known, first = marks[bisect_right(marks, window, key=lambda mark: mark[0]) - 1]
        self.add(window, first := first + sum(map(self._size_of, range(known, window))))
        return first

    def find(self, item: int, stop_window: float) -> tuple[int, int]:
        """The mark of the window that holds `item`, or of `stop_window` if that comes first."""
        window, first = known = self.before(item)
        while window < stop_window and first + (size := self._size_of(window)) <= item:
            window, first = window + 1, first + size
        if (window, first) != known:
            self.add(window, first)
        return window, first


def cut(rows: Rows | Pieces, start: int, stop: int, keys: Keys) -> Pieces:
    """Rows `start` to `stop`, with the keys of all `rows`."""
    offsets = rows.row_offsets[start : stop + 1]
    own = slice(int(offsets[0]), int(offsets[-1]))
    return Pieces(
        rows.starts[own], rows.stops[own], offsets - own.start, keys[start:stop], rows.flags[own]
    )
