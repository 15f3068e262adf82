"""What training, decoding and storage ask of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import require, require_counts
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.models.initializers import InitConfig
from tokenmill.models.memory import Memory

C = TypeVar("C", bound="LanguageModelConfig")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """The `model.*` keys, as a frozen dataclass. Derive from it, and define `build`."""

    init_from: str | None = None  # A checkpoint whose weights a new run starts from.

    @abstractmethod
    def build(self) -> Model:
        """A torch module with fresh weights from torch's generator, on its default device. A model
        of transformers will do as it is.
        """


class Model(nn.Module):
    """A module that keeps the config it was built from."""

    config: ModelConfig
    # Set it to recompute each block in the backward pass. A model without blocks ignores it.
    checkpoint_activations: bool = False


def with_config(model: Any, config: ModelConfig) -> Any:
    """A user's `build` may return any module, even one with a `config` of its own."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{type(config).__name__}.build must return a torch module.")
    if not hasattr(model, "config"):
        vars(model)["config"] = config
    vars(model)["_built_from"] = config
    return model


def config_of(model: Any) -> ModelConfig:
    return vars(model).get("_built_from") or model.config


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig(ModelConfig):
    vocab_size: int | None = None  # Unset: the corpus's.
    max_positions: int | None = None  # The longest input. Unset: data.seq_length.

    def __post_init__(self) -> None:
        require_counts(self, "model", "vocab_size", "max_positions")

    def resolved(self: C, *, vocab_size: int, seq_length: int) -> C:
        """This config with every unset value filled in."""
        return replace(
            self,
            vocab_size=self.vocab_size or vocab_size,
            max_positions=self.max_positions or seq_length,
        )

    @abstractmethod
    def build(self) -> LanguageModel: ...

    def _sizes(self) -> tuple[int, int]:
        """`vocab_size` and `max_positions`, which a model cannot be built without."""
        if self.vocab_size is None or self.max_positions is None:
            raise ConfigError("a model needs vocab_size and max_positions. Set both.")
        return self.vocab_size, self.max_positions


@dataclass(frozen=True, kw_only=True)
class LayeredConfig(LanguageModelConfig):
    """What the built-in families have in common."""

    layers: int
    hidden: int
    dropout: float = 0.0  # On embeddings, attention weights and each layer's outputs.
    init_std: float = 0.02
    init: InitConfig | None = None  # Set: every matrix inherits it, in place of `init_std`.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "model", "layers", "hidden")
        require(0 <= self.dropout < 1, "model.dropout", self.dropout, "at least 0 and less than 1")
        require(self.init_std > 0, "model.init_std", self.init_std, "a number above 0")


