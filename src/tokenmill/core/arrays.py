"""Names for the array types that packages hand to each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]  # Offsets, counts and indices, always 64 bits.
Tokens = NDArray[np.integer[Any]]  # Token ids, in the width they are stored in.
Bytes = NDArray[np.uint8]


def offsets_of(lengths: NDArray[Any]) -> Ints:
    """Where each of `lengths` starts when laid end to end, then the total: one entry more."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges_of(firsts: Ints, counts: Ints) -> Ints:
    """`counts[i]` consecutive numbers from each `firsts[i]`, end to end."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + (firsts - offsets[:-1]).repeat(counts)
