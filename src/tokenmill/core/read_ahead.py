"""A remote object as a file, which fetches large ranges before they are read."""

from __future__ import annotations

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

from tokenmill.core.retries import in_background

RANGE_BYTES = 4 << 20
_AHEAD = 8  # Ranges that are fetched and not yet read.
_KEPT_BYTES = 8 * RANGE_BYTES  # Of ranges that were read: Parquet takes its columns by turns.
_KEPT_RANGES = 64
_LEAST_BYTES = 64 << 10
_STREAK_BYTES = 1 << 20  # Who has read so much without a seek is taken to read on to the end.


@dataclass(eq=False)
class _Fetch:
    start: int
    stop: int
    content: Future[bytes]


class ReadAhead(io.BufferedIOBase):
    """`fetch(start, stop)` gives those bytes of the object, and is called on several threads."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._position = self._streak = 0
        self._ahead: list[_Fetch] = []
        self._kept: list[_Fetch] = []  # The one last read from is last.
        self._wanted: list[tuple[int, int]] = []  # Sorted, and not yet asked for.
        self._told = False  # Whether `_wanted` is the reader's word, or our guess.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        if not 0 <= position - self._position <= _LEAST_BYTES:
            self._streak = 0
        self._position = position
        return position

    def close(self) -> None:
        self._ahead, self._kept = [], []
        super().close()

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """From now on, fetch ahead only within `ranges`."""
        self._told, self._wanted = True, []
        for start, stop in sorted(ranges):
            if self._wanted:
                first, last = self._wanted[-1]
                if start - last <= min(stop - start, RANGE_BYTES) // 32:  # A gap is not worth more.
                    start, stop = first, max(stop, last)
                    self._wanted.pop()
            if start < min(stop, self._size):
                self._wanted.append((start, min(stop, self._size)))

    def begin(self, *, only_ends: bool) -> None:
        """Before any read: start to fetch the first range, or only a little of each end."""
        stop = min(_LEAST_BYTES, self._size) if only_ends else self._size
        for start, end in ((0, stop), (max(self._size - _LEAST_BYTES, stop), self._size)):
            if start < end:
                self._kept.append(self._begin(start, end))

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        self._streak += max(stop - self._position, 0)
        parts = []
        while (at := self._position) < stop:
            held = self._holding(at, stop)
            self._fetch_ahead(held.stop)
            try:
                content = held.content.result()
            except Exception:
                self._kept.remove(held)  # So that another read asks again.
                raise
            self._position = min(stop, held.stop)
            parts.append(memoryview(content)[at - held.start : self._position - held.start])
        return b"".join(parts)

    read1 = read

    def _holding(self, at: int, stop: int) -> _Fetch:
        """The fetch that has the byte `at`, for a read that ends at `stop`."""
        held = self._find(at)
        if held is None:
            if not self._told:
                self._ahead, self._wanted = [], []  # The guess was wrong.
            number = bisect_right(self._wanted, at, key=itemgetter(1))
            if number < len(self._wanted) and self._wanted[number][0] <= at:
                stop = self._wanted[number][1]
            else:
                stop = min(max(stop, at + _LEAST_BYTES), self._size)
            held = self._begin(at, stop)
        else:
            (self._ahead if held in self._ahead else self._kept).remove(held)
        self._kept.append(held)
        while sum(each.stop - each.start for each in self._kept) > _KEPT_BYTES:
            del self._kept[0]
        del self._kept[:-_KEPT_RANGES]
        return held

    def _find(self, at: int) -> _Fetch | None:
        return next((x for x in (*self._kept, *self._ahead) if x.start <= at < x.stop), None)

    def _fetch_ahead(self, after: int) -> None:
        if not self._told:
            if self._streak < _STREAK_BYTES:
                return
            self._ahead = [each for each in self._ahead if each.stop > after]
            self._wanted = [(after, self._size)] if after < self._size else []
        # A guess grows with the streak, so a reader that soon stops has wasted little.
        most = _AHEAD if self._told else min(self._streak // _STREAK_BYTES, _AHEAD)
        while len(self._ahead) < most:
            number = bisect_right(self._wanted, after, key=itemgetter(1))
            if number == len(self._wanted):
                return
            start, stop = self._wanted[number]
            if (held := self._find(max(start, after))) is None:
                self._ahead.append(held := self._begin(max(start, after), stop))
            self._strike(held)
            after = held.stop

    def _begin(self, start: int, stop: int) -> _Fetch:
        """Fetch from `start` on, up to one range, and nothing that is here already."""
        later = (each.start for each in (*self._kept, *self._ahead) if each.start > start)
        stop = min(stop, start + RANGE_BYTES, *later)
        self._strike(held := _Fetch(start, stop, in_background(partial(self._fetch, start, stop))))
        return held

    def _strike(self, held: _Fetch) -> None:
        """Take its bytes out of those that are wanted."""
        first = last = bisect_right(self._wanted, held.start, key=itemgetter(1))
        left = []
        while last < len(self._wanted) and self._wanted[last][0] < held.stop:
            start, stop = self._wanted[last]
            left += [(a, b) for a, b in ((start, held.start), (held.stop, stop)) if a < b]
            last += 1
        self._wanted[first:last] = left
