"""Lingvo's ways of drawing initial weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tokenmill.core.config import require
from tokenmill.core.keys import derive_key


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    method: Literal[
        "xavier",  # Uniform within scale * sqrt(6 / (fan_in + fan_out)).
        "kaiming",  # Uniform within scale * sqrt(6 / fan_in).
        "constant",
        "gaussian",  # The scale is the deviation.
        "truncated_gaussian",  # Within two deviations.
        "uniform",  # From -scale to scale.
        "uniform_positive",  # From 0 to scale.
    ] = "xavier"
    scale: float = 1.0
    over_root_of: Literal["one", "first_dimension", "fan_in", "fan_out"] = "one"  # Divides scale.
    seed: int | None = None  # Set: a layer's weights depend on this and its name alone.

    def __post_init__(self) -> None:
        require(self.scale > 0 or self.method == "constant", "init.scale", self.scale, "above 0")

    def fill(self, weight: Tensor, name: str) -> None:
        """Draw `weight`, which is [outputs, inputs, *window] as in torch."""
        fan_in, fan_out = weight[0].numel(), weight[:, 0].numel()
        sizes = {"one": 1, "first_dimension": len(weight), "fan_in": fan_in, "fan_out": fan_out}
        scale = self.scale / math.sqrt(sizes[self.over_root_of])
        generator = None
        if self.seed is not None and not weight.is_meta:
            generator = torch.Generator(weight.device).manual_seed(derive_key(self.seed, name))
        if self.method == "constant":
            nn.init.constant_(weight, scale)
        elif self.method == "gaussian":
            nn.init.normal_(weight, 0, scale, generator)
        elif self.method == "truncated_gaussian":
            nn.init.trunc_normal_(weight, 0, scale, -2 * scale, 2 * scale, generator)
        else:
            widths = {"xavier": 6 / (fan_in + fan_out), "kaiming": 6 / fan_in}
            high = scale * math.sqrt(widths.get(self.method, 1))
            low = 0 if self.method == "uniform_positive" else -high
            nn.init.uniform_(weight, low, high, generator)
