"""Checkpoints, early stopping, the best model, schedules and clipping."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.files import StrPath, discard_folder
from tokenmill.runs.checkpoints import Checkpoints
from tokenmill.trainer.evaluator import Monitor, Results, monitored
from tokenmill.trainer.trainer import Callback, Trainer

_log = logging.getLogger(__name__)


def _require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ConfigError(f"{name} is {value!r}. {did_you_mean(str(value), choices)}")


class _Watching(Callback):
    """Follows one result: its own `monitor`, or else the trainer's."""

    def __init__(self, monitor: Monitor, larger_better: bool | None, active: bool = True) -> None:
        self.monitor, self.larger_better, self._active = monitor, larger_better, active

    def on_after_trainer_initialized(self, trainer: Trainer, driver: Any) -> None:
        if self.larger_better is None:
            inherited = self.monitor in (None, trainer.monitor)
            self.larger_better = trainer.larger_better if inherited else True
        self.monitor = self.monitor or trainer.monitor
        if self._active and (self.monitor is None or trainer.evaluator is None):
            raise ConfigError(
                f"{type(self).__name__} has nothing to watch. Give the Trainer "
                "evaluate_dataloaders, and a monitor such as 'acc#acc#dev'."
            )
        if self._active and self.larger_better and str(self.monitor).partition("#")[0] == "loss":
            _log.warning(
                "%s takes the largest %s as the best. Set larger_better=False for the smallest.",
                type(self).__name__,
                self.monitor,
            )

    def on_sanity_check_end(self, trainer: Trainer, results: Results) -> None:
        if self._active:
            self._merit(results)

    def _merit(self, results: Results) -> float:
        """Larger is better, and NaN is worst."""
        assert self.monitor is not None
        value = monitored(self.monitor, results)
        return -math.inf if math.isnan(value) else value if self.larger_better else -value


class EarlyStopCallback(_Watching):
    """Stops after `patience` evaluations in a row that did not beat the best."""

    def __init__(
        self, monitor: Monitor = None, larger_better: bool | None = None, patience: int = 10
    ) -> None:
        super().__init__(monitor, larger_better)
        require_whole(1, patience=patience)
        self.patience, self._best, self._waited = patience, -math.inf, 0

    def on_evaluate_end(self, trainer: Trainer, results: Results) -> None:
        merit = self._merit(results)
        self._waited = 0 if merit > self._best else self._waited + 1
        self._best = max(self._best, merit)
        self.on_train_begin(trainer)

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._waited >= self.patience:
            trainer.stop()

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        return {"best": self._best, "waited": self._waited}

    def on_load_checkpoint(self, trainer: Trainer, states: Any) -> None:
        self._best, self._waited = states["best"], states["waited"]


class LoadBestModelCallback(_Watching):
    """Leaves the model with the weights of its best evaluation, which it keeps in memory."""

    def __init__(self, monitor: Monitor = None, larger_better: bool | None = None) -> None:
        super().__init__(monitor, larger_better)
        self._best = -math.inf
        self._weights: dict[str, Any] | None = None

    def on_evaluate_end(self, trainer: Trainer, results: Results) -> None:
        if (merit := self._merit(results)) > self._best:
            self._best, self._weights = merit, trainer.driver.weights()

    def on_train_end(self, trainer: Trainer) -> None:
        if self._weights is not None:
            trainer.driver.load_weights(self._weights)

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        return {"best": self._best, "weights": self._weights}

    def on_load_checkpoint(self, trainer: Trainer, states: Any) -> None:
        self._best, self._weights = states["best"], states["weights"]


