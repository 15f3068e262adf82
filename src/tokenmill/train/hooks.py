"""What happens after a step: reports, evaluation and checkpoints."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta

from tokenmill.train.checkpoints import Checkpoints, Position
from tokenmill.train.experiment import Batches
from tokenmill.train.loop import Batch, Driver, Step, Sums, weighted_means
from tokenmill.train.metrics import EventsFile, MetricsFile

logger = logging.getLogger(__name__)


class Report:
    """Every step to metrics.jsonl, and one in `every` to TensorBoard and the log."""

    def __init__(self, metrics: MetricsFile, events: EventsFile, every: int) -> None:
        self._metrics = metrics
        self._events = events
        self._every = every
        self._started = time.perf_counter()
        self._steps_taken = 0

    def __call__(self, step: Step) -> None:
        self._metrics.add(step.number, step.metrics)
        self._steps_taken += 1
        if self._steps_taken > 1 and not step.due(self._every):
            return
        self._events.add(step.number, step.metrics, "train")
        parts = [f"loss {step.metrics['loss']:.4f}", f"lr {step.metrics['lr']:.2e}"]
        for name, value in step.metrics.items():
            if name.endswith("_per_second"):
                parts.append(f"{value:,.0f} {name.removesuffix('_per_second')}/s")
        if self._steps_taken > 1 and step.number < step.last:  # The first step is no guide.
            pace = (time.perf_counter() - self._started) / self._steps_taken
            parts.append(f"{timedelta(seconds=round(pace * (step.last - step.number)))} left")
        _log(step, parts)

    def evaluation(self, step: Step, name: str, scores: Mapping[str, float]) -> None:
        self._metrics.add(step.number, scores, name)
        self._events.add(step.number, scores, name)
        _log(step, [f"{name} {metric} {value:.4f}" for metric, value in scores.items()])

    def sync(self) -> None:
        self._metrics.sync()
        self._events.sync()


def _log(step: Step, parts: list[str]) -> None:
    logger.info("step %*d/%d  %s", len(str(step.last)), step.number, step.last, "  ".join(parts))


@dataclass(frozen=True)
class Evaluate:
    """Sets named `valid/web` and `valid/code` are also scored together, as `valid`."""

    driver: Driver
    sets: Mapping[str, Callable[[], Iterable[Batch]]]
    report: Report
    every: int

    def __call__(self, step: Step) -> None:
        if not step.due(self.every):
            return
        groups: dict[str, list[Sums]] = {}
        for name, batches in self.sets.items():
            self.driver.before_evaluation()
            sums = list(map(self.driver.evaluate, batches()))
            self.report.evaluation(step, name, weighted_means(sums))
            if "/" in name:
                groups.setdefault(name.partition("/")[0], []).extend(sums)
        for name, sums in groups.items():
            self.report.evaluation(step, name, weighted_means(sums))


@dataclass(frozen=True)
class SaveCheckpoint:
    """The last hook: a resumed run repeats nothing of the step it resumes from."""

    driver: Driver
    batches: Batches
    checkpoints: Checkpoints
    report: Report
    every: int
    keep: int

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            self.report.sync()
            position = Position(step=step.number, data=self.batches.state_dict())
            self.checkpoints.save(self.driver, position, self.keep)
