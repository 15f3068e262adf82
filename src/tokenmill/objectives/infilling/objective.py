"""`BlankInfilling`: its options, and GLM's published configs."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.objectives.options import normalize, settings_of

if TYPE_CHECKING:
    from tokenmill.corpus.corpus import Corpus
    from tokenmill.objectives.base import Builder
    from tokenmill.objectives.infilling.vocabulary import Vocabulary
    from tokenmill.order.pieces import RowOrder
    from tokenmill.tokenizers.base import Tokenizer

MIN_SHORT_LENGTH = 32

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
# Layouts, and the options that would have no effect on them.
_WITHOUT = {
    "masked_lm": (
        "encoder_decoder",
        "no_shuffle_block",
        "no_block_position",
        "sentinel_token",
        "random_position",
        "block_mask_prob",
        "context_mask_ratio",
    ),
    "encoder_decoder": ("no_shuffle_block", "no_block_position"),
}


@dataclass(frozen=True)
class BlankInfilling:
    """GLM's objective: blank out spans of a sample (Part A), then write each of them (Part B).

    A batch has `input_ids`, `targets` (int64) and `loss_mask` (float32), each [rows, width];
    `position_ids` [rows, 2, width], with positions and block positions; and for each row `sep`, the
    length of Part A, and `mode`, an index into `MODES`. A sample has at most `seq_length` tokens,
    and each span makes its row two wider. The defaults are GLM's base config.
    """

    MODES: ClassVar[tuple[str, ...]] = ("token", "sentence", "generation")
    PRESETS: ClassVar[tuple[str, ...]] = tuple(_PRESETS)

    seq_length: int = 512
    _: KW_ONLY
    sample_one_document: bool = False  # Do not fill a short document's sample with others.
    non_sentence_start: float = 0.0  # Chance that a long document's sample starts anywhere.
    short_seq_prob: float = 0.0  # Chance that a sample is shortened.
    single_span_prob: float = 0.0  # Chance of token mode with one span, before the next two.
    bert_prob: float = 1.0  # Chance of token mode.
    gap_sentence_prob: float = 0.0  # Chance of sentence mode. The rest is generation mode.
    avg_block_length: float = 3.0  # Token mode: the Poisson mean of a span's length.
    gap_sentence_ratio: float = 0.15  # Sentence mode: the share of the sample to mask.
    gpt_min_ratio: float = 0.5  # Generation mode: the least share of the sample to mask.
    gpt_infill_prob: float = 0.5  # Generation mode: chance that the span is the suffix.
    task_mask: bool = False  # [sMASK] in sentence mode and [gMASK] in generation mode.
    block_mask_prob: float = 0.0  # Token mode: chance that an input of Part B is [dBLOCK].
    context_mask_ratio: float = 0.0  # Token mode: share of the sample to hide beside the blanks.
    no_shuffle_block: bool = False  # Part B in the text's order.
    no_block_position: bool = False  # Block position 1 on all of Part B.
    random_position: bool = False  # Add a random offset to a row's positions.
    sentinel_token: bool = False  # Numbered masks and starts, in place of Part B's positions.
    max_position_embeddings: int | None = None  # The number of sentinels; `seq_length` if unset.
    masked_lm: bool = False  # No Part B: each token of a span becomes [MASK].
    encoder_decoder: bool = False  # Part B goes to `decoder_input_ids`.
    fixed_shape: bool = False  # Pad every batch to the widest row that can occur.

    def __post_init__(self) -> None:
        normalize(self, seq_length=4, max_position_embeddings=4, avg_block_length=0)
        if self.bert_prob + self.gap_sentence_prob > 1 + 1e-9:
            raise ConfigError(
                f"bert_prob is {self.bert_prob} and gap_sentence_prob is {self.gap_sentence_prob}, "
                f"which is more than 1 in all. Set bert_prob to {1 - self.gap_sentence_prob:g} or "
                "less; what is left goes to generation mode."
            )
        if self.short_seq_prob and self.seq_length < MIN_SHORT_LENGTH + 2:
            raise ConfigError(
                f"short_seq_prob shortens samples to {MIN_SHORT_LENGTH} tokens or more, and "
                f"seq_length is {self.seq_length}. Set seq_length to {MIN_SHORT_LENGTH + 2} or "
                "more, or short_seq_prob to 0."
            )
        if self.seq_length > (self.max_position_embeddings or self.seq_length):
            raise ConfigError(
                f"seq_length is {self.seq_length}, more than max_position_embeddings, "
                f"{self.max_position_embeddings}. Shorten the one or raise the other."
            )
        if self.masked_lm and self.bert_prob < 1:
            raise ConfigError(
                f"masked_lm has only token mode, and bert_prob is {self.bert_prob}. Set it to 1."
            )
        for layout, others in _WITHOUT.items():
            for other in others:
                if getattr(self, layout) and getattr(self, other):
                    raise ConfigError(f"{other} has no effect with {layout}. Leave one out.")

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

    def _vocabulary(self, corpus: Corpus) -> Vocabulary:
        from tokenmill.objectives.infilling.vocabulary import vocabulary_of

        return vocabulary_of(
            corpus,
            task_mask=self.task_mask,
            block_mask=self.block_mask_prob > 0 or self.context_mask_ratio > 0,
            blocks=(self.max_position_embeddings or self.seq_length) if self.sentinel_token else 1,
        )
