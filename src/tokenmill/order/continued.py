"""Going on under another objective: first what the old one left of its epoch, then new epochs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.keys import derive_key
from tokenmill.order.boundaries import CutOrder, uncut
from tokenmill.order.inverse import Holders, rows_holding, samples_holding
from tokenmill.order.permutation import Keys, subkeys
from tokenmill.order.pieces import (
    CountsEpochs,
    OrderWindow,
    OverlappingRows,
    Pieces,
    RowOrder,
    Seekable,
    Windowed,
)
from tokenmill.order.stream import StreamOrder
from tokenmill.order.windows import Marks, Ranges, Recent, Rows, Unread, cut, joined, merged

_SIFTED_ROWS = 2**16


@runtime_checkable
class KnowsUnread(Protocol):
    """An order that lists the rest of an epoch a window at a time."""

    def unread(self, samples: int) -> Unread: ...


@runtime_checkable
class Replannable(Protocol):
    """An order that cuts the rest of an epoch of its own kind into new rows.

    Between other orders, the rest is those rows of the new order that are wholly unread, and
    finding them takes a pass over both orders.
    """

    def remainder(self, rows: Rows, consumed: int) -> Ranges:
        """The ranges of the rows after the first `consumed`."""

    def replan(self, starts: Ints, stops: Ints, key: int) -> Rows:
        """Rows from those ranges."""


class _Inherited(NamedTuple):
    """Where the old order stood."""

    epochs: float
    unread: Unread


@dataclass(frozen=True)
class _UnreadRanges:
    """The ranges of a window that was begun, and of whole windows after it."""

    begun: Ranges
    whole: Callable[[int], Ranges]
    window: int  # The begun one, as `whole` counts.

    def __call__(self, number: int) -> Ranges:
        return self.whole(self.window + number) if number else self.begun


class Continued:
    """What `old` left after `consumed` samples, in rows like those of `new`; then `new` itself.

    `old` may be a `Continued` too, and so on for thousands, so no call recurses down that chain.
    """

    def __init__(self, old: RowOrder, consumed: int, new: RowOrder, key: int) -> None:
        self._old, self._consumed, self._new, self._key = uncut(old), consumed, new, key
        self._cutter = uncut(new)
        self._replanner: Replannable | None = None
        if isinstance(self._cutter, Replannable) and _kind(old) is type(self._cutter):
            self._replanner = self._cutter
        self._window = Recent(self._make_window)
        self._marks = Marks(self._window_size)
        self._inherited: _Inherited | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inherited": None}

    @property
    def samples_per_epoch(self) -> int:
        return self._new.samples_per_epoch

    @property
    def tokens_left_out(self) -> int:
        return self._new.tokens_left_out

    def pieces(self, samples: range) -> Pieces:
        parts, sample = [], samples.start
        while sample < samples.stop:
            window, first = self._find(sample)
            if window == self._num_windows:
                parts.append(self._new.pieces(range(sample - first, samples.stop - first)))
                break
            rows, keys = self._window(window)
            stop = min(samples.stop - first, rows.num_rows)
            part = cut(rows, sample - first, stop, keys)
            parts.append(self._new.refine(part) if isinstance(self._new, CutOrder) else part)
            sample = first + stop
        return joined(parts)

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders:
        window, first = self._find(samples.start)
        found = []
        while window < self._num_windows and first < samples.stop:
            rows = self._window(window)[0]
            found.append(rows_holding(rows, ranges).shifted(first))
            window, first = window + 1, first + rows.num_rows
        later = range(max(samples.start - first, 0), samples.stop - first)
        found.append(samples_holding(self._new, ranges, later).shifted(first))
        return Holders.joined(found).within(samples)

    def window(self, sample: int) -> OrderWindow | None:
        number, first = self._find(sample)
        if number == self._num_windows:
            later = window_of(self._new, sample - first)
            return later.shifted(first) if later else None
        rows = self._window(number)[0]
        samples = range(first, first + rows.num_rows)
        return OrderWindow(samples, lambda: merged(rows.starts, rows.stops, touching=True))

    def mark(self, samples: int) -> list[int]:
        if not samples:
            return []
        window, first = self._find(samples - 1)
        later = mark_of(self._new, samples - first) if window == self._num_windows else []
        return [window, first, *later]

    def restore(self, mark: Sequence[int]) -> None:
        if mark:
            self._marks.add(mark[0], mark[1])
            restore(self._new, mark[2:])

    def epochs_at(self, samples: int) -> float:
        before = self._inherit().epochs
        if not samples:
            return before
        window, first = self._find(samples - 1)
        if window == self._num_windows:
            return self._unread.epoch + 1 + epochs_at(self._new, samples - first)
        done = (window + (samples - first) / self._window_size(window)) / self._num_windows
        return before + done * (self._unread.epoch + 1 - before)

    def samples_in(self, epochs: int) -> int:
        """The samples left until the source has had `epochs` in all."""
        later = epochs - self._unread.epoch - 1
        if later < 0:
            return 0
        return self._find(2**62)[1] + (later * self.samples_per_epoch if later else 0)

    def unread(self, samples: int) -> Unread:
        window, first = self._find(samples - 1)
        if window == self._num_windows:
            later = _unread_of(self._cutter, samples - first)
            return later._replace(epoch=self._unread.epoch + 1 + later.epoch)
        whole, offset = self._unread.ranges if self._replanner else self._rest_of, window
        if isinstance(whole, _UnreadRanges):
            offset += whole.window
            whole = whole.whole
        ranges = _UnreadRanges(self._rest_of(window, samples - first), whole, offset)
        return Unread(self._unread.epoch, self._num_windows - window, ranges)

    @cached_property
    def tokens_dropped(self) -> int:
        """Unread tokens of the epoch that are in none of the new rows."""
        shared = int(isinstance(self._cutter, StreamOrder))  # A range's first token is no target.
        if not self._replanner:
            kept = (self._rows(window) for window in range(self._num_windows))
            return _size(self._all_unread, shared) - sum(_size(rows[:2], shared) for rows in kept)
        # Whole documents are planned as in any epoch, so only their first window loses any.
        return sum(
            _size(self._unread.ranges(window), shared) - _size(self._rows(window)[:2], shared)
            for window in range(self._num_windows if shared else 1)
        )

    @property
    def _unread(self) -> Unread:
        return self._inherit().unread

    def _inherit(self) -> _Inherited:
        """Worked out once, after that of all older orders."""
        waiting = []
        order: RowOrder = self
        while isinstance(order, Continued) and order._inherited is None:
            waiting.append(order)
            order = order._old
        for each in reversed(waiting):
            old, consumed = each._old, each._consumed
            each._inherited = _Inherited(epochs_at(old, consumed), _unread_of(old, consumed))
        assert self._inherited is not None
        return self._inherited

    def _rest_of(self, window: int, consumed: int = 0) -> Ranges:
        rows = self._window(window)[0]
        if isinstance(self._cutter, Replannable):
            return self._cutter.remainder(rows, consumed)
        rest = slice(int(rows.row_offsets[consumed]), None)
        return rows.starts[rest], rows.stops[rest]

    @cached_property
    def _all_unread(self) -> Ranges:
        starts, stops = zip(*map(self._unread.ranges, range(self._unread.num_windows)), strict=True)
        return merged(np.concatenate(starts), np.concatenate(stops), touching=True)

    @cached_property
    def _num_windows(self) -> int:
        if self._replanner:
            return self._unread.num_windows
        return math.ceil(self._cutter.samples_per_epoch / _SIFTED_ROWS)

    def _find(self, sample: int) -> tuple[int, int]:
        return self._marks.find(sample, self._num_windows)

    def _window_size(self, window: int) -> int:
        return self._window(window)[0].num_rows

    def _rows(self, window: int) -> Rows:
        if self._replanner:
            ranges = self._unread.ranges(window)
            rows = self._replanner.replan(*ranges, derive_key(self._key, "plan", window))
            return _within(rows, merged(*ranges, touching=True))
        samples = range(self._cutter.samples_per_epoch)[window * _SIFTED_ROWS :][:_SIFTED_ROWS]
        starts, stops, row_offsets, _, flags = self._cutter.pieces(samples)
        return _within(Rows(starts, stops, row_offsets, flags), self._all_unread)

    def _make_window(self, window: int) -> tuple[Rows, Keys]:
        rows = self._rows(window).shuffled(derive_key(self._key, "rows", window))
        return rows, subkeys(derive_key(self._key, "keys", window), np.arange(rows.num_rows))


class Shifted(OverlappingRows):
    """An order whose rows overlap, taken up after the passes that another like it has made."""

    def __init__(self, order: RowOrder, passes: float) -> None:
        self._order = order
        self.samples_per_epoch = order.samples_per_epoch
        self.tokens_left_out = order.tokens_left_out
        self._first = round(passes * order.samples_per_epoch)

    def pieces(self, samples: range) -> Pieces:
        return self._order.pieces(range(self._first + samples.start, self._first + samples.stop))

    def epochs_at(self, samples: int) -> float:
        return (self._first + samples) / self.samples_per_epoch

    def samples_in(self, epochs: int) -> int:
        return max(epochs * self.samples_per_epoch - self._first, 0)

    def unread(self, samples: int) -> Unread:
        return _unread_of(self._order, self._first + samples)


def continued(old: RowOrder, consumed: int, new: RowOrder, key: int) -> RowOrder:
    if isinstance(old, OverlappingRows) and isinstance(new, OverlappingRows):
        return Shifted(new, epochs_at(old, consumed))
    return Continued(old, consumed, new, key)


def window_of(order: RowOrder, sample: int) -> OrderWindow | None:
    inner = uncut(order)
    return inner.window(sample) if isinstance(inner, Windowed) else None


def mark_of(order: RowOrder, samples: int) -> list[int]:
    inner = uncut(order)
    return inner.mark(samples) if isinstance(inner, Seekable) else []


def restore(order: RowOrder, mark: Sequence[int]) -> None:
    if mark and isinstance(inner := uncut(order), Seekable):
        inner.restore(mark)


def epochs_at(order: RowOrder, samples: int) -> float:
    if isinstance(inner := uncut(order), CountsEpochs):
        return inner.epochs_at(samples)
    return samples / order.samples_per_epoch


def _kind(order: RowOrder) -> type:
    return type(order._cutter if isinstance(order, Continued) else uncut(order))


def _unread_of(order: RowOrder, consumed: int) -> Unread:
    if isinstance(order, KnowsUnread):
        return order.unread(consumed)
    epoch = (consumed - 1) // order.samples_per_epoch
    rest = range(consumed, (epoch + 1) * order.samples_per_epoch)
    return Unread(epoch, 1, lambda _: joined([order.pieces(rest)] if rest else [])[:2])


def _within(rows: Rows, ranges: Ranges) -> Rows:
    """The rows whose every piece lies in one of the sorted `ranges`."""
    starts, stops = ranges
    reach = np.append(-1, stops)[np.searchsorted(starts, rows.starts, side="right")]
    outside = np.append(0, np.cumsum((rows.stops > reach) & (rows.stops > rows.starts)))
    return rows.take(np.flatnonzero(np.diff(outside[rows.row_offsets]) == 0))


def _size(ranges: Ranges, shared: int) -> int:
    starts, stops = merged(*ranges, touching=False)
    return int((stops - starts - shared).sum())
