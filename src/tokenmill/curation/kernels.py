"""The hot loops of duplicates and decontamination."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, read_at, routine
from tokenmill.core.native_text import decode
from tokenmill.curation.words import ALONE, BASE, IGNORED, LETTER, SIGNATURE_VALUES, Words

Array = Any  # numba types them when it compiles.
U = np.uint64
_BASE, _MIXER = U(BASE), U(0xC2B2AE3D27D4EB4F)


@inlined
def _mixed(value: Any) -> Any:
    value = (value ^ value >> U(32)) * _MIXER
    return value ^ value >> U(29)


@routine
def sum_words(
    data: Array, starts: Array, stops: Array, characters: Array, sums: Array, offsets: Array
) -> int:
    count, total = 0, U(0)
    sums[0] = offsets[0] = 0
    for text in range(len(starts)):
        at, stop, word, alone = starts[text], stops[text], U(0), False
        while at < stop:  # Choices, not branches: the CPU cannot guess where words end.
            point, at = decode(data, at)
            entry = characters[U(point)]
            kind = entry & 3
            if kind == IGNORED:
                continue
            ends = (word != 0) & ((kind != LETTER) | alone)
            longer = sums[U(count + 1)] = total * _BASE + _mixed(word)
            count, total, word = count + ends, longer if ends else total, U(0) if ends else word
            word = (word + U(entry)) * _MIXER | U(1) if kind else U(0)
            alone = kind == ALONE
        if word:
            count, total = count + 1, total * _BASE + _mixed(word)
            sums[U(count)] = total
        offsets[text + 1] = count
    return 0


@routine
def sign(
    words: Words, size: int, power: Array, factors: Array, terms: Array, least: Array, out: Array
) -> int:
    for text in range(len(out)):
        first, last = words.offsets[text] + size, words.offsets[text + 1]
        if first > last:
            continue
        for value in range(SIGNATURE_VALUES):
            least[value] = 0xFFFFFFFF
        for stop in range(first, last + 1):
            gram = words.sums[U(stop)] - words.sums[U(stop - size)] * power[0]
            key = np.uint32(_mixed(gram))
            for value in range(SIGNATURE_VALUES):
                least[value] = min(least[value], np.uint32(key * factors[value] + terms[value]))
        for value in range(SIGNATURE_VALUES):
            out[text, value] = least[value] & 0xFFFF
    return 0


@inlined
def _slot(table: Any, gram: Any) -> Any:
    """Where `gram` is, or else belongs."""
    mask = U(len(table.slots) - 1)
    slot = _mixed(gram) & mask
    while table.slots[slot] >= 0 and table.grams[U(table.slots[slot])] != gram:
        slot = (slot + U(1)) & mask
    return slot


@routine
def fill_grams(table: Any) -> int:
    for number in range(len(table.grams)):
        table.slots[_slot(table, table.grams[number])] = number
    return 0


@inlined
def _gram_at(table: Any, words: Words, powers: Array, stop: Any, size: Any) -> Any:
    gram = words.sums[U(stop)] - words.sums[U(stop - size)] * powers[U(size)]
    return table.slots[_slot(table, gram)]


@routine
def find_grams(
    words: Words,
    grams: Any,
    endings: Any,
    sizes: Array,
    powers: Array,
    holders: Array,
    found: Array,
    counts: Array,
) -> int:
    """Lists each text's grams once, and gives their number, or -1 if `found` is too small.

    `sizes` fall. All but the first are tried only where one of the `endings`, of the last size, is.
    """
    total = 0
    for text in range(len(counts)):
        start, before = words.offsets[text], total
        for stop in range(start + sizes[len(sizes) - 1], words.offsets[text + 1] + 1):
            shorter = _gram_at(endings, words, powers, stop, sizes[len(sizes) - 1]) >= 0
            for place in range(len(sizes) if shorter else 1):
                if stop - sizes[place] < start:
                    continue
                number = _gram_at(grams, words, powers, stop, sizes[place])
                if number >= 0 and holders[number] != text + 1:
                    if total == len(found):
                        return -1
                    holders[number], found[total] = text + 1, number
                    total += 1
        counts[text] = total - before
    return total


@routine
def band_keys(signatures: Array, first: int, rows: int, keys: Array) -> int:
    for text in range(len(keys)):
        key = U(first)
        for value in range(first, first + rows):
            key = _mixed(key + U(signatures[text, value]) + U(1)) * _BASE
        keys[text] = key
    return 0


@routine
def gather(descriptor: int, numbers: Array, out: Array) -> int:
    """Reads a row of bytes for each number. Zero if the file fails."""
    for place in range(len(numbers)):
        size = out.shape[1]
        if read_at(descriptor, out.ctypes.data + place * size, size, numbers[place] * size) != size:
            return 0
    return 1


@inlined
def _read_signature(files: Any, number: Any, into: Array) -> Any:
    own, size = number >= files.earlier, 2 * SIGNATURE_VALUES
    descriptor = files.signatures if own else files.earlier_signatures
    place = (number - files.earlier if own else number) * size
    return read_at(descriptor, into.ctypes.data, size, place) == size


@routine
def confirm(
    files: Any,
    first: int,
    documents: Array,
    candidates: Array,
    least_equal: int,
    twins: Array,
    equal: Array,
    both: Array,
    word: Array,
) -> int:
    """Gives each document the likest candidate that stays, or that stays in a candidate's place.

    Pairs are sorted, and `twins` and `equal` are those of the documents from `first` on. Zero if
    a file fails.
    """
    own, other, loaded, compared = both[0], both[1], -1, -1
    for pair in range(len(documents)):
        document, candidate = documents[pair], candidates[pair]
        if document != loaded:
            loaded, compared = document, -1
            if not _read_signature(files, document, own):
                return 0
        word[0] = -1
        if candidate >= first:
            word[0] = twins[candidate - first]
        elif candidate >= files.earlier:
            size = read_at(files.twins, word.ctypes.data, 8, 8 * (candidate - files.earlier))
            if size != 8:
                return 0
        candidate = word[0] if word[0] >= 0 else candidate
        place = document - first
        if candidate in (compared, twins[place]):
            continue
        if not _read_signature(files, candidate, other):
            return 0
        compared, same = candidate, 0
        for value in range(SIGNATURE_VALUES):
            same += own[value] == other[value]
        if same >= least_equal and same > equal[place]:
            twins[place], equal[place] = candidate, same
    return 1
