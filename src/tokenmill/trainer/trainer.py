"""`Trainer`: epochs, updates and evaluation for a user's own model, and its callbacks' events."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import derive_key
from tokenmill.tables.progress import Bar, Style
from tokenmill.train.loop import Batch, Step, Update, run_loop
from tokenmill.trainer.drivers import open_driver
from tokenmill.trainer.epochs import Epoch, check_loader, length, reporting_rows, require_shared_out
from tokenmill.trainer.evaluator import Evaluator, Monitor, monitored
from tokenmill.trainer.matching import ModelCall, Renaming, adapted, loss_weight
from tokenmill.trainer.saved import read_state, write_state

_log = logging.getLogger(__name__)
_PROGRESS = ("seed", "cur_epoch_idx", "global_forward_batches", "global_steps", "history")


class Trainer:
    """Trains a torch, Paddle, Jittor or OneFlow model, with evaluation, callbacks and resuming."""

    def __init__(
        self,
        model: Any,
        train_dataloader: Any,
        optimizers: Any,
        driver: str = "auto",
        device: Any = "cpu",
        n_epochs: int = 20,
        evaluate_dataloaders: Any = None,
        metrics: Mapping[str, Any] | None = None,
        evaluate_every: int | Callable[[Trainer], bool] = -1,
        accumulation_steps: int = 1,
        fp16: bool = False,
        monitor: Monitor = None,
        larger_better: bool = True,
        callbacks: Callback | Sequence[Callback] | None = None,
        *,
        n_batches: int | None = None,
        train_fn: str | None = None,
        evaluate_fn: str | None = None,
        input_mapping: Renaming = None,
        output_mapping: Renaming = None,
        model_wo_auto_param_call: bool = False,
        seed: int | None = None,
        progress_bar: Style = "auto",
    ) -> None:
        self.model, self.train_dataloader = model, train_dataloader
        self.optimizers = _listed(optimizers)
        self.driver = open_driver(driver, model, self.optimizers, device, fp16)
        if not self.optimizers or not all(hasattr(each, "step") for each in self.optimizers):
            raise ConfigError(
                f"optimizers is {optimizers!r}. Give an optimizer, or a list of them."
            )
        check_loader(train_dataloader, "train_dataloader")
        if self.driver.ranks.size > 1:
            require_shared_out(train_dataloader)
        self.n_epochs, self.n_batches = n_epochs, None if n_batches == -1 else n_batches
        require_whole(1, n_epochs=n_epochs, accumulation_steps=accumulation_steps)
        if self.n_batches is not None:
            require_whole(1, n_batches=n_batches)
        elif getattr(train_dataloader, "endless", False):
            raise ConfigError("train_dataloader is endless, so no epoch would end. Set n_batches.")
        if not callable(evaluate_every) and (type(evaluate_every) is not int or not evaluate_every):
            raise ConfigError(
                f"evaluate_every is {evaluate_every!r}. "
                "Give -k for every k epochs, k for every k batches, or a function of the trainer."
            )
        self.accumulation_steps, self.evaluate_every = accumulation_steps, evaluate_every
        self.monitor, self.larger_better = monitor, larger_better
        self.evaluator = None
        if evaluate_dataloaders is not None:
            self.evaluator = Evaluator(
                model,
                evaluate_dataloaders,
                metrics,
                self.driver,
                evaluate_fn=evaluate_fn or (None if metrics else train_fn),
                input_mapping=input_mapping,
                output_mapping=output_mapping,
                model_wo_auto_param_call=model_wo_auto_param_call,
                progress_bar=progress_bar,
            )
        elif metrics or monitor:
            raise ConfigError("metrics and monitor need evaluate_dataloaders. Give those too.")
        self.callbacks: list[Callback] = _listed(callbacks)
        for callback in self.callbacks:
            _check_callback(callback)
        by_name = not model_wo_auto_param_call
        call = ModelCall(model, train_fn, ("train_step",), output_mapping, by_name)
        self._updater = _Updater(self, call, input_mapping)

        self.seed = self.driver.ranks.gather(self.driver.draw_seed() if seed is None else seed)[0]
        self.cur_epoch_idx = 0  # Also the number of whole epochs done.
        self.global_forward_batches = self.global_steps = 0
        self.loss: float | None = None  # Of the latest update.
        self.history: list[dict[str, Any]] = []  # Each evaluation, with its "epoch" and "step".
        self._epoch: Epoch | None = None
        self._position: Mapping[str, Any] | None = None  # In the epoch, while that is not open.
        self._bar = Bar(None if self.driver.ranks.rank else progress_bar)
        self._planned_steps: int | None = None
        self._step_batches = 0
        self._stopped = False
        self._in_update = False  # Whether the weights may be ahead of the position in the data.
        self._settled_batches = 0  # `global_forward_batches` at the end of the latest step.
        self._waiting: list[Callable[[], None]] | None = None  # A list while a step is under way.
        self._emit("on_after_trainer_initialized", self.driver)

    @property
    def n_steps(self) -> int:
        """How many updates are planned in all."""
        batches, size = length(self.train_dataloader), self.accumulation_steps
        if self.n_batches is not None:
            epochs, rest = divmod(self.n_batches, batches) if batches else (0, self.n_batches)
        elif batches is not None:
            epochs, rest = self.n_epochs, 0
        else:
            raise ConfigError(
                "The schedule needs an end, and the loader has no len. Set n_batches."
            )
        return epochs * math.ceil((batches or 0) / size) + math.ceil(rest / size)

    def run(
        self,
        *,
        num_eval_batch_per_dl: int = -1,
        num_eval_sanity_batch: int = 2,
        resume_from: StrPath | None = None,
    ) -> None:
        """Train to the end. `resume_from` is a checkpoint, or a `CheckpointCallback`'s folder."""
        if num_eval_batch_per_dl != -1:
            require_whole(1, num_eval_batch_per_dl=num_eval_batch_per_dl)
        self._stopped = False
        try:
            if resume_from is not None:
                self.load_checkpoint(resume_from)
            elif self._finished:
                _log.warning("The run is complete. To go on, raise n_epochs or n_batches.")
            self._warn_if_in_update()
            if self.evaluator is not None and num_eval_sanity_batch:
                self._emit("on_sanity_check_begin")
                results = self.evaluator.run(num_eval_sanity_batch)
                if self.monitor is not None:
                    monitored(self.monitor, results)
                self._emit("on_sanity_check_end", results)
            self.model.train()
            self._emit("on_train_begin")
            if not self._finished:
                self._train(num_eval_batch_per_dl)
            self._emit("on_train_end")
        except BaseException as error:
            self._abandon_step(error)
            raise
        finally:
            self._epoch = self._waiting = None  # Lets go of the loader's workers.

    def stop(self) -> None:
        """End the run after the step that is under way."""
        self._stopped = True

    def save_checkpoint(self, folder: StrPath) -> None:
        """Save all that a resume needs. During a step, this waits for its end."""
        self._between_steps(partial(self._save_checkpoint, Path(folder)))

    def load_checkpoint(self, folder: StrPath) -> None:
        """Take up what `save_checkpoint` saved. `run` then continues from there."""
        state = read_state(Path(folder), self.driver)
        if "progress" not in state:
            raise DataError(f"{folder} holds a model alone. Load it with load_model.")
        if state["kinds"] != (kinds := _kinds(self.optimizers)):
            raise DataError(f"{folder} was trained by {state['kinds']}, not {kinds}. Use the same.")
        self.driver.load_weights(state["model"])
        self.driver.load_optimizer_state(state["optimizers"])
        for name in _PROGRESS:
            setattr(self, name, state["progress"][name])
        self._epoch, self._position = None, state["place"]
        self._in_update = False
        for name, callback in self._named_callbacks():
            if (saved := state["callbacks"].pop(name, None)) is not None:
                callback.on_load_checkpoint(self, saved)
        if unused := [name for name, saved in state["callbacks"].items() if saved is not None]:
            _log.warning("%s holds the state of %s, which this Trainer lacks.", folder, unused)
        self.driver.set_rates(state["rates"])

    def save_model(self, folder: StrPath) -> None:
        """Save the weights alone."""
        self._write(Path(folder), {"model": self.model.state_dict()})

    def load_model(self, folder: StrPath) -> None:
        """Take the weights of a saved model or of a checkpoint."""
        self.driver.load_weights(read_state(Path(folder), self.driver)["model"])

    def _save_checkpoint(self, folder: Path) -> None:
        self._warn_if_in_update()
        state = {
            "model": self.model.state_dict(),
            "kinds": _kinds(self.optimizers),
            "optimizers": self.driver.optimizer_state(),
            "rates": self.driver.rates(),
            "progress": {name: getattr(self, name) for name in _PROGRESS},
            "place": self._position,
            "callbacks": {name: c.on_save_checkpoint(self) for name, c in self._named_callbacks()},
        }
        self._write(folder, state)

    def _write(self, folder: Path, state: dict[str, Any]) -> None:
        if self.driver.ranks.rank == 0:
            write_state(folder, state, self.driver)
        self.driver.ranks.wait()  # No rank goes on to read it before it is whole.

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        kinds = _kinds(self.callbacks)
        for position, (kind, callback) in enumerate(zip(kinds, self.callbacks, strict=True)):
            yield f"{kind} {kinds[:position].count(kind) + 1}", callback

    def _between_steps(self, action: Callable[[], None]) -> None:
        if self._waiting is None:
            action()
        else:
            self._waiting.append(action)

    def _emit(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)

    def _reseed(self, *position: object) -> None:
        self.driver.seed(derive_key(self.seed, *position))

    @property
    def _finished(self) -> bool:
        if self.n_batches is None:
            return self._stopped or self.cur_epoch_idx >= self.n_epochs
        return self._stopped or self.global_forward_batches >= self.n_batches

    def _due(self, every: int) -> bool:
        """Whether the latest step passed a multiple of `every` batches, or of `-every` epochs."""
        if every < 0:
            return self._position is None and self.cur_epoch_idx % every == 0
        return every > 0 and self.global_forward_batches % every < self._step_batches

    def _train(self, evaluation_batches: int) -> None:
        known = self.n_batches is not None or length(self.train_dataloader) is not None
        self._planned_steps = self.n_steps if known else None
        with self._bar:
            run_loop(
                self._updater,
                self._groups(),
                lambda _: 1.0,  # The rates are the optimizers' own.
                [partial(self._after_step, evaluation_batches)],
                first=self.global_steps + 1,
                last=sys.maxsize,  # A loader need not know its length.
            )

    def _abandon_step(self, error: BaseException) -> None:
        """Go back to the latest whole step, so that it can still be saved or continued."""
        if self._waiting is not None and not self._in_update:
            self.global_forward_batches = self._settled_batches
        self._emit("on_exception", error)
        if self._waiting and (self._in_update or self.driver.ranks.size > 1):
            _log.warning("No checkpoint is saved: an update or another rank may be under way.")
        else:
            self._end_step()

    def _warn_if_in_update(self) -> None:
        if self._in_update:
            _log.warning(
                "The run broke off inside an update, so going on from here may apply its batches "
                "twice. For an exact resume, load an earlier checkpoint."
            )

    def _end_step(self) -> None:
        waiting, self._waiting = self._waiting, None
        for action in waiting or ():
            action()

    def _show(self, title: str) -> None:
        self._bar.show(title, self.global_steps, self._planned_steps)

    def _status(self) -> str:
        """The epoch, the loss, and the latest score: the monitored one, or else the first."""
        status = f"Epoch {self.cur_epoch_idx + 1}, loss {self.loss:.4f}"
        scores = list(self.history[-1].items())[2:] if self.history else []
        for key, value in scores:
            if isinstance(value, float) and (key == self.monitor or type(self.monitor) is not str):
                return f"{status}, {key} {value:.4f}"
        return status

    def _report(self, message: str, *values: object) -> None:
        if _log.isEnabledFor(logging.INFO):
            self._bar.make_room()
            _log.info(message, *values)

    def _groups(self) -> Iterator[Batch]:
        """The batches of each update. A group never spans two epochs."""
        while True:
            self._waiting, self._settled_batches = [], self.global_forward_batches
            if self._epoch is None:
                if self._position is None:
                    self._emit("on_train_epoch_begin")
                seed = partial(self._reseed, "data", self.cur_epoch_idx)
                self._epoch = Epoch(self.train_dataloader, self.cur_epoch_idx, seed, self._position)
            left = (self.n_batches or sys.maxsize) - self.global_forward_batches
            group = self._epoch.take(min(self.accumulation_steps, left))
            self._step_batches = len(group)
            yield {"group": group}

    def _after_step(self, evaluation_batches: int, step: Step) -> None:
        assert self._epoch is not None
        self._show(self._status())
        self._position = self._epoch.state()
        if self._epoch.ended:
            self._epoch = self._position = None
            self.cur_epoch_idx += 1
            self._report(
                "Epoch %d ended at step %d, loss %.4f.", self.cur_epoch_idx, step.number, self.loss
            )
            self._emit("on_train_epoch_end")
        self._in_update, self._settled_batches = False, self.global_forward_batches
        every = self.evaluate_every
        if self.evaluator is not None and (
            (every(self) if callable(every) else self._due(every))
            or (self._finished and not self._stopped)
        ):
            self._emit("on_evaluate_begin")
            results = self.evaluator._results(
                evaluation_batches, lambda title, done, _: self._show(f"{title}, batch {done:,}")
            )
            self.history.append({"epoch": self.cur_epoch_idx, "step": step.number, **results})
            self._report("Step %d: %s", step.number, results)
            self._emit("on_evaluate_end", results)
        self._emit("on_step_end")
        self._end_step()
        if self._finished:
            step.stop()


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _kinds(objects: Sequence[object]) -> list[str]:
    return [type(each).__name__ for each in objects]


