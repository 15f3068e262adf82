"""The kernel of `order.permutation`: a Feistel network with cycle walking."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.native_compiler import inlined, routine

Words = NDArray[np.uint64]

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.
_ONE = np.uint64(1)


@routine
def walk(values: Words, keys: Words, size: int, bits: int) -> int:
    """Permute `values` in place. Returns 1, and changes nothing, if one is not below `size`."""
    limit = np.uint64(size)
    for i in range(len(values)):
        if values[i] >= limit:  # Its walk might never end.
            return 1
    for i in range(len(values)):  # Without a branch, so that it runs on vectors.
        values[i] = _network(values[i], keys[i], bits)
    for i in range(len(values)):
        while values[i] >= limit:  # Follow the value's cycle until it is back inside the range.
            values[i] = _network(values[i], keys[i], bits)
    return 0


@routine
def walk_back(values: Words, keys: Words, size: int, bits: int) -> int:
    """Undoes `walk`."""
    limit = np.uint64(size)
    for i in range(len(values)):
        if values[i] >= limit:
            return 1
    for i in range(len(values)):
        values[i] = _network_backwards(values[i], keys[i], bits)
    for i in range(len(values)):
        while values[i] >= limit:
            values[i] = _network_backwards(values[i], keys[i], bits)
    return 0


@inlined
def _network_backwards(value: np.uint64, key: np.uint64, bits: int) -> np.uint64:
    # After an even number of rounds the halves have their first widths again.
    high_bits, low_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    high, low = value >> low_bits, value & ((_ONE << low_bits) - _ONE)
    for turn in range(_ROUNDS, 0, -1):
        high_bits, low_bits = low_bits, high_bits
        noise = _mix((high + np.uint64(turn) * _GOLDEN) ^ key)
        high, low = (low - noise) & ((_ONE << high_bits) - _ONE), high
    return (high << low_bits) | low


@inlined
def _network(value: np.uint64, key: np.uint64, bits: int) -> np.uint64:
    """A keyed bijection on numbers of `bits` bits."""
    high_bits, low_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    high, low = value >> low_bits, value & ((_ONE << low_bits) - _ONE)
    for turn in range(1, _ROUNDS + 1):
        noise = _mix((low + np.uint64(turn) * _GOLDEN) ^ key)
        # Added, not xored: xor would only ever give even permutations.
        high, low = low, (high + noise) & ((_ONE << high_bits) - _ONE)
        high_bits, low_bits = low_bits, high_bits
    return (high << low_bits) | low


@inlined
def _mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finalizer."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)
