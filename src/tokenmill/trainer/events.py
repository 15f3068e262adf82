"""The moments of training at which a callback can act."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from tokenmill.trainer.trainer import Trainer


class Callback:
    """The base of a `Trainer`'s callbacks: override the events that you need."""

    def on_after_trainer_initialized(self, trainer: Trainer, driver: Any) -> None:
        """Once, when the trainer is made."""

    def on_load_checkpoint(self, trainer: Trainer, states: Any) -> None:
        """Takes what `on_save_checkpoint` returned."""

    def on_sanity_check_begin(self, trainer: Trainer) -> None:
        """Before the trial evaluation that precedes training."""

    def on_sanity_check_end(self, trainer: Trainer, results: Mapping[str, Any]) -> None:
        """After the trial evaluation, with its scores."""

    def on_train_begin(self, trainer: Trainer) -> None:
        """In each `run`, before the first step."""

    def on_train_epoch_begin(self, trainer: Trainer) -> None:
        """Before an epoch's first batch is read; not on resuming inside it."""

    def lr_factor(self, trainer: Trainer) -> float:
        """Multiplies every learning rate, for the coming step alone."""
        return 1.0

    def on_train_batch_begin(self, trainer: Trainer, batch: Any, indices: Any) -> None:
        """Before the model sees `batch`. `indices` are its row numbers, or None."""

    def on_before_backward(self, trainer: Trainer, outputs: Mapping[str, Any]) -> None:
        """With the model's outputs. Not for a batch whose loss has no weight."""

    def on_after_backward(self, trainer: Trainer) -> None:
        """After each backward pass."""

    def on_before_optimizers_step(self, trainer: Trainer, optimizers: Sequence[Any]) -> None:
        """When an update's gradients are complete: the place to clip them."""

    def on_after_optimizers_step(self, trainer: Trainer, optimizers: Sequence[Any]) -> None:
        """When the weights have changed."""

    def on_train_batch_end(self, trainer: Trainer) -> None:
        """After each batch, and after the update if it led to one."""

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        """After an epoch's last update, before any evaluation."""

    def on_evaluate_begin(self, trainer: Trainer) -> None:
        """Before each evaluation."""

    def on_evaluate_end(self, trainer: Trainer, results: Mapping[str, Any]) -> None:
        """After each evaluation, with its scores."""

    def on_step_end(self, trainer: Trainer) -> None:
        """After an update and all that it led to: the end of an epoch, and evaluation."""

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        """The state to keep: numbers, strings, lists, dicts, arrays and tensors."""

    def on_train_end(self, trainer: Trainer) -> None:
        """When `run` ends without an error."""

    def on_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """When `run` ends with an error or an interrupt, which is then raised."""


def check_callback(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise ConfigError(f"{callback!r} is no callback. Give an instance of a tm.Callback.")
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in events:
            raise ConfigError(
                f"{type(callback).__name__}.{name} would never be called. "
                + did_you_mean(name, events)
            )
