"""The learning rate of each step."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import replace
from typing import Any

from tokenmill.runs.checkpoints import Position, Switch
from tokenmill.train.settings import TrainConfig

_STABLE_SHARE = 0.8  # Of warm-up, stable, decay.


def learning_rate(config: TrainConfig, step: int, switch: Switch | None = None) -> float:
    """The rate of `step`, counted from 1."""
    if switch is not None:
        done = _share(step, switch.step, config.last_step)
        return switch.lr * (1 - (1 - config.min_lr_ratio) * done)
    if step < config.warmup:
        return config.lr * step / config.warmup
    return config.lr * _decay(config, step)


def describe_leap(old: TrainConfig, new: TrainConfig, start: Position) -> str | None:
    """A warning, if the `new` schedule does not go through the rate at which the run stands."""
    step = start.step
    rate = learning_rate(old, step) if start.lr is None else start.lr
    coming = learning_rate(new, step + 1, start.switch)
    if math.isclose(rate, learning_rate(new, step, start.switch)):
        return None
    leap = f"the learning rate goes from {rate:.2e} at step {step} to {coming:.2e} at the next"
    if old.steps == new.steps:
        return f"{leap}, since the schedule has changed."
    leap += f", since the schedule follows train.steps, which was {old.steps}."
    if start.switch is not None:
        return f"{leap} With train.switch_linear, only that value keeps the old schedule."
    kept: dict[str, Any] = {"decay_steps": old.decay_steps or old.steps}
    if old.warmup_ratio is None:
        kept["warmup_steps"] = int(old.warmup)
    if not math.isclose(rate, learning_rate(replace(new, **kept), step)):
        return f"{leap} Other keys of the schedule have changed too."
    flags = " ".join(f"--set train.{key}={value}" for key, value in kept.items())
    return f"{leap} To keep the old schedule, add {flags} --allow-change."


def _decay(config: TrainConfig, step: int) -> float:
    name, floor, end = config.schedule, config.min_lr_ratio, config.decay_steps or config.last_step
    if name == "constant":
        return 1.0
    if name == "piecewise":
        return (1.0, *config.lr_factors)[bisect_right(config.lr_boundaries, step)]
    stable = _STABLE_SHARE * end if name == "wsd" else 0
    stable = stable if config.decay_ratio is None else (1 - config.decay_ratio) * end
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
