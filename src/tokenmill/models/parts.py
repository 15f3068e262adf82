"""The layers that model families share.

Every projection is a plain `nn.Linear`, and the number of heads is read from a projection's output,
so a tensor-parallel plan can shard them by name from outside.
"""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional


def within_segments(segment_ids: Tensor | None) -> Tensor | None:
    """[rows, 1, length, length]: where a token may attend. None is the plain causal mask."""
    if segment_ids is None:
        return None
    return (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).tril()


class CausalAttention(nn.Module):
    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_size = hidden // heads
        self.dropout = dropout
        self.query = nn.Linear(hidden, hidden)
        self.key = nn.Linear(hidden, hidden)
        self.value = nn.Linear(hidden, hidden)
        self.output = nn.Linear(hidden, hidden)

    def forward(self, states: Tensor, visible: Tensor | None) -> Tensor:
        query, key, value = (
            projection(states).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, visible, dropout_p=dropout, is_causal=visible is None
        )
        return self.output(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.input = nn.Linear(hidden, inner)
        self.output = nn.Linear(inner, hidden)

    def forward(self, states: Tensor) -> Tensor:
        return self.output(functional.gelu(self.input(states), approximate="tanh"))


class Block(nn.Module):
    """Two residual branches, each normalized at its input."""

    def __init__(
        self, hidden: int, attention: nn.Module, feed_forward: nn.Module, dropout: float
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(hidden)
        self.attention = attention
        self.feed_forward_norm = nn.LayerNorm(hidden)
        self.feed_forward = feed_forward
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, visible: Tensor | None) -> Tensor:
        states = states + self.dropout(self.attention(self.attention_norm(states), visible))
        return states + self.dropout(self.feed_forward(self.feed_forward_norm(states)))


def initialize(model: nn.Module, std: float, layers: int) -> None:
    """Normal weights and zero biases. Residual outputs shrink with depth, as in GPT-2."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            scale = (2 * layers) ** -0.5 if name.endswith(".output") else 1.0
            nn.init.normal_(module.weight, std=std * scale)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
