"""Kernels that search the pieces' suffix arrays, for ids and for text."""

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, prefetch, routine
from tokenmill.retrieval.layout import (
    BUCKETS,
    ENDS,
    FIRST,
    IS_WHOLE,
    LEAST,
    SHIFT,
    SIZE,
    SKIPPED,
    STARTS,
    STOP,
    SUFFIXES,
    TOKENS,
    WHOLE_END,
    Lattice,
)

U = np.uint64
S: Any = np.int64
_TOGETHER = 32
_ENDED = -(2**63)  # Sorts before every id.


@routine
def locate(tokens: Any, words: Any, pieces: Any, query: Any, ranks: Any) -> int:
    """Counts the suffixes that begin with `query`. A piece's are ranks `ranks[p, 0]` to `[p, 2]`.

    The pieces' searches take a step in turn, so that they wait for memory together. A row of
    `ranks` has the limits of the search for either edge, then the suffix under comparison.
    """
    total = 0
    for first in range(0, len(pieces), _TOGETHER):
        group = range(first, min(first + _TOGETHER, len(pieces)))
        for p in group:
            ranks[p, 0], ranks[p, 1] = _bucket(words, pieces, p, query[0])
            ranks[p, 2], ranks[p, 3] = ranks[p, 0], ranks[p, 1]
        for low in (0, 2):
            active = True
            while active:
                active = False
                for p in group:
                    prefetch(words, pieces[p, SUFFIXES] + (ranks[p, low] + ranks[p, low + 1]) // 2)
                for p in group:
                    if ranks[p, low] < ranks[p, low + 1]:
                        active = True
                        middle = (ranks[p, low] + ranks[p, low + 1]) // 2
                        ranks[p, 4] = at = _suffix(words, pieces, p, middle)
                        prefetch(tokens, pieces[p, TOKENS] + at)
                        prefetch(words, pieces[p, ENDS] + (at >> 5))
                for p in group:
                    if ranks[p, low] < ranks[p, low + 1]:
                        middle = (ranks[p, low] + ranks[p, low + 1]) // 2
                        order = _compare(tokens, words, pieces, p, ranks[p, 4], query)
                        if order > 0:
                            ranks[p, 3] = middle
                        else:
                            ranks[p, 2] = max(ranks[p, 2], middle + 1)
                        if low == 0 and order >= 0:
                            ranks[p, 1] = middle
                        elif low == 0:
                            ranks[p, 0] = middle + 1
        for p in group:
            total += ranks[p, 2] - ranks[p, 0]
    return total


@routine
def match(
    tokens: Any, words: Any, pieces: Any, lattice: Lattice, stack: Any, found: Any, enough: int
) -> int:
    """Counts the token sequences that spell a text, and may stop at `enough`.

    As many as fit go to `found`.
    """
    count = 0
    for p in range(len(pieces)):
        for node in range(len(lattice.heads)):
            if node == 0 or lattice.heads[node, 0] < lattice.heads[node, 1]:
                count = _walk(tokens, words, pieces, p, lattice, node, stack, found, count, enough)
                if count >= enough:
                    return count
    return count


@routine
def _walk(
    tokens: Any,
    words: Any,
    pieces: Any,
    p: int,
    lattice: Lattice,
    root: int,
    stack: Any,
    found: Any,
    count: int,
    enough: int,
) -> int:
    """Follows all paths from `root` that the piece has. A row of `stack`: ranks, then edges."""
    edges, depth = lattice.edges, 0
    stack[0, 0], stack[0, 1] = 0, pieces[p, SIZE]
    stack[0, 2], stack[0, 3] = lattice.firsts[root], lattice.firsts[root + 1]
    while depth >= 0 and count < enough:
        low, high, edge, last = stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3]
        if depth and low < high:  # Of many edges, few follow in the corpus.
            edge = _first_edge(edges, edge, last, _key(tokens, words, pieces, p, low, depth))
        if low >= high or edge >= last:
            depth -= 1
            continue
        token, target = edges[edge, 0], edges[edge, 1]
        if depth == 0:
            low, high = _bucket(words, pieces, p, token)
        if depth or pieces[p, SHIFT]:
            low = _first_rank(tokens, words, pieces, p, low, high, depth, token)
            high = _first_rank(tokens, words, pieces, p, low, high, depth, token + 1)
        stack[depth, 2] = edge + 1
        if depth:
            stack[depth, 0] = high
        if low < high and target > 0:
            depth += 1
            stack[depth, 0], stack[depth, 1] = low, high
            stack[depth, 2], stack[depth, 3] = lattice.firsts[target], lattice.firsts[target + 1]
        elif root == 0 and count >= len(found):
            count += high - low
        else:
            for rank in range(low, high):
                prefetch(tokens, pieces[p, TOKENS] + _suffix(words, pieces, p, rank + 16))
                at = _suffix(words, pieces, p, rank)
                fits = root == 0 or _follows_head(tokens, words, pieces, p, at, lattice, root)
                if count < len(found):
                    found[count, FIRST], found[count, STOP] = at - (root > 0), at + depth + 1
                    found[count, SKIPPED] = -root if root else edges[stack[0, 2] - 1, 2]
                    found[count, IS_WHOLE] = target == WHOLE_END
                count += fits
                if count >= enough:
                    break
    return count


