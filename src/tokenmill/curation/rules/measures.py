"""The raw numbers of each rule set, for a batch of texts. No threshold is known here."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import DataError
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import PADDING, Utf8Texts
from tokenmill.curation.rules import layout
from tokenmill.curation.rules.characters import kinds_for
from tokenmill.curation.rules.layout import (
    Array,
    JoinedWords,
    LineRules,
    MarkedTexts,
    Phrases,
    Repeats,
)
from tokenmill.curation.rules.words import cut_words, with_room

Measures = NDArray[np.int32]

_MAX_BYTES = 2**31 - 2
_MAX_COUNTERS = 1 << 24
_POLICIES = ("terms of use", "privacy policy", "cookie policy")
_PHRASES = {
    layout.LOREM_IPSUM: ("lorem ipsum",),
    layout.JAVASCRIPT: ("javascript",),
    layout.POLICY: (*_POLICIES, "uses cookies", "use of cookies", "use cookies"),
}

_count_words = NativeKernel(f"{__package__}.word_kernels", "count_words")
_count_later_sentences = NativeKernel(f"{__package__}.word_kernels", "count_later_sentences")
_measure_repetition = NativeKernel(f"{__package__}.repetition_kernels", "measure_repetition")
_measure_gopher_lines = NativeKernel(f"{__package__}.line_kernels", "measure_gopher_lines")
_measure_fineweb = NativeKernel(f"{__package__}.line_kernels", "measure_fineweb")
_clean_lines = NativeKernel(f"{__package__}.line_kernels", "clean_lines")


class TextScan:
    """Cuts texts into words once. Each method gives a group of `layout`'s columns."""

    def __init__(self, texts: Utf8Texts) -> None:
        self._largest = int(texts.sizes.max(initial=0))
        if self._largest > _MAX_BYTES:
            raise DataError(
                f"A document has {self._largest:,} bytes, and the quality rules measure at most "
                f"{_MAX_BYTES:,}. Split it."
            )
        self.texts, self._kinds, self._marked = texts, kinds_for(texts), with_room(texts)
        cut_words(self._marked, self._kinds)
        self._words: Measures | None = None

    def words(self) -> Measures:
        if self._words is None:
            self._words = _rows(self._marked, layout.WORD_COLUMNS)
            _count_words(self._marked, self._words)
        return self._words

    def repetition(self) -> Measures:
        rows = _rows(self._marked, layout.REPETITION_COLUMNS)
        offsets, firsts = np.empty((2, self._largest + 2), np.uint32)
        counters = np.empty(min(32 * self._largest + 1, _MAX_COUNTERS), np.uint8)
        data, bounds = np.empty((2, self._largest + PADDING), np.uint8)
        words = JoinedWords(data, offsets, firsts, bounds, counters)
        _measure_repetition(self._marked, self._kinds, self._repeats(), words, rows)
        return rows

    def gopher_lines(self) -> Measures:
        rows = _rows(self._marked, layout.GOPHER_LINE_COLUMNS)
        _measure_gopher_lines(self._marked, self._kinds, rows)
        return rows

    def fineweb(self, short_line_length: int) -> Measures:
        rows = _rows(self._marked, layout.FINEWEB_COLUMNS)
        _measure_fineweb(self._marked, self._kinds, self._repeats(), short_line_length, rows)
        return rows

    def c4(self, rules: LineRules) -> Measures:
        """From here on, `texts` and all measures are of the cleaned texts."""
        marks, places = self._marked.marks, self._marked.places
        self.texts, ends, stale, rows = _clean(self._marked, self._kinds, rules)
        data, starts = self.texts.data, self.texts.starts
        cut_words(MarkedTexts(data, places[stale], ends[stale], marks, places[stale]), self._kinds)
        later = np.empty(len(rows), np.int32)
        # Before stripping, since white space after a last full stop counts as a sentence.
        _count_later_sentences(MarkedTexts(data, places, ends, marks, places), later)
        rows[:, layout.C4_COLUMNS.index("sentences")] += later
        self._marked, self._words = MarkedTexts(data, starts, self.texts.stops, marks, starts), None
        return rows

    def _repeats(self) -> Repeats:
        """Room for a word or a line in every byte. What a text does not need is never touched."""
        most = self._largest + 1
        slots = max(min(8 * most, 1 << 20), most + most // 3) + 1
        return Repeats(np.empty(slots, np.uint32), np.empty((most, 2), np.uint32))


def clean(texts: Utf8Texts, rules: LineRules) -> Utf8Texts:
    return _clean(with_room(texts, np.empty(0, np.uint8)), kinds_for(texts), rules)[0]


def _clean(
    texts: MarkedTexts, kinds: Array, rules: LineRules
) -> tuple[Utf8Texts, Array, Array, Measures]:
    """With where each text stops before it is stripped, whether its marks are stale, and rows."""
    cleaned = np.empty((texts.stops - texts.starts).sum() + PADDING, np.uint8)
    rows = _rows(texts, layout.C4_COLUMNS)
    spans, stale = np.empty((3, len(rows)), np.int64), np.zeros(len(rows), np.uint8)
    _clean_lines(texts, kinds, rules, _phrases(), cleaned, spans, stale, rows)
    ends, starts, stops = spans
    return Utf8Texts(cleaned, starts, stops), ends, stale > 0, rows


def _rows(texts: MarkedTexts, columns: tuple[str, ...]) -> Measures:
    return np.zeros((len(texts.starts), len(columns)), np.int32)


@cache
def _phrases() -> Phrases:
    bits, firsts = np.zeros((0x80, 2), np.uint64), np.zeros(2, np.uint64)
    lasts, word, place = np.zeros((len(_PHRASES), 2), np.uint64), 0, 0
    for group, phrases in _PHRASES.items():
        for phrase in phrases:
            if place + len(phrase) > 64:
                word, place = word + 1, 0
            firsts[word] |= np.uint64(1 << place)
            for character in phrase:
                bits[[ord(character), ord(character.upper())], word] |= np.uint64(1 << place)
                place += 1
            lasts[group, word] |= np.uint64(1 << place - 1)
    return Phrases(bits.ravel(), firsts, lasts)
