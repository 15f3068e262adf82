"""Models over characters on one piece: normalize it, split it into words, and tokenize those.

A step that returns -1 leaves its piece to the reference.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, routine
from tokenmill.core.native_text import decode
from tokenmill.tokenizers.words import rules
from tokenmill.tokenizers.words.cache_kernels import lacks_room, with_cache
from tokenmill.tokenizers.words.characters import ModelTables, Options, Trie
from tokenmill.tokenizers.words.shared_kernels import U, fall_back, merge, slot_of
from tokenmill.tokenizers.words.tables import (
    DEFERRED,
    LIMIT,
    SPELLINGS,
    UNIGRAM,
    VOCABULARY,
    WORDLEVEL,
    WORDPIECE,
    Array,
    KernelCall,
    Scratch,
)

_LOW, _POINT, _MARKER = LIMIT - 1, (1 << 24) - 1, ord(rules.MARKER)


@inlined
def child(trie: Trie, node: Any, point: Any) -> Any:
    found = np.int64(trie.cells[U(node), 1]) + trie.codes[U(point)]
    return found if trie.cells[U(found), 0] == node else -1


@routine
def place_nodes(
    cells: Array, places: Array, parents: Array, codes: Array, nodes: Array, spare: int
) -> int:
    """Lays out edges that are sorted by parent and code. Gives the cells used, or -1 if too few.

    `spare` is above every code, and so many cells follow each base.
    """
    first, free, roomy, used = 0, 2, 2, 2
    while first < len(parents):
        stop = first + 1
        while stop < len(parents) and parents[stop] == parents[first]:
            stop += 1
        while cells[free, 0] >= 0:
            free += 1
        begin = max(free if stop == first + 1 else roomy, codes[first])
        base, edge = begin - codes[first], first
        while edge < stop:
            if base + 2 * spare >= len(cells):
                return -1
            taken = cells[base + codes[edge], 0] >= 0 or base + codes[edge] < 2
            base, edge = (base + 1, first) if taken else (base, edge + 1)
        if base + codes[first] - begin > 64:  # Too crowded there to be worth searching again.
            roomy = max(roomy, (begin + base + codes[first]) // 2)
        cells[places[parents[first]], 1] = base
        for edge in range(first, stop):
            places[nodes[edge]] = base + codes[edge]
            cells[base + codes[edge], 0] = places[parents[first]]
        first, used = stop, max(used, base + spare)
    return used


@routine
def fill_trie(edges: Array, points: Array, offsets: Array, roots: Array, nodes: Array) -> int:
    count = 2
    for number in range(len(nodes)):
        node = roots[number]
        for at in range(offsets[number], offsets[number + 1]):
            key = node << 21 | points[at]
            slot = slot_of(edges, key)
            if edges[slot] < 0:
                edges[slot] = key << 21 | count & _LOW
                count += 1
            node = edges[slot] & _LOW
        nodes[number] = node
    return count


@inlined
def _token(model: ModelTables, chars: Array, start: int, stop: int) -> int:
    node = np.int64(VOCABULARY)
    for at in range(start, stop):
        node = child(model.trie, node, chars[at])
        if node < 0:
            return -1
    return model.trie.ids[node]


@inlined
def _wordpiece(
    model: ModelTables,
    options: Options,
    chars: Array,
    start: int,
    stop: int,
    ids: Array,
    count: int,
) -> int:
    first, root = count, np.int64(VOCABULARY)
    if stop - start <= options.longest_word:
        while start < stop:
            node, longest, end = root, root, start
            for at in range(start, stop):
                node = child(model.trie, node, chars[U(at)])
                if node < 0:
                    break
                if model.trie.scores[U(node), 1] > -np.inf:
                    longest, end = node, at + 1
            if end == start:
                break
            ids[count] = model.trie.ids[longest]
            start, count, root = end, count + 1, options.continuation  # type: ignore
    if start == stop:
        return count
    ids[first] = options.unknown
    return first + 1 if options.unknown >= 0 else -1


@inlined
def _unigram(
    model: ModelTables,
    options: Options,
    work: Scratch,
    start: int,
    stop: int,
    ids: Array,
    count: int,
) -> int:
    """Viterbi, with the reference's order of additions and its choice among equal scores."""
    chars, best, sizes, tokens = work.chars, work.best, work.links, work.tokens
    for at in range(start, stop + 1):
        best[U(at)] = -np.inf
    best[start] = 0.0
    for begin in range(start, stop):
        node, so_far = child(model.trie, VOCABULARY, chars[U(begin)]), best[U(begin)]
        known, at = node >= 0 and model.trie.scores[U(node), 1] > -np.inf, begin + 1
        while node >= 0:  # Choices, not branches: the CPU cannot guess them.
            score, end = model.trie.scores[U(node), 1] + so_far, U(at)
            keep = np.int64(score > best[end]) - 1
            best[end] = max(best[end], score)
            sizes[end] = sizes[end] & keep | (at - begin) & ~keep
            tokens[end] = tokens[end] & keep | node & ~keep
            if at == stop:
                break
            node, at = child(model.trie, node, chars[end]), at + 1
        if not known:
            if options.unknown < 0:
                return -1
            score, end = options.unknown_score + so_far, U(begin + 1)
            if score > best[end]:
                best[end], sizes[end], tokens[end] = score, 1, -1
    at, size, token = stop, sizes[stop], tokens[stop]
    while at > start:  # Turns the path around: each token is noted where it begins.
        at -= size
        token = model.trie.ids[token] if token >= 0 else options.unknown
        size, sizes[at] = sizes[at], size
        token, tokens[at] = tokens[at], token
    while at < stop:
        token, end_at = tokens[at], at + sizes[at]
        if token == options.unknown:
            while end_at < stop and tokens[end_at] == options.unknown:
                end_at += sizes[end_at]
            token = _token(model, chars, at, end_at)
        if token < 0 and options.falls_back:
            for each in range(at, end_at):
                count = fall_back(model.byte_ids, chars[each], ids, count)
                if count < 0:
                    return -1
        else:
            ids[count] = token if token >= 0 else options.unknown
            count += 1
        at = end_at
    return count


