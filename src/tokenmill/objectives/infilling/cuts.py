"""Kernels that fit drawn documents into rows, cutting at the ends of sentences where they can."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.jit import kernel
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, SENTENCE_END

Floats = NDArray[np.float64]

ENDS_DOCUMENT, ENDS_WITHOUT_LOSS = 1, 2  # A piece's flags: an eos follows it; that has no loss.


class Drawn(NamedTuple):
    """Documents, row after row. Places count in the corpus's stream."""

    starts: Ints
    stops: Ints
    end_flags: Ints
    begins: Ints  # Where the piece starts, before it moves.
    moves: Ints  # Which way it looks for the start of a sentence: -1, 1, or 0 to stay.
    rooms: Ints  # Tokens left in the row for ENC, the text and eos.


@kernel
def cut_rows(
    drawn: Drawn,
    row_offsets: Ints,
    kinds: Bytes,
    shifts: Ints,
    limits: Ints,
    places: Floats,
    seq_length: int,
) -> tuple[Ints, Ints, Ints]:
    """Start, stop and flags of what each document gives its row, which may be nothing.

    Token t of document d has the kind `kinds[t + shifts[d]]`. A row with more than its limit of
    tokens after the first ENC is shortened, at its place from 0 to 1.
    """
    starts = np.empty(len(shifts), np.int64)
    stops = np.empty(len(shifts), np.int64)
    flags = np.empty(len(shifts), np.int64)
    row = np.empty(seq_length, np.uint8)
    for r in range(len(limits)):
        size = -1
        for d in range(row_offsets[r], row_offsets[r + 1]):
            start, move, room = drawn.begins[d], drawn.moves[d], drawn.rooms[d]
            for _ in range(seq_length // 2 if move else 0):
                if start == drawn.starts[d]:
                    if move < 0:
                        break
                elif kinds[start - 1 + shifts[d]] == SENTENCE_END:
                    break
                start += move
            stop, flags[d] = drawn.stops[d], drawn.end_flags[d]
            if stop - start + 2 > room:
                stop, flags[d] = start + room - 1, 0
                while stop > start and kinds[stop - 1 + shifts[d]] != SENTENCE_END:
                    stop -= 1
                if stop - start + 1 < room // 2:
                    stop = start + room - 1
            elif kinds[stop - 1 + shifts[d]] == EOS:
                flags[d] = 0
            starts[d], stops[d] = start, stop
            size += (stop > start) + stop - start + (flags[d] != 0)
        if size <= limits[r]:
            continue

        at = 0
        for d in range(row_offsets[r], row_offsets[r + 1]):
            if at:
                row[at] = ENC
                at += 1
            for token in range(starts[d], stops[d]):
                row[at] = kinds[token + shifts[d]]
                at += 1
            if flags[d]:
                row[at] = EOS
                at += 1
        low, high = _short_range(row, int(places[r] * (size - limits[r])), limits[r])
        at = 0
        for d in range(row_offsets[r], row_offsets[r + 1]):
            shift, end = starts[d] - at, at + stops[d] - starts[d]
            starts[d], stops[d] = max(at, low) + shift, min(end, high) + shift
            at = end + (flags[d] != 0) + 1
            if end >= high:
                flags[d] = 0
    return starts, stops, flags


@kernel
def _short_range(row: Bytes, low: int, limit: int) -> tuple[int, int]:
    while low > 0 and (row[low] == EOS or (row[low - 1] != SENTENCE_END and row[low - 1] != EOS)):
        low -= 1
    high = low + limit
    while high > low and row[high - 1] != SENTENCE_END and row[high - 1] != EOS:
        high -= 1
    return low, high if high - low >= limit // 2 else low + limit
