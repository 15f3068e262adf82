"""The best evaluation so far, and stopping when no better one comes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.train.settings import TrainConfig


@dataclass(kw_only=True)
class Best:
    step: int | None = None
    score: float | None = None
    evaluated: int = 0  # The step of the latest evaluation.

    def consider(self, step: int, scores: Mapping[str, float], config: TrainConfig) -> None:
        if (score := scores.get(config.best_metric)) is None:
            raise ConfigError(
                f"train.best_metric is {config.best_metric!r}, which evaluation does not report. "
                + did_you_mean(config.best_metric, scores)
            )
        self.evaluated = step
        sign = 1 if config.best_mode == "max" else -1
        if math.isfinite(score) and (
            self.score is None or sign * (score - self.score) > config.early_stop_tolerance
        ):
            self.step, self.score = step, score

    def has_stalled(self, config: TrainConfig) -> bool:
        patience = config.early_stop_steps
        return patience is not None and self.evaluated - (self.step or self.evaluated) >= patience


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
