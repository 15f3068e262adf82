"""T5's span corruption."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.objectives.masking import Rule, fill_t5, kernel_text
from tokenmill.objectives.options import find_id, normalize, padding_id, require_id, settings_of
from tokenmill.objectives.words import token_kinds
from tokenmill.order.pieces import RowOrder
from tokenmill.order.sentences import sentence_order

_SPAN_END_PROB = 0.2


@dataclass(frozen=True)
class SpanCorruption:
    """T5's objective: an encoder reads a text with sentinels for spans, which a decoder writes.

    `input_ids`, `attention_mask` and `position_ids` are [rows, seq_length]. `decoder_input_ids`,
    `targets` and `loss_mask` are as wide as the longest possible answer.
    """

    seq_length: int
    _: KW_ONLY
    mask_prob: float = 0.15
    max_ngram: int = 10  # A span's number of words is geometric, up to this.
    max_spans: int | None = None  # Masking stops there, even if some budget is left.
    whole_words: bool = True
    short_seq_prob: float = 0.1
    sentinel_ids: Sequence[int] | None = None  # By default <extra_id_0>, <extra_id_1>, ...
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None

    def __post_init__(self) -> None:
        normalize(self, seq_length=4, max_ngram=1, max_spans=1)
        if (given := self.sentinel_ids) is not None:
            ids = list(given) if isinstance(given, Iterable) else []
            require_whole(0, **{f"sentinel_ids[{n}]": value for n, value in enumerate(ids)})
            if not ids or len(set(ids)) < len(ids):
                raise ConfigError(f"sentinel_ids is {given!r}. Give a list of different ids.")
            object.__setattr__(self, "sentinel_ids", tuple(map(int, ids)))

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        room, short = self.seq_length - 2, self.short_seq_prob
        return sentence_order(corpus, seed, room=room, short_seq_prob=short, pairs=False)

    def builder(self, corpus: Corpus) -> Builder:
        sentinels = self.sentinel_ids or _named_sentinels(corpus)
        most = max(int(self.mask_prob * (self.seq_length - 2)), 1)
        spans = min(most, self.max_spans or most)
        if len(sentinels) < spans:
            where = "sentinel_ids" if self.sentinel_ids else f"the tokenizer of {corpus.name}"
            fewer = f", lower seq_length, or set max_spans={len(sentinels)}" if sentinels else ""
            raise ConfigError(
                f"A row of seq_length {self.seq_length} may need {spans} sentinels (such as "
                f"<extra_id_0>), and {where} has {len(sentinels)}. "
                f"Give {spans} reserved ids as sentinel_ids{fewer}."
            )
        # T5's own vocabulary has no bos: its decoder starts from the pad token.
        bos = find_id(self, corpus, "bos", "cls")
        bos = self.pad_id if bos is None else bos
        bos = require_id(self, corpus, "bos", "pad") if bos is None else bos
        special = bos, require_id(self, corpus, "eos", "eod")
        kinds = token_kinds(corpus, 0, [*special, *sentinels], self.whole_words)
        cdf = 1 - (1 - _SPAN_END_PROB) ** np.arange(1.0, self.max_ngram + 1)
        cdf[-1] = 1
        rule = Rule(kinds, cdf, self.mask_prob, most, spans)
        return partial(self._build, rule, special, np.array(sentinels), padding_id(self, corpus))

    def _build(
        self,
        rule: Rule,
        special: tuple[int, int],
        sentinels: Ints,
        pad_id: int,
        text: Text,
        num_rows: int,
    ) -> NestedMap:
        width = rule.max_tokens + rule.max_spans + 1
        inputs = np.full((num_rows, self.seq_length), pad_id, np.int64)
        decoder = np.full((2, num_rows, width), pad_id, np.int64)
        sizes = fill_t5(kernel_text(text), rule, special, sentinels, inputs, decoder)
        positions = np.tile(np.arange(self.seq_length), (num_rows, 1))
        return NestedMap(
            input_ids=inputs,
            targets=decoder[1],
            loss_mask=(np.arange(width) < sizes[1, :, None]).astype(np.float32),
            position_ids=positions,
            attention_mask=(positions < sizes[0, :, None]).astype(np.int64),
            decoder_input_ids=decoder[0],
        )


def _named_sentinels(corpus: Corpus) -> list[int]:
    found: list[int] = []
    tokenizer = corpus.tokenizer
    while tokenizer and (token := tokenizer.token_to_id(f"<extra_id_{len(found)}>")) is not None:
        found.append(token)
    return found
