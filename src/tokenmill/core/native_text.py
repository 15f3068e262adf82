"""UTF-8 for the kernels of `core.native`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, load_word, routine, trailing_zeros

Array = Any  # numba types them when it compiles.
U = np.uint64
HIGH_BITS = U(0x8080808080808080)


@inlined
def decode(data: Array, at: Any) -> tuple[Any, Any]:
    """The code point at `at`, and where the next begins."""
    word = np.int64(load_word(data, at))
    if not word & 0x80:
        return word & 0x7F, at + 1
    if not word & 0x20:
        return (word & 0x1F) << 6 | word >> 8 & 0x3F, at + 2
    if not word & 0x10:
        return (word & 0x0F) << 12 | word >> 2 & 0xFC0 | word >> 16 & 0x3F, at + 3
    high = (word & 0x07) << 18 | word << 4 & 0x3F000
    return high | word >> 10 & 0xFC0 | word >> 24 & 0x3F, at + 4


@routine
def survey(
    data: Array, starts: Array, stops: Array, known: Array, seen: Array, new: Array, holders: Array
) -> int:
    count = 0
    for place in range(len(seen)):
        seen[place] = 0
    for text in range(len(starts)):
        at, stop = starts[text], stops[text]
        while at < stop:
            if not (load_word(data, at) | load_word(data, at + 8)) & HIGH_BITS:
                at += 16
                continue
            if not load_word(data, at) & HIGH_BITS:
                at += 8
            at += trailing_zeros(load_word(data, at) & HIGH_BITS) >> 3
            while at < stop and data[U(at)] >= 0x80:
                point, at = decode(data, at)
                if not known[U(point)]:
                    holders[text] = 1
                    if not seen[point >> 3] >> (point & 7) & 1:
                        seen[point >> 3] |= 1 << (point & 7)
                        new[count] = point
                        count += 1
    return count