@inlined
def _bpe(
    model: ModelTables,
    options: Options,
    work: Scratch,
    start: int,
    stop: int,
    ids: Array,
    count: int,
) -> int:
    first, after_unknown = count, False
    for at in range(start, stop):
        node = child(model.trie, options.continuation if at > start else 0, work.chars[at])
        for number in range(len(model.suffix) if at == stop - 1 else 0):
            node = child(model.trie, node, model.suffix[number]) if node >= 0 else -1
        token = model.trie.ids[node] if node >= 0 else -1
        if token >= 0:
            ids[count] = token
            count += 1
        elif options.falls_back:
            count = fall_back(model.byte_ids, work.chars[at], ids, count)
        elif options.unknown < 0:
            return -1
        elif not (after_unknown and options.fuses_unknowns):
            ids[count] = options.unknown
            count += 1
        if count < 0:
            return -1
        after_unknown = token < 0
    return merge(model.merges, work, ids, first, count)


@inlined
def _word(
    model: ModelTables,
    options: Options,
    work: Scratch,
    start: int,
    stop: int,
    ids: Array,
    count: int,
) -> int:
    if options.kind == WORDPIECE:
        return _wordpiece(model, options, work.chars, start, stop, ids, count)
    if options.kind == UNIGRAM:
        return _unigram(model, options, work, start, stop, ids, count)
    if options.kind == WORDLEVEL or options.whole_words:
        token = _token(model, work.chars, start, stop)
        if token >= 0 or options.kind == WORDLEVEL:
            ids[count] = token if token >= 0 else options.unknown
            return count + 1 if max(token, options.unknown) >= 0 else -1
    return _bpe(model, options, work, start, stop, ids, count)


@inlined
def _normalize(model: ModelTables, data: Array, at: int, stop: int, chars: Array) -> int:
    """Writes the piece's normal form from `chars[1]` on, as far as it fits, and gives its end."""
    end, spelled, narrow = 1, False, True
    while at < stop:
        point, at = decode(data, at)
        entry = model.characters[U(point)]
        if entry & rules.DOUBTFUL or (entry & rules.AFTER_NARROW and narrow):
            return -1
        narrow = point < 0x800
        if model.starts_spelling[U(point)]:
            node, ahead = child(model.trie, np.int64(SPELLINGS), point), at
            while node >= 0 and model.trie.ids[node] < 0 and ahead < stop:
                point, ahead = decode(data, ahead)
                node = child(model.trie, node, point)
            if node >= 0 and model.trie.ids[node] >= 0:
                return -1
        for place in range(entry >> 16, (entry >> 16) + (entry >> 8 & 255)):
            if end < len(chars):
                chars[U(end)] = model.forms[U(place)]
                spelled |= model.starts_spelling[U(chars[U(end)] & _POINT)] != 0
            end += 1
    for begin in range(1, end if spelled and end <= len(chars) else 0):
        node = np.int64(SPELLINGS)
        for ahead in range(begin, end):
            node = child(model.trie, node, chars[ahead] & _POINT)
            if node < 0:
                break
            if model.trie.ids[node] >= 0:
                return -1
    return end


@inlined
def _words(
    model: ModelTables, options: Options, work: Scratch, end: int, ids: Array, count: int
) -> int:
    """Splits a normal form into words, and tokenizes those."""
    chars, at = work.chars, np.int64(1)
    if options.strips and not options.drops_spaces and (chars[1] | chars[end - 1]) >> 24:
        return -1
    while at < end:
        kind, start = chars[at] >> 24 if options.drops_spaces else 0, at
        if kind == rules.SPACE:
            at += 1
            continue
        stop, after_space = start, False
        while at < end and (not options.drops_spaces or chars[U(at)] >> 24 == kind):
            point = chars[U(at)] & _POINT
            if not (after_space and point == 32 and options.collapses):
                chars[U(stop)] = _MARKER if point == 32 and options.marks_spaces else point
                stop += 1
            at, after_space = at + 1, point == 32
            if kind & rules.ALONE:
                break
        if options.prefix == rules.ALWAYS or (options.prefix and chars[start] != _MARKER):
            start -= 1
            chars[start] = _MARKER
        while start < stop:
            split = start + 1 if options.splits_at_marker else stop
            while split < stop and chars[U(split)] != _MARKER:
                split += 1
            count = _word(model, options, work, start, split, ids, count)
            if count < 0:
                return -1
            start = split
    return count


@routine
def _piece(tables: Any, work: Scratch, call: KernelCall, start: Any, stop: Any, count: Any) -> Any:
    model, options = tables
    length = _normalize(model, call.data, start, stop, work.chars)
    if length < 0:
        return DEFERRED
    need = lacks_room(work, call, length, count + 5 * length)  # Four bytes and a marker each.
    if need:
        return need
    return _words(model, options, work, length, call.ids, count)


encode = with_cache(_piece)
