"""Finds lines, checks UTF-8 and takes texts out of JSON, 64 bytes at a time.

These run through `core.native`. They read and write up to `lines.MARGIN` bytes beyond a line.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.native_compiler import inlined, load_word, routine, store_word, trailing_zeros
from tokenmill.readers.key_tree import BLANK, OBJECT, ODD, SCALAR, TEXT, USUAL, KeyTree

_CHUNK = ir.VectorType(ir.IntType(8), 64)
_ALL, _NONE, _ONE = np.uint64(2**64 - 1), np.uint64(0), np.uint64(1)
_NEWLINE, _RETURN, _QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACE, _BRACKET = b'\n\r"\\,:{['
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _E = b"-+.09e"
_TRUE, _NULL, _FALSE = (int.from_bytes(word, "little") for word in (b"true", b"null", b"false"))
_UNICODE_ESCAPE = int.from_bytes(b"\\u", "little")
_MOST_DEPTH = 60  # A word has a bit for each level.
_MOST_NUMBER_BYTES = 64  # Python refuses integers of thousands of digits.
_UNWANTED = -1

_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1, np.int16)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_HEX_PAIRS = (_HEX << 4 | _HEX[:, None]).ravel()  # By two bytes as one number, the first lowest.


def _chunk_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _CHUNK.as_pointer())


def _comparison(operator: str) -> Any:
    """`f(data, at, byte)` has a bit for each of the 64 bytes from `at` on, the first lowest."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chunk = builder.load(_chunk_at(context, builder, signature.args[0], *values[:2]), align=1)
        first = builder.insert_element(_CHUNK(None), values[2], ir.IntType(32)(0))
        each = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned(operator, chunk, each), ir.IntType(64))

    def compare(_: Any, data: Any, at: Any, byte: Any) -> Any:
        return numba.uint64(data, numba.int64, numba.uint8), generate

    return intrinsic(compare)


_equal, _at_least = _comparison("=="), _comparison(">=")


