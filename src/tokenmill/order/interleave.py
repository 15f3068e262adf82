"""Which source gives each sample of a mixture."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal


def whole_weights(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the proportions of the weights' decimal forms."""
    ratios = [Decimal(str(weight)).as_integer_ratio() for weight in weights]
    scale = math.lcm(*(denominator for _, denominator in ratios))
    whole = [numerator * scale // denominator for numerator, denominator in ratios]
    divisor = math.gcd(*whole) or 1
    return [weight // divisor for weight in whole]


class Interleave:
    """A Huffman tree of the sources, in which each node deals its samples to its two children.

    After n samples a node's left child has its exact share, rounded. So any position is found
    without a table, in exact integers. A node's error is at most a half and shrinks with the
    weights on the way down, which in this tree keeps each source's below 2.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._num_sources = len(weights)
        self._weights = list(weights)  # Of the sources, then of the inner nodes.
        self._children: dict[int, tuple[int, int]] = {}
        heap = sorted((weight, source) for source, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            (first, left), (second, right) = heapq.heappop(heap), heapq.heappop(heap)
            self._children[len(self._weights)] = left, right
            heapq.heappush(heap, (first + second, len(self._weights)))
            self._weights.append(first + second)
        self._root = heap[0][1]

    def counts(self, samples: int) -> list[int]:
        """Each source's part of the first `samples`."""
        counts = [0] * len(self._weights)
        counts[self._root] = samples
        for node, (left, right) in reversed(self._children.items()):
            total = self._weights[node]
            counts[left] = (2 * counts[node] * self._weights[left] + total) // (2 * total)
            counts[right] = counts[node] - counts[left]
        return counts[: self._num_sources]

    def deal(
        self, first: int, positions: Sequence[int]
    ) -> Iterator[tuple[int, int, Sequence[int]]]:
        """Deal the samples from `first` on: a source, its first sample, its `positions`."""
        pending = [(self._root, first, positions)]
        while pending:
            node, first, positions = pending.pop()
            if not positions:
                continue
            if node < self._num_sources:
                yield node, first, positions
                continue
            left, right = self._children[node]
            gain, cost = 2 * self._weights[left], 2 * self._weights[node]
            before, credit = divmod(first * gain + self._weights[node], cost)
            lefts, rights = [], []
            for position in positions:
                credit += gain
                if credit >= cost:
                    credit -= cost
                    lefts.append(position)
                else:
                    rights.append(position)
            pending += (right, first - before, rights), (left, before, lefts)

    def until(self, limits: Sequence[int]) -> int:
        """The number of samples after which the first source has given its limit."""
        needs = list(limits)
        for node, (left, right) in self._children.items():
            total = self._weights[node]
            by_left = -((1 - 2 * needs[left]) * total // (2 * self._weights[left]))
            by_right = (2 * needs[right] - 1) * total // (2 * self._weights[right]) + 1
            needs.append(min(by_left, by_right))
        return needs[self._root]
