"""The second guard of exactness: a sample of every block goes through the reference too."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.keys import derive_key
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.engines import Engine

# The reference is some 200 times slower, so a share of 1 in 8,192 costs a fortieth of the time.
_SHARE = 8192
_FIRST_CHARS = 1 << 14
_LEAST_CHARS = 64
_PIECE_CHARS = 2048


class EngineMismatch(Exception):
    """A fast engine's ids differ from the reference's."""


def check_sample(
    engine: Engine, tokenizer: Tokenizer, texts: list[str], encoded: Encoded, *, first: bool
) -> None:
    """Compare texts from keyed places. Of one that is too long, a piece is encoded afresh."""
    chars = sum(map(len, texts))
    budget = _FIRST_CHARS if first else max(chars // _SHARE, _LEAST_CHARS)
    offsets = offsets_of(encoded.lengths)
    start, step = derive_key("sample", chars, len(texts)), max(len(texts) // 61, 1)
    sample, found = [], []
    for turn in range(0, len(texts), step):
        number = (start + turn) % len(texts)
        text, room = texts[number], min(budget, _PIECE_CHARS)
        if len(text) <= room:
            found.append(encoded.ids[offsets[number] : offsets[number + 1]])
        else:
            text = text[start % (len(text) - room) :][:room]
            found.append(engine.encode([text]).ids)
        sample.append(text)
        budget -= len(text)
        if budget <= 0:
            break
    for text, ids, right in zip(
        sample, found, tokenizer.encode_reference(sample).rows(), strict=True
    ):
        if not np.array_equal(ids, right):
            raise EngineMismatch(
                f"The {engine.name} engine and the reference give different ids for {excerpt(text)}"
            )
