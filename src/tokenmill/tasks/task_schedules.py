"""Which task a step trains. A schedule is a pure function of seed, step and scores."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, TypeVar

from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.keys import derive_key

Scores = Mapping[str, Mapping[str, float]]  # Each task's metrics at its latest evaluation.
S = TypeVar("S", bound="_Stage")


@dataclass(frozen=True, kw_only=True)
class TaskSchedule(ABC):
    @abstractmethod
    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        """The weights to draw by, `time` steps after the schedule's start."""

    def check(self, tasks: Sequence[str]) -> None:
        """Refuse a schedule that does not fit these tasks."""
        return

    def task_at(self, tasks: Sequence[str], seed: int, step: int, scores: Scores) -> str:
        """The task of `step`, counted from 1."""
        shares = self.shares(tasks, step - 1, scores)
        names = sorted(name for name, share in shares.items() if share > 0)
        if not names:
            raise ConfigError(f"task_schedule gives no task any weight at step {step}. Raise one.")
        ends = list(accumulate(shares[name] for name in names))
        draw = derive_key(seed, "task", step) / 2**63 * ends[-1]
        return names[bisect_right(ends[:-1], draw)]


@kind("constant")
@dataclass(frozen=True, kw_only=True)
class Constant(TaskSchedule):
    weights: dict[str, float] = field(default_factory=dict)  # A task that is not named has 1.

    def check(self, tasks: Sequence[str]) -> None:
        _check_weights("weights", dict.fromkeys(tasks, 1.0) | self.weights, tasks)

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        return dict.fromkeys(tasks, 1.0) | self.weights


@kind("exponential")
@dataclass(frozen=True, kw_only=True)
class Exponential(TaskSchedule):
    """Each weight moves from `start` to `end`: end + (start - end) * exp(-alpha * time)."""

    start: dict[str, float]
    end: dict[str, float]
    alpha: float

    def check(self, tasks: Sequence[str]) -> None:
        require(self.alpha >= 0, "task_schedule.alpha", self.alpha, "0 or more")
        _check_weights("start", self.start, tasks)
        _check_weights("end", self.end, tasks)

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        left = math.exp(-self.alpha * time)
        return {name: self.end[name] + self._span(name) * left for name in tasks}

    def _span(self, name: str) -> float:
        return self.start[name] - self.end[name]


@kind("sigmoid")
@dataclass(frozen=True, kw_only=True)
class Sigmoid(Exponential):
    """end + (2 * start - end) * exp(-alpha * time), which is a sigmoid once normalised."""

    def _span(self, name: str) -> float:
        return 2 * self.start[name] - self.end[name]


@kind("round_robin")
@dataclass(frozen=True, kw_only=True)
class RoundRobin(TaskSchedule):
    order: tuple[str, ...] = ()  # Unset: every task, by name.

    def check(self, tasks: Sequence[str]) -> None:
        _check_names("order", self.order, tasks)

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        order = self.order or sorted(tasks)
        return {order[time % len(order)]: 1.0}


@dataclass(frozen=True, kw_only=True)
class _Stage:
    steps: int

    def __post_init__(self) -> None:
        require_counts(self, "task_schedule.stages", "steps")


def _stage_at(stages: Sequence[S], time: int) -> tuple[S, int]:
    """The stage that `time` lies in, and the time within it. The last goes on for ever."""
    for stage in stages[:-1]:
        if time < stage.steps:
            return stage, time
        time -= stage.steps
    return stages[-1], time


@dataclass(frozen=True, kw_only=True)
class TaskStage(_Stage):
    task: str


@kind("sequential")
@dataclass(frozen=True, kw_only=True)
class Sequential(TaskSchedule):
    stages: tuple[TaskStage, ...]

    def check(self, tasks: Sequence[str]) -> None:
        require(bool(self.stages), "task_schedule.stages", [], "at least one")
        _check_names("stages", [stage.task for stage in self.stages], tasks)

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        return {_stage_at(self.stages, time)[0].task: 1.0}


@dataclass(frozen=True, kw_only=True)
class ScheduleStage(_Stage):
    schedule: TaskSchedule


@kind("piecewise")
@dataclass(frozen=True, kw_only=True)
class Piecewise(TaskSchedule):
    stages: tuple[ScheduleStage, ...]  # Each counts time from its own start.

    def check(self, tasks: Sequence[str]) -> None:
        require(bool(self.stages), "task_schedule.stages", [], "at least one")
        for stage in self.stages:
            stage.schedule.check(tasks)

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        stage, time = _stage_at(self.stages, time)
        return stage.schedule.shares(tasks, time, scores)


@kind("adaptive")
@dataclass(frozen=True, kw_only=True)
class Adaptive(TaskSchedule):
    """Favours the tasks that are furthest from their expected scores.

    With r = min(1, score / expected) ** alpha, or 0 before the first evaluation, a task's weight is
    1 + epsilon - r by the linear rule, and 1 / (r + epsilon) by the inverse one.
    """

    expected: dict[str, float]
    metric: str = "loss"
    mode: Literal["min", "max"] | None = None  # With "min" the ratio is turned over.
    rule: Literal["linear", "inverse"] = "linear"
    alpha: float = 1.0
    epsilon: float = 0.05

    def check(self, tasks: Sequence[str]) -> None:
        _check_weights("expected", self.expected, tasks)
        lowest = {"expected": min(self.expected.values()), "alpha": self.alpha}
        for name, value in (lowest | {"epsilon": self.epsilon}).items():
            require(value > 0, f"task_schedule.{name}", value, "a number above 0")

    def shares(self, tasks: Sequence[str], time: int, scores: Scores) -> Mapping[str, float]:
        reached = {name: self._reached(name, scores) ** self.alpha for name in tasks}
        if self.rule == "linear":
            return {name: 1 + self.epsilon - r for name, r in reached.items()}
        return {name: 1 / (r + self.epsilon) for name, r in reached.items()}

    def _reached(self, task: str, scores: Scores) -> float:
        if not scores.get(task):
            return 0.0
        if self.metric not in scores[task]:
            raise ConfigError(
                f"task_schedule.metric is {self.metric!r}, which the task {task} does not report. "
                + did_you_mean(self.metric, scores[task])
            )
        score, expected = scores[task][self.metric], self.expected[task]
        lower_is_better = self.metric.startswith(("loss", "perplexity"))
        if self.mode == "min" or (self.mode is None and lower_is_better):
            return expected / max(score, expected)
        return min(max(score, 0) / expected, 1)


def _check_names(key: str, names: Sequence[str], tasks: Sequence[str]) -> None:
    for name in names:
        if name not in tasks:
            raise ConfigError(
                f"task_schedule.{key} names {name!r}, which is no task. {did_you_mean(name, tasks)}"
            )


def _check_weights(key: str, weights: Mapping[str, float], tasks: Sequence[str]) -> None:
    _check_names(key, list(weights), tasks)
    valid = len(weights) == len(tasks) and min(weights.values()) >= 0 and any(weights.values())
    wanted = f"0 or more for each of {', '.join(tasks)}, and not all 0"
    require(valid, f"task_schedule.{key}", weights, wanted)
