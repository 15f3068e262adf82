"""What training, decoding and storage ask of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError, DataError

C = TypeVar("C", bound="LanguageModelConfig")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """A family of models derives from this and is named with `@kind`."""

    @abstractmethod
    def build(self) -> Model:
        """A model with fresh weights from torch's generator, on torch's default device."""


class Model(nn.Module):
    config: ModelConfig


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


class LanguageModel(Model, ABC):
    """Hidden states and the output matrix are apart, so that a loss need not form all logits."""

    config: LanguageModelConfig

    @property
    @abstractmethod
    def output_weight(self) -> Tensor:
        """[vocabulary, hidden]: logits are the hidden states times its transpose."""

    @abstractmethod
    def hidden_states(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        """[rows, length, hidden] for ids of [rows, length], which the caller has checked."""

    def forward(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        """The logits, [rows, length, vocabulary]. A token sees only its own segment."""
        vocab_size, limit = len(self.output_weight), self.config.max_positions
        if input_ids.ndim != 2:
            raise ConfigError(f"input_ids has shape {list(input_ids.shape)}. Give [rows, length].")
        if segment_ids is not None and segment_ids.shape != input_ids.shape:
            raise ConfigError(
                f"segment_ids has shape {list(segment_ids.shape)}. Give that of input_ids."
            )
        if len(unknown := input_ids[(input_ids < 0) | (input_ids >= vocab_size)]):
            raise DataError(
                f"input_ids holds the id {int(unknown[0])}, beyond the model's vocabulary of "
                f"{vocab_size}. Use the tokenizer that the model was trained with."
            )
        length = input_ids.shape[1] if position_ids is None else int(position_ids.max()) + 1
        if limit is not None and length > limit:
            raise ConfigError(f"the input has {length} positions. Cut it to the model's {limit}.")
        hidden = self.hidden_states(input_ids, position_ids=position_ids, segment_ids=segment_ids)
        return functional.linear(hidden, self.output_weight)
