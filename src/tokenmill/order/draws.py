"""Random numbers inside kernels. A generator is an array of one uint64, at first its key."""

import numpy as np

from tokenmill.core.jit import kernel
from tokenmill.order.permutation import Keys


@kernel
def uniform(state: Keys) -> float:
    """SplitMix64's next number, in [0, 1)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    value = state[0]
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((value ^ value >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@kernel
def below(state: Keys, size: int) -> int:
    return int(uniform(state) * size)
