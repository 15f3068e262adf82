"""The rules that read a text line by line: Gopher's, C4's and FineWeb's."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import count_bits, inlined, match_bytes, routine, trailing_zeros
from tokenmill.curation.rules.characters import DECIMAL, SPACE, TERMINAL
from tokenmill.curation.rules.layout import (
    JAVASCRIPT,
    LOREM_IPSUM,
    POLICY,
    Array,
    LineRules,
    MarkedTexts,
    Phrases,
    Repeats,
)
from tokenmill.curation.rules.repetition_kernels import count_line_feeds, empty_slots, is_repeat
from tokenmill.curation.rules.text_kernels import (
    DOT,
    ELLIPSIS,
    LF,
    U,
    copy_bytes,
    count_matches,
    decode,
    decode_before,
    ends_in_three_dots,
    find_byte,
    first_bits,
    get,
    length_of,
    line_end,
    same_bytes,
    strip,
    text_of,
)
from tokenmill.curation.rules.word_kernels import words_in

_HASH, _OPEN, _CLOSE, _CURLY, _SMALL_K = map(ord, "#[]{k")
_STRIDE = 62  # Blocks of 64 bytes overlap, so that any three bytes lie within one.
_KELVIN = 0x212A  # Beyond ASCII, only this becomes a letter of a phrase when it is lower-cased.
_BULLETS, _LINE_ENDS = (tuple(map(ord, each)) for each in ("•-", ".?!\"'"))
_PARTS_OF_PHRASES = tuple(
    int.from_bytes(part, "little") for part in (b"psu", b"jav", b"f u", b"acy", b"coo")
)
_EDIT, _NEEDED = (np.array([*each, *bytes(8)], np.uint8) for each in (b"edit", b"citation needed"))


@inlined
def _count_ellipses(text: Array, size: Any) -> Any:
    """Of one character, and of three dots."""
    count = 0
    for block in range(0, size - 2, _STRIDE):
        last = match_bytes(text, block, 0xFF, 0xA6) & first_bits(size - block)
        second = match_bytes(text, block, 0xFF, 0x80) & last >> U(1)
        count += count_bits(match_bytes(text, block, 0xFF, 0xE2) & second >> U(1))
    at = np.int64(0)
    while at < size - 2:
        dots = match_bytes(text, at, 0xFF, DOT) & first_bits(size - at)
        threes = dots & dots >> U(1) & dots >> U(2)
        count += threes != 0
        at += trailing_zeros(threes) + 3 if threes else _STRIDE
    return count


@routine
def measure_gopher_lines(texts: MarkedTexts, kinds: Array, rows: Array) -> int:
    """Writes `GOPHER_LINE_COLUMNS`."""
    for number in range(len(texts.starts)):
        text, _, size = text_of(texts, number)
        hashes, ellipses = count_matches(text, 0, size, 0xFF, _HASH), _count_ellipses(text, size)
        lines = bullet_lines = ellipsis_lines = 0
        at = 0
        while at < size:
            end, after = line_end(text, at, size)
            start, stop = strip(kinds, text, at, end)
            lines += 1
            if start < stop:
                bullet_lines += decode(text, start)[0] in _BULLETS
                last = decode_before(text, start, stop)[0]
                ellipsis_lines += last == ELLIPSIS or ends_in_three_dots(text, start, stop)
            at = after
        row = rows[number]
        row[0], row[1], row[2] = hashes, ellipses, lines
        row[3], row[4] = bullet_lines, ellipsis_lines
    return 0


@routine
def measure_fineweb(
    texts: MarkedTexts, kinds: Array, repeats: Repeats, short_length: int, rows: Array
) -> int:
    """Writes `FINEWEB_COLUMNS`."""
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        line_feeds = count_line_feeds(text, size)
        slots, mask = empty_slots(repeats, line_feeds + 1, line_feeds + 1)
        total = lines = terminal_lines = short_lines = repeated_length = 0
        start, distinct = np.int64(0), np.int64(0)
        while start < size:
            stop = find_byte(text, start, size, LF)
            length = length_of(text, start, stop)
            total += length
            if strip(kinds, text, start, stop)[0] < stop:
                lines += 1
                terminal_lines += get(kinds, decode_before(text, start, stop)[0]) & TERMINAL != 0
                short_lines += length <= short_length
                if is_repeat(slots, mask, repeats.entries, distinct, text, start, stop):
                    repeated_length += length
                else:
                    distinct += 1
            start = stop + 1
        row = rows[number]
        row[0], row[1], row[2], row[3] = words_in(marks, size), total, line_feeds, lines
        row[4], row[5], row[6] = terminal_lines, short_lines, repeated_length
    return 0


@inlined
def _has_sound_pieces(kinds: Array, rules: LineRules, text: Array, at: Any, stop: Any) -> bool:
    """Whether there are enough pieces between white space, and none is too long."""
    if at < stop <= at + rules.max_word_length:
        # Beyond the controls and the space, white space begins with C2 or with E1 to E3.
        spaces = match_bytes(text, at, 0xFF, 32)
        unsure = match_bytes(text, at, 0xE0, 0) | match_bytes(text, at, 0xDC, 0xC0) | spaces
        later_starts = spaces << U(1) & ~unsure & first_bits(stop - at)
        if 1 + count_bits(later_starts) >= rules.min_words_per_line:
            return True
    pieces = length = 0
    while at < stop:
        if pieces >= rules.min_words_per_line and length + stop - at <= rules.max_word_length:
            return True
        point, at = decode(text, at)
        length = (length + 1) * (get(kinds, point) & SPACE == 0)
        pieces += length == 1
        if length > rules.max_word_length:
            return False
    return pieces >= rules.min_words_per_line


@inlined
def _may_hold_a_phrase(text: Array, start: Any, stop: Any) -> bool:
    """Looks for three letters of each, in either case."""
    found = U(0)
    for at in range(start, stop, _STRIDE):
        for part in _PARTS_OF_PHRASES:
            whole = first_bits(stop - at)
            for place in range(3):
                whole &= match_bytes(text, at, 0xDF, part >> 8 * place & 0xDF) >> U(place)
            found |= whole
    return found != 0


@routine
def _phrases_in(phrases: Phrases, text: Array, at: Any, stop: Any) -> Any:
    """A bit for each group that has a phrase in the line."""
    if not _may_hold_a_phrase(text, at, stop):
        return 0
    first = second = first_seen = second_seen = U(0)
    while at < stop:
        point, at = decode(text, at)
        if point >= 0x80:
            point = _SMALL_K if point == _KELVIN else 0
        first = (first << U(1) | phrases.firsts[0]) & phrases.bits[U(2 * point)]
        second = (second << U(1) | phrases.firsts[1]) & phrases.bits[U(2 * point + 1)]
        first_seen, second_seen = first_seen | first, second_seen | second
    groups = 0
    for group in range(len(phrases.lasts)):
        if first_seen & phrases.lasts[group, 0] or second_seen & phrases.lasts[group, 1]:
            groups |= 1 << group
    return groups


@inlined
def _citation_end(kinds: Array, text: Array, start: Any, stop: Any) -> Any:
    """The end of the citation that the bracket at `start` opens, or `start`."""
    at = start + 1
    if at + 4 < stop and same_bytes(text, at, _EDIT, 0, 4):
        at += 4
    elif at + 15 < stop and same_bytes(text, at, _NEEDED, 0, 15):
        at += 15
    else:
        while at < stop and get(kinds, decode(text, at)[0]) & DECIMAL:
            at = decode(text, at)[1]
    return at + 1 if at < stop and get(text, at) == _CLOSE else start


@inlined
def _copy_without_citations(
    kinds: Array, text: Array, at: Any, stop: Any, out: Array, end: Any
) -> Any:
    bracket = find_byte(text, at, stop, _OPEN)
    while bracket < stop:
        after = _citation_end(kinds, text, bracket, stop)
        if after > bracket:
            at, end = after, copy_bytes(text, at, bracket, out, end)
        bracket = find_byte(text, max(after, bracket + 1), stop, _OPEN)
    return copy_bytes(text, at, stop, out, end)


@routine
def clean_lines(
    texts: MarkedTexts,
    kinds: Array,
    rules: LineRules,
    phrases: Phrases,
    cleaned: Array,
    spans: Array,
    stale: Array,
    rows: Array,
) -> int:
    """Writes the lines that C4 keeps at each text's place in `cleaned`, and moves their marks.

    `spans` gets where they stop, and where they start and stop once stripped. The marks, if there
    are any, are `stale` where a citation went. `rows` gets `C4_COLUMNS`, with a sentence a line.
    """
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        place, row = texts.places[number], rows[number]
        out = cleaned[place:]
        at, used, line, kept = np.int64(0), np.int64(0), 0, 0
        while at < size:
            stop, after = line_end(text, at, size)
            start, stop = strip(kinds, text, at, stop)
            at, line = after, line + 1
            if not _has_sound_pieces(kinds, rules, text, start, stop):
                continue
            begin = used + (kept > 0)
            if rules.remove_citations:
                end = _copy_without_citations(kinds, text, start, stop, out, begin)
            else:
                end = copy_bytes(text, start, stop, out, begin)
            shortened = end - begin < stop - start
            # Bytes that were just written are slow to load in other widths.
            source, low, high = (out, begin, end) if shortened else (text, start, stop)
            found = _phrases_in(phrases, source, low, high)
            if rules.filter_no_terminal_punct:
                last = decode_before(out, begin, end)[0]
                if last not in _LINE_ENDS or ends_in_three_dots(out, begin, end):
                    continue
            if found >> LOREM_IPSUM & 1 and not row[0]:
                row[0] = line
            if rules.filter_javascript and found >> JAVASCRIPT & 1:
                continue
            if not row[1] and find_byte(text, start, stop, _CURLY) < stop:
                row[1] = line
            if rules.filter_policy and found >> POLICY & 1:
                continue
            if kept:
                out[U(used)] = LF
            if len(marks):
                stale[number] |= shortened
                if kept:
                    marks[U(used)] = SPACE
                if begin < start:
                    copy_bytes(marks, start, start + end - begin, marks, begin)
            used, kept = end, kept + 1
        start, stop = strip(kinds, out, np.int64(0), used)
        spans[0, number] = place + used
        spans[1, number], spans[2, number] = place + start, place + stop
        row[2] = kept
    return 0
