"""Encodes long texts a piece at a time, because tokenizers need many times a call's size."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenmill.tokenizers.base import Encoded

_BETWEEN_WORDS = re.compile("[A-Za-z](?= [A-Za-z])")


def added_tokens_allow_cuts(added: list[dict[str, Any]]) -> bool:
    """An added token may span the space between two words, or swallow it."""
    return not any(
        _BETWEEN_WORDS.search(f"a{token['content']}a")
        or (token.get("rstrip") and token["content"][-1:].isalpha())
        for token in added
    )


def encode_in_pieces(
    encode: Callable[[list[str]], Encoded], texts: list[str], max_chars: int, dtype: np.dtype[Any]
) -> Encoded:
    """`encode(texts)`, for a tokenizer that starts afresh at a space between two ASCII letters."""
    if max(map(len, texts), default=0) <= max_chars:
        return encode(texts)
    ids, lengths = [], np.zeros(len(texts), np.int64)
    for owners, pieces in _batches(texts, max_chars):
        encoded = encode(pieces)
        ids.append(encoded.ids.astype(dtype))
        lengths[owners] += encoded.lengths
    return Encoded(np.concatenate(ids), lengths)


def _batches(texts: list[str], max_chars: int) -> Iterator[tuple[list[int], list[str]]]:
    """Pieces and the texts that they belong to. A batch has at most one piece of each text."""
    owners: list[int] = []
    pieces: list[str] = []
    for number, text in enumerate(texts):
        start = 0
        while cut := _BETWEEN_WORDS.search(text, start + max_chars):
            yield [*owners, number], [*pieces, text[start : cut.end()]]
            owners, pieces, start = [], [], cut.end()
        owners.append(number)
        pieces.append(text[start:])
    yield owners, pieces
