"""The two ways in which Megatron's flags change a SentencePiece model's ids."""

from __future__ import annotations

import re

from tokenmill.tokenizers.base import BadText, Encoded, Tokenizer
from tokenmill.tokenizers.extended import Extended

_MARK = "☯"
_EXTRA_SPACE = re.compile(r"(?<= )(?= )|^ | $")


class LegacySpecials(Extended):
    """Between two special tokens, a lone word-start piece at the front is dropped."""

    kind = "sentencepiece-legacy"

    def _before_token(self, ids: list[int], first: bool) -> list[int]:
        return ids[1:] if not first and ids[:1] == [self.inner.token_to_id("▁")] else ids


class KeptSpaces(Extended):
    """Keeps the spaces that a model collapses: each is encoded before a mark, which is dropped."""

    kind = "sentencepiece-spaces"

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        return Encoded.from_each(self._encode(number, text) for number, text in enumerate(texts))

    def _encode(self, number: int, text: str) -> list[int]:
        if _MARK in text:
            raise BadText(number, f"it holds {_MARK}, which Megatron's way to keep spaces deletes")
        parts = _EXTRA_SPACE.sub(f" {_MARK} ", text).rstrip().split(_MARK)
        rows = self.inner.encode_reference([part + _MARK for part in parts if part]).rows()
        return [each for row in rows for each in row[:-1].tolist()]


def collapses_spaces(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("x  y") == tokenizer.encode("x y")
