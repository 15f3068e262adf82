"""BERT's masked language model."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.objectives.masking import Rule, fill_bert, kernel_text
from tokenmill.objectives.options import normalize, padding_id, require_id, settings_of
from tokenmill.objectives.words import SPECIAL, token_kinds
from tokenmill.order.pieces import RowOrder
from tokenmill.order.sentences import sentence_order


@dataclass(frozen=True)
class MaskedLM:
    """BERT's objective: predict masked words in `[CLS] A [SEP]`, or in `[CLS] A [SEP] B [SEP]`.

    Each key is [rows, seq_length]. `targets` is the row before masking, and `loss_mask` marks the
    chosen tokens. With `sentence_pairs`, `is_random` [rows] is 1 where A and B were swapped.
    """

    seq_length: int
    _: KW_ONLY
    mask_prob: float = 0.15
    max_ngram: int = 3  # A span has n words with weight 1/n.
    whole_words: bool = True
    short_seq_prob: float = 0.1
    sentence_pairs: bool = False
    cls_id: int | None = None
    sep_id: int | None = None
    mask_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None  # Random replacements are the ordinary ids below it.

    def __post_init__(self) -> None:
        normalize(self, seq_length=5, max_ngram=1, vocab_size=1)

    @property
    def _room(self) -> int:
        return self.seq_length - (3 if self.sentence_pairs else 2)

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        short, pairs = self.short_seq_prob, self.sentence_pairs
        return sentence_order(corpus, seed, room=self._room, short_seq_prob=short, pairs=pairs)

    def builder(self, corpus: Corpus) -> Builder:
        mask = require_id(self, corpus, "mask")
        special = (
            require_id(self, corpus, "cls", "bos"),
            require_id(self, corpus, "sep", "eos"),
            mask,
        )
        vocab_size = self.vocab_size or corpus.vocab_size or 0
        reserved = special if self.pad_id is None else (*special, self.pad_id)
        kinds = token_kinds(corpus, vocab_size, reserved, self.whole_words)
        ordinary = np.flatnonzero(kinds[:vocab_size] != SPECIAL)
        if not len(ordinary):
            raise ConfigError(
                f"MaskedLM draws random tokens, and knows no ordinary id of {corpus.name}. "
                "Give the tokenizer's vocab_size."
            )
        cdf = np.cumsum(1 / np.arange(1, self.max_ngram + 1))
        most = max(int(self.mask_prob * self._room), 1)
        rule = Rule(kinds, cdf / cdf[-1], self.mask_prob, most, most)
        return partial(self._build, rule, special, ordinary, padding_id(self, corpus))

    def _build(
        self,
        rule: Rule,
        special: tuple[int, int, int],
        ordinary: Ints,
        pad_id: int,
        text: Text,
        num_rows: int,
    ) -> NestedMap:
        batch, ids = blank_rows(num_rows, self.seq_length, pad_id)
        fill_bert(kernel_text(text), rule, special, ordinary, ids, batch["loss_mask"])
        if self.sentence_pairs:
            batch["is_random"] = np.zeros(num_rows, np.int64)
            batch["is_random"][: len(text.keys)] = text.flags[text.row_offsets[:-1]]
        return batch


def blank_rows(num_rows: int, width: int, pad_id: int) -> tuple[NestedMap, Ints]:
    """A batch of padding, and the array that holds its integer keys."""
    ids = np.empty((5, num_rows, width), np.int64)
    ids[:2], ids[2:4], ids[4] = pad_id, 0, np.arange(width)
    keys = "input_ids", "targets", "token_type_ids", "attention_mask", "position_ids"
    loss_mask = np.zeros((num_rows, width), np.float32)
    return NestedMap(zip(keys, ids, strict=True), loss_mask=loss_mask), ids
