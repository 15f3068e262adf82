"""Plans the rows that will be asked for next, since many cost little more than one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.order.pieces import Pieces

_LEAST_SAMPLES = 128


class _RowsAhead(NamedTuple):
    """Runs of `length` consecutive samples, which start `stride` apart from `first` on."""

    first: int
    length: int
    stride: int
    rows: Pieces

    def row_of(self, samples: range) -> int | None:
        run, within = divmod(samples.start - self.first, self.stride)
        row = run * self.length + within
        if run >= 0 and within + len(samples) <= self.length and row < len(self.rows.keys):
            return row
        return None


class LookAhead:
    """A rank asks for a few samples of each step. Those of the other ranks are not planned."""

    def __init__(self, most_samples: int) -> None:
        self._most = most_samples
        self._planned: _RowsAhead | None = None
        self._last_start = self._last_gap = 0  # Threads may garble these, which only costs time.

    def rows(self, samples: range, plan: Callable[[Ints], Pieces]) -> tuple[Pieces, int]:
        """Rows made by `plan`, and the place among them where those of `samples` begin."""
        planned = self._planned  # Read once: another thread may replace it.
        gap, self._last_start = samples.start - self._last_start, samples.start
        regular, self._last_gap = gap == self._last_gap, gap
        if planned is not None and (row := planned.row_of(samples)) is not None:
            return planned.rows, row
        # It grows with use, so that thousands of rarely drawn sources stay small.
        before = len(planned.rows.keys) if planned else 0
        count = min(max(8 * before, _LEAST_SAMPLES), self._most)
        length, runs = max(len(samples), 1), 1
        if regular and gap > 2 * length:
            runs = max(count // length, 1)
        elif gap <= max(2 * length, self._most // 16):
            length = max(length, count)
        stride = gap if runs > 1 else length
        starts = samples.start + stride * np.arange(runs, dtype=np.int64)
        rows = plan((starts[:, None] + np.arange(length)).ravel())
        self._planned = _RowsAhead(samples.start, length, stride, rows)
        return rows, 0
