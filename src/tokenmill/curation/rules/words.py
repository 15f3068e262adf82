"""Cuts texts into English words, by marking the last byte of each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from tokenmill.core.arrays import Bytes, offsets_of
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import PADDING, Utf8Texts
from tokenmill.curation.rules import lexicon
from tokenmill.curation.rules.characters import END, kinds_for
from tokenmill.curation.rules.layout import (
    ODD,
    SLOT_BITS,
    SPELLING_BYTES,
    Array,
    Lexicon,
    MarkedTexts,
    StringTable,
)

_cut_words = NativeKernel("tokenmill.curation.rules.word_kernels", "cut_words")


def with_room(texts: Utf8Texts, marks: Bytes | None = None) -> MarkedTexts:
    """The texts with room for their marks, which are not yet written."""
    offsets = offsets_of(texts.sizes)
    marks = np.empty(offsets[-1] + PADDING, np.uint8) if marks is None else marks
    return MarkedTexts(texts.data, texts.starts, texts.stops, marks, offsets[:-1])


def cut_words(texts: MarkedTexts, kinds: Array, tables: Lexicon | None = None) -> None:
    covered = np.empty(SPELLING_BYTES + 1, np.int64)
    _cut_words(texts, kinds, tables or _english(), covered, np.empty((512, 2), np.int64))


def _table_of(strings: Sequence[bytes]) -> StringTable:
    slots = np.full(1 << SLOT_BITS, -1, np.int16)
    for number, string in enumerate(strings):
        key = int.from_bytes(string[:8], "little") + len(string)
        slot = key * ODD % 2**64 >> 64 - SLOT_BITS
        while slots[slot] >= 0:
            slot = (slot + 1) % len(slots)
        slots[slot] = number
    spellings = np.array(strings, f"S{SPELLING_BYTES}").view(np.uint8)
    return StringTable(slots, spellings, np.array([len(each) for each in strings], np.uint8))


@cache
def _english() -> Lexicon:
    exceptions = [[word.encode() for word in words] for words in lexicon.exceptions()]
    strings = [b"".join(words) for words in exceptions]
    cuts = [sum(1 << end - 1 for end in accumulate(map(len, words))) for words in exceptions]
    units = _table_of([unit.encode() for unit in lexicon.units()])
    unused, reach = np.zeros(0, np.int64), np.zeros(1 << 16, np.uint8)

    texts = Utf8Texts.of([string.decode() for string in strings])
    marked = with_room(texts)
    cut_words(marked, kinds_for(texts), Lexicon(_table_of([]), unused, unused, reach, units))
    ends = np.flatnonzero(marked.marks[:-PADDING] & END)
    owners = np.searchsorted(marked.places, ends, "right") - 1
    plain_cuts = np.zeros(len(strings), np.int64)
    np.add.at(plain_cuts, owners, 1 << ends - marked.places[owners])
    for string, plain in zip(strings, plain_cuts.tolist(), strict=True):
        if plain.bit_count() > 1:
            beginning = int.from_bytes(string[:2], "little")
            reach[beginning] = max(reach[beginning], len(string))
    return Lexicon(_table_of(strings), np.array(cuts, np.int64), plain_cuts, reach, units)
