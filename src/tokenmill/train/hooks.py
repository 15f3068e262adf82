"""What happens after a step, in this order: reporting, watching the loss, evaluating and saving."""

from __future__ import annotations

import logging
import math
import shlex
import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from tokenmill.core.errors import ConfigError, TokenmillError, did_you_mean
from tokenmill.core.progress import live_logger
from tokenmill.core.ranks import current_ranks
from tokenmill.runs.checkpoints import Best, Health
from tokenmill.runs.metrics import EventsFile, MetricsFile
from tokenmill.train.evaluation import Sets, SetWeights, describe_scores, score_sets
from tokenmill.train.loop import Driver, Step
from tokenmill.train.settings import TrainConfig

logger = logging.getLogger(__name__)

_LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LIVE_SECONDS = 0.2
_WINDOW = 50  # A spike is judged against this many recent losses.
_NAMED_STEPS = 5  # So many steps without targets get a warning each.
_MIN_WINDOW = 20  # With fewer, nothing counts as a spike.
_MIN_RISE = (
    0.25  # A spike exceeds their mean by this share too, since a flat loss has no deviation.
)


class Report:
    """Every step to metrics.jsonl, and one in `every` to TensorBoard and the log."""

    def __init__(self, metrics: MetricsFile, events: EventsFile, every: int) -> None:
        self._metrics = metrics
        self._events = events
        self._every = every
        self._first: tuple[int, float] | None = None  # The first step is no guide to the pace.
        self._next_live = 0.0

    def __call__(self, step: Step) -> None:
        self._metrics.add(step.number, {**step.metrics, **self._metrics.totals_after(step.spent)})
        now = time.perf_counter()
        if self._first is None or step.due(self._every):
            self._events.add(step.number, step.metrics, "train")
            logger.info("%s  lr %.2e", self._status(step, now), step.metrics["lr"])
        if now >= self._next_live and live_logger.isEnabledFor(logging.DEBUG):
            self._next_live = now + _LIVE_SECONDS
            live_logger.debug(self._status(step, now), extra={"done": step.number / step.last})
        self._first = self._first or (step.number, now)

    def _status(self, step: Step, now: float) -> str:
        loss = "no targets" if "no_targets" in step.metrics else f"loss {step.metrics['loss']:.4f}"
        parts = [_heading(step), "passed over" if "passed_over" in step.metrics else loss]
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


@dataclass
class WatchLoss:
    """Names each spike and skipped step, and stops a run that has diverged."""

    health: Health
    config: TrainConfig
    traceable: Path | None  # The run folder, if its steps can be traced.
    _without_targets: int = 0

    def __call__(self, step: Step) -> None:
        if "passed_over" in step.metrics:
            logger.info("Step %d is in data.skip_steps, so it updates nothing.", step.number)
        elif "no_targets" in step.metrics:
            self._no_targets(step)
        elif "skipped" in step.metrics:
            self.health.skipped += 1
            if "overflow" not in step.metrics:  # That is how a loss scale finds its level.
                self._not_finite(step)
        else:
            self.health.skipped_in_a_row = 0
            self._judge(step)

    def _no_targets(self, step: Step) -> None:
        self._without_targets += 1
        if self._without_targets <= _NAMED_STEPS:
            more = " Later ones are counted." if self._without_targets == _NAMED_STEPS else ""
            message = "step %d has no targets, so its update is skipped.%s%s"
            logger.warning(message, step.number, more, self._trace(step.number))

    def _not_finite(self, step: Step) -> None:
        count = self.health.skipped_in_a_row = self.health.skipped_in_a_row + 1
        what = "gradient" if math.isfinite(step.metrics["loss"]) else "loss"
        if count >= self.config.max_skipped_steps or (count > 1 and step.is_last):
            raise self._diverged(step, count, f"the {what} was not finite", "max_skipped_steps")
        if count == 1:
            message = "the %s of step %d is not finite, so its update is skipped.%s"
            logger.warning(message, what, step.number, self._trace(step.number))

    def _judge(self, step: Step) -> None:
        health, loss = self.health, step.metrics["loss"]
        key = " ".join(sorted(name for name in step.metrics if name.startswith("loss/")))
        recent = health.recent.get(key, ())
        if self.config.spike_sigmas is not None and len(recent) >= _MIN_WINDOW:
            mean = math.fsum(recent) / len(recent)
            deviation = math.sqrt(math.fsum((x - mean) ** 2 for x in recent) / len(recent))
            if loss - mean > max(self.config.spike_sigmas * deviation, _MIN_RISE * abs(mean)):
                count = health.spikes_in_a_row = health.spikes_in_a_row + 1
                if count >= self.config.max_spike_steps:
                    what = f"the loss stayed far above its earlier {mean:.4g}"
                    raise self._diverged(step, count, what, "max_spike_steps")
                if count == 1:
                    message = "the loss spikes at step %d, to %.4g from about %.4g.%s"
                    logger.warning(message, step.number, loss, mean, self._trace(step.number))
                return
        health.spikes_in_a_row = 0
        health.recent[key] = (*recent, loss)[-_WINDOW:]

    def _diverged(self, step: Step, count: int, what: str, limit: str) -> TokenmillError:
        first = step.number - count + 1
        return TokenmillError(
            f"training diverged at step {first}: {what} for {count} steps in a row. Lower train.lr "
            f"and run again with --allow-change, or raise train.{limit}.{self._trace(first)}"
        )

    def _trace(self, number: int) -> str:
        if self.traceable is None:
            return ""
        return f" See its text: tokenmill trace {shlex.quote(str(self.traceable))} --step {number}"


