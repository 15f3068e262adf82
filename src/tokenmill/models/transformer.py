"""The stack of pre-norm blocks that GPT-2, GLM, Transformer-XL and Llama have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenmill.core.config import require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.models.attention import BLOCK, Kernel, Mask, block_mask, choose_kernel, dense_mask
from tokenmill.models.base import LayeredConfig, LayeredModel, first_position
from tokenmill.models.memory import Memory
from tokenmill.models.parts import Attention, Block, FeedForward, LayerNorm, Tensors

C = TypeVar("C", bound="TransformerConfig")


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(LayeredConfig):
    heads: int
    inner: int | None = None  # The feed-forward width. Unset: 4 * hidden, for Llama 2/3 of that.
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "heads", "inner")
        require(self.norm_eps > 0, "model.norm_eps", self.norm_eps, "a number above 0")
        self._check_heads()

    def resolved(self: C, *, vocab_size: int, seq_length: int) -> C:
        config = super().resolved(vocab_size=vocab_size, seq_length=seq_length)
        return replace(config, inner=self._inner())

    def _inner(self) -> int:
        return self.inner or 4 * self.hidden

    def _check_heads(self) -> None:
        require_divisor("heads", self.heads, "hidden", self.hidden)


@dataclass(frozen=True, kw_only=True)
class GeluConfig(TransformerConfig):
    """A transformer with GPT-2's block: LayerNorm, biases and GELU."""

    gelu: Literal["tanh", "erf"] = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.gelu in ("tanh", "erf"), "model.gelu", self.gelu, "tanh or erf")


def require_divisor(name: str, value: int, whole_name: str, whole: int) -> None:
    if whole % value:
        fitting = [str(divisor) for divisor in range(1, 129) if whole % divisor == 0]
        raise ConfigError(
            f"model.{name}={value} does not divide model.{whole_name}={whole}. "
            f"Set model.{name} to one of {', '.join(fitting)}."
        )


def gelu_stack(
    config: GeluConfig, attention: Callable[[int, int, float], Attention] = Attention
) -> tuple[nn.ModuleList, nn.Module]:
    """GPT-2's blocks, and the norm that follows them."""
    norm = partial(LayerNorm, config.hidden, config.norm_eps)
    blocks = nn.ModuleList(
        Block(
            norm,
            attention(config.hidden, config.heads, config.dropout),
            FeedForward(config.hidden, config._inner(), config.gelu),
            config.dropout,
        )
        for _ in range(config.layers)
    )
    return blocks, norm()


class Transformer(LayeredModel):
    """A family adds `blocks` and `norm`, and says in `embed` how it marks positions."""

    blocks: nn.ModuleList
    norm: nn.Module
    window: int | None = None  # A token sees at most this many, itself among them.
    biases_scores = False  # Whether attention adds a term of its own to each score.
    _kernel: Kernel | None = None

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config._sizes()[0], config.hidden)
        self.dropout = nn.Dropout(config.dropout)

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight

    def draw_layer(self, name: str, layer: nn.Module) -> None:
        """Normal weights and zero biases. Residual outputs shrink with depth, as in GPT-2."""
        if isinstance(layer, nn.Linear | nn.Embedding):
            scale = (2 * self.config.layers) ** -0.5 if name.endswith(".output") else 1.0
            nn.init.normal_(layer.weight, std=self.config.init_std * scale)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)

    @abstractmethod
    def embed(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensors]:
        """The first block's input, and what each block's attention gets as `position_codes`."""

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
        memory = memory or Memory(0, cache=False)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
            position_ids = position_ids + first_position(memory)
        segments = memory.joined_segments(input_ids, segment_ids)
        visible = self._mask(input_ids, memory.size, segments, sep)
        return self._through_blocks(input_ids, position_ids, visible, memory, segments)

    def states_under(self, visible: Tensor, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """`hidden_states` where the bool [rows, length, length] `visible` says who sees whom."""
        memory = Memory(0, cache=False)
        return self._through_blocks(input_ids, position_ids, visible[:, None], memory, None)

    def _through_blocks(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        visible: Mask,
        memory: Memory,
        segments: Tensor | None,
    ) -> Tensor:
        states, position_codes = self.embed(input_ids, position_ids)
        states = self.dropout(states)
        recompute = self.checkpoint_activations and torch.is_grad_enabled()
        kept = []
        for block, past in zip(self.blocks, memory.layers or [()] * len(self.blocks), strict=True):
            run = partial(checkpoint, block, use_reentrant=False) if recompute else block
            states, present = run(states, visible, position_codes, past, memory.cache)
            if memory.length != 0:
                kept.append(present)
        memory.keep(kept, segments)
        return self.norm(states)

    def _mask(
        self, input_ids: Tensor, past: int, segments: Tensor | None, sep: Tensor | None
    ) -> Mask:
        is_plain = segments is None and sep is None
        if self._kernel == "flex" and not is_plain and input_ids.shape[1] > BLOCK:
            return block_mask(input_ids, past, segments, sep)
        return dense_mask(input_ids, past, segments, sep, self.window)

    def tune_attention(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        length: int | None = None,
        masked: bool = False,
        flex: bool = False,
    ) -> str:
        layers = [layer for layer in self.modules() if isinstance(layer, Attention)]
        self._kernel = choose_kernel(
            device,
            dtype,
            head_size=layers[0].head_size,
            length=length,
            mask="bias" if self.biases_scores else "segments" if masked else "causal",
            dropout=layers[0].dropout if self.training else 0.0,
            flex=flex,
        )
        for layer in layers:
            layer.kernel = self._kernel
        return f"{self._kernel} attention" if self._kernel else "math or fused attention"

    def compile_layers(self) -> None:
        # The blocks share one graph, so the time to compile does not grow with the depth.
        for block in self.blocks:
            block.compile()

    def attention_flops(self) -> int:
        layers = (layer for layer in self.modules() if isinstance(layer, Attention))
        return sum(4 * layer.query.out_features for layer in layers)
