"""Encodes long texts a piece at a time, because tokenizers need many times a call's size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenmill.tokenizers.base import Encode, Encoded, Tokenizer

# From a text and a place in it to the next (stop, start) at which the tokenizer starts afresh: the
# text's ids are those of `text[:stop]`, then those of `text[start:]`. None if there is none.
FindCut = Callable[[str, int], "tuple[int, int] | None"]

_REFERENCE_CHARS = 1 << 18


def no_cut(text: str, start: int) -> None:
    return None


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer of a `tokenizer.json`, with its sequences laid flat."""
    if not part:
        return []
    inner = part.get("normalizers", part.get("pretokenizers"))
    return [part] if inner is None else [step for each in inner for step in steps_of(each)]


def reference_in_pieces(
    tokenizer: Tokenizer, find_cut: FindCut, *, literal: bool = False
) -> Encode:
    return partial(
        encode_in_pieces,
        partial(tokenizer.encode_reference, literal=literal),
        find_cut=find_cut,
        max_chars=_REFERENCE_CHARS,
        vocab_size=tokenizer.vocab_size,
    )


def encode_in_pieces(
    encode: Callable[[list[str]], Encoded],
    texts: Sequence[str],
    find_cut: FindCut,
    max_chars: int,
    vocab_size: int,
) -> Encoded:
    """`encode(texts)`, with each text cut at the first chance after every `max_chars`."""
    texts = list(texts)
    if max(map(len, texts), default=0) <= max_chars:
        return encode(texts)
    ids, lengths = [], np.zeros(len(texts), np.int64)
    for owners, pieces in _batches(texts, find_cut, max_chars):
        encoded = encode(pieces)
        ids.append(encoded.ids.astype(np.min_scalar_type(vocab_size)))
        lengths[owners] += encoded.lengths
    return Encoded(np.concatenate(ids), lengths)


def _batches(
    texts: list[str], find_cut: FindCut, max_chars: int
) -> Iterator[tuple[list[int], list[str]]]:
    """Pieces and the texts that they belong to. A batch has at most one piece of each text."""
    owners: list[int] = []
    pieces: list[str] = []
    for number, text in enumerate(texts):
        for later, piece in enumerate(pieces_of(text, find_cut, max_chars)):
            if later:
                yield owners, pieces
                owners, pieces = [], []
            owners.append(number)
            pieces.append(piece)
    yield owners, pieces


def pieces_of(text: str, find_cut: FindCut, max_chars: int) -> Iterator[str]:
    start = 0
    while len(text) - start > max_chars and (cut := find_cut(text, start + max_chars)):
        yield text[start : cut[0]]
        start = cut[1]
    yield text[start:]
