"""The loop of every family: cut a text into pieces, and look each up in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import (
    claim,
    fetch_add,
    inlined,
    load_acquire,
    load_word,
    match_bytes,
    prefetch,
    routine,
    store_release,
    store_word,
    trailing_zeros,
)
from tokenmill.core.native_text import HIGH_BITS, decode
from tokenmill.tokenizers.words.shared_kernels import (
    ODD,
    U,
    find_pair,
    hash_of,
    leading,
)
from tokenmill.tokenizers.words.tables import (
    DEFERRED,
    DOUBTFUL_ID,
    LIMIT,
    NEEDS_DEFERRED,
    NEEDS_IDS,
    NEEDS_WORK,
    WINDOW_BYTES,
    Added,
    Array,
    Cache,
    Cuts,
    KernelCall,
    Scratch,
)

_KEY_BYTES, _ID_BYTES = 15, 14  # What fits in a row. The rest of each half holds a size.
_KEY_MASKS = (255 * np.tri(16, k=-1, dtype=np.uint8)).view(U)  # By size.
_LONGEST_KEY = 255
_IN_STORE = U(1 << 63)
_CLAIMED = U(1)  # No key: each has a size in its last byte.
_PROBES = 8
_SPARE_IDS = 16


@inlined
def added_at(added: Added, data: Array, start: Any, stop: Any) -> tuple[Any, Any]:
    """The end of the longest added token at `start`, and one more than its id, or 0."""
    node, end, token = 0, start, 0
    for ahead in range(start, stop if added.starts[load_word(data, start) & U(0xFFFF)] else start):
        node, slot = find_pair(added.trie, node, data[U(ahead)])
        if node == LIMIT - 1:
            break
        if added.trie.values[U(slot)]:
            end, token = ahead + 1, added.trie.values[U(slot)]
    return end, token


@inlined
def _next_added(added: Added, data: Array, at: Any, stop: Any) -> tuple[Any, Any, Any]:
    """The start and stop of the next added token, and one more than its id, or 0."""
    bits, values = added.shared_bits, added.shared_values
    while added.any and at < stop:
        likely = match_bytes(data, at, bits & 0xFF, values & 0xFF)
        likely &= match_bytes(data, at + 1, bits >> 8, values >> 8)
        likely &= ~U(0) >> U(max(at + 64 - stop, 0))
        while likely:
            start = at + trailing_zeros(likely)
            end, token = added_at(added, data, start, stop)
            if token:
                return start, end, token
            likely &= likely - U(1)
        at += 64
    return stop, stop, 0


@inlined
def _cut(cuts: Cuts, data: Array, at: Any, stop: Any, found: Array) -> Any:
    """Lists the ends of the pieces in about a window from `at` on, and at least one."""
    bits, mask = U(cuts.bits) & U(7), U(len(cuts.table) - 1)
    count, recent, last, limit = 0, U(0), at, at
    while not count and at < stop:
        limit = min(at + WINDOW_BYTES, stop)
        while at < limit:  # Choices, not branches: the CPU cannot guess where words end.
            if at + 8 <= limit and not load_word(data, at) & HIGH_BITS:
                for offset in range(8):
                    recent = recent << bits | cuts.classes[U(data[U(at + offset)])]
                    found[U(count)], last = last, at + offset
                    count += cuts.table[recent & mask]
                at += 8
                continue
            for _ in range(8):
                point, following = decode(data, at)
                recent = recent << bits | cuts.classes[U(point)]
                found[U(count)], last, at = last, at, following
                count += cuts.table[recent & mask]
                if at >= limit:
                    break
    found[U(count)] = stop
    return count + (at >= stop)


@inlined
def _enqueue(cuts: Cuts, cache: Cache, data: Array, at: Any, stop: Any, work: Scratch) -> Any:
    """Lists the next pieces as (two words of key, start, row and size), and fetches their rows."""
    queue, queued, mask = work.queue, 0, U(len(cache.rows) - 4)
    for number in range(_cut(cuts, data, at, stop, work.cuts)):
        end = work.cuts[U(number)]
        size = end - at
        if size <= _KEY_BYTES:
            first = load_word(data, at) & _KEY_MASKS[U(size), 0]
            second = load_word(data, at + 8) & _KEY_MASKS[U(size), 1] | U(size) << U(56)
        else:
            first = hash_of(data, at, min(end, at + _LONGEST_KEY))
            second = U(min(size, _LONGEST_KEY)) << U(56)
        row = (first * ODD + second * U(0xC2B2AE3D27D4EB4F)) >> U(41) & mask
        prefetch(cache.rows, row)
        place = 4 * queued
        queue[U(place)], queue[U(place + 1)] = first, second
        queue[U(place + 2)], queue[U(place + 3)] = at, row | U(size) << U(32)
        queued += size > 0
        at = end + cuts.skip
    return queued, at


@inlined
def _key_words(size: Any) -> Any:
    """How much of a key is in the store."""
    return (size + 7) >> 3 if size > _KEY_BYTES else 0


@inlined
def _recall(
    cache: Cache,
    row: Any,
    first: Any,
    second: Any,
    call: KernelCall,
    at: Any,
    size: Any,
    count: Any,
) -> Any:
    """Writes the piece's ids and gives the count after them, or -1."""
    rows, ids = cache.rows, call.ids
    for _ in range(_PROBES if size < _LONGEST_KEY else 0):
        key = load_acquire(rows, row + 1)
        if key == second and rows[U(row)] == first:
            low, high = rows[U(row + 2)], rows[U(row + 3)]
            number, place = np.int64(high >> U(48) & U(0x7FFF)), np.int64(low)
            if not high & _IN_STORE:
                store_word(ids, count, low)
                store_word(ids, count + 8 // ids.itemsize, high)
                return count + number
            differs = U(0)
            for word in range(_key_words(size)):
                own = leading(load_word(call.data, at + 8 * word), size - 8 * word)
                differs |= own ^ cache.store[U(place + word)]
            if differs or count + number + _SPARE_IDS > len(ids):
                return -1
            place += _key_words(size)
            for word in range((number * ids.itemsize + 7) >> 3):
                store_word(ids, count + word * (8 // ids.itemsize), cache.store[U(place + word)])
            return count + number
        if not key:
            break
        row = (row + 4) & (len(rows) - 4)
    return -1


@inlined
def _recall_run(
    rows: Array, queue: Array, turn: Any, last: Any, ids: Array, count: Any
) -> tuple[Any, Any]:
    """Takes pieces for as long as the first row has their ids. Gives the turn and count after them.

    Most pieces are such, and this loop is small enough to stay in the registers.
    """
    if count + (last - turn) // 4 * _ID_BYTES + _SPARE_IDS > len(ids):
        return turn, count
    while turn < last:
        row = queue[U(turn + 3)] & U(0xFFFFFFFF)
        if load_acquire(rows, row + U(1)) != queue[U(turn + 1)]:
            break
        high = rows[row + U(3)]
        if rows[row] != queue[U(turn)] or high & _IN_STORE:
            break
        store_word(ids, count, rows[row + U(2)])
        store_word(ids, count + 8 // ids.itemsize, high)
        turn, count = turn + 4, count + np.int64(high >> U(48))
    return turn, count


@inlined
def _remember(
    cache: Cache,
    row: Any,
    first: Any,
    second: Any,
    call: KernelCall,
    at: Any,
    size: Any,
    count: Any,
    number: Any,
) -> Any:
    """Adds the `number` ids from `count` on, if there is room. Gives the rows added."""
    rows, ids, step = cache.rows, call.ids, 8 // call.ids.itemsize
    if size >= _LONGEST_KEY or number > 0x7FFF:
        return 0
    low, high = load_word(ids, count), load_word(ids, count + step) << U(16) >> U(16)
    if size > _KEY_BYTES or number * ids.itemsize > _ID_BYTES:
        words = (number * ids.itemsize + 7) >> 3
        low, high = fetch_add(cache.stored, 0, _key_words(size) + words), _IN_STORE
        place = np.int64(low) + _key_words(size)
        if place + words > len(cache.store):
            return 0
        for word in range(_key_words(size)):
            own = leading(load_word(call.data, at + 8 * word), size - 8 * word)
            cache.store[low + U(word)] = own
        for word in range(words):
            cache.store[U(place + word)] = load_word(ids, count + word * step)
    for _ in range(_PROBES):
        if not load_acquire(rows, row + 1) and claim(rows, row + 1, _CLAIMED):
            rows[U(row)], rows[U(row + 2)], rows[U(row + 3)] = first, low, high | U(number) << U(48)
            store_release(rows, row + 1, second)
            break
        row = (row + 4) & (len(rows) - 4)
    return 1


@inlined
def _always(tables: Any, call: KernelCall, at: Any, size: Any, count: Any, total: Any) -> bool:
    return True


def with_cache(piece: Any, accepts: Any = _always, keeps: Any = _always) -> Any:
    """The kernel of a family.

    `piece(tables, work, call, start, stop, count)` writes the ids of what the cache lacks from
    `count` on, and gives the count after them, `DEFERRED` or a need. Where ids depend on the
    text before, `accepts` says whether those from the cache hold, and `keeps` whether new ones do
    anywhere.
    """
    accepts_all = accepts is _always

    @routine
    def encode(
        tables: Any, cuts: Cuts, added: Added, cache: Cache, work: Scratch, call: KernelCall
    ) -> int:
        data, ids, progress, queue = call.data, call.ids, call.progress, work.queue
        text, at, count, inserted = progress[0], progress[1], progress[2], progress[4]
        need = 0
        while text < len(call.starts) and not need:
            at = call.starts[U(text)] if at < 0 else at
            progress[0] = text
            stop, beyond, token = _next_added(added, data, at, call.stops[U(text)])
            while at < stop and not need:
                queued, following = _enqueue(cuts, cache, data, at, stop, work)
                turn = 0
                while turn < 4 * queued:
                    if accepts_all:
                        turn, count = _recall_run(cache.rows, queue, turn, 4 * queued, ids, count)
                        if turn == 4 * queued:
                            break
                    first, second, last = queue[U(turn)], queue[U(turn + 1)], queue[U(turn + 3)]
                    at, size = np.int64(queue[U(turn + 2)]), np.int64(last >> U(32))
                    row = np.int64(last & U(0xFFFFFFFF))
                    if count + _SPARE_IDS > len(ids):
                        need = NEEDS_IDS
                        break
                    total = _recall(cache, row, first, second, call, at, size, count)
                    if total < 0 or not accepts(tables, call, at, size, count, total):
                        total = piece(tables, work, call, at, at + size, count)
                        if total == DEFERRED:
                            need, total = _defer(call, text, at, size, count), count
                        elif total < 0:
                            need = total
                        elif keeps(tables, call, at, size, count, total):
                            inserted += _remember(
                                cache, row, first, second, call, at, size, count, total - count
                            )
                        if need:
                            break
                    turn, count = turn + 4, total
                if not need:
                    at = min(following, stop)
            if need:
                break
            if not token:
                call.ends[U(text)] = count
                text, at = text + 1, -1
                continue
            if token == DOUBTFUL_ID:
                need = _defer(call, text, stop, beyond - stop, count)
            elif count == len(ids):
                need = NEEDS_IDS
            else:
                ids[U(count)] = token - 1
                count += 1
            at = stop if need else beyond
        progress[0], progress[1], progress[2], progress[4] = text, at, count, inserted
        return need

    return encode


@inlined
def _defer(call: KernelCall, text: Any, at: Any, size: Any, count: Any) -> Any:
    row = call.progress[3]
    if row == len(call.deferred):
        return NEEDS_DEFERRED
    call.deferred[row, 0], call.deferred[row, 1] = text, at
    call.deferred[row, 2], call.deferred[row, 3] = at + size, count
    call.progress[3] += 1
    return 0


@inlined
def lacks_room(work: Scratch, call: KernelCall, symbols: Any, ids: Any) -> Any:
    """The need of a piece that has so many symbols, and may bring the ids to such a count."""
    if symbols >= len(work.chars):
        call.progress[5] = symbols + 1
        return NEEDS_WORK
    if ids + _SPARE_IDS > len(call.ids):
        call.progress[5] = ids + _SPARE_IDS
        return NEEDS_IDS
    return 0
