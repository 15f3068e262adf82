"""Going on under another objective: first what the old one left of its epoch, then new epochs.

An order may offer more than `RowOrder`, as `StreamOrder` and `DocumentOrder` do:

- `unread`, `remainder` and `replan`, to have the rest of an epoch cut anew a window at a time.
  Between orders that lack them, or of different kinds, the rest is those rows of the new order
  that are wholly unread, and finding them takes a pass over both orders.
- `mark`, `restore` and `epochs_at`, if it cannot find a sample by arithmetic.
- `rows_overlap = True`, if it draws rows that share text anyway: nothing is then cut anew.
- `inner` and `refine(pieces)`, if its rows are another order's, only cut into more pieces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.core.keys import derive_key
from tokenmill.order.permutation import Keys, subkeys
from tokenmill.order.pieces import Pieces, RowOrder
from tokenmill.order.stream import StreamOrder
from tokenmill.order.windows import Marks, Ranges, Recent, Rows, Unread, cut, joined, merged

_SIFTED_ROWS = 2**16


class Continued:
    """What `old` left after `consumed` samples, in rows like those of `new`; then `new` itself."""

    def __init__(self, old: RowOrder, consumed: int, new: RowOrder, key: int) -> None:
        self._old, self._consumed, self._new, self._key = _inner(old), consumed, new, key
        self._cutter = _inner(new)
        self._recut = hasattr(self._cutter, "replan") and _kind(old) is type(self._cutter)
        self._window = Recent(self._make_window)
        self._marks = Marks(self._window_size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unread"}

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
            parts.append(part if self._cutter is self._new else self._new.refine(part))  # type: ignore[attr-defined]
            sample = first + stop
        return joined(parts)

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
        before = epochs_at(self._old, self._consumed)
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
        return self._find(2**62)[1] + (later and later * self.samples_per_epoch)

    def unread(self, samples: int) -> Unread:
        window, first = self._find(samples - 1)
        if window == self._num_windows:
            later = _unread_of(self._cutter, samples - first)
            return later._replace(epoch=self._unread.epoch + 1 + later.epoch)

        def ranges(number: int) -> Ranges:
            if number and self._recut:
                return self._unread.ranges(window + number)
            rows, consumed = self._window(window + number)[0], 0 if number else samples - first
            if hasattr(self._cutter, "remainder"):
                return self._cutter.remainder(rows, consumed)
            rest = slice(int(rows.row_offsets[consumed]), None)
            return rows.starts[rest], rows.stops[rest]

        return Unread(self._unread.epoch, self._num_windows - window, ranges)

    @cached_property
    def tokens_dropped(self) -> int:
        """Unread tokens of the epoch that are in none of the new rows."""
        shared = int(isinstance(self._cutter, StreamOrder))  # A range's first token is no target.
        if not self._recut:
            kept = (self._rows(window) for window in range(self._num_windows))
            return _size(self._all_unread, shared) - sum(_size(rows[:2], shared) for rows in kept)
        # Whole documents are planned as in any epoch, so only their first window loses any.
        return sum(
            _size(self._unread.ranges(window), shared) - _size(self._rows(window)[:2], shared)
            for window in range(self._num_windows if shared else 1)
        )

    @cached_property
    def _unread(self) -> Unread:
        return _unread_of(self._old, self._consumed)

    @cached_property
    def _all_unread(self) -> Ranges:
        starts, stops = zip(*map(self._unread.ranges, range(self._unread.num_windows)), strict=True)
        return merged(np.concatenate(starts), np.concatenate(stops), touching=True)

    @cached_property
    def _num_windows(self) -> int:
        if self._recut:
            return self._unread.num_windows
        return math.ceil(self._cutter.samples_per_epoch / _SIFTED_ROWS)

    def _find(self, sample: int) -> tuple[int, int]:
        return self._marks.find(sample, self._num_windows)

    def _window_size(self, window: int) -> int:
        return self._window(window)[0].num_rows

    def _rows(self, window: int) -> Rows:
        if self._recut:
            ranges = self._unread.ranges(window)
            rows = self._cutter.replan(*ranges, derive_key(self._key, "plan", window))
            return _within(rows, merged(*ranges, touching=True))
        samples = range(self._cutter.samples_per_epoch)[window * _SIFTED_ROWS :][:_SIFTED_ROWS]
        starts, stops, row_offsets, _, flags = self._cutter.pieces(samples)
        return _within(Rows(starts, stops, row_offsets, flags), self._all_unread)

    def _make_window(self, window: int) -> tuple[Rows, Keys]:
        rows = self._rows(window).shuffled(derive_key(self._key, "rows", window))
        return rows, subkeys(derive_key(self._key, "keys", window), np.arange(rows.num_rows))


class Shifted:
    """An order whose rows overlap, taken up after the passes that another like it has made."""

    rows_overlap = True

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
    if all(getattr(order, "rows_overlap", False) for order in (old, new)):
        return Shifted(new, epochs_at(old, consumed))
    return Continued(old, consumed, new, key)


def mark_of(order: RowOrder, samples: int) -> list[int]:
    inner = _inner(order)
    return inner.mark(samples) if hasattr(inner, "mark") else []


def restore(order: RowOrder, mark: Sequence[int]) -> None:
    if hasattr(inner := _inner(order), "restore"):
        inner.restore(mark)


def epochs_at(order: RowOrder, samples: int) -> float:
    if hasattr(inner := _inner(order), "epochs_at"):
        return inner.epochs_at(samples)
    return samples / order.samples_per_epoch


def _inner(order: RowOrder) -> Any:
    return getattr(order, "inner", order)


def _kind(order: RowOrder) -> type:
    return type(order._cutter if isinstance(order, Continued) else _inner(order))


def _unread_of(order: Any, consumed: int) -> Unread:
    if hasattr(order, "unread"):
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
