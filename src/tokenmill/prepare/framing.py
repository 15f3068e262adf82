"""Puts the special tokens around tokenized texts, by Megatron's rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core import utf8
from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of, ranges_of
from tokenmill.core.errors import ConfigError
from tokenmill.core.native import NativeKernel
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.index import dtype_for
from tokenmill.prepare.recipe import Recipe
from tokenmill.tokenizers.base import Encoded, Tokenizer

_spread = NativeKernel("tokenmill.prepare.kernels", "spread")


@dataclass(frozen=True)
class Framing:
    dtype: np.dtype[Any]
    bos: int | None  # Before a document's first sequence.
    before: list[int]  # Before every sequence.
    after: list[int]
    eod: int | None  # After a document's last sequence.

    @classmethod
    def of(cls, recipe: Recipe, tokenizer: Tokenizer) -> Framing:
        ids = special_ids(recipe, tokenizer)
        bos = ids.get("bos", ids.get("cls")) if recipe.prepend_bos else None
        if recipe.prepend_bos and bos is None:
            raise ConfigError("The tokenizer has no begin token. Leave out --prepend-bos.")
        if recipe.append_eod and "eod" not in ids:
            raise ConfigError(
                "The tokenizer has no end-of-document token. Name one of its tokens with "
                "--eod-token, or leave out --append-eod."
            )
        before, after = tokenizer.template() if recipe.apply_template else ([], [])
        eod = ids["eod"] if recipe.append_eod else None
        return cls(dtype_for(tokenizer.vocab_size), bos, before, after, eod)

    def documents(
        self,
        encoded: Encoded,
        texts_per_document: Ints,
        lines: Ints,
        mask: Bytes | None = None,
        end_loss: Bytes | None = None,
    ) -> Documents:
        """A text without tokens is no sequence, and a document without sequences stays empty.

        With a `mask` over the ids, each document is one text. The tokens put before it have no
        loss, and `end_loss` says for each document whether those after it have.
        """
        lengths = encoded.lengths + len(self.before) + len(self.after)
        bounds = offsets_of(lengths > 0)[offsets_of(texts_per_document)]
        lengths = lengths[lengths > 0]
        counts = np.diff(bounds)
        firsts, lasts = bounds[:-1][counts > 0], bounds[1:][counts > 0] - 1
        lengths[firsts] += self.bos is not None
        lengths[lasts] += self.eod is not None

        offsets = offsets_of(lengths)
        heads, tails = offsets[:-1].copy(), offsets[1:].copy()
        added: list[tuple[Ints, int]] = []
        if self.bos is not None:
            added.append((heads[firsts], self.bos))
            heads[firsts] += 1
        if self.eod is not None:
            tails[lasts] -= 1
            added.append((tails[lasts], self.eod))
        added += [(heads + at, token) for at, token in enumerate(self.before)]
        added += [(tails + at, token) for at, token in enumerate(self.after, -len(self.after))]

        if not added:
            return Documents(
                encoded.ids.astype(self.dtype, copy=False), lengths, counts, lines, mask
            )
        tokens = np.empty(offsets[-1], self.dtype)
        starts, stops = heads + len(self.before), tails - len(self.after)
        _fill(tokens, starts, stops, encoded.ids)
        for places, token in added:
            tokens[places] = token
        if mask is not None and end_loss is not None:
            own, mask = mask, np.zeros(len(tokens), np.uint8)
            _fill(mask, starts, stops, own)
            for back in range(len(self.after) + (self.eod is not None)):
                mask[offsets[1:] - 1 - back] = end_loss[counts > 0]
        return Documents(tokens, lengths, counts, lines, mask)


def _fill(target: Tokens, starts: Ints, stops: Ints, values: Tokens) -> None:
    """Puts `values` into the ranges of `target`, in order."""
    assert (stops - starts).sum() == len(values)
    if target.nbytes < utf8.KERNEL_BYTES:
        target[ranges_of(starts, stops - starts)] = values
    else:
        _spread(np.ascontiguousarray(values), starts, stops, target)


def special_ids(recipe: Recipe, tokenizer: Tokenizer) -> dict[str, int]:
    """The tokenizer's ids by role, with the end-of-document token that the user named."""
    ids = dict(tokenizer.special_ids)
    if recipe.eod_token is not None:
        eod = tokenizer.token_to_id(recipe.eod_token)
        if eod is None:
            raise ConfigError(
                f"--eod-token {recipe.eod_token!r} is not a token of the tokenizer. "
                "Spell it as the vocabulary does."
            )
        ids["eod"] = eod
    return ids
