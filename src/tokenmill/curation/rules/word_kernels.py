"""Cuts text into the words of spaCy's blank English tokenizer, and counts words and sentences.

A chunk is a run of characters without white space. Each is cut alone, by setting `END` in the
marks, so affixes can be peeled from both sides without a list of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import (
    count_bits,
    inlined,
    load_word,
    match_bytes,
    routine,
    trailing_zeros,
)
from tokenmill.curation.rules import characters as c
from tokenmill.curation.rules.characters import END
from tokenmill.curation.rules.layout import (
    ODD,
    SLOT_BITS,
    SPELLING_BYTES,
    STOP_WORDS,
    Array,
    Lexicon,
    MarkedTexts,
    StringTable,
)
from tokenmill.curation.rules.text_kernels import (
    DOT,
    EACH_BYTE,
    ELLIPSIS,
    LF,
    U,
    count_matches,
    decode,
    decode_before,
    find_byte,
    first_bits,
    get,
    leading,
    same_bytes,
    text_of,
)

_ODD = U(ODD)
_STOP_WORDS = np.array([int.from_bytes(w.encode(), "little") | len(w) << 56 for w in STOP_WORDS], U)
_LAST_THREE = U(7 << 61)
_LONGEST_UNIT = 10  # In bytes.
_PLUS, _HYPHEN, _COMMA, _COLON, _AT, _DOLLAR, _UNDERSCORE = map(ord, "+-,:@$_")
_EM_DASH, _APOSTROPHE, _CURLY_APOSTROPHE, _DEGREE = map(ord, "—'’°")
_SMALL_S, _CAPITAL_A, _CAPITAL_C, _ZERO = map(ord, "sAC0")
_US_DOLLAR, _SCHEME_END = (U(int.from_bytes(each, "little")) for each in (b"US$", b"://"))
_SCALES, _OPERATORS, _DASHES, _SEPARATORS, _PATH_STARTS = (
    tuple(map(ord, each)) for each in ("CFKcfk", "+-*^", "-–—~", ":<>=/", "/?#")
)


@inlined
def _first_slot(text: Array, start: Any, size: Any) -> Any:
    return (leading(load_word(text, start), size) + U(size)) * _ODD >> U(64 - SLOT_BITS)


@inlined
def _find(table: StringTable, text: Array, start: Any, stop: Any) -> Any:
    """The string's number, or -1."""
    size = stop - start
    slot = _first_slot(text, start, size)
    while True:
        number = get(table.slots, slot)
        if number < 0:
            return number
        if get(table.sizes, number) == size and same_bytes(
            text, start, table.spellings, number * SPELLING_BYTES, size
        ):
            return number
        slot = (slot + U(1)) & U((1 << SLOT_BITS) - 1)


@inlined
def _kind_at(kinds: Array, text: Array, at: Any, stop: Any) -> Any:
    return get(kinds, decode(text, at)[0]) if at < stop else 0


@inlined
def _end_of_run(text: Array, at: Any, stop: Any, byte: Any) -> Any:
    while at < stop and get(text, at) == byte:
        at += 1
    return at


@inlined
def _prefix_end(kinds: Array, text: Array, start: Any, stop: Any) -> Any:
    point, after = decode(text, start)
    if get(kinds, point) & c.FRONT:
        return after
    if point == DOT:
        end = _end_of_run(text, start, stop, DOT)
        return end if end > after else start
    if point == _PLUS:
        return start if _kind_at(kinds, text, after, stop) & c.DIGIT else after
    if after < stop and get(text, after) == _DOLLAR and point in (_CAPITAL_A, _CAPITAL_C):
        return after + 1
    if leading(load_word(text, start), 3) == _US_DOLLAR and start + 3 <= stop:
        return start + 3
    return start


@inlined
def _suffix_start(kinds: Array, units: StringTable, text: Array, start: Any, stop: Any) -> Any:
    point, last = decode_before(text, start, stop)
    previous, before = decode_before(text, start, last)
    if get(kinds, point) & c.BACK:
        return before if point == ELLIPSIS and previous == ELLIPSIS else last
    if point == DOT:
        if previous == DOT:
            while before > start and get(text, before - 1) == DOT:
                before -= 1
            return before
        if get(kinds, previous) & c.BEFORE_DOT:
            return last
        earlier = decode_before(text, start, before)[0]
        capitals = get(kinds, previous) & get(kinds, earlier) & c.UPPER
        return last if capitals or (earlier == _DEGREE and previous in _SCALES) else stop
    if point | 32 == _SMALL_S and previous in (_APOSTROPHE, _CURLY_APOSTROPHE):
        return before
    if get(kinds, point) & c.CURRENCY and get(kinds, previous) & c.DIGIT:
        return last
    for at in range(stop, max(start, stop - _LONGEST_UNIT - 1), -1):
        if 0 <= get(text, at - 1) - _ZERO <= 9:
            return at if _find(units, text, at, stop) >= 0 else stop
    return stop


