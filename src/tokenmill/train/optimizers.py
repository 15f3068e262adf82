"""Which weights are trained, by which of torch's optimizers, and under which penalties."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.core.errors import ConfigError
from tokenmill.train.settings import TrainConfig

# What each optimizer keeps for a weight.
SLOTS = {
    "adamw": {"step", "exp_avg", "exp_avg_sq"},
    "adam": {"step", "exp_avg", "exp_avg_sq"},
    "adafactor": {"step", "row_var", "col_var", "variance"},
    "sgd": {"momentum_buffer"},
}


def trained_weights(
    weights: Mapping[str, nn.Parameter], config: TrainConfig
) -> dict[str, nn.Parameter]:
    for key, pattern in (("train_only", config.train_only), ("freeze", config.freeze)):
        if pattern is not None and not any(re.search(pattern, name) for name in weights):
            shapes = dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name) for name in weights)
            raise ConfigError(
                f"train.{key} is {pattern!r}, which finds no weight. Their names are like: "
                f"{', '.join(shapes)}."
            )
    trained = {
        name: weight
        for name, weight in weights.items()
        if weight.requires_grad
        and re.search(config.train_only or "", name)
        and not (config.freeze is not None and re.search(config.freeze, name))
    }
    if not trained:
        raise ConfigError("no weight is left to train. Change train.freeze or train.train_only.")
    return trained


def build_optimizer(weights: list[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    decay = config.weight_decay if config.optimizer in ("adamw", "adafactor") else 0.0
    # One fused update cannot take weights that are split over different ranks.
    kinds: dict[tuple[bool, object], list[nn.Parameter]] = {}
    for w in weights:
        kinds.setdefault((_is_matrix(w), getattr(w, "device_mesh", None)), []).append(w)
    groups: list[dict[str, Any]] = [
        {"params": some, "weight_decay": decay if is_matrix else 0.0}
        for (is_matrix, _), some in kinds.items()
    ]
    if config.optimizer == "adafactor":
        return torch.optim.Adafactor(groups)
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.beta1, foreach=True)
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=config.epsilon, fused=True)


@torch.no_grad()
def add_penalties(weights: Iterable[Tensor], config: TrainConfig) -> list[Tensor]:
    """Add the gradients of the L1 and L2 penalties to the loss's, and return the penalties."""
    penalties = []
    for weight in weights:
        if _is_matrix(weight) and weight.grad is not None:
            if config.l1:
                penalties.append(config.l1 * weight.abs().sum())
                weight.grad.add_(weight.sign(), alpha=config.l1)
            if config.l2:
                penalties.append(config.l2 / 2 * weight.square().sum())
                weight.grad.add_(weight, alpha=config.l2)
    return penalties


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim >= 2
