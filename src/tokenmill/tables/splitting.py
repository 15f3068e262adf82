"""Which rows go to which part of a split."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.keys import derive_key
from tokenmill.order.permutation import subkeys
from tokenmill.tables.display import counted


def split_rows(size: int, ratio: Any, shuffle: bool, seed: int) -> list[list[int]]:
    """The row numbers of each part: two for a ratio, or one for each of `{name: share}`."""
    require_whole(0, seed=seed)
    order: Ints = np.arange(size)
    if shuffle:
        order = np.argsort(subkeys(derive_key(seed, "table split"), order), kind="stable")
    edges = pairwise(accumulate(_part_sizes(ratio, size), initial=0))
    return [order[start:stop].tolist() for start, stop in edges]


def share_of(size: int, share: Any) -> int:
    """floor(share * size), as fractions, since 0.29 * 100 is 28.999... in floating point."""
    return math.floor(Fraction(float(share)).limit_denominator(10**9) * size)


def _part_sizes(ratio: Any, size: int) -> list[int]:
    named = isinstance(ratio, Mapping)
    shares: list[Any] = list(ratio.values()) if named else [ratio]
    valid = all(isinstance(share, Real) and 0 < float(share) < 1 for share in shares)
    if not valid or (named and not math.isclose(sum(shares), 1, rel_tol=1e-6)):
        raise ConfigError(
            f"ratio is {ratio!r}. Give a number between 0 and 1, or named shares that add up to "
            '1, such as {"train": 0.8, "dev": 0.1, "test": 0.1}.'
        )
    sizes = [share_of(size, share) for share in (shares[:-1] if named else shares)]
    sizes.append(size - sum(sizes))
    if 0 in sizes:
        part = repr(list(ratio)[sizes.index(0)]) if named else "that comes first"
        raise DataError(
            f"Of {counted(size, 'row')}, none would be in the part {part}. Raise its share, or "
            "add rows."
        )
    return sizes
