"""Lingvo's layers for sequences. A sequence's shape starts with -1, for its length."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.models.initializers import InitConfig
from tokenmill.models.layers import ANY_LENGTH, Dense, LayerConfig, Shape
from tokenmill.models.loss import summed_cross_entropy


@dataclass
class Surroundings:
    """What the layers of one stack have besides their input."""

    real: Tensor | None = None  # [rows, length], false at padding, which is on the right.
    source: Tensor | None = None  # What attention looks at. Unset: its own input.
    source_real: Tensor | None = None
    states: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Each LSTM's.
    attention: Tensor | None = None  # The last attention's weights, [rows, length, source].

    def reorder(self, rows: Tensor) -> None:
        assert self.source is not None and self.source_real is not None
        self.source, self.source_real = self.source[rows], self.source_real[rows]
        self.states = {layer: (h[:, rows], c[:, rows]) for layer, (h, c) in self.states.items()}


def through(layers: nn.Module, inputs: Tensor, around: Surroundings) -> Tensor:
    if isinstance(layers, nn.Sequential):
        for layer in layers:
            inputs = through(layer, inputs, around)
        return inputs
    return layers(inputs, around) if isinstance(layers, Recurrent | Attend) else layers(inputs)


@kind("embedding")
@dataclass(frozen=True, kw_only=True)
class Embedding(LayerConfig):
    """Looks up a vector for each id."""

    width: int
    vocab_size: int | None = None  # Unset: the model's.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "width", "vocab_size")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        if shape != (ANY_LENGTH,) or self.vocab_size is None:
            raise ConfigError(
                f"{path} needs ids and a vocab_size. Make it the first layer of text."
            )
        layer = nn.Embedding(self.vocab_size, self.width)
        (self.init or InitConfig(method="gaussian", scale=0.1)).fill(layer.weight, path)
        return layer, (ANY_LENGTH, self.width)

    def for_frames(self) -> Dense:
        return Dense(name=self.name, init=self.init, outputs=self.width, activation="none")


@kind("lstm")
@dataclass(frozen=True, kw_only=True)
class LSTMLayer(LayerConfig):
    units: int  # In each direction.
    bidirectional: bool = False
    forget_gate_bias: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "units")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        layer = Recurrent(_width(shape, path), self.units, 1 + self.bidirectional)
        for name, weight in layer.named_parameters(path):
            if weight.ndim > 1:
                (self.init or InitConfig()).fill(weight, name)
            else:  # torch adds two biases, whose second quarter is the forget gate's.
                nn.init.zeros_(weight).data[self.units : 2 * self.units] = self.forget_gate_bias / 2
        return layer, (ANY_LENGTH, self.units * len(layer.directions))


class Recurrent(nn.Module):
    """Each direction is an LSTM of its own: torch's packed rows would lose a CPU's fused kernel."""

    def __init__(self, inputs: int, units: int, directions: int) -> None:
        super().__init__()
        self.directions = nn.ModuleList(
            nn.LSTM(inputs, units, batch_first=True) for _ in range(directions)
        )

    def forward(self, inputs: Tensor, around: Surroundings | None = None) -> Tensor:
        around, inputs = around or Surroundings(), inputs.float()
        with torch.autocast(inputs.device.type, enabled=False):  # A state drifts in half precision.
            outputs, around.states[self] = self.directions[0](inputs, around.states.get(self))
            if len(self.directions) == 1:
                return outputs
            places = torch.arange(length := inputs.shape[1], device=inputs.device)[None]
            ends = length if around.real is None else around.real.sum(1, keepdim=True)
            mirror = ((ends - 1 - places) % length)[..., None]  # Padding stays on the right.
            backwards, _ = self.directions[1](inputs.take_along_dim(mirror, 1))
            return torch.cat([outputs, backwards.take_along_dim(mirror, 1)], 2)


@kind("attention")
@dataclass(frozen=True, kw_only=True)
class AttentionLayer(LayerConfig):
    """Joins to each input the weighted mean of the source's vectors."""

    hidden: int  # The width in which inputs and the source are compared.
    score: Literal["additive", "dot"] = "additive"
    source_width: int | None = None  # Unset: the encoder's, or else the input's own.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "hidden", "source_width")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        source = self.source_width or _width(shape, path)
        layer = Attend(_width(shape, path), source, self.hidden, self.score == "additive")
        for name, part in layer.named_children():
            assert isinstance(part, nn.Linear)
            self._initialize(part, f"{path}.{name}")
        return layer, (ANY_LENGTH, shape[1] + source)


class Attend(nn.Module):
    def __init__(self, inputs: int, source: int, hidden: int, additive: bool) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(x, hidden, bias=False) for x in (inputs, source))
        self.score = nn.Linear(hidden, 1, bias=False) if additive else None

    def forward(self, inputs: Tensor, around: Surroundings | None = None) -> Tensor:
        around = around or Surroundings()
        source, real = around.source, around.source_real
        if source is None:
            source, real = inputs, around.real
        queries, keys = self.query(inputs), self.key(source)
        if self.score is None:
            scores = queries @ keys.mT / keys.shape[2] ** 0.5
        else:
            scores = self.score((queries[:, :, None] + keys[:, None]).tanh())[..., 0]
        if real is not None:
            scores = scores.masked_fill(~real[:, None], -torch.inf)
        around.attention = scores.float().softmax(2)
        return torch.cat([inputs, around.attention @ source], 2)


@kind("softmax")
@dataclass(frozen=True, kw_only=True)
class Softmax(LayerConfig):
    """Log-probabilities of classes, and their cross-entropy."""

    classes: int | None = None  # Unset: the model's vocabulary.
    label_smoothing: float = 0.0  # In training, this share of each target is spread over all.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "classes", minimum=2)
        share, key = self.label_smoothing, f"{self.name}.label_smoothing"
        require(0 <= share < 1, key, share, "at least 0 and less than 1")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        if self.classes is None or shape[-1] == ANY_LENGTH:
            raise ConfigError(f"{path} needs vectors and a number of classes. Give it both.")
        layer = Classes(shape[-1], self.classes, self.label_smoothing)
        self._initialize(layer, path)
        return layer, (*shape[:-1], self.classes)


class Classes(nn.Linear):
    def __init__(self, inputs: int, classes: int, smoothing: float) -> None:
        super().__init__(inputs, classes, bias=False)
        self.smoothing = smoothing

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).float().log_softmax(-1)

    def summed_loss(self, inputs: Tensor, targets: Tensor, mask: Tensor, scored: Tensor) -> Tensor:
        loss = summed_cross_entropy(inputs, self.weight, targets, mask, scored=scored)
        if not (self.training and self.smoothing):
            return loss
        # Smoothing adds how far the target's logit is above the mean, which needs no logits.
        lead = inputs * (functional.embedding(targets, self.weight) - self.weight.mean(0))
        return loss + self.smoothing * (lead.sum(-1) * mask).sum()


def _width(shape: Shape, path: str) -> int:
    if len(shape) != 2:
        raise ConfigError(
            f"{path} needs a sequence of vectors and gets {list(shape)}. "
            "Put an embedding before it."
        )
    return shape[1]