def watched_set(config: TrainConfig, names: list[str]) -> str | None:
    """Which of the validation sets decides what is best."""
    if config.best_set is not None and config.best_set not in names:
        raise ConfigError(
            f"train.best_set is {config.best_set!r}, which is no validation set of this run. "
            + did_you_mean(config.best_set, names)
        )
    if config.early_stop_steps and not names:
        raise ConfigError("train.early_stop_steps needs a validation set. Add one, or unset it.")
    return config.best_set or ("valid" if "valid" in names else next(iter(names), None))


@dataclass(frozen=True)
class Validate:
    """Scores the validation sets, notes the best, and stops a run that gains no more."""

    driver: Driver
    sets: Sets
    weights: SetWeights
    report: Report
    config: TrainConfig
    best: Best
    watched: str | None

    def __call__(self, step: Step) -> None:
        if not step.due(self.config.eval_every):
            return
        for name, scores in score_sets(self.driver, self.sets, self.weights):
            self.report.evaluation(step, name, scores)
            self.driver.observe(step.number, name, scores)
            if name == self.watched:
                self._note_best(step.number, scores)
        if self.best.has_stalled(self.config.early_stop_steps) and not step.is_last:
            logger.info("Stopping early: no gain since step %d.", self.best.step)
            step.stop()

    def _note_best(self, step: int, scores: Mapping[str, float]) -> None:
        best, config = self.best, self.config
        if (score := scores.get(config.best_metric)) is None:
            raise ConfigError(
                f"train.best_metric is {config.best_metric!r}, which evaluation does not report. "
                + did_you_mean(config.best_metric, scores)
            )
        best.evaluated = step
        sign = 1 if config.best_mode == "max" else -1
        gain = math.inf if best.score is None else sign * (score - best.score)
        if math.isfinite(score) and gain > config.early_stop_tolerance:
            best.step, best.score = step, score


Scores = Callable[[], Mapping[str, Mapping[str, float]]]  # Of the model as it is now, by set.


@dataclass(frozen=True)
class ScoreBenchmarks:
    scores: Scores
    report: Report
    every: int

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            for name, scores in self.scores().items():
                self.report.evaluation(step, name, scores)


@dataclass(frozen=True)
class ScoreAtEnd:
    driver: Driver
    sets: Sets
    weights: SetWeights
    report: Report

    def __call__(self, step: Step) -> None:
        if step.is_last:
            for name, scores in score_sets(self.driver, self.sets, self.weights):
                self.report.evaluation(step, name, scores)


class Interruption:
    """A context in which SIGTERM or Ctrl-C is only noted, so that the run can finish its step and
    save. A second Ctrl-C interrupts at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Interruption:
        if threading.current_thread() is threading.main_thread():
            for number in _LEAVING_SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt
        self.received = number

    def leave(self) -> NoReturn:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


@dataclass
class SaveCheckpoint:
    """The last hook: a resumed run repeats nothing of the step it resumes from."""

    save: Callable[[Step, bool], None]  # Also told whether training goes on.
    config: TrainConfig
    best: Best
    interruption: Interruption
    _due: bool = False
    _saved_at: float = field(init=False)

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        # Each rank has its own clock and gets its own signals, but all must save together.
        current_ranks().tally.rider = self._reasons

    def _reasons(self) -> dict[str, float]:
        seconds = self.config.checkpoint_seconds
        overdue = seconds is not None and time.monotonic() - self._saved_at >= seconds
        signals = {each.name: self.interruption.received == each for each in _LEAVING_SIGNALS}
        return {"overdue": overdue, **signals}

    def __call__(self, step: Step) -> None:
        ranks = current_ranks()
        reasons = ranks.tally.last if ranks.size > 1 else self._reasons()
        received = next((each for each in _LEAVING_SIGNALS if reasons.get(each.name)), 0)
        leaving = received > 0 and not step.is_last
        is_best = self.config.keep_best and self.best.step == step.number
        self._due |= step.due(self.config.checkpoint_every) or reasons.get("overdue", 0) > 0
        # While the loss is not finite, a new checkpoint would only push out a good one.
        is_idle = "no_targets" in step.metrics or "passed_over" in step.metrics
        is_finite = math.isfinite(step.metrics["loss"]) or is_idle
        if leaving or is_best or step.is_last or (self._due and is_finite):
            self.save(step, not (leaving or step.is_last))
            self._due, self._saved_at = False, time.monotonic()
        if leaving:
            logger.info("Saved step %d. The same command goes on from there.", step.number)
            self.interruption.received = received
            self.interruption.leave()
