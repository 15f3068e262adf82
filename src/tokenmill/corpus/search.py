"""The kernel that finds the document of a token in an index."""

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.native_compiler import load_word, routine


@routine
def search(boundaries: Bytes, starts: Bytes, places: Ints, found: Ints) -> int:
    """Raise `found`, which begins as zeros, to the last document that starts by each place.

    The index's two arrays come as bytes, since they are unaligned. All searches take a step in
    turn, so that they wait for memory together.
    """
    last, sequences = len(boundaries) // 8 - 2, np.uint64(len(starts) // 8)
    step = 1
    while 2 * step <= last:
        step *= 2
    while step and last > 0:
        for i in range(len(places)):
            further = min(found[i] + step, last)
            sequence = load_word(boundaries, 8 * further)
            start = np.int64(
                load_word(starts, 8 * np.int64(min(sequence, sequences - np.uint64(1))))
            )
            found[i] += (further - found[i]) * ((sequence < sequences) & (start <= places[i]))
        step //= 2
    return 0
