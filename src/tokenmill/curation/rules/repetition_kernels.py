"""Finds the paragraphs, lines and n-grams that a text repeats. Equal hashes are never trusted.

A slot of the hash table is 0, or holds a number from 1 in its low bits and the top of a hash in
the rest, so that few look-ups compare bytes. Most n-grams never reach it: a sieve of counters,
which needs no branch, first removes those that cannot have a twin.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import (
    inlined,
    load_word,
    match_bytes,
    routine,
    store_word,
    trailing_zeros,
)
from tokenmill.curation.rules.characters import END, SPACE
from tokenmill.curation.rules.layout import (
    LONGEST_GRAM,
    LONGEST_TOP_GRAM,
    ODD,
    SHORTEST_GRAM,
    Array,
    JoinedWords,
    MarkedTexts,
    Repeats,
)
from tokenmill.curation.rules.text_kernels import (
    LF,
    U,
    copy_bytes,
    count_matches,
    find_byte,
    first_bits,
    get,
    leading,
    length_of,
    same_bytes,
    strip,
    text_of,
)

_ODD, _LOW_HALF = U(ODD), U(0xFFFFFFFF)
_FACTORS = np.array([pow(ODD, power, 2**64) for power in (2, 3, 5, 7)], U)
_KEEP = np.array([0xFF] * 32 + [0] * 32, np.uint8)
_MOST, _FULL = 2**31 - 1, 255


@inlined
def _clear(room: Array, most: Any) -> Any:
    """Zeroes `most` places, or all if there are fewer, and gives their number."""
    size = min(len(room), most)
    for at in range(size):
        room[U(at)] = 0
    return size


@inlined
def empty_slots(repeats: Repeats, most: Any, highest: Any) -> tuple[Array, Any]:
    """A table for `most` things, and the mask of the bits for their numbers, up to `highest`."""
    mask = np.int64(1)
    while mask <= highest:
        mask = 2 * mask + 1
    return repeats.slots[: _clear(repeats.slots, 8 * most + 1)], mask


@inlined
def _hash_of(text: Array, start: Any, size: Any) -> Any:
    """In steps of 32 bytes, so that most n-grams take one, and the branch is predictable."""
    hashed = U(size)
    for step in range(0, size, 32):
        hashed *= _ODD
        keep = 32 - min(size - step, 32)
        for place in range(4):
            eight = load_word(text, start + step + 8 * place) & load_word(_KEEP, keep + 8 * place)
            hashed += (eight ^ eight >> U(29)) * _FACTORS[place]
        hashed ^= hashed >> U(32)
    return hashed


@inlined
def _first_slot(slots: Array, mask: Any, hashed: Any) -> tuple[Any, Any]:
    """With the bits of the hash that the slot will hold."""
    mixed = hashed * _ODD
    slot = (mixed >> U(32)) * U(len(slots)) >> U(32)
    return np.int64(slot), np.int64(mixed & _LOW_HALF) & ~mask


@inlined
def _next_slot(slots: Array, slot: Any) -> Any:
    return slot + 1 if slot + 1 < len(slots) else 0


@inlined
def count_line_feeds(text: Array, size: Any) -> Any:
    return count_matches(text, 0, size, 0xFF, LF)


@routine
def is_repeat(
    slots: Array, mask: Any, entries: Array, distinct: Any, text: Array, start: Any, stop: Any
) -> bool:
    """Whether these bytes are among the `distinct` in the table. If not, they join them."""
    size = stop - start
    slot, tag = _first_slot(slots, mask, _hash_of(text, start, size))
    while get(slots, slot):
        if get(slots, slot) & ~mask == tag:
            entry = entries[(get(slots, slot) & mask) - 1]
            if get(entry, 1) == size and same_bytes(text, start, text, get(entry, 0), size):
                return True
        slot = _next_slot(slots, slot)
    slots[U(slot)] = tag | distinct + 1
    entries[distinct, 0], entries[distinct, 1] = start, size
    return False


@routine
def _repeated_parts(
    repeats: Repeats, most: Any, text: Array, start: Any, stop: Any, run: Any
) -> tuple[Any, Any, Any]:
    """Cuts at runs of `run` or more LFs. Gives the parts, the repeats and the length of those."""
    slots, mask = empty_slots(repeats, most, most)
    distinct, repeated, length, at = np.int64(0), 0, 0, start
    while True:
        end = at = find_byte(text, at, stop, LF)
        while at < stop and get(text, at) == LF:
            at += 1
        if at - end < run and end < stop:
            continue
        if is_repeat(slots, mask, repeats.entries, distinct, text, start, end):
            repeated, length = repeated + 1, length + length_of(text, start, end)
        else:
            distinct += 1
        if end == stop:
            return distinct + repeated, repeated, length
        start = at


@inlined
def _join(text: Array, marks: Array, size: Any, words: JoinedWords) -> Any:
    """Gives the number of words."""
    count = end = start = words.offsets[0] = 0
    after_word = U(1)
    for block in range(0, size, 64):
        ends = match_bytes(marks, block, END, END) & first_bits(size - block)
        spaces = match_bytes(marks, block, SPACE, SPACE)
        starts = ((ends | spaces) << U(1) | after_word) & ~spaces
        is_open = not after_word
        after_word = (ends | spaces) >> U(63)
        while ends:
            if not is_open:
                start, starts = block + trailing_zeros(starts), starts & starts - U(1)
            length = block + trailing_zeros(ends) + 1 - start
            store_word(words.data, end, load_word(text, start))
            store_word(words.data, end + 8, load_word(text, start + 8))
            if length > 16:
                copy_bytes(text, start, start + length, words.data, end)
            count, end, ends, is_open = count + 1, end + length, ends & ends - U(1), False
            words.offsets[U(count)] = end
        if starts:
            start = block + trailing_zeros(starts)
    return count


@inlined
def _gram(words: JoinedWords, first: Any, n: Any) -> tuple[Any, Any]:
    """Its start and its size."""
    start = get(words.offsets, first)
    return start, get(words.offsets, first + n) - start


@inlined
def _counter(counters: Array, words: JoinedWords, start: Any, size: Any) -> Any:
    """The counter for these bytes, chosen by their size and their first and last eight."""
    head = leading(load_word(words.data, start), size)
    tail = leading(load_word(words.data, start + max(size - 8, 0)), size)
    mixed = (head * _ODD + tail + U(size)) * _ODD
    return (mixed >> U(32)) * U(len(counters)) >> U(32)


@inlined
def _tally(counters: Array, counter: Any) -> None:
    counters[counter] = min(get(counters, counter) + 1, _FULL)


@inlined
def _list_all(words: JoinedWords, count: Any) -> Any:
    for first in range(count):
        words.firsts[U(first)] = first
    return count


@inlined
def _fitting(words: JoinedWords, listed: Any, count: Any, n: Any) -> Any:
    """How many of the listed words start an n-gram that ends within the text."""
    while listed and get(words.firsts, listed - 1) + n > count:
        listed -= 1
    return listed


@inlined
def _sieve_grams(words: JoinedWords, chosen: Array, listed: Any, n: Any) -> Any:
    """Leaves listed, with their bounds, the n-grams that may repeat. Gives their number."""
    counters, left = words.counters[: _clear(words.counters, 32 * listed + 1)], 0
    for place in range(listed):
        start, size = _gram(words, get(words.firsts, place), n)
        counter = chosen[U(place)] = _counter(counters, words, start, size)
        _tally(counters, counter)
    for place in range(listed):
        bound = counters[U(chosen[U(place)])]
        words.firsts[U(left)], words.bounds[U(left)] = words.firsts[U(place)], bound
        left += bound > 1
    return left


@inlined
def _sieve_stretches(words: JoinedWords, chosen: Array, listed: Any, n: Any) -> Any:
    """Leaves listed the words from which `n` or more may spell something twice, however cut."""
    counters, left = words.counters[: _clear(words.counters, 32 * listed + 1)], 0
    telling = 3 * n - 2  # Most n-grams have more bytes than this.
    for place in range(listed):
        start = get(words.offsets, get(words.firsts, place))
        counter = chosen[U(place)] = _counter(counters, words, start, telling)
        _tally(counters, counter)
    for place in range(listed):
        first = words.firsts[U(left)] = get(words.firsts, place)
        left += (counters[U(chosen[U(place)])] > 1) | (_gram(words, first, n)[1] < telling)
    return left


@inlined
def _is_same_gram(words: JoinedWords, first: Any, other: Any, n: Any) -> bool:
    start, size = _gram(words, first, n)
    begin, same = get(words.offsets, other), True
    for word in range(1, n + 1):
        same &= get(words.offsets, first + word) - start == get(words.offsets, other + word) - begin
    return same and same_bytes(words.data, start, words.data, begin, size)


@inlined
def _commonest(
    repeats: Repeats, words: JoinedWords, listed: Any, least: Any, n: Any
) -> tuple[Any, Any]:
    """Of the n-grams with a bound of `least` or more: where it first starts, and its count."""
    eligible = distinct = 0
    for place in range(listed):
        eligible += get(words.bounds, place) >= least
    slots, mask = empty_slots(repeats, eligible, eligible)
    entries, entry = repeats.entries, U(0)
    for place in range(listed):
        if get(words.bounds, place) < least:
            continue
        first = get(words.firsts, place)
        if distinct and _is_same_gram(words, first, np.int64(entries[entry, 0]), n):
            entries[entry, 1] += 1
            continue
        start, size = _gram(words, first, n)
        hashed = _hash_of(words.data, start, size)
        for word in range(1, n):  # Or all the cuts of one string, such as "-----", would collide.
            hashed = hashed * _ODD + U(get(words.offsets, first + word) - start)
        slot, tag = _first_slot(slots, mask, hashed)
        while get(slots, slot):
            entry = U((get(slots, slot) & mask) - 1)
            if get(slots, slot) & ~mask == tag and _is_same_gram(
                words, first, np.int64(entries[entry, 0]), n
            ):
                entries[entry, 1] += 1
                break
            slot = _next_slot(slots, slot)
        else:
            entry, distinct = U(distinct), distinct + 1
            entries[entry, 0], entries[entry, 1], slots[U(slot)] = first, 1, tag | distinct
    best, most = np.int64(0), np.int64(1)
    for number in range(distinct):
        if entries[number, 1] > most:
            best, most = np.int64(entries[number, 0]), np.int64(entries[number, 1])
    return best, most


@inlined
def _top_gram(repeats: Repeats, words: JoinedWords, listed: Any, n: Any) -> Any:
    """The count of the commonest n-gram times its length. The earliest wins a tie."""
    least = np.int64(0)
    for place in range(listed):
        least = max(least, get(words.bounds, place))
    while True:  # At most twice: the highest bound is too high if n-grams shared its counter.
        best, most = _commonest(repeats, words, listed, least, n)
        if most >= least:
            break
        least = most
    start, size = _gram(words, best, n)
    return min(most * (length_of(words.data, start, start + size) + n - 1), _MOST)


@routine
def _repeated_grams(repeats: Repeats, words: JoinedWords, listed: Any, count: Any, n: Any) -> Any:
    """The length of the n-grams that were seen before. Each of those is then jumped over."""
    slots, mask = empty_slots(repeats, listed, count)
    landing = length = 0
    for place in range(listed):
        first = get(words.firsts, place)
        if first < landing:
            continue
        start, size = _gram(words, first, n)
        slot, tag = _first_slot(slots, mask, _hash_of(words.data, start, size))
        while get(slots, slot):
            if get(slots, slot) & ~mask == tag:
                other = (get(slots, slot) & mask) - 1
                begin = get(words.offsets, other)
                if get(words.offsets, other + n) - begin == size and same_bytes(
                    words.data, start, words.data, begin, size
                ):
                    length += length_of(words.data, start, start + size)
                    landing = first + n
                    break
            slot = _next_slot(slots, slot)
        else:
            slots[U(slot)] = tag | first + 1
    return length


@routine
def measure_repetition(
    texts: MarkedTexts, kinds: Array, repeats: Repeats, words: JoinedWords, rows: Array
) -> int:
    """Writes `REPETITION_COLUMNS`."""
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        row, most, zero = rows[number], count_line_feeds(text, size) + 1, np.int64(0)
        row[0] = length_of(text, zero, size)
        start, stop = strip(kinds, text, zero, size)
        row[1], row[2], row[3] = _repeated_parts(repeats, most, text, start, stop, np.int64(2))
        row[4], row[5], row[6] = _repeated_parts(repeats, most, text, zero, size, np.int64(1))
        count = _join(text, marks, size, words)
        listed = _list_all(words, count)
        for n in range(SHORTEST_GRAM, min(LONGEST_TOP_GRAM, count) + 1):
            listed = _sieve_grams(words, repeats.slots, _fitting(words, listed, count, n), n)
            row[7 + n - SHORTEST_GRAM] = _top_gram(repeats, words, listed, n)
        listed = _list_all(words, count)
        for n in range(LONGEST_TOP_GRAM + 1, LONGEST_GRAM + 1):
            listed = _fitting(words, listed, count, n)
            if n % 2:  # More often would cost more than it saves.
                listed = _sieve_stretches(words, repeats.slots, listed, n)
            row[7 + n - SHORTEST_GRAM] = _repeated_grams(repeats, words, listed, count, n)
    return 0
