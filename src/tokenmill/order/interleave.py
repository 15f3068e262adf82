"""Which source gives each sample of a mixture."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints

# Of int64, or of Python's integers where those would overflow.
Wholes = NDArray[Any]


def wholes(values: Sequence[int] | Wholes) -> Wholes:
    """An array whose sum cannot overflow."""
    if isinstance(values, np.ndarray):
        return values
    return np.array(values, np.int64 if sum(map(abs, values)) < 2**62 else object)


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

    A mixture with `epochs` needs a new tree each time a source ends. So the tree is built and
    walked in rounds of nodes that do not depend on each other, with array operations.
    """

    def __init__(self, weights: Sequence[int] | Wholes) -> None:
        given = wholes(weights)
        self._num_sources = made = len(given)
        nodes = np.flatnonzero(given)
        # Of the sources, then of the inner nodes.
        self._weights = np.concatenate([given, np.zeros(len(nodes) - 1, given.dtype)])
        self._rounds: list[tuple[slice, Wholes, Wholes]] = []  # New nodes, and their children.
        while len(nodes) > 1:
            nodes = nodes[self._weights[nodes].argsort(kind="stable")]
            ordered = self._weights[nodes]
            # Huffman's method pairs all of these before it comes to the first node that it makes.
            pairs = int(ordered.searchsorted(ordered[0] + ordered[1], side="right")) // 2
            lefts, rights = nodes[0 : 2 * pairs : 2], nodes[1 : 2 * pairs : 2]
            new = slice(made, made + pairs)
            self._weights[new] = self._weights[lefts] + self._weights[rights]
            self._rounds.append((new, lefts, rights))
            nodes = np.concatenate([nodes[2 * pairs :], np.arange(new.start, new.stop)])
            made += pairs
        self._root = int(nodes[0])
        self._lists: tuple[list[int], list[tuple[int, int]]] | None = None

    def counts(self, samples: int) -> list[int]:
        """Each source's part of the first `samples`."""
        weights = self._weights_for(samples)
        counts = np.zeros_like(weights)
        counts[self._root] = samples
        for nodes, lefts, rights in reversed(self._rounds):
            total = weights[nodes]
            to_left = (2 * counts[nodes] * weights[lefts] + total) // (2 * total)
            counts[lefts], counts[rights] = to_left, counts[nodes] - to_left
        return counts[: self._num_sources].tolist()

    def deal(
        self, first: int, positions: Sequence[int]
    ) -> Iterator[tuple[int, int, Sequence[int]]]:
        """Deal the samples from `first` on: a source, its first sample, its `positions`."""
        weights, children = self._as_lists()
        pending = [(self._root, first, positions)]
        while pending:
            node, first, positions = pending.pop()
            if not positions:
                continue
            if node < self._num_sources:
                yield node, first, positions
                continue
            left, right = children[node - self._num_sources]
            gain, cost = 2 * weights[left], 2 * weights[node]
            before, credit = divmod(first * gain + weights[node], cost)
            lefts, rights = [], []
            for position in positions:
                credit += gain
                if credit >= cost:
                    credit -= cost
                    lefts.append(position)
                else:
                    rights.append(position)
            pending += (right, first - before, rights), (left, before, lefts)

    def positions_of(self, source: int, samples: Ints) -> Ints:
        """Undoes `deal`: where the source's own `samples` come."""
        weights, children = self._as_lists()
        node, needs = source, samples + 1
        for parent, (left, right) in enumerate(children, self._num_sources):  # Children first.
            if node in (left, right):
                total = weights[parent]
                if int(needs.max(initial=1)) * total >= 2**61:
                    needs = needs.astype(object)
                if node == left:
                    needs = -((1 - 2 * needs) * total // (2 * weights[left]))
                else:
                    needs = (2 * needs - 1) * total // (2 * weights[right]) + 1
                node = parent
        return needs.astype(np.int64) - 1

    def until(self, limits: Sequence[int] | Wholes) -> int:
        """The number of samples after which the first source has given its limit."""
        given = wholes(limits)
        weights = self._weights_for(int(abs(given).sum()))
        needs = np.zeros_like(weights)
        needs[: self._num_sources] = given
        for nodes, lefts, rights in self._rounds:
            total = weights[nodes]
            by_left = -((1 - 2 * needs[lefts]) * total // (2 * weights[lefts]))
            by_right = (2 * needs[rights] - 1) * total // (2 * weights[rights]) + 1
            needs[nodes] = np.minimum(by_left, by_right)
        return int(needs[self._root])

    def _weights_for(self, samples: int) -> Wholes:
        """The weights, in a type that holds their products with `samples`."""
        if (samples + 1) * int(self._weights[self._root]) < 2**61:
            return self._weights
        return self._weights.astype(object)

    def _as_lists(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Each node's weight, and each inner node's children. Lists are quicker to index."""
        if self._lists is None:
            children: list[tuple[int, int]] = []
            for _, lefts, rights in self._rounds:
                children += zip(lefts.tolist(), rights.tolist(), strict=True)
            self._lists = self._weights.tolist(), children
        return self._lists
