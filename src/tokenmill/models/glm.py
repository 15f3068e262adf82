"""GLM: GPT-2's blocks, with a second position that counts within each blank's filling."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from tokenmill.core.config import kind, require_counts
from tokenmill.models.memory import Memory
from tokenmill.models.parts import Tensors
from tokenmill.models.transformer import GeluConfig, Transformer, gelu_stack


@kind("glm")
@dataclass(frozen=True, kw_only=True)
class GLMConfig(GeluConfig):
    # Two tables of max_positions + 1 rows. Without: one table of max_positions rows.
    block_positions: bool = True
    mem_length: int = 0  # Tokens of earlier steps that each row attends to in training.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "mem_length", minimum=0)

    def build(self) -> GLM:
        return GLM(self)


class GLM(Transformer):
    """`position_ids` is [rows, 2, length]. With one axis only, every block position is 0."""

    config: GLMConfig

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        rows = config._sizes()[1] + config.block_positions
        self.position_axes = 2 if config.block_positions else 1
        self.positions = nn.Embedding(rows, config.hidden)
        self.block_positions = nn.Embedding(rows, config.hidden) if config.block_positions else None
        self.blocks, self.norm = gelu_stack(config)
        self.initialize()

    @property
    def position_limit(self) -> int:
        return self.positions.num_embeddings

    def new_memory(self, *, cache: bool = False) -> Memory:
        return Memory(None if cache else self.config.mem_length, cache=cache)

    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        states = self.tokens(input_ids)
        if self.block_positions is None:
            return states + self.positions(position_ids), ()
        if position_ids.ndim == 3:
            outer, inner = position_ids.unbind(1)
        else:
            outer, inner = position_ids, position_ids.new_zeros(1)
        return states + self.positions(outer) + self.block_positions(inner), ()
