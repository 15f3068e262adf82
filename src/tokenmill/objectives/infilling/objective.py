"""`BlankInfilling`: GLM's objective, and its published configs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.objectives.infilling.options import InfillingOptions
from tokenmill.objectives.options import settings_of

if TYPE_CHECKING:
    from tokenmill.corpus.corpus import Corpus
    from tokenmill.objectives.base import Builder
    from tokenmill.objectives.infilling.vocabulary import InfillingVocabulary
    from tokenmill.order.pieces import RowOrder
    from tokenmill.tokenizers.base import Tokenizer

_MIXED = {
    "task_mask": True,
    "bert_prob": 0.5,
    "gap_sentence_prob": 0.3,
    "gpt_min_ratio": 0.25,
    "block_mask_prob": 0.1,
    "short_seq_prob": 0.02,
}
_LONGER = _MIXED | {"seq_length": 1024, "short_seq_prob": 0.5}
_PRESETS: dict[str, dict[str, Any]] = {
    "base": {},
    "large": {},
    "roberta-large": {"task_mask": True},
    "large-chinese": _MIXED | {"bert_prob": 0.4},
    "10b": _MIXED,
    "10b-chinese": _MIXED,
    "10b-longer": _LONGER | {"bert_prob": 0.4, "single_span_prob": 0.05},
    "10b-chinese-longer": _LONGER,
}


@dataclass(frozen=True)
class BlankInfilling(InfillingOptions):
    """GLM's objective: blank out spans of a sample (Part A), then write each of them (Part B).

    A batch has `input_ids`, `targets` (int64) and `loss_mask` (float32), each [rows, width];
    `position_ids` [rows, 2, width], with positions and block positions; and for each row `sep`, the
    length of Part A, and `mode`, an index into `MODES`. A sample has at most `seq_length` tokens,
    and each span makes its row two wider. The defaults are GLM's base config.
    """

    MODES: ClassVar[tuple[str, ...]] = ("token", "sentence", "generation")
    PRESETS: ClassVar[tuple[str, ...]] = tuple(_PRESETS)

    @classmethod
    def preset(cls, name: str, seq_length: int | None = None, **changes: Any) -> BlankInfilling:
        """The objective of a published run, one of `PRESETS`, with any options changed."""
        key = str(name).lower().replace("_", "-").replace(" ", "-")
        if key not in _PRESETS:
            raise ConfigError(f"Unknown preset {name!r}. {did_you_mean(key, _PRESETS)}")
        length: dict[str, Any] = {} if seq_length is None else {"seq_length": seq_length}
        return cls(**_PRESETS[key] | length | changes)

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def tokenizer(self, corpus: Corpus) -> Tokenizer:
        """The corpus's tokenizer with the commands that these options need, which rows are in."""
        return self._vocabulary(corpus).tokenizer

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        from tokenmill.objectives.infilling.samples import BlockOrder  # Imports numba.

        if not corpus.num_tokens:
            raise DataError(f"{corpus.name} has no tokens. Give it documents that have text.")
        return BlockOrder(corpus, self, self._vocabulary(corpus), seed)

    def builder(self, corpus: Corpus) -> Builder:
        from tokenmill.objectives.infilling.batches import BatchBuilder

        return BatchBuilder(self, self._vocabulary(corpus))

    def _vocabulary(self, corpus: Corpus) -> InfillingVocabulary:
        from tokenmill.objectives.infilling.vocabulary import vocabulary_of

        return vocabulary_of(
            corpus,
            task_mask=self.task_mask,
            block_mask=self.block_mask_prob > 0 or self.context_mask_ratio > 0,
            blocks=(self.max_position_embeddings or self.seq_length) if self.sentinel_token else 1,
        )
