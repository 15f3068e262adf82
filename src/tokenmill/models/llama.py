"""Llama: rotary positions, grouped-query attention, SwiGLU and RMSNorm. Qwen3 is a variant."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import kind, require, require_counts
from tokenmill.models.parts import Attention, Block, Tensors, frequencies
from tokenmill.models.transformer import Transformer, TransformerConfig, require_divisor


@kind("llama")
@dataclass(frozen=True, kw_only=True)
class LlamaConfig(TransformerConfig):
    kv_heads: int | None = None  # Heads of keys and values. Unset: heads.
    head_size: int | None = None  # Unset: hidden / heads.
    qk_norm: bool = False  # Qwen3's RMSNorm on each head's queries and keys.
    tie_embeddings: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    rope_theta: float = 10_000.0
    # "linear" slows every rotation by rope_factor. "llama3" slows those that make fewer than
    # rope_low_freq_factor turns in rope_original_positions, keeps those that make more than
    # rope_high_freq_factor, and blends in between.
    rope_scaling: Literal["none", "linear", "llama3"] = "none"
    rope_factor: float = 8.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_positions: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "rope_original_positions")
        for name in ("rope_theta", "rope_factor", "rope_low_freq_factor"):
            value = getattr(self, name)
            require(value > 0, f"model.{name}", value, "a number above 0")
        low, high = self.rope_low_freq_factor, self.rope_high_freq_factor
        require(high > low, "model.rope_high_freq_factor", high, f"a number above {low}")
        known = self.rope_scaling in ("none", "linear", "llama3")
        require(known, "model.rope_scaling", self.rope_scaling, "none, linear or llama3")

    def resolved(self, *, vocab_size: int, seq_length: int) -> LlamaConfig:
        config = super().resolved(vocab_size=vocab_size, seq_length=seq_length)
        return replace(config, kv_heads=self.kv_heads or self.heads, head_size=self._head_size())

    def build(self) -> Llama:
        return Llama(self)

    def _inner(self) -> int:
        return self.inner or 64 * math.ceil(self.hidden * 8 / 3 / 64)

    def _head_size(self) -> int:
        return self.head_size or self.hidden // self.heads

    def _check_heads(self) -> None:
        require_counts(self, "model", "kv_heads", "head_size")
        if self.head_size is None:
            super()._check_heads()
        size = self._head_size()
        require(size % 2 == 0, "model.head_size", size, "an even number, to rotate in pairs")
        require_divisor("kv_heads", self.kv_heads or 1, "heads", self.heads)


class RotaryAttention(Attention):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(
            config.hidden,
            config.heads,
            config.dropout,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            bias=config.attention_bias,
        )
        norm = partial(RMSNorm, self.head_size, config.norm_eps) if config.qk_norm else nn.Identity
        self.query_norm, self.key_norm = norm(), norm()

    def add_positions(
        self, query: Tensor, key: Tensor, position_codes: Tensors
    ) -> tuple[Tensor, Tensor]:
        return rotate(self.query_norm(query), *position_codes), rotate(
            self.key_norm(key), *position_codes
        )


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Value i of a head pairs up with value i + half, as in Hugging Face's checkpoints."""
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


class RMSNorm(nn.RMSNorm):
    """Computes in the wider type: autocast narrows its input, and sharding its gain."""

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, self.weight.dtype)
        return self.normalize(x.to(wide), self.weight.to(wide)).to(x.dtype)

    def normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, gain, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, hidden: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, inner, bias)
        self.input = nn.Linear(hidden, inner, bias)
        self.output = nn.Linear(inner, hidden, bias)

    def forward(self, states: Tensor) -> Tensor:
        return self.output(functional.silu(self.gate(states)) * self.input(states))


class Llama(Transformer):
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        hidden, vocab_size = config.hidden, self.tokens.num_embeddings
        norm = partial(RMSNorm, hidden, config.norm_eps)
        feed_forward = partial(SwiGLU, hidden, config._inner(), config.feed_forward_bias)
        self.blocks = nn.ModuleList(
            Block(norm, RotaryAttention(config), feed_forward(), config.dropout)
            for _ in range(config.layers)
        )
        self.norm = norm()
        self.head = None if config.tie_embeddings else nn.Linear(hidden, vocab_size, bias=False)
        self.initialize()

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight if self.head is None else self.head.weight

    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        angles = position_ids[..., None, None] * self._frequencies(input_ids.device)
        return self.tokens(input_ids), (angles.cos(), angles.sin())

    def _frequencies(self, device: torch.device) -> Tensor:
        config = self.config
        plain = frequencies(config._head_size(), config.rope_theta, device)
        if config.rope_scaling == "none":
            return plain
        slowed = plain / config.rope_factor
        if config.rope_scaling == "linear":
            return slowed
        turns = plain * config.rope_original_positions / math.tau
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        return slowed.lerp(plain, ((turns - low) / (high - low)).clamp(0, 1))
