"""Random permutations that are computed on demand, with no table."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints
from tokenmill.core.native import NativeKernel

Keys = NDArray[np.uint64]

_walk, _walk_back = (NativeKernel("tokenmill.order.feistel", n) for n in ("walk", "walk_back"))
_MIN_BITS = 4  # A narrower network reaches some permutations far more often than others.
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.
# Arrays, made once: on the few indices of a rarely drawn source, converting a scalar costs more
# than the operation that takes it.
_SHIFTS = [np.array(shift, np.uint64) for shift in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def subkeys(key: int | Keys, counters: Ints) -> Keys:
    """An independent key for each of `counters`, such as epochs or windows."""
    return _mix(_mix(counters.astype(np.uint64) + np.uint64(_GOLDEN)) ^ np.asarray(key, np.uint64))


def permute(indices: Ints, size: int, keys: Keys, *, back: bool = False) -> Ints:
    """Where `indices[i]` goes in the permutation of `range(size)` that `keys[i]` chooses; with
    `back`, where it comes from.
    """
    assert indices.shape == keys.shape == (len(indices),)
    values, bits = indices.astype(np.uint64), max(_MIN_BITS, (int(size) - 1).bit_length())
    outside = (_walk_back if back else _walk)(values, np.ascontiguousarray(keys), int(size), bits)
    assert not outside
    return values.view(np.int64)


def _mix(values: Keys) -> Keys:
    """SplitMix64's finalizer, in place: every bit of a result depends on every bit given."""
    values ^= values >> _SHIFTS[0]
    values *= _FACTORS[0]
    values ^= values >> _SHIFTS[1]
    values *= _FACTORS[1]
    values ^= values >> _SHIFTS[2]
    return values
