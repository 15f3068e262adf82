"""The learning rate of each step."""

from __future__ import annotations

import math
from bisect import bisect_right

from tokenmill.runs.checkpoints import Switch
from tokenmill.train.settings import TrainConfig

_STABLE_SHARE = 0.8  # Of warm-up, stable, decay.


def learning_rate(config: TrainConfig, step: int, switch: Switch | None = None) -> float:
    """The rate of `step`, counted from 1."""
    if switch is not None:
        done = _share(step, switch.step, config.steps)
        return switch.lr * (1 - (1 - config.min_lr_ratio) * done)
    if step < config.warmup:
        return config.lr * step / config.warmup
    return config.lr * _decay(config, step)


def _decay(config: TrainConfig, step: int) -> float:
    name, floor, end = config.schedule, config.min_lr_ratio, config.decay_steps or config.steps
    if name == "constant":
        return 1.0
    if name == "piecewise":
        return (1.0, *config.lr_factors)[bisect_right(config.lr_boundaries, step)]
    stable = _STABLE_SHARE * end if name == "wsd" else 0
    start = max(config.warmup, stable if config.decay_start is None else config.decay_start)
    if name == "rsqrt":
        return math.sqrt(max(start, 1) / max(step, start, 1))
    done = _share(step, start, end)
    if name == "exponential":
        return math.pow(floor, done)
    if name == "cosine":
        done = 1 - (1 + math.cos(math.pi * done)) / 2
    return 1 - (1 - floor) * done


def _share(step: int, start: float, end: float) -> float:
    """How much of the way from `start` to `end` lies behind `step`, from 0 to 1."""
    if step <= start:
        return 0.0
    return 1.0 if step >= end else (step - start) / (end - start)
