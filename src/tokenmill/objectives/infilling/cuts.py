"""Kernels that fit drawn documents into rows, cutting at the ends of sentences where they can."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.jit import kernel, leaf_kernel, prefetch
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, SENTENCE_END, UNSEEN, WORD

Floats = NDArray[np.float64]

ENDS_DOCUMENT, ENDS_WITHOUT_LOSS = 1, 2  # A piece's flags: an eos follows it; that has no loss.
_ROWS_AHEAD = 4


class Drawn(NamedTuple):
    """Documents, row after row. Places count in the corpus's stream."""

    starts: Ints
    stops: Ints
    end_flags: Ints
    begins: Ints  # Where the piece starts, before it moves.
    moves: Ints  # Which way it looks for the start of a sentence: -1, 1, or 0 to stay.
    rooms: Ints  # Tokens left in the row for ENC, the text and eos.


class TokenKinds(NamedTuple):
    """The kinds of a text's tokens, looked up only where they are needed."""

    tokens: Tokens
    by_id: Bytes
    missed: Bytes  # Gets a 1 for each id that was needed and is UNSEEN.


@kernel
def cut_rows(
    drawn: Drawn,
    row_offsets: Ints,
    kinds: TokenKinds,
    shifts: Ints,
    limits: Ints,
    places: Floats,
    seq_length: int,
) -> tuple[Ints, Ints, Ints]:
    """Start, stop and flags of what each document gives its row, which may be nothing.

    Token t of document d is `kinds.tokens[t + shifts[d]]`. A row with more than its limit of
    tokens after the first ENC is shortened, at its place from 0 to 1.
    """
    starts = np.empty(len(shifts), np.int64)
    stops = np.empty(len(shifts), np.int64)
    flags = np.empty(len(shifts), np.int64)
    row = np.empty(seq_length, np.uint8)
    for r in range(len(limits)):
        if r + _ROWS_AHEAD < len(limits):  # Rows lie far apart, and each would wait for memory.
            for d in range(row_offsets[r + _ROWS_AHEAD], row_offsets[r + _ROWS_AHEAD + 1]):
                prefetch(kinds.tokens, drawn.begins[d] + shifts[d])
                prefetch(kinds.tokens, drawn.begins[d] + shifts[d] + drawn.rooms[d] - 2)
        size = -1
        for d in range(row_offsets[r], row_offsets[r + 1]):
            start, move, room = drawn.begins[d], drawn.moves[d], drawn.rooms[d]
            for _ in range(seq_length // 2 if move else 0):
                if start == drawn.starts[d]:
                    if move < 0:
                        break
                elif _kind(kinds, start - 1 + shifts[d]) == SENTENCE_END:
                    break
                start += move
            stop, flags[d] = drawn.stops[d], drawn.end_flags[d]
            if stop - start + 2 > room:
                stop, flags[d] = start + room - 1, 0
                while stop > start and _kind(kinds, stop - 1 + shifts[d]) != SENTENCE_END:
                    stop -= 1
                if stop - start + 1 < room // 2:
                    stop = start + room - 1
            elif _kind(kinds, stop - 1 + shifts[d]) == EOS:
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
                row[at] = _kind(kinds, token + shifts[d])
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


@leaf_kernel
def _kind(kinds: TokenKinds, place: int) -> int:
    token = kinds.tokens[place]
    if not 0 <= token < len(kinds.by_id):  # The builder refuses it, if it comes into a row.
        return WORD
    kind = kinds.by_id[token]
    if kind == UNSEEN:
        kinds.missed[token] = 1
    return kind


@kernel
def _short_range(row: Bytes, low: int, limit: int) -> tuple[int, int]:
    while low > 0 and (row[low] == EOS or (row[low - 1] != SENTENCE_END and row[low - 1] != EOS)):
        low -= 1
    high = low + limit
    while high > low and row[high - 1] != SENTENCE_END and row[high - 1] != EOS:
        high -= 1
    return low, high if high - low >= limit // 2 else low + limit
