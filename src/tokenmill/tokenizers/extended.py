"""More special tokens around any tokenizer."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tokenmill.tokenizers.base import BadText, Encoded, Tokenizer, decode_runs
from tokenmill.tokenizers.described import Described


class Extended(Described):
    """`tokens`, as spelling and id, are cut out of a text; `inner` encodes each stretch between.

    Of two spellings of one id, the later is printed.
    """

    kind = "extended"

    def __init__(self, inner: Tokenizer, *, tokens: list[tuple[str, int]], **more: Any) -> None:
        super().__init__(inner, tokens=tokens, **more)
        self.inner = inner
        self._ids = dict(tokens)
        self.spellings = {number: token for token, number in tokens}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._cut = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self.vocab_size = max(inner.vocab_size, 1 + max(self.spellings, default=0))
        self.special_ids = self._roles(inner.special_ids)
        unknown = {inner.special_ids.get("unk")}  # Ordinary text gives it too.
        self.control_ids = inner.control_ids | (self.spellings.keys() - unknown)
        self.control_ids = frozenset(self.control_ids)

    def _parts(self, text: str) -> list[str]:
        """Stretches at even places, and tokens between them."""
        return self._cut(text)

    def _before_token(self, ids: list[int], first: bool) -> list[int]:
        """What is kept of the ids of a stretch that a token follows."""
        return ids

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        if literal:
            return self.inner.encode_reference(texts, literal=True)
        parted = list(map(self._parts, texts))
        try:
            encoded = self.inner.encode_reference([s for parts in parted for s in parts[::2]])
        except BadText as error:
            ends = np.cumsum([len(parts) // 2 + 1 for parts in parted])
            raise BadText(int(np.searchsorted(ends, error.number, "right")), error.cause) from None
        if len(encoded.lengths) == len(texts):
            return encoded
        stretches = iter(encoded.rows())

        def joined(parts: list[str]) -> list[int]:
            ids: list[int] = []
            for place, token in enumerate(parts[1::2]):
                ids += self._before_token(next(stretches).tolist(), place == 0)
                ids.append(self._ids[token])
            return ids + next(stretches).tolist()

        return Encoded.from_each(map(joined, parted))

    def _spelling(self, number: int) -> str | None:
        unused = "<|unused|>" if number >= self.inner.vocab_size else None
        return self.spellings.get(number, unused)

    def _decode(self, ids: list[int]) -> str:
        return decode_runs(ids, self._spelling, self.inner.decode)

    def token_to_id(self, token: str) -> int | None:
        return self._ids[token] if token in self._ids else self.inner.token_to_id(token)

    def template(self) -> tuple[list[int], list[int]]:
        return self.inner.template()


def numbered(tokenizer: Tokenizer, tokens: list[str]) -> list[tuple[str, int]]:
    """Each token with its id: its own if the vocabulary has it, or else the next free one."""
    known = {token: tokenizer.token_to_id(token) for token in tokens}
    free = iter(range(tokenizer.vocab_size, tokenizer.vocab_size + len(known)))
    return [(token, next(free) if number is None else number) for token, number in known.items()]
