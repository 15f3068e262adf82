"""The layers that model families share.

Every projection is a plain `nn.Linear`, and the number of heads is read from a projection's output,
so a tensor-parallel plan can shard them by name from outside. No layer holds a buffer or changes
its arguments, so each can be built on the meta device and recomputed in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.models.attention import Kernel, Mask, attend

Tensors = tuple[Tensor, ...]


class Attention(nn.Module):
    """Attention without positions. Families that have them override `add_positions` or `mix`."""

    kernel: Kernel | None = None  # Unset: torch's choice.

    def __init__(
        self,
        hidden: int,
        heads: int,
        dropout: float,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.head_size = head_size or hidden // heads
        self.dropout = dropout
        self.query = nn.Linear(hidden, heads * self.head_size, bias)
        self.key = nn.Linear(hidden, (kv_heads or heads) * self.head_size, bias)
        self.value = nn.Linear(hidden, (kv_heads or heads) * self.head_size, bias)
        self.output = nn.Linear(heads * self.head_size, hidden, bias)

    def forward(
        self,
        states: Tensor,
        context: Tensor,
        visible: Mask,
        position_codes: Tensors,
        cached: Tensors,
    ) -> tuple[Tensor, Tensors]:
        """The output for `states`, and the keys and values of `cached` and `context` together."""
        query, key = self.add_positions(
            self.split(self.query(states)), self.split(self.key(context)), position_codes
        )
        value = self.split(self.value(context))
        if cached:
            key, value = torch.cat([cached[0], key], 1), torch.cat([cached[1], value], 1)
        queries, keys, values = (x.transpose(1, 2) for x in (query, key, value))
        mixed = self.mix(queries, keys, values, visible, position_codes)
        return self.output(mixed.transpose(1, 2).flatten(2)), (key, value)

    def split(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_size))

    def add_positions(
        self, query: Tensor, key: Tensor, position_codes: Tensors
    ) -> tuple[Tensor, Tensor]:
        """New queries and keys, [rows, length, heads, head size], marked with their positions."""
        return query, key

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Mask, position_codes: Tensors
    ) -> Tensor:
        """The weighted values. All are [rows, heads, length, head size]."""
        dropout = self.dropout if self.training else 0.0
        return attend(query, key, value, visible, dropout, self.kernel)


class FeedForward(nn.Module):
    def __init__(self, hidden: int, inner: int, gelu: Literal["tanh", "erf"]) -> None:
        super().__init__()
        self.input = nn.Linear(hidden, inner)
        self.activation = nn.GELU("tanh" if gelu == "tanh" else "none")
        self.output = nn.Linear(inner, hidden)

    def forward(self, states: Tensor) -> Tensor:
        return self.output(self.activation(self.input(states)))


class Block(nn.Module):
    """Two residual branches, each normalized at its input."""

    def __init__(
        self,
        norm: Callable[[], nn.Module],
        attention: Attention,
        feed_forward: nn.Module,
        dropout: float,
    ) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, states: Tensor, visible: Mask, position_codes: Tensors, past: Tensors, cache: bool
    ) -> tuple[Tensor, Tensors]:
        """The new states, and `past` extended: keys and values if `cache`, or else inputs."""
        inputs = torch.cat([past[0], states], 1) if past and not cache else states
        context = self.attention_norm(inputs)
        own = context if inputs is states else context[:, -states.shape[1] :]
        mixed, cached = self.attention(own, context, visible, position_codes, past if cache else ())
        states = states + self.dropout(mixed)
        states = states + self.dropout(self.feed_forward(self.feed_forward_norm(states)))
        return states, cached if cache else (inputs.detach(),)


def frequencies(size: int, base: float, device: torch.device) -> Tensor:
    """[size / 2]: the angle per position of each pair of a sinusoidal code."""
    return 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


class LayerNorm(nn.LayerNorm):
    """Takes float32 input with a half-precision gain, as sharding gives it."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)