class _Updater:
    """One update from a group of batches: what the training loop drives."""

    def __init__(self, trainer: Trainer, call: ModelCall, input_mapping: Renaming) -> None:
        self._trainer, self._call, self._input_mapping = trainer, call, input_mapping

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        """The gradient is that of one batch made of the group. `lr` multiplies the rates."""
        trainer, driver, group = self._trainer, self._trainer.driver, batch["group"]
        ranks = driver.ranks
        if ranks.is_main:  # It draws what a lone process would.
            trainer._reseed("step", step)
        else:
            trainer._reseed("step", step, ranks.rank)
        driver.zero_grad()
        unit = total = weights = 0.0
        for position, (inputs, rows, filler) in enumerate(group, 1):
            with reporting_rows(f"training batch {trainer.global_forward_batches + 1}", rows):
                inputs = driver.move(adapted(inputs, self._input_mapping))
                trainer._emit("on_train_batch_begin", inputs, rows)
                with driver.autocast():
                    output = self._call(inputs, needs_loss=True)
                weight = 0.0 if filler else loss_weight(inputs, output)
                if weight:  # A mean over nothing would be NaN.
                    trainer._emit("on_before_backward", output)
                    total += self._value(output["loss"]) * weight
                    weights += weight
                    # The sum of the weights is not known yet. This guess keeps fp16 in range.
                    unit = unit or weight * len(group)
                    driver.backward(output["loss"] * (weight / unit))
                    trainer._emit("on_after_backward")
            trainer.global_forward_batches += 1
            if position < len(group):
                trainer._emit("on_train_batch_end")
        if ranks.size > 1:
            total, weights = map(sum, zip(*ranks.gather((total, weights)), strict=True))
            driver.sum_over_ranks(unit / weights if weights else 0.0)
            unit = weights
        trainer.loss = total / weights if weights else 0.0
        trainer._in_update = True
        if weights:
            driver.finish_gradients(unit / weights)
            self._apply(lr * math.prod(each.lr_factor(trainer) for each in trainer.callbacks))
        trainer.global_steps = step
        if weights:
            trainer._emit("on_after_optimizers_step", trainer.optimizers)
        trainer._emit("on_train_batch_end")
        return Update({"loss": trainer.loss}, {"batches": len(group)})

    def _apply(self, factor: float) -> None:
        driver = self._trainer.driver
        self._trainer._emit("on_before_optimizers_step", driver.optimizers)
        if factor == 1:
            return driver.step()
        rates = driver.rates()  # Put back afterwards, as schedulers compute from the last rate.
        driver.set_rates([rate * factor for rate in rates])
        try:
            driver.step()
        finally:
            driver.set_rates(rates)

    def _value(self, loss: Any) -> float:
        if not isinstance(loss, self._trainer.driver.tensor_type) or math.prod(loss.shape) != 1:  # type: ignore[attr-defined]
            raise DataError(f"The loss is {loss!r}. Return a tensor of one number: the mean.")
        if not math.isfinite(value := loss.item()):  # type: ignore[attr-defined]
            raise DataError(
                f"The loss of step {self._trainer.global_steps + 1} is {value}. "
                "Check the batch, lower the learning rate, or add a GradClipCallback."
            )
        return value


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


def _check_callback(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise ConfigError(f"{callback!r} is no callback. Give an instance of a tm.Callback.")
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in events:
            raise ConfigError(
                f"{type(callback).__name__}.{name} would never be called. "
                + did_you_mean(name, events)
            )
