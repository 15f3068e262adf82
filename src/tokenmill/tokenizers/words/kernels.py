"""The hot loops. They are in one file because numba's cache notices changes only by file.

They allocate nothing and check no bounds: `encode` asks for more room before it needs it. A step
that returns -1 leaves its piece to the reference.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from tokenmill.core.jit import kernel
from tokenmill.tokenizers.words import rules

Array = Any  # numba types them when it compiles.

WORDPIECE, UNIGRAM, BPE, WORDLEVEL = range(4)
VOCABULARY, SPELLINGS = 0, 1  # The roots of the trie.
LIMIT = 1 << 21  # An entry of a hash table packs two keys and a value, each below this.
DONE, NEEDS_WORK, NEEDS_IDS, NEEDS_DEFERRED = range(4)
PADDING = 32  # Bytes after the text, for loads that reach beyond it.
QUEUE_ROWS = 32  # Pieces whose rows of the cache are fetched from memory together.
CACHE_ROWS = 1 << 19  # Each has 64 bytes: a piece and its length, its count of ids, and the ids.
_KEY_BYTES, _ROW_IDS = 23, 9
_LOW, _POINT, _MARKER = LIMIT - 1, (1 << 24) - 1, ord(rules.MARKER)
_U = np.uint64


class ModelTables(NamedTuple):
    characters: Array
    forms: Array
    starts_spelling: Array  # By code point.
    codes: Array  # By code point: from 1 for those in the trie, the commonest first.
    cells: Array  # A double-array trie. By node: its parent, and the base of its children's codes.
    scores: Array  # By node, in the last column; minus infinity where no token ends.
    node_ids: Array
    pairs: Array  # (id, id) to the merge's rank.
    merged: Array  # By rank.
    byte_ids: Array
    suffix: Array


class Options(NamedTuple):
    kind: int
    unknown: int
    unknown_score: float
    fuses_unknowns: bool
    falls_back: bool
    whole_words: bool
    continuation: int  # The node after the prefix of a word's later tokens.
    longest_word: int
    skip: int
    prefix: int
    drops_spaces: bool
    marks_spaces: bool
    splits_at_marker: bool
    collapses: bool
    strips: bool


class Scratch(NamedTuple):
    """Room for one piece. Only what is touched takes memory."""

    chars: Array
    best: Array
    links: Array
    tokens: Array
    heap: Array
    queue: Array


def _kernel(function: Any) -> Any:
    # Without numba's runtime, passing an array costs no atomic count of references.
    return kernel(function, _nrt=False)


_step = numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


@_step
def _slot(table: Array, key: int) -> int:
    """Where `key` is, or else belongs."""
    mask = len(table) - 1
    slot = np.int64(_U(key) * _U(0x9E3779B97F4A7C15) >> _U(36)) & mask
    while table[_U(slot)] >= 0 and table[_U(slot)] >> 21 != key:
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@_step
def _find(table: Array, first: Any, second: Any) -> int:
    entry = table[_U(_slot(table, first << 21 | second))]
    return entry & _LOW if entry >= 0 else -1


@_step
def _child(model: ModelTables, node: Any, point: Any) -> int:
    child = np.int64(model.cells[_U(node), 1]) + model.codes[_U(point)]
    return child if model.cells[_U(child), 0] == node else -1


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read_data = [number(0), number(3), number(1)]
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *to_read_data])

    return numba.void(address), generate


@_kernel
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


@_kernel
def fill_trie(edges: Array, points: Array, offsets: Array, roots: Array, nodes: Array) -> int:
    count = 2
    for number in range(len(nodes)):
        node = roots[number]
        for at in range(offsets[number], offsets[number + 1]):
            key = node << 21 | points[at]
            slot = _slot(edges, key)
            if edges[slot] < 0:
                edges[slot] = key << 21 | count & _LOW
                count += 1
            node = edges[slot] & _LOW
        nodes[number] = node
    return count


@_kernel
def fill_pairs(pairs: Array, left: Array, right: Array) -> None:
    for rank in range(len(left)):
        key = left[rank] << 21 | right[rank]
        pairs[_slot(pairs, key)] = key << 21 | rank


@_step
def _decode(data: Array, at: int) -> tuple[Any, int]:
    """The code point at `at`, and where the next begins."""
    lead = np.int64(data[_U(at)])
    if lead < 0x80:
        return lead, at + 1
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    point = lead & 0x7F >> size
    for more in range(1, size):
        point = point << 6 | np.int64(data[_U(at + more)]) & 0x3F
    return point, at + size


@_kernel
def mark_new(data: Array, loads: Array, characters: Array, seen: Array, new: Array) -> int:
    """Lists in `new` the code points that have no entry yet, and are not `seen`."""
    at = count = 0
    while at < len(data) - PADDING:
        if not loads[_U(at)] & _U(0x8080808080808080):
            at += 8
            continue
        at += np.int64(trailing_zeros(loads[_U(at)] & _U(0x8080808080808080))) >> 3  # type: ignore
        while data[_U(at)] >= 0x80:
            point, at = _decode(data, at)
            if not characters[point] and not seen[point]:
                seen[point], new[count] = 1, point
                count += 1
    return count


@_step
def _token(model: ModelTables, chars: Array, start: int, stop: int) -> int:
    node = np.int64(VOCABULARY)
    for at in range(start, stop):
        node = _child(model, node, chars[at])
        if node < 0:
            return -1
    return model.node_ids[node]


@_step
def _fall_back(model: ModelTables, point: int, ids: Array, count: int) -> int:
    size = 1 if point < 0x80 else 2 if point < 0x800 else 3 if point < 0x10000 else 4
    for number in range(size):
        byte = point >> 6 * (size - 1 - number)
        if size > 1:
            byte = 0x80 | byte & 0x3F if number else (0xF00 >> size) & 0xFF | byte
        if model.byte_ids[byte] < 0:
            return -1
        ids[count + number] = model.byte_ids[byte]
    return count + size


@_step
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
                node = _child(model, node, chars[_U(at)])
                if node < 0:
                    break
                if model.scores[_U(node), 1] > -np.inf:
                    longest, end = node, at + 1
            if end == start:
                break
            ids[count] = model.node_ids[longest]
            start, count, root = end, count + 1, options.continuation  # type: ignore
    if start == stop:
        return count
    ids[first] = options.unknown
    return first + 1 if options.unknown >= 0 else -1


@_step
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
        best[_U(at)] = -np.inf
    best[start] = 0.0
    for begin in range(start, stop):
        node, so_far = _child(model, VOCABULARY, chars[_U(begin)]), best[_U(begin)]
        known, at = node >= 0 and model.scores[_U(node), 1] > -np.inf, begin + 1
        while node >= 0:  # Choices, not branches: the CPU cannot guess them.
            score, end = model.scores[_U(node), 1] + so_far, _U(at)
            keep = np.int64(score > best[end]) - 1
            best[end] = max(best[end], score)
            sizes[end] = sizes[end] & keep | (at - begin) & ~keep
            tokens[end] = tokens[end] & keep | node & ~keep
            if at == stop:
                break
            node, at = _child(model, node, chars[end]), at + 1
        if not known:
            if options.unknown < 0:
                return -1
            score, end = options.unknown_score + so_far, _U(begin + 1)
            if score > best[end]:
                best[end], sizes[end], tokens[end] = score, 1, -1
    at, size, token = stop, sizes[stop], tokens[stop]
    while at > start:  # Turns the path around: each token is noted where it begins.
        at -= size
        token = model.node_ids[token] if token >= 0 else options.unknown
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
                count = _fall_back(model, chars[each], ids, count)
                if count < 0:
                    return -1
        else:
            ids[count] = token if token >= 0 else options.unknown
            count += 1
        at = end_at
    return count


@_step
def _offer(model: ModelTables, heap: Array, size: int, left: int, right: int, place: int) -> int:
    """Puts a pair's merge on the heap, if it has one."""
    rank = _find(model.pairs, np.int64(left), np.int64(right))
    if rank < 0:
        return size
    at, item = size, rank << 32 | place
    while at and heap[(at - 1) >> 1] > item:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = item
    return size + 1