@inlined
def _infix_end(kinds: Array, text: Array, start: Any, at: Any, stop: Any) -> Any:
    """The end of the infix at `at`, or `at` if there is none."""
    point, after = decode(text, at)
    if get(kinds, point) & c.SYMBOL:
        return after
    left = get(kinds, decode_before(text, start, at)[0])
    right = _kind_at(kinds, text, after, stop)
    following = decode(text, after)[0] if after < stop else 32
    if point == DOT:
        if following == DOT:
            return _end_of_run(text, at, stop, DOT)
        return after if left & (c.LOWER | c.QUOTE) and right & (c.UPPER | c.QUOTE) else at
    if point == _COMMA:
        return after if left & right & c.ALPHA else at
    if left & c.DIGIT and point in _OPERATORS and (right & c.DIGIT or following == _HYPHEN):
        return after
    if not left & (c.ALPHA | c.DIGIT) or not (point in _DASHES or point in _SEPARATORS):
        return at
    if point == _HYPHEN:
        after = _end_of_run(text, at, min(stop, at + 3), _HYPHEN)
    elif point == _EM_DASH and following == _EM_DASH:
        after += 3
    return after if _kind_at(kinds, text, after, stop) & c.ALPHA else at


@inlined
def _public_address_end(text: Array, start: Any, stop: Any) -> Any:
    """The end of the IPv4 address of a public host, or -1."""
    at, address = start, 0
    for part in range(4):
        if part:
            if at == stop or get(text, at) != DOT:
                return -1
            at += 1
        first, value = at, 0
        while at < min(stop, first + 3) and 0 <= get(text, at) - _ZERO <= 9:
            value = 10 * value + get(text, at) - _ZERO
            at += 1
        if at == first or value > 255:
            return -1
        if get(text, first) == _ZERO and (part == 0 or part == 3 or at - first == 3):
            return -1
        address = address << 8 | value
    private = address >> 24 in (10, 127) or address >> 16 in (0xA9FE, 0xC0A8)
    if private or address >> 20 == 0xAC1 or address >> 24 > 223 or address & 255 == 255:
        return -1
    return at


@inlined
def _host_name_end(kinds: Array, text: Array, at: Any, stop: Any) -> Any:
    """The end of labels with dots between them, the last in small letters, or -1."""
    labels, length, last, small, valid = 0, 0, np.int64(0), True, True
    while at < stop:
        point, after = decode(text, at)
        kind = get(kinds, point)
        if point == DOT:
            if not (valid and last & c.HOST and length <= 64):
                return -1
            labels, length, last, small = labels + 1, 0, np.int64(0), True
        elif kind & (c.HOST | c.LOWER) or (length and point in (_HYPHEN, _UNDERSCORE)):
            valid &= kind & c.HOST != 0 or point < 0x80
            length, last, small = length + 1, kind, small and kind & c.LOWER != 0
        else:
            break
        at = after
    return at if labels and small and 2 <= length <= 63 else -1


@routine
def _is_host_and_path(kinds: Array, text: Array, start: Any, stop: Any) -> bool:
    at = _host_name_end(kinds, text, start, stop)
    if at < 0:
        at = _public_address_end(text, start, stop)
    if at < 0:
        return False
    if at < stop and get(text, at) == _COLON:
        at, digits = at + 1, 0
        while _kind_at(kinds, text, at, stop) & c.DECIMAL:
            at, digits = decode(text, at)[1], digits + 1
        if not 2 <= digits <= 5:
            return False
    return at == stop or get(text, at) in _PATH_STARTS


