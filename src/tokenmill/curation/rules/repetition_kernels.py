"""Finds the paragraphs, lines and n-grams that a text repeats. Equal hashes are never trusted.

A slot of the hash table is 0, or holds a number from 1 in its low bits and the top of a hash in
the rest, so that few look-ups compare bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, load_word, routine
from tokenmill.curation.rules.characters import END, SPACE
from tokenmill.curation.rules.layout import (
    LONGEST_GRAM,
    LONGEST_TOP_GRAM,
    ODD,
    SCALE_BASE,
    SHORTEST_GRAM,
    Array,
    JoinedWords,
    MarkedTexts,
    Repeats,
)
from tokenmill.curation.rules.text_kernels import (
    LF,
    U,
    find_byte,
    get,
    leading,
    length_of,
    same_bytes,
    strip,
    text_of,
)

_ODD, _BASE, _LOW_HALF = U(ODD), U(SCALE_BASE), U(0xFFFFFFFF)
_MOST = 2**31 - 1


@inlined
def empty_slots(repeats: Repeats, most: Any) -> tuple[Array, Any]:
    """A table for `most` things, and the mask of the bits that number them."""
    slots = repeats.slots[: min(len(repeats.slots), 8 * most + 1)]
    for slot in range(len(slots)):
        slots[U(slot)] = 0
    mask = np.int64(1)
    while mask <= most:
        mask = 2 * mask + 1
    return slots, mask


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
    count = 0
    for at in range(size):
        count += text[U(at)] == LF
    return count


@routine
def is_repeat(
    slots: Array, mask: Any, entries: Array, distinct: Any, text: Array, start: Any, stop: Any
) -> bool:
    """Whether these bytes are among the `distinct` in the table. If not, they join them."""
    size, hashed = stop - start, U(stop - start)
    for at in range(start, stop, 8):
        hashed = (hashed ^ leading(load_word(text, at), stop - at)) * _ODD
        hashed ^= hashed >> U(29)
    slot, tag = _first_slot(slots, mask, hashed)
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
    slots, mask = empty_slots(repeats, most)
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
    """Gives the number of words. It has no branch, since none would be predictable."""
    count, end, hashed = 0, 0, U(0)
    words.offsets[0] = words.hashes[0] = 0
    for at in range(size):
        byte, mark = text[U(at)], get(marks, at)
        visible = np.int64(mark & SPACE == 0)
        words.data[U(end)] = byte
        end += visible
        hashed = hashed * (U(1) + (_BASE - U(1)) * U(visible)) + (U(byte) + U(1)) * U(visible)
        words.offsets[U(count + 1)], words.hashes[U(count + 1)] = end, hashed
        count += mark & END
    return count


@inlined
def _gram(words: JoinedWords, first: Any, n: Any) -> tuple[Any, Any, Any]:
    """Its start, its size, and a hash that does not depend on where its words are cut."""
    start = get(words.offsets, first)
    size = get(words.offsets, first + n) - start
    if size < len(words.scales):
        scale = U(words.scales[U(size)])
    else:
        scale, square, rest = U(1), _BASE, size
        while rest:
            scale *= square if rest & 1 else U(1)
            square, rest = square * square, rest >> 1
    hashed = U(words.hashes[U(first + n)]) - U(words.hashes[U(first)]) * scale
    return start, size, hashed & _LOW_HALF


@inlined
def _same_cuts(offsets: Array, first: Any, other: Any, n: Any) -> bool:
    shift, same = get(offsets, first) - get(offsets, other), True
    for word in range(1, n + 1):
        same &= get(offsets, first + word) - get(offsets, other + word) == shift
    return same


@inlined
def _top_gram(repeats: Repeats, words: JoinedWords, count: Any, n: Any) -> Any:
    """The count of the commonest n-gram times its length. The earliest wins a tie."""
    if count < n:
        return 0
    slots, mask = empty_slots(repeats, count)
    entries, distinct, best, most = repeats.entries, 0, np.int64(0), np.int64(1)
    for first in range(count - n + 1):
        start, size, hashed = _gram(words, first, n)
        for word in range(1, n):  # Or all the cuts of one string, such as "-----", would collide.
            hashed = hashed * _BASE + U(get(words.offsets, first + word) - start)
        slot, tag = _first_slot(slots, mask, hashed)
        while get(slots, slot):
            if get(slots, slot) & ~mask == tag:
                entry = U((get(slots, slot) & mask) - 1)
                other = np.int64(entries[entry, 0])
                if _same_cuts(words.offsets, first, other, n) and same_bytes(
                    words.data, start, words.data, get(words.offsets, other), size
                ):
                    times = np.int64(entries[entry, 1]) + 1
                    entries[entry, 1] = times
                    if times > most or (times == most and other < best):
                        best, most = other, times
                    break
            slot = _next_slot(slots, slot)
        else:
            entries[U(distinct), 0], entries[U(distinct), 1] = first, 1
            distinct += 1
            slots[U(slot)] = tag | distinct
    length = length_of(words.data, get(words.offsets, best), get(words.offsets, best + n))
    return min(most * (length + n - 1), _MOST)


@routine
def _repeated_grams(repeats: Repeats, words: JoinedWords, count: Any, n: Any) -> Any:
    """The length of the n-grams that were seen before. Each of those is then jumped over."""
    slots, mask = empty_slots(repeats, count)
    first, length = np.int64(0), 0
    while first + n <= count:
        start, size, hashed = _gram(words, first, n)
        slot, tag = _first_slot(slots, mask, hashed)
        while get(slots, slot):
            if get(slots, slot) & ~mask == tag:
                other = (get(slots, slot) & mask) - 1
                begin = get(words.offsets, other)
                if get(words.offsets, other + n) - begin == size and same_bytes(
                    words.data, start, words.data, begin, size
                ):
                    length += length_of(words.data, start, start + size)
                    first += n
                    break
            slot = _next_slot(slots, slot)
        else:
            first += 1
            slots[U(slot)] = tag | first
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
        # One call for each n, so that the loops over an n-gram's words are unrolled.
        row[7] = _top_gram(repeats, words, count, 2)
        row[8] = _top_gram(repeats, words, count, 3)
        row[9] = _top_gram(repeats, words, count, 4)
        for n in range(LONGEST_TOP_GRAM + 1, LONGEST_GRAM + 1):
            row[7 + n - SHORTEST_GRAM] = _repeated_grams(repeats, words, count, n)
    return 0