@_step
def _merge(model: ModelTables, work: Scratch, ids: Array, first: int, count: int) -> int:
    """Merges `ids[first:count]` in place: the lowest rank first, and of those the leftmost."""
    after, before, heap = work.links, work.tokens, work.heap
    length, size, gone = count - first, np.int64(0), LIMIT
    for at in range(length):
        before[at], after[at] = at - 1, at + 1
        if at:
            size = _offer(model, heap, size, ids[first + at - 1], ids[first + at], at - 1)
    while size:
        rank, left = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        size -= 1
        at, item = 0, heap[size]
        while 2 * at + 1 < size:
            child = 2 * at + 1
            child += child + 1 < size and heap[child + 1] < heap[child]  # type: ignore
            if item <= heap[child]:
                break
            heap[at], at = heap[child], child
        heap[at] = item
        right = after[left]
        if ids[first + left] == gone or right == length:
            continue
        now = _find(model.pairs, np.int64(ids[first + left]), np.int64(ids[first + right]))
        if now < 0 or model.merged[now] != model.merged[rank]:
            continue
        token = ids[first + left] = model.merged[rank]
        ids[first + right], after[left] = gone, after[right]
        if before[left] >= 0:
            size = _offer(model, heap, size, ids[first + before[left]], token, before[left])
        if after[left] < length:
            before[after[left]] = left
            size = _offer(model, heap, size, token, ids[first + after[left]], left)
    count, at = first, 0
    while at < length:
        ids[count] = ids[first + at]
        count, at = count + 1, after[at]
    return count