@routine
def _is_url(kinds: Array, text: Array, start: Any, stop: Any) -> bool:
    """A host comes first, or after a scheme, or after any `@` but a leading one."""
    if find_byte(text, start, stop, DOT) == stop:
        return False
    if _is_host_and_path(kinds, text, start, stop):
        return True
    at, length = start, 0
    while _kind_at(kinds, text, at, stop) & c.SCHEME:
        at, length = decode(text, at)[1], length + 1
    has_scheme = length >= 2 and leading(load_word(text, at), 3) == _SCHEME_END
    if has_scheme and at + 3 < stop and _is_host_and_path(kinds, text, at + 3, stop):
        return True
    at = find_byte(text, start + 1, stop, _AT)
    while at < stop:
        if _is_host_and_path(kinds, text, at + 1, stop):
            return True
        at = find_byte(text, at + 1, stop, _AT)
    return False


@inlined
def _end_of_letters(marks: Array, at: Any, stop: Any) -> Any:
    while at < stop:
        others = match_bytes(marks, at, c.VISIBLE | c.LETTER, c.VISIBLE)
        if others:
            return min(at + trailing_zeros(others), stop)
        at += 64
    return stop


@inlined
def _cut_infixes(kinds: Array, text: Array, marks: Array, start: Any, stop: Any) -> None:
    at, may_be_url = _end_of_letters(marks, start, stop), True
    while at < stop:
        point, after = decode(text, at)
        if get(kinds, point) & c.INFIX:
            end = _infix_end(kinds, text, start, at, stop)
            if end > at:
                if may_be_url and _is_url(kinds, text, start, stop):
                    return
                marks[U(at - 1)] |= END  # Never before the start: a prefix would have been peeled.
                marks[U(end - 1)] |= END
                after, may_be_url = end, False
        at = _end_of_letters(marks, after, stop)


@inlined
def _cut_exception(lexicon: Lexicon, number: Any, marks: Array, start: Any) -> None:
    for at in range(get(lexicon.exceptions.sizes, number)):
        marks[U(start + at)] = get(marks, start + at) & ~END | get(lexicon.cuts, number) >> at & 1


@routine
def _cut_chunk(
    kinds: Array, lexicon: Lexicon, text: Array, marks: Array, start: Any, stop: Any
) -> None:
    """Peels a prefix and a suffix at a time, until an exception is left or nothing comes off."""
    while start < stop:
        front = _prefix_end(kinds, text, start, stop)
        if front > start:
            number = _find(lexicon.exceptions, text, front, stop)
            if number >= 0:
                marks[U(front - 1)] |= END
                return _cut_exception(lexicon, number, marks, front)
        back = _suffix_start(kinds, lexicon.units, text, front, stop)
        if back < stop:
            marks[U(back - 1)] |= END
            number = _find(lexicon.exceptions, text, start, back)
            if number >= 0:
                return _cut_exception(lexicon, number, marks, start)
        if front > start:
            marks[U(front - 1)] |= END
            number = _find(lexicon.exceptions, text, front, back) if back < stop else -1
            if number >= 0:
                return _cut_exception(lexicon, number, marks, front)
        elif back == stop:
            return _cut_infixes(kinds, text, marks, start, stop)
        start, stop = front, back


@inlined
def _longest_exception(
    lexicon: Lexicon, text: Array, marks: Array, start: Any, stop: Any
) -> tuple[Any, Any]:
    """The exception that the most words from `start` on spell, and how many. Else -1 and 0."""
    reach = get(lexicon.reach, load_word(text, start) & U(0xFFFF))
    found: Any = np.int64(-1)
    most = words = cuts = 0
    for at in range(min(reach, stop - start)):
        if get(marks, start + at) & END:
            words, cuts = words + 1, cuts | 1 << at
            number = _find(lexicon.exceptions, text, start, start + at + 1) if words > 1 else -1
            if number >= 0 and get(lexicon.plain_cuts, number) == cuts:
                found, most = number, words
    return found, most


@inlined
def _rejoin(
    lexicon: Lexicon, text: Array, marks: Array, start: Any, stop: Any, covered: Array
) -> None:
    """Cuts words that spell an exception as it says, unless a longer or earlier one overlaps it.

    `covered[n]` is how far the matches of `n` words or more reach.
    """
    held: Any = np.int64(-1)
    held_start, held_stop, held_words = start, start, 0
    while start < stop:
        number, words = _longest_exception(lexicon, text, marks, start, stop)
        if number >= 0:
            end = start + get(lexicon.exceptions.sizes, number)
            if held >= 0 and start >= held_stop:
                _cut_exception(lexicon, held, marks, held_start)
            if start >= held_stop or words > held_words:
                held = np.int64(-1)
            if covered[words] <= start:
                held, held_start, held_stop, held_words = number, start, end, words
            for fewer in range(words + 1):
                covered[fewer] = max(covered[fewer], end)
        while not get(marks, start) & END:
            start += 1
        start += 1
    if held >= 0:
        _cut_exception(lexicon, held, marks, held_start)


