"""What happens after a step: reports, evaluation and checkpoints."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from tokenmill.parallel.ranks import current_ranks
from tokenmill.runs.metrics import EventsFile, MetricsFile
from tokenmill.train.best import Best
from tokenmill.train.evaluation import Sets, describe_scores, score_sets
from tokenmill.train.loop import Driver, Step
from tokenmill.train.settings import TrainConfig
from tokenmill.train.signals import Interruption

logger = logging.getLogger(__name__)
# At DEBUG, a line for a live display several times a second, with the share done as `done`.
live_logger = logging.getLogger("tokenmill.live")

_LIVE_SECONDS = 0.2


class Report:
    """Every step to metrics.jsonl, and one in `every` to TensorBoard and the log."""

    def __init__(self, metrics: MetricsFile, events: EventsFile, every: int) -> None:
        self._metrics = metrics
        self._events = events
        self._every = every
        self._first: tuple[int, float] | None = None  # The first step is no guide to the pace.
        self._next_live = 0.0

    def __call__(self, step: Step) -> None:
        self._metrics.add(step.number, step.metrics)
        now = time.perf_counter()
        if self._first is None or step.due(self._every):
            self._events.add(step.number, step.metrics, "train")
            logger.info("%s  lr %.2e", self._status(step, now), step.metrics["lr"])
        if now >= self._next_live and live_logger.isEnabledFor(logging.DEBUG):
            self._next_live = now + _LIVE_SECONDS
            live_logger.debug(self._status(step, now), extra={"done": step.number / step.last})
        self._first = self._first or (step.number, now)

    def _status(self, step: Step, now: float) -> str:
        parts = [_heading(step), f"loss {step.metrics['loss']:.4f}"]
        for name, value in step.metrics.items():
            if name.endswith("_per_second"):
                parts.append(f"{value:,.0f} {name.removesuffix('_per_second')}/s")
        if "mfu" in step.metrics:
            parts.append(f"MFU {step.metrics['mfu']:.0%}")
        if self._first is not None and not step.is_last:
            pace = (now - self._first[1]) / (step.number - self._first[0])
            parts.append(f"{timedelta(seconds=round(pace * (step.last - step.number)))} left")
        return "  ".join([*parts, f"data wait {step.metrics['data_wait']:.0%}"])

    def evaluation(self, step: Step, name: str, scores: Mapping[str, float]) -> None:
        self._metrics.add(step.number, scores, name)
        self._events.add(step.number, scores, name)
        logger.info("%s  %s", _heading(step), describe_scores(name, scores))

    def sync(self) -> None:
        self._metrics.sync()
        self._events.sync()


class NoReport(Report):
    """For every rank but the first."""

    def __init__(self) -> None:
        pass

    def __call__(self, step: Step) -> None:
        pass

    def evaluation(self, step: Step, name: str, scores: Mapping[str, float]) -> None:
        pass

    def sync(self) -> None:
        pass


def _heading(step: Step) -> str:
    return f"step {step.number:{len(str(step.last))}}/{step.last}"


@dataclass(frozen=True)
class Validate:
    """Scores the validation sets, notes the best, and stops a run that gains no more."""

    driver: Driver
    sets: Sets
    report: Report
    config: TrainConfig
    best: Best
    watched: str | None

    def __call__(self, step: Step) -> None:
        if not step.due(self.config.eval_every):
            return
        for name, scores in score_sets(self.driver, self.sets):
            self.report.evaluation(step, name, scores)
            if observe := getattr(self.driver, "observe", None):
                observe(step.number, name, scores)
            if name == self.watched:
                self.best.consider(step.number, scores, self.config)
        if self.best.has_stalled(self.config) and not step.is_last:
            logger.info("Stopping early: no gain since step %d.", self.best.step)
            step.stop()


@dataclass(frozen=True)
class ScoreAtEnd:
    driver: Driver
    sets: Sets
    report: Report

    def __call__(self, step: Step) -> None:
        if step.is_last:
            for name, scores in score_sets(self.driver, self.sets):
                self.report.evaluation(step, name, scores)


@dataclass
class SaveCheckpoint:
    """The last hook: a resumed run repeats nothing of the step it resumes from."""

    save: Callable[[Step], None]
    config: TrainConfig
    best: Best
    interruption: Interruption
    _owed: bool = False
    _saved_at: float = field(init=False)

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()

    def __call__(self, step: Step) -> None:
        seconds = self.config.checkpoint_seconds
        overdue = seconds is not None and time.monotonic() - self._saved_at >= seconds
        # Each rank has its own clock and gets its own signals, but all must save together.
        seen = current_ranks().gather((self.interruption.received or 0, overdue))
        received = max(number for number, _ in seen)
        leaving = received > 0 and not step.is_last
        is_best = self.config.keep_best and self.best.step == step.number
        self._owed |= step.due(self.config.checkpoint_every) or any(late for _, late in seen)
        # While the loss is not finite, a new checkpoint would only push out a sound one.
        sound = math.isfinite(step.metrics["loss"])
        if leaving or is_best or step.is_last or (self._owed and sound):
            self.save(step)
            self._owed, self._saved_at = False, time.monotonic()
        if leaving:
            logger.info("Saved step %d. The same command goes on from there.", step.number)
            self.interruption.received = received
            self.interruption.leave()
