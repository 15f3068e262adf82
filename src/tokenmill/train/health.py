"""Watches the training loss: names each spike and skipped step, and stops a run that is lost."""

from __future__ import annotations

import logging
import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.train.loop import Step
from tokenmill.train.settings import TrainConfig

logger = logging.getLogger(__name__)

_WINDOW = 50  # Losses that a spike is judged against,
_MIN_WINDOW = 20  # and the fewest that will do.
_MIN_RISE = 0.25  # A spike exceeds their mean by this share too: a flat loss has no deviation.


@dataclass(kw_only=True)
class Health:
    """What a checkpoint keeps of the watch."""

    # Steps that report other parts of the loss (another task, or mode) are judged apart.
    recent: dict[str, tuple[float, ...]] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    spikes_in_a_row: int = 0


@dataclass(frozen=True)
class WatchLoss:
    health: Health
    config: TrainConfig
    traceable: Path | None  # The run folder, if its steps can be traced.

    def __call__(self, step: Step) -> None:
        if "skipped" in step.metrics:
            self.health.skipped += 1
            if "overflow" not in step.metrics:  # That is how a loss scale finds its level.
                self._not_finite(step)
        else:
            self.health.skipped_in_a_row = 0
            self._judge(step)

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