@inlined
def _follows_head(
    tokens: Any, words: Any, pieces: Any, p: int, at: int, lattice: Lattice, node: int
) -> bool:
    before = max(at - 1, 0)
    token = min(U(tokens[U(pieces[p, TOKENS] + before)]), U(len(lattice.ending_ranks) - 1))
    rank = lattice.ending_ranks[token]
    fits = (at > 0) & (lattice.heads[node, 0] <= rank) & (rank < lattice.heads[node, 1])
    return fits & (not _is_last(words, pieces, p, before))


@inlined
def _first_edge(edges: Any, low: int, high: int, token: int) -> int:
    while low < high:
        middle = (low + high) // 2
        if edges[U(middle), 0] < token:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _first_rank(
    tokens: Any, words: Any, pieces: Any, p: int, low: int, high: int, depth: int, token: int
) -> int:
    if low < high and _key(tokens, words, pieces, p, low, depth) >= token:
        return low
    while low < high:
        middle = (low + high) // 2
        if _key(tokens, words, pieces, p, middle, depth) < token:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _key(tokens: Any, words: Any, pieces: Any, p: int, rank: int, depth: int) -> int:
    at = _suffix(words, pieces, p, rank) + depth
    if depth and (at >= pieces[p, SIZE] or _is_last(words, pieces, p, at - 1)):
        return _ENDED
    return S(tokens[U(pieces[p, TOKENS] + at)])


@inlined
def _compare(tokens: Any, words: Any, pieces: Any, p: int, at: int, query: Any) -> int:
    """The sign of the suffix at `at`, cut to the query's length, less the query."""
    for step in range(len(query)):
        if step and (at + step >= pieces[p, SIZE] or _is_last(words, pieces, p, at + step - 1)):
            return -1
        token = S(tokens[U(pieces[p, TOKENS] + at + step)])
        if token != query[step]:
            return 1 if token > query[step] else -1
    return 0


# What the file says is kept within the piece, so that a damaged one cannot crash the process.


@inlined
def _suffix(words: Any, pieces: Any, p: int, rank: int) -> int:
    last = pieces[p, SIZE] - 1
    return min(S(words[U(pieces[p, SUFFIXES] + min(rank, last))]), last)


@inlined
def _bucket(words: Any, pieces: Any, p: int, token: int) -> tuple[int, int]:
    bucket = (token - pieces[p, LEAST]) >> pieces[p, SHIFT]
    if not 0 <= bucket < pieces[p, BUCKETS]:
        return 0, 0
    high = min(S(words[U(pieces[p, STARTS] + bucket + 1)]), pieces[p, SIZE])
    return min(S(words[U(pieces[p, STARTS] + bucket)]), high), high


@inlined
def _is_last(words: Any, pieces: Any, p: int, at: int) -> bool:
    return S(words[U(pieces[p, ENDS] + (at >> 5))]) >> (at & 31) & 1 == 1
