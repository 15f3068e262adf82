"""The second guard of exactness: a sample of the text goes through the reference too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.errors import TokenmillError
from tokenmill.core.keys import derive_key
from tokenmill.core.text import excerpt
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, Engine, ReferenceEngine

# The reference is some 200 times slower, so this share costs an eightieth of the time.
_SHARE = 16384
_EVERY = 8  # After so many calls, one in so many is sampled: asking holds the GIL.
_FIRST_BYTES = 1 << 14
_LEAST_BYTES = 64
_PIECE_BYTES = 2048


class EngineMismatch(TokenmillError):
    """A fast engine's ids differ from the reference's."""


def encode_checked(
    engine: Engine, tokenizer: Tokenizer, texts: Sequence[str], *, call: int
) -> Encoded:
    """`engine.encode(texts)`, as call number `call`. Sampled pieces join it as further texts."""
    skipped = call >= _EVERY and call % _EVERY
    if isinstance(engine, ReferenceEngine) or not len(texts) or skipped:
        return engine.encode(texts)
    given = Utf8Texts.of(texts)
    numbers, starts, stops = _sample(given, call)
    everything = Utf8Texts(
        given.data, np.append(given.starts, starts), np.append(given.stops, stops)
    )
    encoded = engine.encode(everything)
    offsets = offsets_of(encoded.lengths)
    numbers += range(len(texts), len(everything))
    if engine.name != REFERENCE:
        right = tokenizer.encode_reference([everything[number] for number in numbers])
        for number, ids in zip(numbers, right.rows(), strict=True):
            if not np.array_equal(encoded.ids[offsets[number] : offsets[number + 1]], ids):
                raise EngineMismatch(
                    f"The {engine.name} engine and the reference give different ids for "
                    f"{excerpt(everything[number])}"
                )
    return Encoded(encoded.ids[: offsets[len(texts)]], encoded.lengths[: len(texts)])


def _sample(texts: Utf8Texts, call: int) -> tuple[list[int], Ints, Ints]:
    """From keyed places: the numbers of short texts, and the bounds of pieces of long ones."""
    total = int(texts.sizes.sum())
    budget = max(total * _EVERY // _SHARE, _LEAST_BYTES) if call else _FIRST_BYTES
    key, step = derive_key("sample", total, len(texts)), max(len(texts) // 61, 1)
    numbers, bounds = [], []
    for turn in range(0, len(texts), step):
        number, room = (key + turn) % len(texts), min(budget, _PIECE_BYTES)
        start, size = int(texts.starts[number]), int(texts.stops[number] - texts.starts[number])
        if size <= room:
            numbers.append(number)
        else:
            start += key % (size - room)
            for at in start, start + room:
                while texts.data[at] & 0xC0 == 0x80:  # Inside a character.
                    at -= 1
                bounds.append(at)
        budget -= min(size, room)
        if budget <= 0:
            break
    return numbers, np.array(bounds[::2], np.int64), np.array(bounds[1::2], np.int64)