class LanguageModel(Model, ABC):
    """Hidden states and the output matrix are apart, so that a loss need not form all logits."""

    config: LanguageModelConfig
    position_axes = 1  # With 2, `position_ids` may be [rows, 2, length].
    gives_logits = (
        False  # Whether its head is more than a matrix: its hidden states are then logits.
    )
    pads_prompts = True  # Whether a cache hides segment 0, so that prompts can share a batch.

    @property
    def vocab_size(self) -> int:
        return len(self.output_weight)

    @property
    @abstractmethod
    def output_weight(self) -> Tensor:
        """[vocabulary, hidden]: logits are the hidden states times its transpose."""

    @property
    def position_limit(self) -> int | None:
        """Every position id must be below this. None: the model takes any length."""
        return self.config.max_positions

    @abstractmethod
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
        """[rows, length, hidden], for input that would pass `check_input`.

        A token sees itself, earlier tokens and the first `sep` [rows] tokens of this input, as far
        as they are of its segment. `memory` comes before the input, and is extended by it.
        Positions count from 0 by default, or on from the end of a cache. `segment_starts` is
        `starts_of(segment_ids)`, from a caller who has them on the host: it spares a wait.
        """

    def tune_attention(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        length: int | None = None,
        masked: bool = False,
        flex: bool = False,
    ) -> str | None:
        """Choose the attention kernel and give its name, if the model has attention.

        Rows have about `length` tokens, or without it a number that changes at each call. They are
        `masked` if they come with `segment_ids` or `sep`. `flex` allows flex_attention.
        """
        return None

    def compile_layers(self) -> None:
        """Apply torch.compile to the layers that it can trace whole."""

    def attention_flops(self) -> int:
        """The operations of a forward pass for each pair of a query and a key."""
        return 0

    def new_memory(self, *, cache: bool = False) -> Memory:
        """An empty memory: a cache for decoding, or else the one that training carries along.

        Its `length` is 0 if the model carries nothing from step to step.
        """
        return Memory(None if cache else 0, cache=cache)

    def check_input(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        sep: Tensor | None = None,
        memory: Memory | None = None,
    ) -> None:
        """Refuse shapes, ids and positions that `hidden_states` cannot take."""
        shape = list(input_ids.shape)
        if len(shape) != 2 or 0 in shape:
            raise ConfigError(f"input_ids has shape {shape}. Give [rows, length], neither 0.")
        rows, length = shape
        positions = [shape, [1, length], [length]] + [[rows, 2, length]] * (self.position_axes - 1)
        for name, tensor, shapes in [
            ("input_ids", input_ids, [shape]),
            ("position_ids", position_ids, positions),
            ("segment_ids", segment_ids, [shape]),
            ("sep", sep, [[rows]]),
        ]:
            if tensor is not None and list(tensor.shape) not in shapes:
                raise ConfigError(f"{name} has shape {list(tensor.shape)}. Give {shapes[0]}.")
            if tensor is not None and tensor.dtype not in (torch.int32, torch.int64):
                raise ConfigError(f"{name} holds {tensor.dtype}. Give int64 or int32.")
            if tensor is not None and name != "input_ids" and (low := int(tensor.min())) < 0:
                raise ConfigError(f"{name} holds {low}. Give numbers from 0 up.")
        vocab_size, limit = self.vocab_size, self.position_limit
        if len(unknown := input_ids[(input_ids < 0) | (input_ids >= vocab_size)]):
            raise DataError(
                f"input_ids holds the id {int(unknown[0])}, beyond the model's vocabulary of "
                f"{vocab_size}. Use the tokenizer that the model was trained with."
            )
        if sep is not None and (high := int(sep.max())) > length:
            raise ConfigError(f"sep holds {high}. Give at most the input's length, {length}.")
        used = first_position(memory) + length if position_ids is None else position_ids.max() + 1
        if limit is not None and used > limit:
            raise ConfigError(f"the input has {used} positions. Cut it to the model's {limit}.")

    def forward(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        sep: Tensor | int | None = None,
        memory: Memory | None = None,
    ) -> Tensor:
        """The logits, [rows, length, vocabulary]. One number as `sep` stands for every row."""
        if sep is not None:
            sep = torch.as_tensor(sep, device=input_ids.device)
            sep = sep.expand(input_ids.shape[:1]) if sep.ndim == 0 else sep
        self.check_input(
            input_ids, position_ids=position_ids, segment_ids=segment_ids, sep=sep, memory=memory
        )
        hidden = self.hidden_states(
            input_ids, position_ids=position_ids, segment_ids=segment_ids, sep=sep, memory=memory
        )
        return hidden if self.gives_logits else functional.linear(hidden, self.output_weight)


class LayeredModel(LanguageModel, ABC):
    """A built-in family. Its weights are drawn in passes over its layers, so a model on the meta
    device can draw the same ones while it holds a single layer.
    """

    config: LayeredConfig

    @abstractmethod
    def draw_layer(self, name: str, layer: nn.Module) -> None:
        """Draw the layer's own weights, or leave them as torch's constructor drew them."""

    def _redraw_layer(self, name: str, layer: nn.Module) -> None:
        """Draw its matrices as `model.init` says, if that is set."""
        for full_name, weight in layer.named_parameters(name, recurse=False):
            if self.config.init is not None and weight.ndim > 1 and "bias" not in full_name:
                self.config.init.fill(weight, full_name)

    def initialize(self) -> None:
        for draw in (self.draw_layer, self._redraw_layer):
            for name, layer in self.named_modules():
                draw(name, layer)

    def drawn_weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a model on the meta device: what building it on the CPU would draw, from the same
        generator. A later tensor of a name replaces an earlier, and is valid until the next comes.
        """
        for draw in (_as_constructed, self.draw_layer, self._redraw_layer):
            for name, layer in self.named_modules():
                layer.to_empty(device="cpu", recurse=False)
                own = dict(layer.named_parameters(name, recurse=False))
                versions = {key: weight._version for key, weight in own.items()}
                draw(name, layer)
                yield from (
                    (key, x.detach()) for key, x in own.items() if x._version != versions[key]
                )
                layer.to_empty(device="meta", recurse=False)


def _as_constructed(name: str, layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm | nn.LSTM):
        layer.reset_parameters()
    else:  # Transformer-XL's two biases.
        for weight in layer.parameters(recurse=False):
            nn.init.zeros_(weight)


def first_position(memory: Memory | None) -> int:
    """Where the positions of an input start, unless it brings its own."""
    return memory.size if memory is not None and memory.cache else 0


def starts_of(segment_ids: Tensor) -> list[int]:
    """The columns after the first in which any row starts a segment."""
    changes = (segment_ids[:, 1:] != segment_ids[:, :-1]).any(0)
    return (changes.nonzero()[:, 0] + 1).tolist()


def refuse_prefix(sep: Tensor | None, family: str) -> None:
    if sep is not None and bool((sep > 1).any()):
        raise ConfigError(
            f"{family} cannot look ahead, so it takes no sep. Leave sep out, or use a GLM."
        )
