"""Words as hashes, without case, accents or punctuation: what duplicates and benchmarks match by.

In a script without spaces, each character counts as a word.
"""

from __future__ import annotations

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import CODE_POINTS, Utf8Texts, survey

SEPARATOR, LETTER, ALONE, IGNORED = range(4)  # The low bits of a character's entry.
BASE = 0x9E3779B97F4A7C15  # Of the polynomial that sums words up.
SIGNATURE_VALUES = 128
_WITHOUT_SPACES = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_ACCENTS = re.compile("[\u0300-\u036f]")
_characters = np.zeros(CODE_POINTS, np.uint32)  # Zero until a character is first met.
_sum_words, _sign = (NativeKernel(f"{__package__}.kernels", name) for name in ("sum_words", "sign"))
_FACTORS, _TERMS = (
    np.array([xxhash.xxh32_intdigest(bytes([n]), seed) | 1 for n in range(SIGNATURE_VALUES)], "u4")
    for seed in (1, 2)
)


def _entry(char: str) -> int:
    category = unicodedata.category(char)
    if _ACCENTS.match(char) or char in "\xad\u200c\u200d\u2060\ufeff":
        return 4 | IGNORED
    if category[0] not in "LMN":
        return 4 | SEPARATOR
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", char)).casefold()
    kind = ALONE if _WITHOUT_SPACES.match(plain) else LETTER
    return (xxhash.xxh32_intdigest(plain.encode()) | 7) ^ 3 | kind


class Words(NamedTuple):
    """The hash of the `n` words before place `i` is `sums[i] - sums[i - n] * BASE**n`."""

    sums: Any
    offsets: Ints  # The place before each text's first word, and then the last place.

    @classmethod
    def of(cls, texts: Utf8Texts) -> Words:
        new = survey(texts, _characters)[0]
        new += [] if _characters[127] else range(128)
        _characters[new] = [_entry(chr(point)) for point in new]
        sums = np.empty(int(texts.sizes.sum()) // 2 + len(texts) + 2, np.uint64)
        offsets = np.empty(len(texts) + 1, np.int64)
        _sum_words(texts.data, texts.starts, texts.stops, _characters, sums, offsets)
        return cls(sums[: offsets[-1] + 1], offsets)

    def grams(self, stops: Ints, sizes: Ints) -> Any:
        return (
            self.sums[stops] - self.sums[stops - sizes] * powers(int(sizes.max(initial=0)))[sizes]
        )

    def signatures(self, size: int) -> Any:
        """MinHash of each text's n-grams of `size` words, 16 bits a value. Zeros without any."""
        out = np.zeros((len(self.offsets) - 1, SIGNATURE_VALUES), np.uint16)
        least = np.empty(SIGNATURE_VALUES, np.uint32)
        power = np.array([pow(BASE, size, 1 << 64)], np.uint64)
        _sign(self, size, power, _FACTORS, _TERMS, least, out)
        return out


def powers(most: int) -> Any:
    return np.array([pow(BASE, n, 1 << 64) for n in range(most + 1)], np.uint64)


def word_ranges(text: str) -> tuple[Ints, Ints]:
    """The bytes at which the words of a text start and stop, once `Words.of` has seen it."""
    points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    offsets = offsets_of(np.searchsorted([0, 0x80, 0x800, 0x10000], points, side="right"))
    places = np.flatnonzero(_characters[points] & 3 != IGNORED)
    kinds = _characters[points[places]] & 3
    goes_on = (kinds[1:] == LETTER) & (kinds[:-1] == LETTER)
    opens = (kinds != SEPARATOR) & np.append(True, ~goes_on)
    closes = (kinds != SEPARATOR) & np.append(~goes_on, True)
    return offsets[places[opens]], offsets[places[closes] + 1]
