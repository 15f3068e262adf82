"""The one training loop. It imports no framework: a driver does the arithmetic, hooks the rest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tokenmill.runs.checkpoints import Write
from tokenmill.runs.figures import Weight

Batch = Mapping[str, Any]
Sums = Mapping[str, tuple[float, float]]  # Per metric: its sum, and the weight to divide that by.


class OwnRows(dict[str, Any]):
    """A batch that holds only this replica's rows, of about `length` tokens on every rank."""

    def __init__(self, batch: Batch, length: int) -> None:
        super().__init__(batch)
        self.length = length


@dataclass(frozen=True)
class Update:
    """What a driver reports of one optimizer step."""

    # Means over the global batch, "loss" among them. A skipped update adds "skipped", and also
    # "overflow" if a lower loss scale will cure it, or "no_targets" if the batch has none.
    metrics: Mapping[str, float]
    counts: Mapping[str, float]  # What was consumed, such as "tokens". Each is logged as a rate.
    peak_seconds: float | None = None  # How long its arithmetic would take at the devices' peak.


_PASSED_OVER = Update({"loss": math.nan, "skipped": 1, "passed_over": 1}, {})


class Stepper(Protocol):
    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        """One update. Its randomness depends on the seed and `step` alone."""


class Driver(Stepper, Protocol):
    """A model and its optimizer, in one framework and on one layout of devices."""

    def weights(self) -> list[Weight]:
        """For the table of parameters."""

    def observe(self, step: int, set_name: str, scores: Mapping[str, float]) -> None:
        """Called with the scores of each validation set."""

    def before_evaluation(self) -> None:
        """Called before the first batch of each set."""

    def evaluate(self, batch: Batch) -> Sums: ...

    def snapshot(self, *, copy: bool) -> Write:
        """What saves the present state. With `copy`, it may run while training goes on."""

    def load(self, folder: Path) -> None: ...

    def load_weights(self, folder: Path) -> None:
        """Load what `evaluate` needs, and not the optimizer's state."""


@dataclass
class Step:
    """A finished step, as hooks see it."""

    number: int  # From 1.
    last: int  # As planned.
    metrics: Mapping[str, float]
    spent: Mapping[str, float] = field(default_factory=dict)  # The update's counts, and seconds.
    _stopped: bool = False

    def stop(self) -> None:
        """Make this the last step. The remaining hooks are still called."""
        self._stopped = True

    @property
    def is_last(self) -> bool:
        return self._stopped or self.number == self.last

    def due(self, every: int) -> bool:
        """Whether this is one of every `every` steps, or the last. With 0, only the last is."""
        return self.is_last or (every > 0 and self.number % every == 0)


Hook = Callable[[Step], None]


def run_loop(
    driver: Stepper,
    batches: Iterator[Batch],
    schedule: Callable[[int], float],
    hooks: Sequence[Hook],
    *,
    first: int,
    last: int,
    skipped: Collection[int] = (),
) -> None:
    """Take steps `first` to `last`, and after each call the hooks in order."""
    for number in range(first, last + 1):
        started = time.perf_counter()
        lr = schedule(number)
        batch = next(batches)
        waited = time.perf_counter() - started
        update = _PASSED_OVER if number in skipped else driver.train_step(batch, number, lr)
        seconds = time.perf_counter() - started
        rates = {f"{name}_per_second": count / seconds for name, count in update.counts.items()}
        if update.peak_seconds is not None:
            rates["mfu"] = update.peak_seconds / seconds
        metrics = {**update.metrics, "lr": lr, **rates, "data_wait": waited / seconds}
        step = Step(number, last, metrics, {**update.counts, "seconds": seconds})
        for hook in hooks:
            hook(step)
        if step.is_last:
            return


def summed(parts: Iterable[Sums]) -> Sums:
    totals: dict[str, tuple[float, float]] = {}
    for part in parts:
        for name, (value, weight) in part.items():
            total, total_weight = totals.get(name, (0.0, 0.0))
            totals[name] = (total + value, total_weight + weight)
    return totals


def weighted_means(parts: Iterable[Sums]) -> dict[str, float]:
    """Each metric's mean over `parts`. Of those without weight only "loss" stays, as 0."""
    return {
        name: total / weight if weight else 0.0
        for name, (total, weight) in summed(parts).items()
        if weight or name == "loss"
    }
