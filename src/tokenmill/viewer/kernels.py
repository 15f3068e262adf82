"""Reads metrics.jsonl. Arrow's JSON reader took 3 CPU seconds for a million lines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.native_compiler import inlined, routine

_NEWLINE, _SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO = b"\n +,-.0"
_E, _L, _N, _U, _OPEN, _CLOSE = b"elnu{}"
_TENS = 10.0 ** np.arange(64)


@inlined
def _digits(text: Bytes, at: int, value: float) -> tuple[int, float]:
    while _ZERO <= text[at] < _ZERO + 10:
        value, at = value * 10 + (text[at] - _ZERO), at + 1
    return at, value


@inlined
def _number(text: Bytes, start: int) -> tuple[int, float]:
    """The place after it, or -1, and its value, to a few units of the last digit."""
    if text[start] == _N and text[start + 1] == _U and text[start + 2] == _L == text[start + 3]:
        return start + 4, np.nan
    first = start + 1 if text[start] == _MINUS else start
    at, value = _digits(text, first, 0.0)
    is_whole, power = at > first and (at == first + 1 or text[first] != _ZERO), 0.0
    if text[at] == _POINT:
        point = at + 1
        at, value = _digits(text, point, value)
        is_whole, power = is_whole and at > point, float(point - at)
    if text[at] == _E:
        sign = text[at + 1]
        begin = at + 2 if sign in (_MINUS, _PLUS) else at + 1
        at, exponent = _digits(text, begin, 0.0)
        is_whole, power = (
            is_whole and at > begin,
            power + (-exponent if sign == _MINUS else exponent),
        )
    if not is_whole or at - start > 40 or abs(power) >= len(_TENS):
        return -1, 0.0
    value = value * _TENS[int(power)] if power >= 0 else value / _TENS[int(-power)]
    return at, -value if first > start else value


@inlined
def _key(text: Bytes, at: int, keys: Bytes, offsets: Ints, guess: int) -> int:
    """Which of `keys` stands at `at`, or -1. None holds a newline, so none reads past a line."""
    for _ in range(len(offsets) - 1):
        guess = guess if guess < len(offsets) - 1 else 0
        start, size, same = offsets[guess], offsets[guess + 1] - offsets[guess], 0
        while same < size and text[at + same] == keys[start + same]:
            same += 1
        if same == size:
            return guess
        guess += 1
    return -1


@inlined
def _read_line(text: Bytes, at: int, keys: Bytes, offsets: Ints, table: Any, line: int) -> int:
    """The place of its newline, or -1."""
    if text[at] != _OPEN:
        return -1
    key = -1
    while True:
        key = _key(text, at + 1, keys, offsets, key + 1)
        if key < 0:
            return -1
        end, value = _number(text, at + 1 + offsets[key + 1] - offsets[key])
        if end < 0:
            return -1
        table[key, line] = value
        if text[end] != _COMMA or text[end + 1] != _SPACE:
            return end + 1 if text[end] == _CLOSE and text[end + 1] == _NEWLINE else -1
        at = end + 1


@routine
def read_lines(text: Bytes, keys: Bytes, offsets: Ints, table: NDArray[Any], odd: Ints) -> int:
    """Give `table`, [keys, lines] and full of NaN, each line's numbers. `text` ends in a newline.

    A key is spelled as in `"loss": `. Returns the number of lines that are not just those keys with
    numbers, as `json.dumps` writes them. `odd` gets the number, start and end of each.
    """
    start = count = 0
    for line in range(table.shape[1]):
        end = _read_line(text, start, keys, offsets, table, line)
        if end < 0:
            end = start
            while text[end] != _NEWLINE:
                end += 1
            odd[count, 0], odd[count, 1], odd[count, 2] = line, start, end
            count += 1
        start = end + 1
    return count
