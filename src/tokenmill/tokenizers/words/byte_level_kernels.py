"""Byte-level BPE on one piece: run each split's automaton, then merge the bytes of each word."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, load_acquire, routine, store_release
from tokenmill.core.native_text import decode
from tokenmill.tokenizers.words.byte_level import ByteTables, Splits
from tokenmill.tokenizers.words.cache_kernels import lacks_room, with_cache
from tokenmill.tokenizers.words.shared_kernels import ODD, U, find_spelling, merge
from tokenmill.tokenizers.words.tables import (
    BOUNDARY,
    DEAD,
    DEFERRED,
    DROPPED,
    END,
    INSIDE,
    LIMIT,
    START,
    Array,
    KernelCall,
    Scratch,
    Spellings,
)

_WIDE = 0xE0  # The least first byte of a character of three bytes.


@inlined
def _part_end(marks: Array, start: Any) -> Any:
    stop = start + 1
    while not marks[U(stop)]:
        stop += 1
    return stop


@inlined
def _match_end(table: Array, first: Any, work: Scratch, start: Any, stop: Any) -> Any:
    """Of the match at `start`, or `start` itself. The automaton begins at the row `first`.

    Where an earlier attempt was in the same state, it found no more, so time stays linear.
    """
    classes, trail, state, end = work.classes, work.links, np.int64(START), start
    for at in range(start, stop):
        if trail[U(at)] == state:
            return end
        trail[U(at)] = state
        entry = table[U(first + state), U(classes[U(at)])]
        state, end = entry >> 1, at if entry & 1 else end
        if state == DEAD:
            return end
    return stop if table[U(first + state), END] & 1 else end


@inlined
def _split(splits: Splits, work: Scratch, data: Array, begin: Any, size: Any) -> None:
    """Marks the first byte of each word."""
    classes, marks, at = work.classes, work.marks, 0
    while at < size:
        point, following = decode(data, begin + at)
        for later in range(4):
            classes[U(at + later)], marks[U(at + later)] = INSIDE, 0
        classes[U(at)], at = splits.classes[U(point)], following - begin
    marks[0] = marks[U(size)] = BOUNDARY
    for step in range(len(splits.steps)):
        first = splits.steps[step, 0]
        of_match, of_gap = splits.steps[step, 1], splits.steps[step, 2]
        for at in range(size if step == splits.first_on_bytes else 0):
            classes[U(at)] = splits.byte_classes[U(data[U(begin + at)])]
        for at in range(size):
            work.links[U(at)] = DEAD
        stop = 0
        while stop < size:
            at, stop = stop, _part_end(marks, stop)
            in_gap = False
            while at < stop and marks[U(at)] != DROPPED:
                end = _match_end(splits.automata, first, work, at, stop)
                if end > at or not in_gap:
                    marks[U(at)] = of_match if end > at else of_gap
                at, in_gap = max(end, at + 1), end == at


@inlined
def _wide_join(last_but_one: Any, last: Any, first: Any, second: Any) -> Any:
    """The place in `joins` for two bytes on either side. 256 stands for one beyond the token."""
    key = ((np.int64(last_but_one) << 9 | last) << 9 | first) << 9 | second
    return U(key) * ODD >> U(48) | U(1 << 16)


@inlined
def _may_join(joins: Array, data: Array, at: Any) -> Any:
    """Whether a merge could reach across `at`. Two bytes say too little between wide characters."""
    last, first = np.int64(data[U(at - 1)]), data[U(at)]
    found = joins[U(last << 8 | first)]
    if first < _WIDE or not found:
        return found
    earlier, second = data[U(max(at - 2, 0))], data[U(at + 1)]
    return (
        joins[_wide_join(earlier, last, first, second)]
        | joins[_wide_join(earlier, last, first, 256)]
        | joins[_wide_join(256, last, first, second)]
        | joins[_wide_join(256, last, first, 256)]
    )


@inlined
def _merged(
    model: ByteTables, work: Scratch, call: KernelCall, start: Any, stop: Any, count: Any
) -> Any:
    """Writes the ids of bytes that join nothing around them. -1 if the vocabulary lacks one."""
    data, ids, first, point, known = call.data, call.ids, count, 0, U(0)
    if stop - start == 3 and data[U(start)] & 0xF0 == _WIDE:
        point = decode(data, start)[0]
        known = load_acquire(model.by_character, point)
    if known:
        for place in range(3):
            token = np.int64(known >> U(21 * place)) & LIMIT - 1
            ids[U(count)] = token - 1
            count += token > 0
        return count
    for at in range(start, stop):
        if model.byte_ids[U(data[U(at)])] < 0:
            return -1
        ids[U(count)] = model.byte_ids[U(data[U(at)])]
        count += 1
    count = merge(model.merges, work, ids, first, count)
    if point:
        for place in range(count - first):
            known |= U(np.int64(ids[U(first + place)]) + 1 << 21 * place)
        store_release(model.by_character, point, known)
    return count


@routine
def _piece(tables: Any, work: Scratch, call: KernelCall, begin: Any, end: Any, count: Any) -> Any:
    splits: Splits = tables[0]
    model: ByteTables = tables[1]
    data, ids, size, stop = call.data, call.ids, end - begin, 0
    need = lacks_room(work, call, size + 4, count + size)
    if need:
        return need
    _split(splits, work, data, begin, size)
    while stop < size:
        start, stop = stop, _part_end(work.marks, stop)
        if work.marks[U(start)] == DROPPED:
            continue
        if len(model.word_ids):
            token = find_spelling(model.words, data, begin + start, begin + stop)
            if token >= 0:
                ids[U(count)] = model.word_ids[U(token)]
                count += 1
                continue
        first = begin + start
        for at in range(first + 1, begin + stop + 1):
            if at == begin + stop or not _may_join(model.joins, data, at):
                count, first = _merged(model, work, call, first, at, count), at
                if count < 0:
                    return DEFERRED
    return count


encode = with_cache(_piece)


@routine
def find_merges(tokens: Spellings, data: Array, stops: Array, found: Array, joins: Array) -> int:
    """The left, right and merged token of each merge, or zero if one is no token.

    `data` has the halves with one byte after each, and is overwritten.
    """
    start = 0
    for number in range(found.shape[1]):
        middle, stop = stops[2 * number], stops[2 * number + 1]
        left = find_spelling(tokens, data, start, middle)
        right = find_spelling(tokens, data, middle + 1, stop)
        if start == middle or middle + 1 == stop:
            return 0
        last, first = np.int64(data[middle - 1]), data[middle + 1]
        joins[last << 8 | first] = 1
        if first >= _WIDE:
            earlier = data[middle - 2] if middle - start > 1 else 256
            second = data[middle + 2] if stop - middle > 2 else 256
            joins[_wide_join(earlier, last, first, second)] = 1
        for at in range(middle, stop - 1):
            data[at] = data[at + 1]
        merged = find_spelling(tokens, data, start, stop - 1)
        if min(left, right, merged) < 0:
            return 0
        found[0, number], found[1, number], found[2, number], start = left, right, merged, stop + 1
    return 1


@routine
def last_merges(tokens: Spellings, bounds: Array, offers: Array, out: Array) -> int:
    """For each token of a rank file, the size of the left one of the two that make it, or 0."""
    data, none = tokens.data, np.int64(1) << 62
    for token in range(len(out)):
        start = tokens.starts[token]
        parts = tokens.stops[token] - start
        for at in range(parts + 1):
            bounds[at] = start + at
        stale, stop = 0, parts - 1  # The offers to look up anew.
        while parts > 2:
            for at in range(stale, min(stop, parts - 1)):
                found = find_spelling(tokens, data, bounds[at], bounds[at + 2])
                offers[at] = found if found >= 0 else none
            best = 0
            for at in range(parts - 1):
                best = at if offers[at] < offers[best] else best
            if offers[best] == none:
                break
            for at in range(best + 1, parts):
                bounds[at], offers[at - 1] = bounds[at + 1], offers[at]
            parts, stale, stop = parts - 1, max(best - 1, 0), best + 1
        out[token] = bounds[1] - start if parts == 2 else 0
    return 0
