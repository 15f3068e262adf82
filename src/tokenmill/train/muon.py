"""Muon: momentum, with each matrix's update made nearly orthogonal (Jordan and others, 2024).

torch's own always iterates in bf16, which is slow on a CPU without it, and takes one matrix at a
time. The update is scaled to the size of AdamW's (Liu and others, 2025), so that the two can share
a learning rate and a weight decay.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tokenmill.parallel.layout import Layout

_ITERATIONS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # Chosen for their slope at zero.
_ADAMW_RMS = 0.2
_STACKED_VALUES = 1 << 24


class Muon(torch.optim.Optimizer):
    """Where a weight is split, each rank gathers its update, and keeps its piece of the result."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, layout: Layout, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._momentum, self._layout, self._dtype = momentum, layout, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike: dict[object, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault((weight.shape, weight.device), []).append(weight)
            for weights in alike.values():
                count = max(_STACKED_VALUES // weights[0].numel(), 1)
                for first in range(0, len(weights), count):
                    self._update(weights[first : first + count], group["lr"], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: float, decay: float) -> None:
        layout, directions = self._layout, []
        for weight in weights:
            if "momentum" not in (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            assert weight.grad is not None
            gradient, momentum = map(layout.own_piece, (weight.grad, state["momentum"]))
            momentum.lerp_(gradient, 1 - self._momentum)
            gradient.lerp_(momentum, self._momentum)  # Nesterov's look ahead.
            directions.append(layout.whole(weight.grad).flatten(1))
        updates = orthogonalized(torch.stack(directions), self._dtype)
        size = lr * _ADAMW_RMS * math.sqrt(max(updates.shape[1:]))
        for weight, update in zip(weights, updates, strict=True):
            own = layout.own_piece(weight)
            places = zip(layout.offset_of(weight), own.shape, strict=True)
            piece = update.reshape(weight.shape)[tuple(slice(at, at + n) for at, n in places)]
            if decay:
                own.mul_(1 - lr * decay)
            own.add_(piece, alpha=-size)


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A stack of matrices with their singular values moved near 1, by Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-20)
    x = (matrices / norms).to(dtype)
    x = x.mT if is_tall else x
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.baddbmm(x, factor, x, beta=_LINEAR)
    return x.mT if is_tall else x
