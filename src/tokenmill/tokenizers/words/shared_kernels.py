"""The kernels' common parts: UTF-8, hash tables and the merges of BPE.

No kernel allocates or checks bounds: it asks for more room before it needs it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, load_word, prefetch, routine
from tokenmill.tokenizers.words.tables import LIMIT, SHORT_WORD, Array, Pairs, Scratch, Spellings

U = np.uint64
ODD = U(0x9E3779B97F4A7C15)
_LOW = LIMIT - 1
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], U)


@inlined
def leading(word: Any, size: Any) -> Any:
    """The first `size` of eight bytes."""
    return word & _MASKS[U(min(size, 8))]


@inlined
def hash_of(data: Array, start: Any, stop: Any) -> Any:
    mixed = U(stop - start)
    for at in range(start, stop, 8):
        mixed = (mixed ^ mixed >> U(29) ^ leading(load_word(data, at), stop - at)) * ODD
    return mixed


@inlined
def _spelling_slot(table: Spellings, data: Array, start: Any, stop: Any) -> Any:
    """Where these bytes are, or else belong."""
    mask, size = len(table.slots) - 1, stop - start
    slot = np.int64(hash_of(data, start, stop) >> U(36)) & mask
    while table.slots[U(slot)] >= 0:
        token = U(table.slots[U(slot)])
        other = table.starts[token]
        if table.stops[token] - other == size:
            differs = U(0)
            for at in range(0, size, 8):
                both = load_word(data, start + at) ^ load_word(table.data, other + at)
                differs |= leading(both, size - at)
            if not differs:
                break
        slot = (slot + 1) & mask
    return slot


@inlined
def find_spelling(table: Spellings, data: Array, start: Any, stop: Any) -> Any:
    return table.slots[U(_spelling_slot(table, data, start, stop))]


@routine
def fill_spellings(table: Spellings) -> int:
    for token in range(len(table.starts)):
        slot = _spelling_slot(table, table.data, table.starts[token], table.stops[token])
        table.slots[slot] = token
    return 0


@inlined
def slot_of(entries: Array, key: Any) -> Any:
    """Where `key` is, or else belongs."""
    mask = len(entries) - 1
    slot = np.int64(U(key) * ODD >> U(36)) & mask
    while (entries[U(slot)] >= 0) & (entries[U(slot)] >> 21 != key):
        slot = (slot + 1) & mask
    return slot


@inlined
def _sieve_bit(pairs: Pairs, key: Any) -> tuple[Any, Any]:
    mixed = U(key) * ODD
    return mixed >> U(38) & U(len(pairs.sieve) - 1), U(1) << (mixed >> U(33) & U(7))


@inlined
def find_pair(pairs: Pairs, first: Any, second: Any) -> tuple[Any, Any]:
    """Its rank and its slot. A pair that is not there ranks last, at `LIMIT - 1`."""
    key = np.int64(first) << 21 | np.int64(second)
    place, bit = _sieve_bit(pairs, key)
    if not pairs.sieve[place] & bit:
        return _LOW, 0
    slot = slot_of(pairs.entries, key)
    prefetch(pairs.values, slot)
    return pairs.entries[U(slot)] & _LOW, slot


@routine
def fill_pairs(pairs: Pairs, columns: Array) -> int:
    for number in range(columns.shape[1]):
        key = columns[0, number] << 21 | columns[1, number]
        slot = slot_of(pairs.entries, key)
        place, bit = _sieve_bit(pairs, key)
        pairs.sieve[place] |= bit
        pairs.entries[slot], pairs.values[slot] = key << 21 | columns[2, number], columns[3, number]
    return 0


@inlined
def _offer(pairs: Pairs, heap: Array, size: Any, left: Any, right: Any, place: Any) -> Any:
    """Puts a pair's merge on the heap, if it has one."""
    rank, _ = find_pair(pairs, left, right)
    if rank == _LOW:
        return size
    at, item = size, rank << 32 | place
    while at and heap[U((at - 1) >> 1)] > item:
        heap[U(at)] = heap[U((at - 1) >> 1)]
        at = (at - 1) >> 1
    heap[U(at)] = item
    return size + 1