@intrinsic
def _copy_chunk(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        chunk = builder.load(_chunk_at(context, builder, signature.args[2], *values[2:]), align=1)
        builder.store(chunk, _chunk_at(context, builder, signature.args[0], *values[:2]), align=1)

    return numba.void(target, numba.int64, source, numba.int64), generate


@inlined
def _item(array: Any, at: int) -> Any:
    return np.int64(array[np.uint64(at)])


@inlined
def _first_bits(count: int) -> Any:
    return _ALL if count >= 64 else (_ONE << np.uint64(count)) - _ONE


@routine
def find_ends(data: Bytes, start: int, stop: int, lone_returns: bool, ends: Ints) -> int:
    """Fills `ends` as `lines.line_ends` would, as far as it has room, and returns how many."""
    count = 0
    for at in range(start, stop, 64):
        marks = _equal(data, at, _NEWLINE) & _first_bits(stop - at)
        if lone_returns:
            lone = _equal(data, at, _RETURN) & ~_equal(data, at + 1, _NEWLINE)
            marks |= lone & _first_bits(stop - 1 - at)
        while marks:
            if count == len(ends):
                return count
            ends[np.uint64(count)] = at + trailing_zeros(marks) + 1
            count += 1
            marks &= marks - _ONE
    return count


@routine
def _is_utf8(data: Bytes, start: int, stop: int) -> bool:
    faults = owed = _NONE  # The continuation bytes that a chunk leaves to the next.
    for at in range(start, stop, 64):
        high = _at_least(data, at, 0x80) & _first_bits(stop - at)
        if not high | owed:
            continue
        two = _at_least(data, at, 0xC0) & high  # The first bytes of two or more.
        three, four = _at_least(data, at, 0xE0) & high, _at_least(data, at, 0xF0) & high
        faults |= (owed | two << 1 | three << 2 | four << 3) ^ (high & ~two)
        owed = two >> 63 | three >> 62 | four >> 61
        from_90, from_a0 = _at_least(data, at + 1, 0x90), _at_least(data, at + 1, 0xA0)
        overlong = ~_at_least(data, at, 0xC2) | _equal(data, at, 0xE0) & ~from_a0
        overlong |= _equal(data, at, 0xF0) & ~from_90
        too_high = _at_least(data, at, 0xF5) | _equal(data, at, 0xF4) & from_90
        faults |= two & (overlong | too_high | _equal(data, at, 0xED) & from_a0)
    return not faults | owed


@routine
def count_invalid(data: Bytes, starts: Ints, stops: Ints) -> int:
    """The texts that are not UTF-8. It reads no more than `utf8.PADDING` bytes beyond one."""
    count = 0
    for number in range(len(starts)):
        count += not _is_utf8(data, starts[number], stops[number])
    return count


@routine
def plain_lines(data: Bytes, ends: Ints, stops: Ints, states: Bytes) -> int:
    """Notes where each line's text stops, and its state."""
    start = 0
    for line in range(len(ends)):
        stop = ends[line]
        while stop > start and _item(data, stop - 1) in (_NEWLINE, _RETURN):
            stop -= 1
        while start < stop and (_item(data, start) == 32 or 9 <= _item(data, start) <= 13):
            start += 1
        states[line] = BLANK if start == stop else USUAL if _is_utf8(data, start, stop) else ODD
        stops[line], start = stop, ends[line]
    return 0


@inlined
def _code_unit(data: Bytes, at: int) -> int:
    """Of the escape `\\uXXXX` at `at`. Negative if there is none."""
    word = np.int64(load_word(data, at))
    if word & 0xFFFF != _UNICODE_ESCAPE:
        return -1
    return _item(_HEX_PAIRS, word >> 16 & 0xFFFF) << 8 | _item(_HEX_PAIRS, word >> 32 & 0xFFFF)


@inlined
def _unicode_escapes(data: Bytes, at: int, stop: int, out: Bytes, to: int) -> tuple[int, int]:
    """Takes as many as follow each other, up to one that is not valid."""
    while at < stop:
        code = _code_unit(data, at)
        if code < 0:
            break
        if code >= 0x800 and code >> 11 != 0xD800 >> 11:
            word, size = 0x8080E0 | code >> 12 | (code >> 6 & 63) << 8 | (code & 63) << 16, 3
        elif code < 0x80:
            word, size = code, 1
        elif code < 0x800:
            word, size = 0x80C0 | code >> 6 | (code & 63) << 8, 2
        else:
            low = _code_unit(data, at + 6)
            if code >= 0xDC00 or not 0xDC00 <= low < 0xE000:
                break
            code = 0x10000 + ((code & 1023) << 10 | low & 1023)
            word, size = 0x808080F0 | code >> 18 | (code >> 12 & 63) << 8, 4
            word |= (code >> 6 & 63) << 16 | (code & 63) << 24
            at += 6
        store_word(out, to, np.uint64(word))
        at, to = at + 6, to + size
    return at, to


@routine
def _string(data: Bytes, at: int, stop: int, out: Bytes, to: int) -> tuple[int, int]:
    """Unescapes from behind a quote to `out[to:]`. Returns both ends, or -1 for the first."""
    while at < stop:
        base = at
        marks = _equal(data, at, _QUOTE) | _equal(data, at, _BACKSLASH) | ~_at_least(data, at, 32)
        while True:
            _copy_chunk(out, to, data, at)  # What is too much is overwritten.
            mark = base + trailing_zeros(marks)
            at, to = mark, to + mark - at
            if not marks:
                break
            if _item(data, at) != _BACKSLASH:
                return (at + 1 if _item(data, at) == _QUOTE else -1), to
            escaped = _item(_ESCAPED, _item(data, at + 1))
            if escaped:
                out[np.uint64(to)] = escaped
                at, to = at + 2, to + 1
            else:
                at, to = _unicode_escapes(data, at, stop, out, to)
                if at == mark:
                    return -1, to
            if at - base >= 64:
                break
            marks &= _ALL << np.uint64(at - base)
    return -1, to


@inlined
def _after_space(data: Bytes, at: int, stop: int) -> int:
    while at < stop and _item(data, at) in (32, 9, _NEWLINE, _RETURN):
        at += 1
    return at


@inlined
def _after_digits(data: Bytes, at: int, stop: int) -> int:
    while at < stop and _ZERO <= _item(data, at) <= _NINE:
        at += 1
    return at


@routine
def _after_scalar(data: Bytes, start: int, stop: int) -> int:
    """After a number, true, false or null; or -1."""
    word = np.int64(load_word(data, start))
    if word & 0xFFFFFFFF in (_TRUE, _NULL):
        return start + 4
    if word & 0xFFFFFFFFFF == _FALSE:
        return start + 5
    digits = start + (_item(data, start) == _MINUS)
    at = digits + 1 if _item(data, digits) == _ZERO else _after_digits(data, digits, stop)
    if at > digits and _item(data, at) == _POINT:
        digits = at + 1
        at = _after_digits(data, digits, stop)
    if at > digits and _item(data, at) | 32 == _E:
        digits = at + 1 + (_item(data, at + 1) in (_PLUS, _MINUS))
        at = _after_digits(data, digits, stop)
    return at if digits < at <= start + _MOST_NUMBER_BYTES else -1


@inlined
def _child(tree: KeyTree, parent: int, out: Bytes, start: int, stop: int) -> int:
    """The node under `parent` whose name is `out[start:stop]`."""
    for node in range(1, len(tree.kinds)):
        at, size = _item(tree.offsets, node), stop - start
        if _item(tree.parents, node) == parent and _item(tree.offsets, node + 1) - at == size:
            while size and _item(tree.names, at + size - 1) == _item(out, start + size - 1):
                size -= 1
            if not size:
                return node
    return _UNWANTED


@inlined
def _record(data: Bytes, at: int, stop: int, tree: KeyTree, out: Bytes, to: int, spans: Any) -> int:
    """Returns how much of `out` is filled after it, or -1. Each turn takes one value."""
    node = parent = seen = 0  # The value's node; the innermost object that has one; a set of nodes.
    depth = parent_depth = arrays = 0  # `arrays` has a bit for each level, the innermost lowest.
    while at < stop:
        kind = _UNWANTED if node == _UNWANTED else _item(tree.kinds, node)
        start, first, filled = at, _item(data, at), to
        opens = first in (_BRACE, _BRACKET)
        if opens:
            depth, arrays, at = depth + 1, arrays << 1 | (first == _BRACKET), at + 1
        elif first == _QUOTE:
            at, filled = _string(data, at + 1, stop, out, to)
        else:
            at = _after_scalar(data, at, stop)
        if at < 0 or depth > _MOST_DEPTH:
            return -1
        if kind == TEXT and first == _QUOTE:
            spans[node, 0], spans[node, 1], to = to, filled, filled
        elif kind == SCALAR and not opens:
            spans[node, 0], spans[node, 1] = start, at
        elif kind == OBJECT and first == _BRACE:
            parent, parent_depth = node, depth
        elif kind != _UNWANTED:
            return -1

        at = _after_space(data, at, stop)
        while at < stop and _item(data, at) == (_BRACKET if arrays & 1 else _BRACE) + 2:
            if depth == parent_depth:
                parent, parent_depth = _item(tree.parents, parent), depth - 1
            depth, arrays, opens = depth - 1, arrays >> 1, False
            at = _after_space(data, at + 1, stop)
            if not depth:
                return to if at == stop and seen == tree.required else -1
        if not opens:
            if _item(data, at) != _COMMA:
                return -1
            at = _after_space(data, at + 1, stop)

        node = _UNWANTED
        if not arrays & 1:
            if _item(data, at) != _QUOTE:
                return -1
            at, filled = _string(data, at + 1, stop, out, to)
            if at < 0:
                return -1
            at = _after_space(data, at, stop)
            if _item(data, at) != _COLON:
                return -1
            at = _after_space(data, at + 1, stop)
            if depth == parent_depth:
                node = _child(tree, parent, out, to, filled)
        if node != _UNWANTED:
            if seen >> node & 1:
                return -1
            seen |= 1 << node
    return -1


@routine
def json_lines(
    data: Bytes, ends: Ints, tree: KeyTree, out: Bytes, spans: Ints, states: Bytes
) -> int:
    """Notes each line's state, and in `spans[line, node]` the start and stop of a node's value.

    Those of a text are in `out`, and those of a scalar in `data`. A usual line is strict JSON that
    has each key once, with a value of its kind.
    """
    start = to = 0
    for line in range(len(ends)):
        stop = ends[line]
        start = _after_space(data, start, stop)
        filled = _record(data, start, stop, tree, out, to, spans[line])
        if filled >= 0 and _is_utf8(data, start, stop):
            states[line], to = USUAL, filled
        else:
            states[line] = BLANK if start == stop else ODD
        start = stop
    return to
