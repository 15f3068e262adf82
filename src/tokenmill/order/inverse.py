"""An order run backwards: from ranges of a corpus's tokens to the samples that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from tokenmill.core.arrays import Ints, ranges_of
from tokenmill.order.pieces import Pieces, RowOrder
from tokenmill.order.windows import Ranges, Rows

_REPLAYED_AT_ONCE = 4096


class Holders(NamedTuple):
    """Pairs, in any order and with repeats: a range by its number, and what holds some of it."""

    ranges: Ints
    numbers: Ints  # Of rows, samples or steps.

    @classmethod
    def joined(cls, parts: Iterable[Holders]) -> Holders:
        none = np.empty(0, np.int64)
        return cls(*map(np.concatenate, zip((none, none), *parts, strict=True)))

    def within(self, numbers: range) -> Holders:
        kept = (self.numbers >= numbers.start) & (self.numbers < numbers.stop)
        return Holders(self.ranges[kept], self.numbers[kept])

    def shifted(self, by: int) -> Holders:
        return Holders(self.ranges, self.numbers + by)

    def mapped(self, function: Callable[[Ints], Ints]) -> Holders:
        return Holders(self.ranges, function(self.numbers))


@runtime_checkable
class Invertible(Protocol):
    """An order that finds a token's samples without going through the others."""

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders: ...


def samples_holding(order: RowOrder, ranges: Ranges, samples: range) -> Holders:
    """Those of `samples` that hold tokens of the ranges, none of which is empty."""
    if not (samples and len(ranges[0])):
        return Holders.joined([])
    if isinstance(order, Invertible):
        return order.samples_holding(ranges, samples)
    return replayed(order.pieces, ranges, samples)


def replayed(pieces: Callable[[range], Pieces], ranges: Ranges, samples: range) -> Holders:
    return Holders.joined(
        rows_holding(pieces(part), ranges).shifted(part.start) for part in parts_of(samples)
    )


def parts_of(samples: range) -> Iterable[range]:
    for first in samples[::_REPLAYED_AT_ONCE]:
        yield range(first, min(first + _REPLAYED_AT_ONCE, samples.stop))


def rows_holding(rows: Rows | Pieces, ranges: Ranges) -> Holders:
    order = np.argsort(ranges[0], kind="stable")
    starts, stops = ranges[0][order], ranges[1][order]
    firsts = np.searchsorted(np.maximum.accumulate(stops), rows.starts, side="right")
    counts = np.maximum(np.searchsorted(starts, rows.stops) - firsts, 0)
    pieces, near = np.arange(len(counts)).repeat(counts), ranges_of(firsts, counts)
    met = np.minimum(stops[near], rows.stops[pieces]) > rows.starts[pieces]
    return Holders(order[near[met]], np.searchsorted(rows.row_offsets, pieces[met], "right") - 1)


def stream_rows(ranges: Ranges, seq_length: int, num_rows: int) -> Holders:
    """Where row r is tokens `r * seq_length` to `(r + 1) * seq_length`, both included."""
    firsts = np.maximum(ranges[0] - 1, 0) // seq_length
    counts = np.maximum(np.minimum((ranges[1] - 1) // seq_length + 1, num_rows) - firsts, 0)
    return Holders(np.arange(len(counts)).repeat(counts), ranges_of(firsts, counts))