@inlined
def _mark_characters(kinds: Array, text: Array, marks: Array, size: Any) -> None:
    """ASCII's letters and the space in a loop that becomes vector instructions, then the rest."""
    letter, blank = np.uint8(kinds[_CAPITAL_A]), np.uint8(kinds[32])
    for at in range(size):
        byte = text[U(at)]
        is_letter = np.uint8((byte & 0xDF) - _CAPITAL_A) < 26
        marks[U(at)] = letter if is_letter else blank if byte == 32 else np.uint8(0)
    for block in range(0, size, 64):
        rest = match_bytes(marks, block, 0xFF, 0) & ~match_bytes(text, block, 0xC0, 0x80)
        rest &= first_bits(size - block)
        while rest:
            at, rest = block + trailing_zeros(rest), rest & rest - U(1)
            point, after = decode(text, at)
            marks[U(at)] = kind = kinds[U(point)]
            if point >= 0x80 and kind & c.SPACE:  # It has two bytes or three.
                marks[U(at + 1)] = marks[U(after - 1)] = c.SPACE


@inlined
def _bits_of(marks: Array, at: Any, mark: Any) -> Any:
    """A bit for each of the 64 bytes from `at` on that has the mark."""
    return match_bytes(marks, at, mark, mark)


@inlined
def _is_underline(kinds: Array, text: Array, start: Any, stop: Any) -> bool:
    """Whether it is a line such as "=====", of which each character is a word."""
    byte = get(text, start)
    peeled = byte < 0x80 and byte != _APOSTROPHE and get(kinds, byte) & c.FRONT != 0
    return peeled and same_bytes(text, start, text, start + 1, stop - start - 1)


@inlined
def _cut(
    kinds: Array, lexicon: Lexicon, text: Array, marks: Array, start: Any, stop: Any, covered: Array
) -> None:
    """Most chunks are letters, with at most one sign after them, and need no general method."""
    letters_end = _end_of_letters(marks, start, stop)
    exception = _find(lexicon.exceptions, text, start, stop)
    if exception >= 0:
        _cut_exception(lexicon, exception, marks, start)
    elif letters_end == stop or start + 1 == stop:
        return
    elif letters_end + 1 == stop and _find(lexicon.exceptions, text, start, letters_end) < 0:
        marks[U(_suffix_start(kinds, lexicon.units, text, start, stop) - 1)] |= END
    elif _is_underline(kinds, text, start, stop):
        for at in range(start, stop):
            marks[U(at)] |= END
    else:
        _cut_chunk(kinds, lexicon, text, marks, start, stop)
        _rejoin(lexicon, text, marks, start, stop, covered)


@inlined
def _ends_after(bits: Any, ends: Any, carry: Any) -> tuple[Any, Any]:
    """The ends of the words that hold one of the bits, and whether the unfinished word does.

    Adding a bit to the run of ones before an end carries it there.
    """
    total = ~ends + (bits & ~ends)
    with_carry = total + carry
    return (with_carry | bits) & ends, U((total < ~ends) | (with_carry < total))


@routine
def cut_words(
    texts: MarkedTexts, kinds: Array, lexicon: Lexicon, covered: Array, chunks: Array
) -> int:
    """Writes the marks. `chunks` is room for the start and the stop of more than 32.

    Most chunks are letters that spell no exception. The others are listed without a branch, which
    would not be predictable, and cut later.
    """
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        for words in range(len(covered)):
            covered[words] = 0
        _mark_characters(kinds, text, marks, size)
        start, after_space, has_other, listed = np.int64(0), U(1), U(0), 0
        for block in range(0, size + 1, 64):
            spaces = _bits_of(marks, block, c.SPACE)
            if size - block < 64:
                spaces |= ~U(0) << U(size - block)
            changes = spaces ^ (spaces << U(1) | after_space)
            starts, stops = changes & ~spaces, changes & spaces
            others = match_bytes(marks, block, c.VISIBLE | c.LETTER, c.VISIBLE) & ~spaces
            mixed, has_other = _ends_after(others, stops, has_other)
            while stops:
                if after_space:
                    start, starts = block + trailing_zeros(starts), starts & starts - U(1)
                stop = block + trailing_zeros(stops)
                chunks[U(listed), 0], chunks[U(listed), 1] = start, stop
                exception = get(lexicon.exceptions.slots, _first_slot(text, start, stop - start))
                listed += (mixed & stops & -stops != 0) | (exception >= 0)
                marks[U(stop - 1)] |= END
                stops, after_space = stops & stops - U(1), U(1)
            if starts:
                start = block + trailing_zeros(starts)
            after_space = spaces >> U(63)
            if listed + 32 >= len(chunks) or block + 64 > size:
                for at in range(listed):
                    _cut(kinds, lexicon, text, marks, chunks[U(at), 0], chunks[U(at), 1], covered)
                listed = 0
    return 0