class CheckpointCallback(_Watching):
    """Saves to `folder/step-N`, and keeps the periodic ones, the `topk` best and the `last`."""

    def __init__(
        self,
        folder: StrPath,
        every_n_epochs: int | None = None,
        every_n_batches: int | None = None,
        last: bool = False,
        topk: int = 0,
        *,
        monitor: Monitor = None,
        larger_better: bool | None = None,
        save_object: str = "trainer",
    ) -> None:
        super().__init__(monitor, larger_better, active=bool(topk))
        self._epochs, self._batches = every_n_epochs or 0, every_n_batches or 0
        require_whole(0, every_n_epochs=self._epochs, every_n_batches=self._batches, topk=topk)
        _require_choice("save_object", save_object, "trainer", "model")
        if not (self._epochs or self._batches or last or topk):
            raise ConfigError(
                "This CheckpointCallback would save nothing. "
                "Set every_n_epochs, every_n_batches, last or topk."
            )
        self._store = Checkpoints(Path(folder))
        self._last, self._topk, self._save_object = last, topk, save_object
        self._ranking: list[tuple[float, int]] = []  # Merit and step, best first.
        self._passing: list[int] = []  # Steps that are kept only while best or last.

    @property
    def best(self) -> list[Path]:
        """The folders of the `topk` best, best first."""
        return [self._store.folder(step) for _, step in self._ranking]

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer.global_steps and self._store.steps():
            raise ConfigError(
                f"{self._store.root} holds checkpoints already. "
                "Continue with run(resume_from=that folder), or name another."
            )

    def on_evaluate_end(self, trainer: Trainer, results: Results) -> None:
        if self._topk:
            entries = [*self._ranking, (self._merit(results), trainer.global_steps)]
            self._ranking = sorted(entries, key=lambda entry: -entry[0])[: self._topk]

    def on_step_end(self, trainer: Trainer) -> None:
        step, best = trainer.global_steps, [step for _, step in self._ranking]
        periodic = trainer._due(self._batches) or trainer._due(-self._epochs)
        last = self._last and (trainer._due(-1) or trainer._finished)
        if not (periodic or last or step in best):
            return
        stale = [old for old in self._passing if old not in best]
        self._passing = [old for old in self._passing if old in best]
        if not periodic:
            self._passing.append(step)
        save = trainer.save_checkpoint if self._save_object == "trainer" else trainer.save_model
        save(self._store.folder(step))
        for old in stale if trainer.driver.ranks.rank == 0 else ():
            trainer._between_steps(partial(discard_folder, self._store.folder(old)))

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        return {"ranking": self._ranking, "passing": self._passing}

    def on_load_checkpoint(self, trainer: Trainer, states: Any) -> None:
        self._ranking, self._passing = states["ranking"], states["passing"]


class LRSchedCallback(_Watching):
    """Steps a framework's scheduler after each update, epoch, or evaluation (with its result)."""

    def __init__(self, scheduler: Any, step_on: str = "batch", *, monitor: Monitor = None) -> None:
        _require_choice("step_on", step_on, "batch", "epoch", "evaluation")
        super().__init__(monitor, False, active=step_on == "evaluation")
        self.scheduler, self.step_on = scheduler, step_on

    def on_after_optimizers_step(self, trainer: Trainer, optimizers: Sequence[Any]) -> None:
        if self.step_on == "batch":
            self.scheduler.step()

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        if self.step_on == "epoch":
            self.scheduler.step()

    def on_evaluate_end(self, trainer: Trainer, results: Results) -> None:
        if self._active and self.monitor:
            self.scheduler.step(monitored(self.monitor, results))

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        if hasattr(self.scheduler, "state_dict"):
            return self.scheduler.state_dict()
        return {key: value for key, value in vars(self.scheduler).items() if key != "optimizer"}

    def on_load_checkpoint(self, trainer: Trainer, states: Any) -> None:
        load = getattr(self.scheduler, "set_state_dict", vars(self.scheduler).update)
        getattr(self.scheduler, "load_state_dict", load)(states)


class WarmupCallback(Callback):
    """Raises the rate over `warmup` updates (below 1: a share), then lowers or holds it."""

    def __init__(self, warmup: float = 0.1, schedule: str = "linear") -> None:
        _require_choice("schedule", schedule, "constant", "linear")
        if not warmup >= 0:
            raise ConfigError(f"warmup is {warmup!r}. Give a share below 1, or a number of steps.")
        self.warmup, self.schedule = warmup, schedule

    def lr_factor(self, trainer: Trainer) -> float:
        step = trainer.global_steps + 1
        rising = self.warmup if self.warmup >= 1 else self.warmup * trainer.n_steps
        if step <= rising:
            return step / rising
        if self.schedule == "constant":
            return 1.0
        left = trainer.n_steps + 1 - step  # The rate reaches 0 just after the last update.
        return left / (trainer.n_steps + 1 - rising) if left > 0 else 0.0


class GradClipCallback(Callback):
    """Limits the norm of all gradients together, or each value."""

    def __init__(self, clip_value: float = 1, clip_type: str = "norm") -> None:
        _require_choice("clip_type", clip_type, "norm", "value")
        if not clip_value > 0:
            raise ConfigError(f"clip_value is {clip_value!r}. Give a number above 0.")
        self.clip_value, self.clip_type = float(clip_value), clip_type

    def on_before_optimizers_step(self, trainer: Trainer, optimizers: Sequence[Any]) -> None:
        if self.clip_type == "value":
            trainer.driver.clamp_gradients(self.clip_value)
        elif (norm := trainer.driver.gradient_norm()) > self.clip_value:
            trainer.driver.scale_gradients(self.clip_value / norm)
