"""GPT-2: learned positions, pre-norm blocks, and an output tied to the token embedding."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from tokenmill.core.config import kind
from tokenmill.models.parts import Tensors
from tokenmill.models.transformer import GeluConfig, Transformer, gelu_stack


@kind("gpt")
@dataclass(frozen=True, kw_only=True)
class GPTConfig(GeluConfig):
    def build(self) -> GPT:
        return GPT(self)


class GPT(Transformer):
    config: GPTConfig

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.positions = nn.Embedding(config._sizes()[1], config.hidden)
        self.blocks, self.norm = gelu_stack(config)
        self.initialize()

    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        return self.tokens(input_ids) + self.positions(position_ids), ()