@inlined
def words_in(marks: Array, size: Any) -> Any:
    return count_matches(marks, 0, size, END, END)


@inlined
def _length_before(marks: Array, last: Any) -> Any:
    """Of the word that ends with the byte at `last`."""
    length = np.int64(get(marks, last) & c.VISIBLE != 0)
    while last and not get(marks, last - 1) & (END | c.SPACE):
        last -= 1
        length += get(marks, last) & c.VISIBLE != 0
    return length


@routine
def count_words(texts: MarkedTexts, rows: Array) -> int:
    """Writes `WORD_COLUMNS`, from a bit for each of 64 bytes at a time."""
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        words = content_words = content_length = letter_words = letters = non_latin = 0
        stop_words = has_content = has_letter = U(0)
        after_word = U(1)
        for block in range(0, size, 64):
            inside = first_bits(size - block)
            ends = _bits_of(marks, block, END) & inside
            visible = _bits_of(marks, block, c.VISIBLE) & inside
            letter = _bits_of(marks, block, c.LETTER) & inside
            content_ends, has_content = _ends_after(
                _bits_of(marks, block, c.CONTENT), ends, has_content
            )
            letter_ends, has_letter = _ends_after(letter, ends, has_letter)
            words += count_bits(ends)
            content_words += count_bits(content_ends)
            letter_words += count_bits(letter_ends)
            letters += count_bits(letter)
            non_latin += count_bits(_bits_of(marks, block, c.NON_LATIN) & inside)

            between = ends | _bits_of(marks, block, c.SPACE)
            starts, after_word = (between << U(1) | after_word) & visible, between >> U(63)
            others = ends & ~content_ends
            content_length += count_bits(visible) - count_bits(others & starts)
            others &= ~starts
            while others:
                content_length -= _length_before(marks, block + trailing_zeros(others))
                others &= others - U(1)

            # Words of two to four letters, and those whose ends are in the next block.
            short = (
                starts & letter & ~ends & (ends >> U(1) | ends >> U(2) | ends >> U(3) | _LAST_THREE)
            )
            while short:
                at, short = block + trailing_zeros(short), short & short - U(1)
                length = (trailing_zeros(load_word(marks, at) & EACH_BYTE | U(1 << 48)) >> 3) + 1
                key = leading(load_word(text, at), length) | U(length << 56)
                for which in range(len(_STOP_WORDS)):
                    stop_words |= U(key == _STOP_WORDS[which]) << U(which)
        row = rows[number]
        row[0], row[1], row[2], row[3] = words, content_words, content_length, letter_words
        row[4], row[5], row[6] = count_bits(stop_words), letters, non_latin
    return 0


@routine
def count_later_sentences(texts: MarkedTexts, counts: Array) -> int:
    """Those that start after a line's first. White space other than one space is a word here."""
    for number in range(len(texts.starts)):
        text, marks, size = text_of(texts, number)
        at, count = np.int64(0), 0
        while at < size:
            closers = _bits_of(marks, at, c.CLOSES)
            if not closers:
                at += 64
                continue
            first = at + trailing_zeros(closers)
            if first >= size:
                break
            at = decode(text, first)[1]
            if not get(marks, at - 1) & END:
                continue
            if first and not get(marks, first - 1) & (END | c.SPACE):
                continue
            while at < size and get(text, at) != LF:
                mark = get(marks, at)
                one_space = get(text, at) == 32 and not get(marks, at - 1) & c.SPACE
                if mark & c.OPENS or (mark & c.SPACE and not one_space):
                    count += 1
                    break
                at += 1
        counts[number] = count
    return 0
