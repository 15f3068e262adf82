"""Finds the texts that hold any of a set of characters beyond ASCII, at the speed of memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tokenmill.core.arrays import Tokens, offsets_of


def code_points(ranges: str) -> list[int]:
    """From hexadecimal numbers and ranges, as in `88F A7CE-A7CF`."""
    ends = [[int(end, 16) for end in each.split("-")] for each in ranges.split()]
    return [point for each in ends for point in range(each[0], each[-1] + 1)]


class RareCharacters:
    def __init__(self, points: Iterable[int]) -> None:
        """Those of four bytes count by their first three, so some neighbours are found too."""
        keys = [int.from_bytes(chr(point).encode()[:3].ljust(3, b"\0"), "big") for point in points]
        self._keys = np.array(sorted(set(keys)), np.int32)
        self._leads = sorted({key >> 16 for key in keys})
        self._pairs = np.zeros(1 << 16, np.bool_)  # By the first two bytes, the second one high.
        self._pairs[self._keys >> 16 | self._keys & 0xFF00] = True

    def holders(self, texts: list[bytes]) -> list[int]:
        """The numbers of those UTF-8 texts that hold one."""
        # Most texts lack even their first bytes, and a search for one byte is quickest of all.
        numbers = [n for n, text in enumerate(texts) if any(map(text.__contains__, self._leads))]
        return [numbers[n] for n in self._search([texts[n] for n in numbers])] if numbers else []

    def _search(self, texts: list[bytes]) -> list[int]:
        joined = b"".join([*texts, b"\0\0"])
        data = np.frombuffer(joined, np.uint8)
        pairs: Tokens = np.ndarray(len(data) - 1, "<u2", joined, strides=(1,))
        leads = np.flatnonzero(data >= self._leads[0])
        leads = leads[self._pairs.take(pairs[leads])]
        if not len(leads):
            return []
        first, second, third = (data[leads + n].astype(np.int32) for n in range(3))
        keys = first << 16 | second << 8 | third * (first >= 0xE0)
        found = self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys
        offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
        return sorted(set((np.searchsorted(offsets, leads[found], side="right") - 1).tolist()))
