"""Layers that are built from configs. Each learns its input's shape from the one before it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.models.initializers import InitConfig

Shape = tuple[int, ...]  # Of one example.
ANY_LENGTH = -1  # Starts the shape of a sequence.
Activation = Literal["none", "relu", "gelu", "tanh"]

_ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


@dataclass(frozen=True, kw_only=True)
class LayerConfig(ABC):
    name: str  # The attribute under which its parent holds it.
    init: InitConfig | None = None  # Unset: its parent's.

    def __post_init__(self) -> None:
        free = self.name.isidentifier() and not hasattr(nn.Sequential(), self.name)
        require(free, "a layer's name", self.name, "an identifier that torch's modules do not use")

    @abstractmethod
    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        """The layer for inputs of `shape`, and its outputs' shape. `path` is its dotted name."""

    def _initialize(self, layer: nn.Linear | nn.Conv2d, path: str) -> None:
        (self.init or InitConfig()).fill(layer.weight, path)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


@kind("stack")
@dataclass(frozen=True, kw_only=True)
class Stack(LayerConfig):
    """Layers in sequence."""

    layers: tuple[LayerConfig, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [layer.name for layer in self.layers]
        require(len(set(names)) == len(names), f"the names in {self.name}", names, "each only once")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        children: OrderedDict[str, nn.Module] = OrderedDict()
        for layer in self.layers:
            child = replace(layer, init=layer.init or self.init)
            children[layer.name], shape = child.build(shape, f"{path}.{layer.name}")
        return nn.Sequential(children), shape


@kind("conv")
@dataclass(frozen=True, kw_only=True)
class Conv(LayerConfig):
    """A convolution that keeps height and width."""

    channels: int
    window: int = 3
    bias: bool = False
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "channels", "window")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        _require_images(shape, path)
        layer = nn.Conv2d(shape[0], self.channels, self.window, padding="same", bias=self.bias)
        self._initialize(layer, path)
        return nn.Sequential(layer, _ACTIVATIONS[self.activation]()), (self.channels, *shape[1:])


@kind("max_pool")
@dataclass(frozen=True, kw_only=True)
class MaxPool(LayerConfig):
    window: int = 2  # Also the stride. Windows at the edge may be partial.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "window")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        _require_images(shape, path)
        pooled = (math.ceil(size / self.window) for size in shape[1:])
        return nn.MaxPool2d(self.window, ceil_mode=True), (shape[0], *pooled)


@kind("dropout")
@dataclass(frozen=True, kw_only=True)
class Dropout(LayerConfig):
    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.rate < 1, f"{self.name}.rate", self.rate, "at least 0 and less than 1")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        return nn.Dropout(self.rate), shape


@kind("dense")
@dataclass(frozen=True, kw_only=True)
class Dense(LayerConfig):
    """Connects every value of an example, or of one step of a sequence, to every output."""

    outputs: int
    bias: bool = True
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, self.name, "outputs")

    def build(self, shape: Shape, path: str) -> tuple[nn.Module, Shape]:
        if shape == (ANY_LENGTH,):
            raise ConfigError(f"{path} gets ids. Put an embedding before it.")
        steps = shape[:1] if shape[0] == ANY_LENGTH else ()
        layer = nn.Linear(math.prod(shape[len(steps) :]), self.outputs, bias=self.bias)
        self._initialize(layer, path)
        parts = nn.Flatten(1 + len(steps)), layer, _ACTIVATIONS[self.activation]()
        return nn.Sequential(*parts), (*steps, self.outputs)


def _require_images(shape: Shape, path: str) -> None:
    if len(shape) != 3:
        raise ConfigError(
            f"{path} needs [channels, height, width] and gets {list(shape)}. "
            "Put it before the dense layers."
        )
