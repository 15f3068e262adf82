"""The second guard of exactness: a sample of every block goes through the reference too."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.errors import TokenmillError
from tokenmill.core.keys import derive_key
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, Engine

# The reference is some 200 times slower, so a share of 1 in 8,192 costs a fortieth of the time.
_SHARE = 8192
_FIRST_CHARS = 1 << 14
_LEAST_CHARS = 64
_PIECE_CHARS = 2048


class EngineMismatch(TokenmillError):
    """A fast engine's ids differ from the reference's."""


def encode_checked(
    engine: Engine, tokenizer: Tokenizer, texts: list[str], *, first: bool
) -> Encoded:
    """`engine.encode(texts)`. The sampled pieces join that call, to wait for the engine once."""
    if engine.name == REFERENCE or not texts:
        return engine.encode(texts)
    numbers, pieces = _sample(texts, first)
    everything = texts + pieces
    encoded = engine.encode(everything)
    offsets = offsets_of(encoded.lengths)
    numbers += range(len(texts), len(everything))
    right = tokenizer.encode_reference([everything[number] for number in numbers])
    for number, ids in zip(numbers, right.rows(), strict=True):
        if not np.array_equal(encoded.ids[offsets[number] : offsets[number + 1]], ids):
            raise EngineMismatch(
                f"The {engine.name} engine and the reference give different ids for "
                f"{excerpt(everything[number])}"
            )
    return Encoded(encoded.ids[: offsets[len(texts)]], encoded.lengths[: len(texts)])


def _sample(texts: list[str], first: bool) -> tuple[list[int], list[str]]:
    """From keyed places: the numbers of short texts, and pieces of long ones."""
    chars = sum(map(len, texts))
    budget = _FIRST_CHARS if first else max(chars // _SHARE, _LEAST_CHARS)
    start, step = derive_key("sample", chars, len(texts)), max(len(texts) // 61, 1)
    numbers, pieces = [], []
    for turn in range(0, len(texts), step):
        number = (start + turn) % len(texts)
        text, room = texts[number], min(budget, _PIECE_CHARS)
        if len(text) <= room:
            numbers.append(number)
        else:
            at = start % (len(text) - room)
            pieces.append(text[at : at + room])
        budget -= min(len(text), room)
        if budget <= 0:
            break
    return numbers, pieces
