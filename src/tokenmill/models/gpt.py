"""GPT-2: learned positions, pre-norm blocks, and an output tied to the token embedding."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.models.base import LanguageModel, LanguageModelConfig
from tokenmill.models.parts import Block, CausalAttention, FeedForward, initialize, within_segments


@kind("gpt")
@dataclass(frozen=True, kw_only=True)
class GPTConfig(LanguageModelConfig):
    layers: int
    hidden: int
    heads: int
    inner: int | None = None  # The feed-forward width. Unset: 4 * hidden.
    dropout: float = 0.0  # On embeddings, attention weights and residual branches.
    init_std: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "layers", "hidden", "heads", "inner")
        require(0 <= self.dropout < 1, "model.dropout", self.dropout, "at least 0 and less than 1")
        require(self.init_std > 0, "model.init_std", self.init_std, "a number above 0")
        if self.hidden % self.heads:
            fitting = [str(heads) for heads in range(1, 129) if self.hidden % heads == 0]
            raise ConfigError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. "
                f"Set model.heads to one of {', '.join(fitting)}."
            )

    def resolved(self, *, vocab_size: int, seq_length: int) -> GPTConfig:
        config = super().resolved(vocab_size=vocab_size, seq_length=seq_length)
        return replace(config, inner=self.inner or 4 * self.hidden)

    def build(self) -> GPT:
        return GPT(self)


class GPT(LanguageModel):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        if config.vocab_size is None or config.max_positions is None or config.inner is None:
            raise ConfigError("a GPT needs vocab_size, max_positions and inner. Set all three.")
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.positions = nn.Embedding(config.max_positions, config.hidden)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(
                config.hidden,
                CausalAttention(config.hidden, config.heads, config.dropout),
                FeedForward(config.hidden, config.inner),
                config.dropout,
            )
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.hidden)
        initialize(self, config.init_std, config.layers)

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight

    def hidden_states(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.dropout(self.tokens(input_ids) + self.positions(position_ids))
        visible = within_segments(segment_ids)
        for block in self.blocks:
            states = block(states, visible)
        return self.norm(states)
