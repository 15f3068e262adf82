"""Length buckets that fill as examples stream by."""

from __future__ import annotations

import bisect
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Item(NamedTuple):
    source: int
    number: int  # Of its record in the source.
    key: int
    example: Mapping[str, Any]


class Buckets:
    """An item joins the first bucket whose bound is at least its key. A full one is `ready`."""

    def __init__(
        self,
        bounds: Sequence[int],
        limits: Sequence[int],
        flush_every: int | None,
        adjust_every: int | None,
    ) -> None:
        self.bounds, self._limits = list(bounds), limits
        self._flush_every, self._adjust_every = flush_every, adjust_every
        self.accepted = 0
        self.histogram: Counter[int] = Counter()  # Of the keys, if the bounds are adjusted.
        self.ready: deque[list[Item]] = deque()
        self._held: list[list[Item]] = [[] for _ in bounds]

    def waiting(self) -> list[Item]:
        return [item for bucket in self._held for item in bucket]

    def accept(self, item: Item) -> None:
        """Take an item that was just read."""
        self.place(item)
        self.accepted += 1
        if self._flush_every and self.accepted % self._flush_every == 0:
            self.flush()
        if self._adjust_every:
            self.histogram[item.key] += 1
            if self.accepted % self._adjust_every == 0:
                self._adjust()

    def place(self, item: Item) -> None:
        bucket = bisect.bisect_left(self.bounds, item.key)
        self._held[bucket].append(item)
        if len(self._held[bucket]) == self._limits[bucket]:
            self.ready.append(self._held[bucket])
            self._held[bucket] = []

    def flush(self) -> None:
        self.ready.extend(filter(None, self._held))
        self._held = [[] for _ in self.bounds]

    def _adjust(self) -> None:
        self.bounds = fitted_bounds(self.histogram, len(self.bounds), self.bounds[-1])
        waiting, self._held = self.waiting(), [[] for _ in self.bounds]
        for item in waiting:
            self.place(item)


def fitted_bounds(histogram: Mapping[int, int], count: int, last: int) -> list[int]:
    """The `count` bounds, ending in `last`, with the least sum of bound minus key."""
    keys = sorted({*histogram, last})
    if len(keys) <= count:  # Spare buckets stay empty. Later ones usually have the safer limits.
        return keys[:1] * (count - len(keys)) + keys
    bounds = np.array(keys, np.float64)
    up_to = np.cumsum([histogram.get(key, 0) for key in keys])
    # sizes[i]: the least padded size of the keys up to keys[i], which is the latest bound.
    sizes, choices = bounds * up_to, []
    for _ in range(count - 1):
        better, before = np.full(len(keys), np.inf), [0] * len(keys)
        for end in range(1, len(keys)):
            options = sizes[:end] + bounds[end] * (up_to[end] - up_to[:end])
            before[end] = int(options.argmin())
            better[end] = options[before[end]]
        sizes = better
        choices.append(before)
    chosen = [len(keys) - 1]
    for before in reversed(choices):
        chosen.append(before[chosen[-1]])
    return [keys[place] for place in reversed(chosen)]
