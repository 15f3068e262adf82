"""Megatron's split strings, such as `949,50,1`."""

from __future__ import annotations

import re
from itertools import accumulate, pairwise

from tokenmill.core.errors import ConfigError

SPLIT_NAMES = ("train", "validation", "test")


def split_ranges(spec: str, count: int) -> list[range | None]:
    """Which of `count` items the train, validation and test splits own; None for weight 0."""
    words = re.split(r"[\s,/:;]+", str(spec).strip(" ,[]()"))
    if len(words) > 3 or not all(re.fullmatch(r"\d{1,30}(\.\d*)?|\.\d+", word) for word in words):
        raise ConfigError(
            f"The split {spec!r} is not one to three weights. Write it like 949,50,1 "
            "(train, validation, test)."
        )
    weights = [float(word) for word in words] + [0.0] * (3 - len(words))
    total = weights[0] + weights[1] + weights[2]  # Not `sum`, which rounds otherwise from 3.12 on.
    if total == 0:
        raise ConfigError(f"Every weight of the split {spec!r} is 0. Write it like 949,50,1.")
    shares = accumulate((weight / total for weight in weights), initial=0.0)
    edges = pairwise(round(share * count) for share in shares)
    return [range(*edge) if weight else None for edge, weight in zip(edges, weights, strict=True)]