@inlined
def _merge_long(pairs: Pairs, work: Scratch, ids: Array, first: Any, length: Any) -> Any:
    after, before, heap = work.links, work.tokens, work.heap
    size = np.int64(0)
    for at in range(length):
        before[at], after[at] = at - 1, at + 1
        if at:
            size = _offer(pairs, heap, size, ids[first + at - 1], ids[first + at], at - 1)
    while size:
        rank, left = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        size -= 1
        at, item = 0, heap[size]
        while 2 * at + 1 < size:
            child = 2 * at + 1
            child += child + 1 < size and heap[U(child + 1)] < heap[U(child)]  # type: ignore
            if item <= heap[U(child)]:
                break
            heap[U(at)], at = heap[U(child)], child
        heap[U(at)] = item
        right = after[left]
        if right >= length:
            continue
        now, slot = find_pair(pairs, ids[first + left], ids[first + right])
        if now != rank:
            continue
        token = ids[first + left] = pairs.values[slot]
        after[left], after[right] = after[right], length  # So no merge begins at `right`.
        if before[left] >= 0:
            size = _offer(pairs, heap, size, ids[first + before[left]], token, before[left])
        if after[left] < length:
            before[after[left]] = left
            size = _offer(pairs, heap, size, token, ids[first + after[left]], left)
    count, at = first, 0
    while at < length:
        ids[count] = ids[first + at]
        count, at = count + 1, after[at]
    return count


@inlined
def _offer_short(pairs: Pairs, left: Any, right: Any, place: Any) -> Any:
    rank, slot = find_pair(pairs, left, right)
    return rank << 40 | place << 32 | slot


@inlined
def _merge_short(pairs: Pairs, work: Scratch, ids: Array, first: Any, length: Any) -> Any:
    """Finds each merge by looking at all, which has fewer branches than a heap."""
    after, before, offers = work.links, work.tokens, work.heap
    none = _LOW << 40
    for at in range(length - 1):
        before[U(at + 1)], after[U(at)] = at, at + 1
        offers[U(at)] = _offer_short(pairs, ids[U(first + at)], ids[U(first + at + 1)], at)
    after[U(length - 1)], offers[U(length - 1)] = length, none
    while True:
        best = none
        for at in range(length - 1):
            best = min(best, offers[U(at)])
        if best >= none:
            break
        left = best >> 32 & 0xFF
        right = after[U(left)]
        token = ids[U(first + left)] = pairs.values[U(best & 0xFFFFFFFF)]
        beyond = after[U(left)] = after[U(right)]
        offers[U(left)] = offers[U(right)] = none
        if beyond < length:
            before[U(beyond)] = left
            offers[U(left)] = _offer_short(pairs, token, ids[U(first + beyond)], left)
        if left:
            place = np.int64(before[U(left)])
            offers[U(place)] = _offer_short(pairs, ids[U(first + place)], token, place)
    count, at = first, 0
    while at < length:
        ids[U(count)] = ids[U(first + at)]
        count, at = count + 1, after[U(at)]
    return count


@routine
def merge(pairs: Pairs, work: Scratch, ids: Array, first: Any, count: Any) -> Any:
    """Merges `ids[first:count]` in place: the lowest rank first, and of those the leftmost."""
    if count - first < 2:
        return count
    if count - first <= SHORT_WORD:
        return _merge_short(pairs, work, ids, first, count - first)
    return _merge_long(pairs, work, ids, first, count - first)


@inlined
def fall_back(byte_ids: Array, point: Any, ids: Array, count: Any) -> Any:
    """Spells a character in the tokens for bytes. -1 if one is missing."""
    size = 1 if point < 0x80 else 2 if point < 0x800 else 3 if point < 0x10000 else 4
    for number in range(size):
        byte = point >> 6 * (size - 1 - number)
        if size > 1:
            byte = 0x80 | byte & 0x3F if number else (0xF00 >> size) & 0xFF | byte
        if byte_ids[byte] < 0:
            return -1
        ids[count + number] = byte_ids[byte]
    return count + size
