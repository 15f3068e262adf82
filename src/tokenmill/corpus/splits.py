"""Split strings, such as `949,50,1`, by Megatron's rule and by GLM's."""

from __future__ import annotations

import re
from fractions import Fraction
from itertools import accumulate, pairwise

from tokenmill.core.errors import ConfigError

SPLIT_NAMES = ("train", "validation", "test")


def _weights(spec: str) -> list[str]:
    words = re.split(r"[\s,/:;]+", str(spec).strip(" ,[]()"))
    if len(words) > 3 or not all(re.fullmatch(r"\d{1,30}(\.\d*)?|\.\d+", word) for word in words):
        raise ConfigError(
            f"The split {spec!r} is not one to three weights. Write it like 949,50,1 "
            "(train, validation, test)."
        )
    if not any(map(float, words)):
        raise ConfigError(f"Every weight of the split {spec!r} is 0. Write it like 949,50,1.")
    return words


def split_weights(spec: str) -> list[float]:
    return [*map(float, _weights(spec)), 0.0, 0.0][:3]


def split_ranges(spec: str, count: int) -> list[range | None]:
    """Which of `count` items the train, validation and test splits own; None for weight 0."""
    weights = split_weights(spec)
    total = weights[0] + weights[1] + weights[2]  # Not `sum`, which rounds otherwise from 3.12 on.
    shares = accumulate((weight / total for weight in weights), initial=0.0)
    edges = pairwise(round(share * count) for share in shares)
    return [range(*edge) if weight else None for edge, weight in zip(edges, weights, strict=True)]


def glm_split_ranges(spec: str, count: int) -> list[range | None]:
    """The same by GLM's rule: edges round down, and weights under 1 leave the rest to the next.

    The fractions are exact, so no item is lost or shared.
    """
    weights = [Fraction(word) for word in _weights(spec)]
    weights = [*weights, max(1 - sum(weights, Fraction()), Fraction()), Fraction()][:3]
    edges = pairwise(part * count // sum(weights) for part in [Fraction(), *accumulate(weights)])
    return [range(*edge) if weight else None for edge, weight in zip(edges, weights, strict=True)]
