"""One source's samples through a run, under each objective that it was read with."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.keys import derive_key
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.changes import label
from tokenmill.loader.state import Cursor
from tokenmill.order.continued import (
    Continued,
    Shifted,
    continued,
    epochs_at,
    mark_of,
    restore,
    window_of,
)
from tokenmill.order.inverse import Holders, samples_holding
from tokenmill.order.pieces import OrderWindow, Pieces, RowOrder
from tokenmill.order.streams import StreamsOrder
from tokenmill.order.windows import Ranges

Settings = dict[str, Any]


class SourceOrders:
    """One order for each period: the samples under one objective and seed. Made on first use."""

    def __init__(
        self,
        cursor: Cursor,
        corpus: Corpus | None,
        copy: int,
        history: Sequence[tuple[int, Settings]],
        make_order: Callable[[Settings, Corpus, int], RowOrder],
    ) -> None:
        """`history` has the source's first sample in each phase; `copy` counts earlier twins."""
        self.cursor, self.given = cursor, corpus
        self._copy, self._make_order = copy, make_order
        self._periods: list[tuple[int, Settings]] = []
        for first, settings in history:
            if self._periods and self._periods[-1][0] == first:
                self._periods.pop()
            if not self._periods or self._periods[-1][1] != settings:
                self._periods.append((first, settings))
        self._firsts = [first for first, _ in self._periods]
        self._orders: dict[int, RowOrder] = {}  # By period, so threads may add the same one.
        self._saved_marks = {first: mark for first, *mark in cursor.marks}

    @property
    def corpus(self) -> Corpus:
        if self.given is None:
            raise ConfigError(
                f"This step reads the corpus {label(self.cursor)}, which is no longer in the "
                "mixture. Add it to data with a weight of 0."
            )
        return self.given

    @property
    def order(self) -> RowOrder:
        return self._order(len(self._periods) - 1)

    def pieces(self, samples: range) -> Pieces:
        period = bisect_right(self._firsts, samples.start) - 1
        first = self._firsts[period]
        return self._order(period).pieces(range(samples.start - first, samples.stop - first))

    def samples_holding(self, samples: range, ranges: Ranges) -> Holders:
        found = []
        for period, (first, stop) in enumerate(pairwise([*self._firsts, samples.stop])):
            if own := range(max(samples.start - first, 0), min(stop, samples.stop) - first):
                found.append(samples_holding(self._order(period), ranges, own).shifted(first))
        return Holders.joined(found)

    def window(self, sample: int, end: float) -> OrderWindow | None:
        """The window of `sample`, unless the source ends at `end` before it."""
        if sample >= end:
            return None
        period = bisect_right(self._firsts, sample) - 1
        window = window_of(self._order(period), sample - self._firsts[period])
        return window.shifted(self._firsts[period]) if window else None

    def limit(self, epochs: int) -> int:
        """The sample at which the source has had `epochs`."""
        if isinstance(order := self.order, Continued | Shifted):
            return self._firsts[-1] + order.samples_in(epochs)
        return epochs * int(order.samples_per_epoch)

    def marks(self, samples: int) -> list[list[int]]:
        period = bisect_right(self._firsts, samples - 1) - 1
        if period not in self._orders and (self.given is None or samples == self.cursor.samples):
            return self.cursor.marks
        if period < 0:
            return []
        first = self._firsts[period]
        mark = mark_of(self._order(period), samples - first)
        earlier = [each for each in self.cursor.marks if each[0] < first]
        return [*earlier, [first, *mark]] if mark else earlier

    def passes(self, samples: int) -> float:
        period = bisect_right(self._firsts, samples - 1) - 1
        return epochs_at(self._order(period), samples - self._firsts[period]) if samples else 0.0

    def tokens_dropped(self) -> int:
        orders = map(self._order, range(1, len(self._periods)))
        return sum(order.tokens_dropped for order in orders if isinstance(order, Continued))

    def _order(self, period: int) -> RowOrder:
        while (made := len(self._orders)) <= period:
            self._orders.setdefault(made, self._new_order(made))
        return self._orders[period]

    def _new_order(self, period: int) -> RowOrder:
        first, settings = self._periods[period]
        seed = settings["seed"]
        if period or self._copy:
            seed = derive_key("source", seed, self._copy, first)
        order = self._make_order(settings, self.corpus, seed)
        if period:
            old = self._orders[period - 1]
            if any(isinstance(each, StreamsOrder) for each in (old, order)):
                raise ConfigError(
                    "Rows that continue the last step's cannot take a new objective, length "
                    "or seed. Go back to the saved values, or start again without the state."
                )
            order = continued(old, first - self._firsts[period - 1], order, seed)
        restore(order, self._saved_marks.get(first, []))
        return order
