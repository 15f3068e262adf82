"""Makes room for special tokens between texts. It runs through `core.native`."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import Ints, Tokens
from tokenmill.core.native_compiler import routine


@routine
def spread(ids: Tokens, starts: Ints, stops: Ints, tokens: Tokens) -> int:
    """Fills each range of `tokens` with the next of `ids`."""
    taken = np.uint64(0)
    for number in range(len(starts)):
        start, size = np.uint64(starts[number]), np.uint64(stops[number] - starts[number])
        for step in range(size):
            tokens[start + step] = ids[taken + step]
        taken += size
    return 0
