"""Tasks that add something to another task."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from tokenmill.core.checks import ChecksConfig, check_numerics, checking
from tokenmill.core.errors import DataError
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule


class WrappedTask(TaskModule):
    """Passes everything on to `task`."""

    def __init__(self, task: TaskModule) -> None:
        super().__init__()
        self.task = task
        self.model = task.model
        self.per_token = task.per_token
        self.guesses_weight = task.guesses_weight
        self.step: int | None = None  # None in evaluation.

    def place(self, device: torch.device) -> None:
        self.task.place(device)

    def tune_attention(self, device: torch.device, dtype: torch.dtype, *, flex: bool) -> str | None:
        return self.task.tune_attention(device, dtype, flex=flex)

    def compile_step(self) -> None:
        self.task.compile_step()  # Not the wrapper, which reads the step and would compile at each.

    def check(self, batch: Batch) -> None:
        self.task.check(batch)

    def loss_weight(self, batch: Batch) -> float:
        return self.task.loss_weight(batch)

    def counts(self, batch: Batch) -> dict[str, float]:
        return self.task.counts(batch)

    def flops(self, batch: Batch) -> float | None:
        return self.task.flops(batch)

    def to_device(self, rows: Batch, device: torch.device) -> Batch:
        return self.task.to_device(rows, device)

    def forward(self, batch: Batch) -> Metrics:
        return self.task(batch)

    def before_rows(self, step: int | None, rows: range) -> None:
        self.step = step
        self.task.before_rows(step, rows)

    def before_evaluation(self) -> None:
        self.task.before_evaluation()

    def after_update(self, step: int) -> None:
        self.task.after_update(step)

    def carried(self) -> dict[str, Tensor]:
        return self.task.carried()

    def restore(self, carried: dict[str, Tensor]) -> None:
        self.task.restore(carried)


class WithChecks(WrappedTask):
    """Runs a task under the two switches."""

    def __init__(self, task: TaskModule, config: ChecksConfig) -> None:
        super().__init__(task)
        self._config = config

    def check(self, batch: Batch) -> None:
        if self._config.asserts:
            super().check(batch)

    def forward(self, batch: Batch) -> Metrics:
        layers = self.model.named_modules(prefix="model") if self._config.numerics else ()
        hooks = [layer.register_forward_hook(partial(_check_output, n)) for n, layer in layers]
        try:
            with checking(self._config):
                metrics = super().forward(batch)
                for name, (value, weight) in metrics.items():
                    if self._config.numerics and weight:
                        check_numerics(value, f"the metric {name}")
                return metrics
        except DataError as error:
            when = "in evaluation" if self.step is None else f"at step {self.step}"
            raise DataError(f"{when}, {error}") from error
        finally:
            for hook in hooks:
                hook.remove()


def _check_output(name: str, layer: nn.Module, inputs: object, output: object) -> None:
    for part in output if isinstance(output, tuple) else (output,):
        if isinstance(part, Tensor):
            check_numerics(part.detach(), f"the output of {name}")
