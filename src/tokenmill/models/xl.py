"""Transformer-XL: attention by distance, which lets each row go on from the step before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tokenmill.core.config import kind, require, require_counts
from tokenmill.models.attention import Mask
from tokenmill.models.base import refuse_prefix
from tokenmill.models.memory import Memory
from tokenmill.models.parts import Attention, Tensors, frequencies
from tokenmill.models.transformer import GeluConfig, Transformer, gelu_stack


@kind("xl")
@dataclass(frozen=True, kw_only=True)
class XLConfig(GeluConfig):
    window: int | None = None  # Tokens that each sees, itself included. Unset: max_positions.
    mem_length: int | None = None  # Tokens carried from step to step. Unset: window.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "window")
        require_counts(self, "model", "mem_length", minimum=0)
        require(self.hidden % 2 == 0, "model.hidden", self.hidden, "an even number")

    def resolved(self, *, vocab_size: int, seq_length: int) -> XLConfig:
        config = super().resolved(vocab_size=vocab_size, seq_length=seq_length)
        window = self.window or config.max_positions
        mem_length = window if self.mem_length is None else self.mem_length
        return replace(config, window=window, mem_length=mem_length)

    def build(self) -> TransformerXL:
        vocab_size, seq_length = self._sizes()
        return TransformerXL(self.resolved(vocab_size=vocab_size, seq_length=seq_length))


class RelativeAttention(Attention):
    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__(hidden, heads, dropout)
        self.relative = nn.Linear(hidden, hidden)

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Mask, position_codes: Tensors
    ) -> Tensor:
        assert visible is None or isinstance(visible, Tensor)
        codes, content_bias, position_bias = position_codes
        length, total = query.shape[2], key.shape[2]
        relative = self.split(self.relative(codes[:total])).permute(1, 2, 0)
        by_distance = (query + position_bias[:, None]) * self.head_size**-0.5 @ relative
        keys = torch.arange(total, device=query.device)
        distance = keys[total - length :, None] - keys
        index = distance.clamp(0, by_distance.shape[3] - 1).expand(*query.shape[:2], -1, -1)
        hidden = distance < 0 if visible is None else ~visible
        bias = by_distance.gather(3, index).masked_fill(hidden, -torch.inf)
        return super().mix((query + content_bias[:, None]).to(key.dtype), key, value, bias, ())


class TransformerXL(Transformer):
    """Only distances count, so `position_ids` has no effect and no input is too long."""

    config: XLConfig
    biases_scores = True

    def __init__(self, config: XLConfig) -> None:
        super().__init__(config)
        self.window = config.window
        # Every layer adds these to its queries, to compare them with keys and with distances.
        self.content_bias = nn.Parameter(torch.zeros(config.heads, config.hidden // config.heads))
        self.position_bias = nn.Parameter(torch.zeros_like(self.content_bias))
        self.blocks, self.norm = gelu_stack(config, RelativeAttention)
        self.initialize()

    @property
    def position_limit(self) -> None:
        return None

    def new_memory(self, *, cache: bool = False) -> Memory:
        return Memory(self.window if cache else self.config.mem_length, cache=cache)

    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        assert self.window is not None
        states = self.tokens(input_ids)
        distances = torch.arange(self.window, device=states.device)
        angles = distances[:, None] * frequencies(states.shape[2], 10_000, states.device)
        codes = torch.cat([angles.sin(), angles.cos()], 1).to(states.dtype)
        return states, (self.dropout(codes), self.content_bias, self.position_bias)

    def hidden_states(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        sep: Tensor | None = None,
        memory: Memory | None = None,
        segment_starts: Sequence[int] | None = None,
    ) -> Tensor:
        refuse_prefix(sep, "Transformer-XL")
        return super().hidden_states(input_ids, segment_ids=segment_ids, memory=memory)
