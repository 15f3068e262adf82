"""Megatron's blend: each next sample comes from the corpus that is furthest behind its weight."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints
from tokenmill.core.jit import kernel

Floats = NDArray[np.float64]

_SURPLUS = 0.005  # Megatron's margin for a corpus that the blend draws more than its target.


def normalized(weights: Sequence[float] | Floats) -> Floats:
    values = np.array(weights, np.float64)
    return values / values.sum()


def blend_targets(weights: Floats, num_samples: int) -> tuple[int, list[int]]:
    """The length of a weighted blend, and the samples that each corpus is built for."""
    targets = [math.ceil(num_samples * weight) for weight in weights.tolist()]
    return sum(targets), [math.ceil(target * (1 + _SURPLUS)) for target in targets]


@kernel
def blend(weights: Floats, limits: Ints, size: int) -> tuple[NDArray[np.int32], Ints, Ints]:
    """Each sample's corpus and its item there, and how many items each corpus gives in all.

    A corpus that reaches its limit leaves the contest.
    """
    if len(limits) != len(weights) or limits.sum() < size:
        raise ValueError("the limits must cover the blend")
    corpora, items = np.empty(size, np.int32), np.empty(size, np.int64)
    counts = np.zeros(len(weights), np.int64)
    for step in range(size):
        best, furthest = 0, -np.inf
        for corpus in range(len(weights)):
            behind = weights[corpus] * max(step, 1) - counts[corpus]
            if behind > furthest and counts[corpus] < limits[corpus]:
                best, furthest = corpus, behind
        corpora[step], items[step] = best, counts[best]
        counts[best] += 1
    return corpora, items, counts
