"""One update of a `Trainer`'s model, from a group of batches: what the loop drives."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import DataError
from tokenmill.train.loop import Batch, Update
from tokenmill.trainer.epochs import reporting_rows
from tokenmill.trainer.matching import ModelCall, Renaming, adapted, loss_weight

if TYPE_CHECKING:
    from tokenmill.trainer.trainer import Trainer


class Updater:
    def __init__(self, trainer: Trainer, call: ModelCall, input_mapping: Renaming) -> None:
        self._trainer, self._call, self._input_mapping = trainer, call, input_mapping

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        """The gradient is that of one batch made of the group. `lr` multiplies the rates."""
        trainer, driver, group = self._trainer, self._trainer.driver, batch["group"]
        ranks = driver.ranks
        trainer._reseed("step", step, *[ranks.rank] * (ranks.rank > 0))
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
        if ranks.world_size > 1:
            total, weights = map(sum, zip(*ranks.gathered((total, weights)), strict=True))
            driver.sum_over_ranks(unit / weights if weights else 0.0)
            unit = weights
        trainer.loss = total / weights if weights else 0.0
        trainer._torn = True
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
