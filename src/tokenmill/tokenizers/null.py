"""Megatron's NullTokenizer: the text is the ids."""

from __future__ import annotations

from itertools import count

from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import BadText, Encoded
from tokenmill.tokenizers.described import Described


class NullTokenizer(Described):
    kind = "null"
    control_ids = frozenset()

    def __init__(self, *, vocab_size: int, eod: int | None = None) -> None:
        require_whole(1, vocab_size=vocab_size)
        if vocab_size > 1 << 31:
            raise ConfigError(f"The vocabulary size is {vocab_size}. Give at most {1 << 31}.")
        eod = vocab_size - 1 if eod is None else eod
        if not 0 <= eod < vocab_size:
            raise ConfigError(f"The end-of-document id is {eod}. Give 0 to {vocab_size - 1}.")
        super().__init__(vocab_size=vocab_size, eod=eod)
        self.vocab_size, self.special_ids = vocab_size, {"eod": eod}

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        return Encoded.from_each(map(self._ids, count(), texts))

    def _ids(self, number: int, text: str) -> list[int]:
        words = text.split(" ") if text else []
        try:
            ids = list(map(int, words))
            if min(ids, default=0) >= 0 and max(ids, default=0) < self.vocab_size:
                return ids
        except ValueError:
            pass
        wrong = next(word for word in words if self.token_to_id(word) is None)
        raise BadText(
            number,
            f"{excerpt(wrong, 30)} is not an id from 0 to {self.vocab_size - 1} "
            "(NullTokenizer takes ids joined by single spaces)",
        )

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def token_to_id(self, token: str) -> int | None:
        try:
            return int(token) if 0 <= int(token) < self.vocab_size else None
        except ValueError:
            return None
