"""The `train.*`, `theta.*` and `placement.*` keys."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tokenmill.core.config import from_data, require, require_counts
from tokenmill.core.errors import ConfigError, did_you_mean

ScheduleName = Literal["cosine", "linear", "constant", "exponential", "rsqrt", "piecewise", "wsd"]
OptimizerName = Literal["adamw", "adam", "adafactor", "sgd", "muon"]


@dataclass(frozen=True, kw_only=True)
class WeightGroup:
    """The `train.groups.NAME.*` keys. What is unset is as in `train`."""

    pattern: str  # A regex, searched for in the weights' names. No weight may be in two groups.
    optimizer: OptimizerName | None = None
    lr: float | None = None  # The group's peak. It follows the same schedule.
    weight_decay: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `train.*` keys: steps, optimizer, learning rate, evaluations and checkpoints."""

    steps: int | None = None
    epochs: float | None = None  # In place of steps: passes over the training data.
    micro_batch_size: int | None = None  # Rows per forward pass. Unset: the whole batch.
    device: str = "auto"  # torch's accelerator, else the CPU. Or a name, such as "cuda:1".
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    activation_checkpointing: bool = False  # Compute each layer again in the backward pass.
    compile: bool = False  # With torch.compile.
    flex_attention: bool = True  # For packed rows and GLM on CUDA. Without: a dense mask.

    lr: float = 6e-4  # The peak.
    schedule: ScheduleName = "cosine"  # What follows the warm-up.
    warmup_steps: int | None = None  # Unset: a twentieth of the steps, and at most 2,000.
    warmup_ratio: float | None = None  # In its place: this share of decay_steps, at most half.
    decay_start: int | None = None  # The peak holds until here. Unset: warm-up's end; wsd: 80%.
    decay_ratio: float | None = None  # In its place: the share of decay_steps with a falling rate.
    decay_steps: int | None = None  # The step at which the floor is reached. Unset: the last.
    min_lr_ratio: float = 0.1  # The floor, as a share of the peak.
    lr_boundaries: tuple[int, ...] = ()  # For "piecewise": from each of these steps on,
    lr_factors: tuple[float, ...] = ()  # the peak is multiplied by the matching factor.
    switch_linear: bool = False  # On resume: fall in a line from the current rate to the end.

    optimizer: OptimizerName = "adamw"  # Muon leaves all but the inner matrices to AdamW.
    groups: dict[str, WeightGroup] = field(default_factory=dict)
    muon_momentum: float = 0.95
    beta1: float = 0.9  # Also SGD's momentum.
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1  # Of AdamW, Adafactor and Muon. On matrices only.
    l1: float = 0.0  # Adds l1 * sum(|w|) to the loss, over the same weights.
    l2: float = 0.0  # Adds l2 * sum(w * w) / 2.
    clip_norm: float | None = 1.0  # The largest global gradient norm. Unset: no clipping.
    train_only: str | None = None  # A regex: only the weights whose names it finds are trained.
    freeze: str | None = None  # A regex: the weights whose names it finds are not.

    # For fp16.
    loss_scale: float = 65536.0  # The first scale.
    loss_scale_window: int | None = 1000  # Clean steps that double it. Unset: it is fixed.
    loss_scale_hysteresis: int = 2  # It halves from this overflow on.
    min_loss_scale: float = 1.0

    # Each also happens at the last step; with 0, only then.
    log_every: int = 10  # To the terminal and TensorBoard. metrics.jsonl gets every step.
    eval_every: int = 1000
    checkpoint_every: int = 1000
    checkpoint_seconds: float | None = None  # Also save once the last checkpoint is this old.

    eval_batches: int = 20  # The fixed validation set is this many batches, or all if fewer.
    # To score at each evaluation: NAME or NAME=FILE, as for `tokenmill score`; one, or a list.
    benchmarks: tuple[str, ...] | dict[str, str] | str = ()
    benchmark_limit: int | None = None  # The first questions of each. Unset: all.
    keep_checkpoints: int = 3
    keep_best: bool = True  # Save at the best evaluation so far, and keep that one as well.
    best_set: str | None = None  # Unset: "valid", or else the first set.
    best_metric: str = "loss"
    best_mode: Literal["min", "max"] = "min"
    early_stop_steps: int | None = None  # Stop at an evaluation this long after the last gain.
    early_stop_tolerance: float = 0.0  # A gain must be larger than this.

    spike_sigmas: float | None = 6.0  # How far above the recent losses a spike is. Unset: none.
    max_spike_steps: int = 200  # So many spikes in a row stop the run.
    max_skipped_steps: int = 10  # As do so many non-finite steps in a row.

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            given = "both unset" if self.steps is None else "both set"
            raise ConfigError(f"train.steps and train.epochs are {given}. Set one of them.")
        self._check_groups()
        require_counts(self, "train", "benchmark_limit")
        require_counts(self, "train", "steps", "micro_batch_size", "decay_steps")
        require_counts(self, "train", "eval_batches", "keep_checkpoints", "early_stop_steps")
        require_counts(self, "train", "loss_scale_window", "loss_scale_hysteresis")
        require_counts(self, "train", "max_spike_steps", "max_skipped_steps")
        require_counts(self, "train", "warmup_steps", "decay_start", minimum=0)
        require_counts(self, "train", "log_every", "eval_every", "checkpoint_every", minimum=0)
        for name, value in self._given("lr", "weight_decay", "l1", "l2", "early_stop_tolerance"):
            require(value >= 0, name, value, "0 or more")
        for name, value in self._given("beta1", "beta2", "muon_momentum"):
            require(0 <= value < 1, name, value, "at least 0 and less than 1")
        for name, value in self._given("min_lr_ratio", "warmup_ratio", "decay_ratio"):
            require(0 <= value <= 1, name, value, "0 to 1")
        for name, value in self._given("epochs", "epsilon", "loss_scale", "min_loss_scale"):
            require(value > 0, name, value, "a number above 0")
        for name, value in self._given("clip_norm", "checkpoint_seconds", "spike_sigmas"):
            require(value > 0, name, value, "more than 0, or none")
        if self.early_stop_steps and not self.eval_every:
            raise ConfigError("train.early_stop_steps needs evaluations. Set train.eval_every.")
        self._check_schedule()
        for name in ("train_only", "freeze"):
            try:
                re.compile(pattern := getattr(self, name) or "")
            except re.error as error:
                raise ConfigError(
                    f"train.{name} is {pattern!r}: {error}. Give a regular expression."
                ) from None

    def _given(self, *names: str) -> list[tuple[str, float]]:
        return [(f"train.{name}", x) for name in names if (x := getattr(self, name)) is not None]

    def _check_groups(self) -> None:
        groups = from_data(dict[str, WeightGroup], self.groups, "train.groups")
        object.__setattr__(self, "groups", groups)
        for name, group in groups.items():
            _require_pattern(f"train.groups.{name}.pattern", group.pattern)
            for key in ("lr", "weight_decay"):
                value = getattr(group, key) or 0
                require(value >= 0, f"train.groups.{name}.{key}", value, "0 or more")
            wanted = f"a number above 0, since train.groups.{name}.lr follows its schedule"
            require(self.lr > 0 or not group.lr, "train.lr", self.lr, wanted)

    def __hash__(self) -> int:
        return hash((self.steps, self.lr))  # A field is a dict.

    def _check_schedule(self) -> None:
        steps, factors = self.lr_boundaries, self.lr_factors
        require(list(steps) == sorted(set(steps)), "train.lr_boundaries", steps, "rising steps")
        valid = len(factors) == len(steps) and min(factors, default=0) >= 0
        require(valid, "train.lr_factors", factors, "one of 0 or more for each of lr_boundaries")
        if bool(steps) != (self.schedule == "piecewise"):
            raise ConfigError("train.schedule=piecewise and train.lr_boundaries go together.")
        if self.schedule == "exponential":
            wanted = "more than 0, since an exponential never reaches 0"
            require(self.min_lr_ratio > 0, "train.min_lr_ratio", self.min_lr_ratio, wanted)

    @property
    def last_step(self) -> int:
        if self.steps is None:
            raise ConfigError(
                "train.epochs is for built-in experiments of one task, which know the size of "
                "their data. Set train.steps instead."
            )
        return self.steps

    def in_steps(self, steps_per_epoch: Callable[[], float]) -> TrainConfig:
        if self.epochs is None:
            return self
        steps = math.ceil(round(self.epochs * steps_per_epoch(), 9))
        return replace(self, steps=max(steps, 1), epochs=None)

    def resolved(self, *, batch_size: int) -> TrainConfig:
        """This config with every value that follows from the others filled in."""
        rows = min(self.micro_batch_size or batch_size, batch_size)
        whole = self.warmup_steps if self.warmup_ratio is not None else int(self.warmup)
        return replace(self, micro_batch_size=rows, warmup_steps=whole)

    @property
    def warmup(self) -> float:
        """The length of the warm-up in steps, which need not be whole."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        if self.warmup_ratio is not None:
            return min(self.warmup_ratio, 0.5) * (self.decay_steps or self.last_step)
        return min(self.last_step // 20, 2000)


@dataclass(frozen=True, kw_only=True)
class ThetaConfig:
    noise_scale: float = 0.0  # Weight noise, drawn once per step and never in evaluation.
    noise_distribution: Literal["gaussian", "uniform"] = "gaussian"  # N(0, 1) or U(-0.5, 0.5).
    noise_relative_to: Literal["one", "rms", "max"] = "one"  # Of each tensor's magnitudes.
    noise_start_step: int = 0
    noise_pattern: str | None = None  # Searched for in the weights' names. Unset: all matrices.
    ema_decay: float = 0.0  # Above 0, evaluation uses moving averages of the weights.

    def __post_init__(self) -> None:
        require(self.noise_scale >= 0, "theta.noise_scale", self.noise_scale, "0 or more")
        require_counts(self, "theta", "noise_start_step", minimum=0)
        wanted = "at least 0 and less than 1"
        require(0 <= self.ema_decay < 1, "theta.ema_decay", self.ema_decay, wanted)
        _require_pattern("theta.noise_pattern", self.noise_pattern or "")


@dataclass(frozen=True, kw_only=True)
class PlacementConfig:
    devices: tuple[str, ...] = ()  # Each weight goes to the one that holds the fewest bytes.
    # "PATTERN=DEVICE": the first pattern that is found in a weight's name decides instead.
    by_name: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for rule in self.by_name:
            pattern, _, device = rule.rpartition("=")
            require(bool(pattern and device), "placement.by_name", rule, "PATTERN=DEVICE")
            _require_pattern("placement.by_name", pattern)

    def assign(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The device of each weight that gets one, given their bytes in the order of creation."""
        named: dict[str, str] = {}
        for rule in reversed(self.by_name):
            pattern, _, device = rule.rpartition("=")
            named |= dict.fromkeys(matching("placement.by_name", pattern, list(sizes)), device)
        loads, assigned = dict.fromkeys(self.devices, 0), {}
        for name, size in sizes.items():
            if name in named or loads:
                device = assigned[name] = named.get(name) or min(loads, key=loads.__getitem__)
                if device in loads:
                    loads[device] += size
        return assigned


def matching(key: str, pattern: str, names: list[str]) -> list[str]:
    """The names of weights in which `pattern`, the value of `key`, is found: at least one."""
    if found := [name for name in names if re.search(pattern, name)]:
        return found
    raise ConfigError(f"{key}: {pattern!r} matches no weight. {did_you_mean(pattern, names)}")


def _require_pattern(key: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"{key} is {pattern!r}: {error}. Give a regular expression.") from None
