"""The kernels' common parts: reading UTF-8, and finding the ends of lines.

Positions count bytes. Nothing checks bounds, and loads of up to 64 bytes rely on the padding that
follows every text and its marks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import (
    count_bits,
    inlined,
    load_word,
    match_bytes,
    store_word,
    trailing_zeros,
)
from tokenmill.curation.rules.characters import SPACE
from tokenmill.curation.rules.layout import Array, MarkedTexts

U = np.uint64
EACH_BYTE = U(0x0101010101010101)
HIGH_BITS = U(0x8080808080808080)
LF, DOT, ELLIPSIS = ord("\n"), ord("."), ord("…")
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], U)


@inlined
def get(array: Array, index: Any) -> Any:
    return np.int64(array[U(index)])


@inlined
def text_of(texts: MarkedTexts, number: Any) -> tuple[Array, Array, Any]:
    """Its bytes and its marks, each with whatever follows, and its size."""
    start = texts.starts[number]
    return texts.data[start:], texts.marks[texts.places[number] :], texts.stops[number] - start


@inlined
def leading(word: Any, size: Any) -> Any:
    """The first `size` of eight bytes."""
    return word & _MASKS[U(min(size, 8))]


@inlined
def decode(text: Array, at: Any) -> tuple[Any, Any]:
    """The code point at `at`, and where the next begins."""
    first = get(text, at)
    if first < 0x80:
        return first, at + 1
    second = get(text, at + 1) & 0x3F
    if first < 0xE0:
        return (first & 0x1F) << 6 | second, at + 2
    rest = second << 6 | get(text, at + 2) & 0x3F
    if first < 0xF0:
        return (first & 0x0F) << 12 | rest, at + 3
    return (first & 0x07) << 18 | rest << 6 | get(text, at + 3) & 0x3F, at + 4


@inlined
def decode_before(text: Array, start: Any, at: Any) -> tuple[Any, Any]:
    """The code point that ends at `at`, and where it begins. A space if `at` is `start`."""
    if at <= start:
        return np.int64(32), at
    at -= 1
    while get(text, at) & 0xC0 == 0x80:
        at -= 1
    return decode(text, at)[0], at


@inlined
def first_bits(count: Any) -> Any:
    """Of 64, for a count from 1 on."""
    return ~U(0) >> U(max(64 - count, 0))


@inlined
def count_matches(text: Array, start: Any, stop: Any, mask: Any, value: Any) -> Any:
    """How many bytes have this `value` under the `mask`."""
    count = 0
    for at in range(start, stop, 64):
        count += count_bits(match_bytes(text, at, mask, value) & first_bits(stop - at))
    return count


@inlined
def length_of(text: Array, start: Any, stop: Any) -> Any:
    """In code points."""
    return stop - start - count_matches(text, start, stop, 0xC0, 0x80)


@inlined
def same_bytes(first: Array, start: Any, second: Array, other: Any, size: Any) -> bool:
    for at in range(0, size, 8):
        if leading(load_word(first, start + at) ^ load_word(second, other + at), size - at):
            return False
    return True


@inlined
def copy_bytes(source: Array, start: Any, stop: Any, target: Array, place: Any) -> Any:
    """Gives the end of the copy. Within one array, bytes may move towards its start."""
    size = stop - start
    if size < 8:
        for at in range(size):
            target[U(place + at)] = source[U(start + at)]
        return place + size
    last = load_word(source, stop - 8)
    for at in range(0, size - 8, 8):
        store_word(target, place + at, load_word(source, start + at))
    store_word(target, place + size - 8, last)
    return place + size


@inlined
def find_byte(text: Array, at: Any, stop: Any, byte: Any) -> Any:
    """Where it next stands, or else `stop`."""
    while at < stop:
        found = match_bytes(text, at, 0xFF, byte)
        if found:
            return min(at + trailing_zeros(found), stop)
        at += 64
    return stop


@inlined
def line_end(text: Array, start: Any, stop: Any) -> tuple[Any, Any]:
    """Where a line of `str.splitlines` ends, and where the next begins."""
    for block in range(start, stop, 64):
        # The controls, and the first bytes of U+0085 and U+2028, which are C2 and E2.
        unusual = match_bytes(text, block, 0xE0, 0) | match_bytes(text, block, 0xDF, 0xC2)
        unusual &= first_bits(stop - block)
        while unusual:
            at, unusual = block + trailing_zeros(unusual), unusual & unusual - U(1)
            point, after = decode(text, at)
            if point == 13 and after < stop and text[after] == LF:
                return at, after + 1
            if 10 <= point <= 13 or 0x1C <= point <= 0x1E or point == 0x85 or point >> 1 == 0x1014:
                return at, after
    return stop, stop


@inlined
def strip(kinds: Array, text: Array, start: Any, stop: Any) -> tuple[Any, Any]:
    while start < stop:
        point, after = decode(text, start)
        if not kinds[U(point)] & SPACE:
            break
        start = after
    while start < stop:
        point, before = decode_before(text, start, stop)
        if not kinds[U(point)] & SPACE:
            break
        stop = before
    return start, stop


@inlined
def ends_in_three_dots(text: Array, start: Any, stop: Any) -> bool:
    return stop - start >= 3 and leading(load_word(text, stop - 3), 3) == U(0x2E2E2E)
