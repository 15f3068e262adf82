"""Texts as UTF-8 in one array, so that they go from a file to the ids without a Python object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.core.native import NativeKernel

CODE_POINTS = 0x110000
_survey = NativeKernel("tokenmill.core.native_text", "survey")
PADDING = 64  # Kernels load whole words, and so read beyond a text's end.
KERNEL_BYTES = 256 << 10  # Less than this is left to Python, so a small build loads no kernel.


class Utf8Texts(Sequence[str]):
    """Text `n` is `data[starts[n] : stops[n]]`, and is decoded only when it is asked for.

    Each text is valid UTF-8, and at least `PADDING` bytes of `data` follow it. What lies between
    the texts is unspecified.
    """

    def __init__(self, data: Bytes, starts: Ints, stops: Ints) -> None:
        assert len(starts) == len(stops) and stops.max(initial=0) + PADDING <= len(data)
        self.data = data
        self.starts, self.stops = np.ascontiguousarray(starts), np.ascontiguousarray(stops)

    @classmethod
    def of(cls, texts: Sequence[str]) -> Utf8Texts:
        if isinstance(texts, Utf8Texts):
            return texts
        parts = [text.encode() for text in texts]
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        data = np.frombuffer(b"".join([*parts, bytes(PADDING)]), np.uint8)
        return cls(data, offsets[:-1], offsets[1:])

    @property
    def sizes(self) -> Ints:
        """In bytes."""
        return self.stops - self.starts

    def take(self, which: Any) -> Utf8Texts:
        """Those that a slice, a mask or an array of numbers picks, without a copy of their text."""
        return Utf8Texts(self.data, self.starts[which], self.stops[which])

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> Utf8Texts: ...

    def __getitem__(self, index: int | slice) -> str | Utf8Texts:
        if isinstance(index, slice):
            return self.take(index)
        return str(self.data[self.starts[index] : self.stops[index]].data, "utf-8")

    def __iter__(self) -> Iterator[str]:
        view = self.data.data
        for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True):
            yield str(view[start:stop], "utf-8")


def survey(texts: Utf8Texts, known: Any) -> tuple[list[int], Ints]:
    """The code points beyond ASCII at which `known` is zero, and the texts that hold any."""
    seen, new = np.empty(CODE_POINTS // 8, np.uint8), np.empty(CODE_POINTS, np.int32)
    holders = np.zeros(len(texts), np.uint8)
    count = _survey(texts.data, texts.starts, texts.stops, known, seen, new, holders)
    return new[:count].tolist(), np.flatnonzero(holders)
