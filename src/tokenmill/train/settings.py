"""The `train.*` keys, and the learning rate that follows from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.core.config import require, require_counts

Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int
    micro_batch_size: int | None = None  # Rows per forward pass. Unset: the whole batch.
    precision: Precision = "auto"

    lr: float = 6e-4  # The peak.
    schedule: Literal["cosine", "linear", "constant"] = "cosine"  # What follows the warm-up.
    warmup_steps: int | None = None  # Unset: a twentieth of the steps, and at most 2,000.
    min_lr_ratio: float = 0.1  # The last step's rate, as a share of the peak.

    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1  # On matrices, not on biases and norms.
    clip_norm: float | None = 1.0  # The largest global gradient norm. Unset: no clipping.

    # Each also happens at the last step; with 0, only then.
    log_every: int = 10  # To the terminal and TensorBoard. metrics.jsonl gets every step.
    eval_every: int = 1000
    checkpoint_every: int = 1000

    eval_batches: int = 20  # The fixed validation set is this many batches, or all if fewer.
    keep_checkpoints: int = 3

    def __post_init__(self) -> None:
        require_counts(self, "train", "steps", "micro_batch_size")
        require_counts(self, "train", "eval_batches", "keep_checkpoints")
        require_counts(
            self, "train", "warmup_steps", "log_every", "eval_every", "checkpoint_every", minimum=0
        )
        for name in ("lr", "weight_decay"):
            value = getattr(self, name)
            require(value >= 0, f"train.{name}", value, "0 or more")
        for name in ("beta1", "beta2"):
            value = getattr(self, name)
            require(0 <= value < 1, f"train.{name}", value, "at least 0 and less than 1")
        require(0 <= self.min_lr_ratio <= 1, "train.min_lr_ratio", self.min_lr_ratio, "0 to 1")
        require(self.epsilon > 0, "train.epsilon", self.epsilon, "a number above 0")
        if self.clip_norm is not None:
            require(self.clip_norm > 0, "train.clip_norm", self.clip_norm, "more than 0, or none")

    def resolved(self, *, batch_size: int) -> TrainConfig:
        """This config with every value that follows from the others filled in."""
        rows = min(self.micro_batch_size or batch_size, batch_size)
        return replace(self, micro_batch_size=rows, warmup_steps=self._warmup)

    @property
    def _warmup(self) -> int:
        return min(self.steps // 20, 2000) if self.warmup_steps is None else self.warmup_steps

    def lr_at(self, step: int) -> float:
        """The learning rate of `step`, counted from 1."""
        if step <= self._warmup:
            return self.lr * step / self._warmup
        done = (step - self._warmup) / (self.steps - self._warmup)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * (1 - (1 - self.min_lr_ratio) * (1 - left[self.schedule]))
