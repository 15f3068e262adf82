"""The decoder of the `lm.fast.*` recipe, which transformers loads as its NanoChat.

It has rotary positions, norms without gains (also on the embeddings, queries and keys), squared
ReLU, no biases and an untied head. Every output matrix starts at zero.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import kind, require
from tokenmill.models.llama import rotate
from tokenmill.models.parts import Attention, Block, Tensors, frequencies
from tokenmill.models.transformer import Transformer, TransformerConfig

_WIDTH_PER_LAYER = _HEAD_SIZE = 64


@kind("fast")
@dataclass(frozen=True, kw_only=True)
class FastConfig(TransformerConfig):
    hidden: int | None = None  # type: ignore[assignment]  # Unset: 64 for each layer.
    heads: int | None = None  # type: ignore[assignment]  # Unset: one for each 64 of hidden.
    init_std: float = 1.0  # Of the embeddings. Other matrices keep the size of their input.
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rope_theta > 0, "model.rope_theta", self.rope_theta, "a number above 0")

    def resolved(self, *, vocab_size: int, seq_length: int) -> FastConfig:
        hidden, heads = self.shape
        sized = replace(self, hidden=hidden, heads=heads)
        return TransformerConfig.resolved(sized, vocab_size=vocab_size, seq_length=seq_length)

    def build(self) -> FastDecoder:
        vocab_size, seq_length = self._sizes()
        return FastDecoder(self.resolved(vocab_size=vocab_size, seq_length=seq_length))

    @property
    def shape(self) -> tuple[int, int]:
        """`hidden` and `heads`."""
        hidden = self.hidden or _WIDTH_PER_LAYER * self.layers
        return hidden, self.heads or max(hidden // _HEAD_SIZE, 1)

    def _check_heads(self) -> None:
        hidden, heads = self.shape
        wanted = f"a multiple of {2 * heads}, for {heads} heads that rotate in pairs"
        require(hidden % (2 * heads) == 0, "model.hidden", hidden, wanted)


class PlainNorm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.eps)


class NormedAttention(Attention):
    def __init__(self, config: FastConfig) -> None:
        super().__init__(*config.shape, config.dropout, bias=False)
        self.norm = PlainNorm(config.norm_eps)

    def add_positions(
        self, query: Tensor, key: Tensor, position_codes: Tensors
    ) -> tuple[Tensor, Tensor]:
        return rotate(self.norm(query), *position_codes), rotate(self.norm(key), *position_codes)


class SquaredReLU(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.input = nn.Linear(hidden, inner, bias=False)
        self.output = nn.Linear(inner, hidden, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        active = functional.relu(self.input(states))
        return self.output(active * active)


class FastDecoder(Transformer):
    config: FastConfig

    def __init__(self, config: FastConfig) -> None:
        super().__init__(config)
        hidden, norm = config.shape[0], partial(PlainNorm, config.norm_eps)
        self.blocks = nn.ModuleList(
            Block(
                norm, NormedAttention(config), SquaredReLU(hidden, config._inner()), config.dropout
            )
            for _ in range(config.layers)
        )
        self.norm = norm()
        self.head = nn.Linear(hidden, self.tokens.num_embeddings, bias=False)
        self.initialize()

    @property
    def output_weight(self) -> Tensor:
        return self.head.weight

    def draw_layer(self, name: str, layer: nn.Module) -> None:
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=self.config.init_std)
        elif isinstance(layer, nn.Linear) and name.endswith(".output"):
            nn.init.zeros_(layer.weight)
        elif isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=1e-3 if name == "head" else layer.in_features**-0.5)

    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        hidden, heads = self.config.shape
        speeds = frequencies(hidden // heads, self.config.rope_theta, input_ids.device)
        angles = position_ids[..., None, None] * -speeds  # NanoChat turns against Llama.
        return self.norm(self.tokens(input_ids)), (angles.cos(), angles.sin())
