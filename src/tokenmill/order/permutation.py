"""Random permutations that are computed on demand, with no table.

This is NumPy, not numba: callers ask for thousands of indices at once, which costs less per batch
than a kernel call would, and a loader's start is spared numba's import.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints

Keys = NDArray[np.uint64]

_ROUNDS = 8
_MIN_BITS = 4  # A narrower network reaches some permutations far more often than others.
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.
# Arrays, made once: on the few indices of a rarely drawn source, converting a scalar costs more
# than the operation that takes it.
_ROUND_KEYS = [np.array((turn + 1) * _GOLDEN % 2**64, np.uint64) for turn in range(_ROUNDS)]
_SHIFTS = [np.array(shift, np.uint64) for shift in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def subkeys(key: int | Keys, counters: Ints) -> Keys:
    """An independent key for each of `counters`, such as epochs or windows."""
    return _mix(_mix(counters.astype(np.uint64) + np.uint64(_GOLDEN)) ^ np.asarray(key, np.uint64))


def permute(indices: Ints, size: int, keys: Keys) -> Ints:
    """Where `indices[i]` goes in the permutation of `range(size)` that `keys[i]` chooses."""
    # The walk below would never end for an index outside the range.
    assert ((indices >= 0) & (indices < size)).all()
    if size == 1:
        return indices.copy()
    bits = max(_MIN_BITS, (size - 1).bit_length())
    values = _feistel(indices.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= size)
    while len(outside):  # Follow each value's cycle until it is back inside the range.
        values[outside] = _feistel(values[outside], bits, keys[outside])
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: Keys, bits: int, keys: Keys) -> Keys:
    """A keyed bijection on numbers of `bits` bits."""
    high_bits, low_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for round_key in _ROUND_KEYS:
        noise = _mix((low + round_key) ^ keys)
        # Added, not xored: xor would only ever give even permutations.
        noise += high
        noise &= np.uint64((1 << high_bits) - 1)
        high, low, high_bits, low_bits = low, noise, low_bits, high_bits
    return (high << np.uint64(low_bits)) | low


def _mix(values: Keys) -> Keys:
    """SplitMix64's finalizer, in place: every bit of a result depends on every bit given."""
    values ^= values >> _SHIFTS[0]
    values *= _FACTORS[0]
    values ^= values >> _SHIFTS[1]
    values *= _FACTORS[1]
    values ^= values >> _SHIFTS[2]
    return values
