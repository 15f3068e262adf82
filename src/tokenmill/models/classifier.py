"""A stack of layers with a score for each class on top."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.core.checks import check_shape
from tokenmill.core.config import kind, require, require_counts
from tokenmill.models.base import Model, ModelConfig
from tokenmill.models.initializers import InitConfig
from tokenmill.models.layers import Dense, LayerConfig, Stack


@kind("classifier")
@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(ModelConfig):
    input_shape: tuple[int, ...]  # Channels, height and width.
    classes: int
    layers: tuple[LayerConfig, ...]
    init: InitConfig = field(default_factory=InitConfig)  # For each layer that sets none.

    def __post_init__(self) -> None:
        require_counts(self, "model", "classes", minimum=2)
        shape = self.input_shape
        require(min(shape, default=0) > 0, "model.input_shape", shape, "sizes of 1 or more")

    def build(self) -> Classifier:
        return Classifier(self)


class Classifier(Model):
    config: ClassifierConfig

    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__()
        self.config = config
        body = Stack(name="body", layers=config.layers, init=config.init)
        head = Dense(name="head", outputs=config.classes, activation="none", init=config.init)
        self.body, shape = body.build(config.input_shape, body.name)
        self.head, _ = head.build(shape, head.name)

    def forward(self, images: Tensor) -> Tensor:
        """The logits, [rows, classes], of standardised images."""
        if not torch.compiler.is_compiling():  # Reading the checks' switch would break the graph.
            check_shape(images, (-1, *self.config.input_shape), "images")
        return self.head(self.body(images))
