"""The options of `BlankInfilling`, which its order and its batches both read."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from tokenmill.core.errors import ConfigError
from tokenmill.objectives.options import normalize

MIN_SHORT_LENGTH = 32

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
class InfillingOptions:
    seq_length: int = 512
    _: KW_ONLY
    sample_one_document: bool = False  # Do not fill a short document's sample with others.
    non_sentence_start: float = 0.0  # Probability that a long document is entered anywhere.
    short_seq_prob: float = 0.0  # Probability that a sample is shortened.
    single_span_prob: float = 0.0  # Probability of one span in token mode. Drawn first.
    bert_prob: float = 1.0  # Probability of token mode.
    gap_sentence_prob: float = 0.0  # Probability of sentence mode. The rest is generation.
    avg_block_length: float = 3.0  # Token mode: the Poisson mean of a span's length.
    gap_sentence_ratio: float = 0.15  # Sentence mode: the share of the sample to mask.
    gpt_min_ratio: float = 0.5  # Generation mode: the least share of the sample to mask.
    gpt_infill_prob: float = 0.5  # Generation mode: probability that the span is the suffix.
    task_mask: bool = False  # [sMASK] in sentence mode and [gMASK] in generation mode.
    block_mask_prob: float = 0.0  # Token mode: probability of an input of Part B being [dBLOCK].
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