@_step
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
        node = _child(model, options.continuation if at > start else 0, work.chars[at])
        for number in range(len(model.suffix) if at == stop - 1 else 0):
            node = _child(model, node, model.suffix[number]) if node >= 0 else -1
        token = model.node_ids[node] if node >= 0 else -1
        if token >= 0:
            ids[count] = token
            count += 1
        elif options.falls_back:
            count = _fall_back(model, work.chars[at], ids, count)
        elif options.unknown < 0:
            return -1
        elif not (after_unknown and options.fuses_unknowns):
            ids[count] = options.unknown
            count += 1
        if count < 0:
            return -1
        after_unknown = token < 0
    return _merge(model, work, ids, first, count)


@_step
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


@_step
def _normalize(model: ModelTables, data: Array, at: int, stop: int, chars: Array) -> int:
    """Writes the piece's normal form from `chars[1]` on, as far as it fits, and gives its end."""
    end, spelled, narrow = 1, False, True
    while at < stop:
        point, at = _decode(data, at)
        entry = model.characters[_U(point)]
        if entry & rules.DOUBTFUL or (entry & rules.AFTER_NARROW and narrow):
            return -1
        narrow = point < 0x800
        if model.starts_spelling[_U(point)]:
            node, ahead = _child(model, np.int64(SPELLINGS), point), at
            while node >= 0 and model.node_ids[node] < 0 and ahead < stop:
                point, ahead = _decode(data, ahead)
                node = _child(model, node, point)
            if node >= 0 and model.node_ids[node] >= 0:
                return -1
        for place in range(entry >> 16, (entry >> 16) + (entry >> 8 & 255)):
            if end < len(chars):
                chars[_U(end)] = model.forms[_U(place)]
                spelled |= model.starts_spelling[_U(chars[_U(end)] & _POINT)] != 0
            end += 1
    for begin in range(1, end if spelled and end <= len(chars) else 0):
        node = np.int64(SPELLINGS)
        for ahead in range(begin, end):
            node = _child(model, node, chars[ahead] & _POINT)
            if node < 0:
                break
            if model.node_ids[node] >= 0:
                return -1
    return end


@numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _piece(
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
        while at < end and (not options.drops_spaces or chars[_U(at)] >> 24 == kind):
            point = chars[_U(at)] & _POINT
            if not (after_space and point == 32 and options.collapses):
                chars[_U(stop)] = _MARKER if point == 32 and options.marks_spaces else point
                stop += 1
            at, after_space = at + 1, point == 32
            if kind & rules.ALONE:
                break
        if options.prefix == rules.ALWAYS or (options.prefix and chars[start] != _MARKER):
            start -= 1
            chars[start] = _MARKER
        while start < stop:
            split = start + 1 if options.splits_at_marker else stop
            while split < stop and chars[_U(split)] != _MARKER:
                split += 1
            count = _word(model, options, work, start, split, ids, count)
            if count < 0:
                return -1
            start = split
    return count


@_step
def _is_cut(characters: Array, data: Array, at: int) -> bool:
    left, right = data[_U(at - 1)], data[_U(at + 1)]
    if (left | right) < 0x80:
        flanks = characters[left] & characters[right] & rules.FLANK
        return flanks | characters[data[_U(at)]] & rules.SEPARATOR == rules.FLANK | rules.SEPARATOR
    before = at - 1
    while data[_U(before)] & 0xC0 == 0x80:
        before -= 1
    flanks = characters[_U(_decode(data, before)[0])] & characters[_U(_decode(data, at + 1)[0])]
    return characters[data[_U(at)]] & rules.SEPARATOR != 0 and flanks & rules.FLANK != 0


@_step
def _next_cut(characters: Array, data: Array, loads: Array, at: Any, stop: int) -> int:
    """The first at or after `at`, or else `stop`. Eight bytes at a time, up to a space or less."""
    while at < stop - 1:
        load = loads[_U(at)]
        low = (load - _U(0x2121212121212121)) & ~load & _U(0x8080808080808080)
        if not low:
            at += 8
            continue
        at += np.int64(trailing_zeros(low)) >> 3
        if at < stop - 1 and _is_cut(characters, data, at):
            return at
        at += 1
    return stop


@_step
def _leading(load: Any, size: Any) -> Any:
    """The first `size` of eight bytes."""
    bits = _U(4 * min(max(size, 0), 8))
    return load & ((_U(1) << bits << bits) - _U(1))


@_step
def _enqueue(
    model: ModelTables,
    options: Options,
    cache: Array,
    data: Array,
    loads: Array,
    at: int,
    stop: int,
    queue: Array,
) -> int:
    """Lists the next pieces of a text as (start, stop, row of the cache, three words of key)."""
    for turn in range(QUEUE_ROWS):
        while options.drops_spaces and at < stop - 1 and data[_U(at)] <= 32:
            after = model.characters[_decode(data, at + 1)[0]]
            if not (model.characters[data[_U(at)]] & rules.SEPARATOR and after & rules.FLANK):
                break
            at += 1
        end = _next_cut(model.characters, data, loads, at + 1, stop)
        size = end - at
        key0, key1 = _leading(loads[_U(at)], size), _leading(loads[_U(at + 8)], size - 8)
        key2 = _leading(loads[_U(at + 16)], size - 16) | _U(size) << _U(56)
        mixed = key0 * _U(0x9E3779B97F4A7C15) + key1 * _U(0xC2B2AE3D27D4EB4F) + key2
        row = ((mixed ^ mixed >> _U(32)) * _U(0x165667B19E3779F9) >> _U(40)) & _U(CACHE_ROWS - 1)
        _prefetch(cache.ctypes.data + row * _U(64))
        queue[turn, 0], queue[turn, 1], queue[turn, 2] = at, end, row
        queue[turn, 3], queue[turn, 4], queue[turn, 5] = key0, key1, key2
        at = end + options.skip
        if at >= stop:
            return turn + 1
    return QUEUE_ROWS


@_kernel
def encode(
    model: ModelTables,
    options: Options,
    work: Scratch,
    cache_keys: Array,
    cache_ids: Array,
    data: Array,
    loads: Array,
    offsets: Array,
    ids: Array,
    ends: Array,
    deferred: Array,
    progress: Array,
) -> int:
    """Tokenizes the UTF-8 texts at `offsets` of `data`. `loads[i]` is `data[i : i + 8]`.

    `ends` gets the count of ids after each text, and `deferred` a row (text, start, stop, count of
    ids before) for each piece that is left out. `progress` is (text, byte, ids, deferred rows, room
    needed): a call that returns a need goes on from there.
    """
    text, at, count, rows = progress[0], progress[1], progress[2], progress[3]
    need, room, queue, turn, queued = DONE, 0, work.queue, 0, 0
    while text < len(ends):
        stop = offsets[text + 1]
        if at >= stop:
            ends[text] = count
            text += 1
            continue
        if turn == queued:
            turn, queued = 0, _enqueue(model, options, cache_keys, data, loads, at, stop, queue)
        at, end, row = np.int64(queue[turn, 0]), np.int64(queue[turn, 1]), queue[turn, 2]
        key0, key1, key2, size = queue[turn, 3], queue[turn, 4], queue[turn, 5], end - at
        turn += 1
        if count + _ROW_IDS > len(ids):
            need, room = NEEDS_IDS, count + _ROW_IDS
            break
        if (
            cache_keys[row, 0] == key0
            and cache_keys[row, 1] == key1
            and cache_keys[row, 2] == key2
            and size <= _KEY_BYTES
        ):
            for number in range(_ROW_IDS):
                ids[_U(count + number)] = cache_ids[row, 7 + number]
            count += cache_ids[row, 6]
        else:
            length = _normalize(model, data, at, end, work.chars)
            if length >= len(work.chars):
                need, room = NEEDS_WORK, length + 1
                break
            if count + 5 * length + _ROW_IDS > len(ids):  # Four bytes and a marker for each.
                need, room = NEEDS_IDS, count + 5 * length + _ROW_IDS
                break
            total = _piece(model, options, work, length, ids, count) if length >= 0 else -1
            if total < 0:
                if rows == len(deferred):
                    need, room = NEEDS_DEFERRED, rows + 1
                    break
                deferred[rows, 0], deferred[rows, 1] = text, at
                deferred[rows, 2], deferred[rows, 3] = end, count
                rows, total = rows + 1, count
            elif size <= _KEY_BYTES and total - count <= _ROW_IDS:
                cache_keys[row, 0], cache_keys[row, 1], cache_keys[row, 2] = key0, key1, key2
                cache_ids[row, 6] = total - count
                for number in range(total - count):
                    cache_ids[row, 7 + number] = ids[count + number]
            count = total
        at = min(end + options.skip, stop)
    progress[0], progress[1], progress[2], progress[3], progress[4] = text, at, count, rows, room
    return need
