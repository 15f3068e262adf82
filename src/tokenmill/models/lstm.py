"""A recurrent language model: torch's LSTM between tied embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from tokenmill.core.config import kind
from tokenmill.models.base import (
    LayeredConfig,
    LayeredModel,
    refuse_prefix,
    starts_of,
)
from tokenmill.models.memory import Memory


@kind("lstm")
@dataclass(frozen=True, kw_only=True)
class LSTMConfig(LayeredConfig):
    init_std: float = 0.1  # Of the embeddings. The LSTM starts as torch has it.
    heads: int | None = None  # No effect. It lets one set of overrides serve every family.

    def build(self) -> LSTM:
        return LSTM(self)


class LSTM(LayeredModel):
    """The state starts afresh wherever the segment changes. `position_ids` has no effect."""

    config: LSTMConfig

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config._sizes()[0], config.hidden)
        self.dropout = nn.Dropout(config.dropout)
        between = config.dropout if config.layers > 1 else 0.0
        self.lstm = nn.LSTM(
            config.hidden, config.hidden, config.layers, batch_first=True, dropout=between
        )
        self.norm = nn.LayerNorm(config.hidden)
        self.initialize()

    def draw_layer(self, name: str, layer: nn.Module) -> None:
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=self.config.init_std)

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight

    @property
    def position_limit(self) -> None:
        return None

    def new_memory(self, *, cache: bool = False) -> Memory:
        return Memory(1, cache=cache)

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
        refuse_prefix(sep, "an LSTM")
        memory = memory or self.new_memory()
        rows, length = input_ids.shape
        segments = memory.joined_segments(input_ids, segment_ids)
        fresh = input_ids.new_zeros(rows, length, dtype=torch.bool)
        if segments is not None:
            fresh[:, 1 - memory.size :] = segments[:, 1:] != segments[:, :-1]
        inputs = self.dropout(self.tokens(input_ids))
        zeros = inputs.new_zeros(self.config.layers, rows, self.config.hidden)
        state = [
            torch.stack([layer[i][:, 0] for layer in memory.layers] or [*zeros]) for i in (0, 1)
        ]
        if segment_starts is None:
            segment_starts = () if segment_ids is None else starts_of(segment_ids)
        # One call covers the columns up to the next one in which any row starts a segment.
        cuts = [0, *segment_starts, length]
        outputs = []
        with torch.autocast(inputs.device.type, enabled=False):  # A state drifts in half precision.
            for start, stop in pairwise(cuts):
                cleared = tuple(part.masked_fill(fresh[:, start, None], 0) for part in state)
                output, state = self.lstm(inputs[:, start:stop], cleared)
                outputs.append(output)
        memory.keep([(h[:, None], c[:, None]) for h, c in zip(*state, strict=True)], segments)
        return self.dropout(self.norm(torch.cat(outputs, 1)))
