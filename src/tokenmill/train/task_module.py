"""What the driver asks of a task: a model with its loss, in one module that DDP can wrap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tokenmill.core.errors import ConfigError
from tokenmill.models.base import Model
from tokenmill.models.devices import to_floats, upload
from tokenmill.train.loop import Batch, Sums, summed

# Each metric's sum over some rows, and its weight. They stay on the device until the step's end.
Metrics = dict[str, tuple[Tensor, Tensor | float]]


class TaskModule(nn.Module, ABC):
    """The methods are in the order in which a run calls them. All weights are the model's."""

    model: Model
    per_token = False  # Whether losses are weighted by tokens: evaluation then adds perplexities.
    # Whether `loss_weight` is a guess, and only `forward` tells the true one. The driver then
    # corrects the gradients.
    guesses_weight = False

    def tune_attention(self, device: torch.device, dtype: torch.dtype, *, flex: bool) -> str | None:
        """Choose the attention kernel and describe it, if the task knows of one."""
        return None

    def compile_step(self) -> None:
        """Apply torch.compile to the model and the loss."""
        self.compile()

    def before_evaluation(self) -> None:
        """Called before the first batch of each evaluation set."""

    def check(self, batch: Batch) -> None:
        """Refuse a batch that the model cannot take, while it is still on the CPU."""

    @abstractmethod
    def loss_weight(self, batch: Batch) -> float:
        """What the summed loss of `batch` is divided by. Known before any forward pass."""

    def to_device(self, micro_batch: Batch, rows: range, device: torch.device) -> Batch:
        """What `forward` gets. Whatever it would branch on is worked out here, on the host.

        `rows` says where the micro-batch lies among this rank's rows.
        """
        return {key: upload(value, device) for key, value in micro_batch.items()}

    @abstractmethod
    def forward(self, batch: Batch) -> Metrics:
        """Each metric's sum over `batch` and its weight, "loss" among them.

        "loss/NAME" is a part of the loss, such as one mode's. A metric without weight is left out.
        It must not read a tensor, since the host would wait for the device.
        """

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """What `batch` holds, for measuring speed."""

    def flops(self, batch: Batch) -> float | None:
        """The operations of a forward and a backward pass over `batch`, if they are known."""
        return None

    def memory(self) -> dict[str, Tensor]:
        """What this rank's rows carry to the next step. Each tensor's first axis is the rows."""
        return {}

    def restore_memory(self, memory: dict[str, Tensor]) -> None:
        """The inverse of `memory`."""


def read_metrics(parts: Sequence[Metrics], more: Sequence[Tensor] = ()) -> tuple[Sums, list[float]]:
    """The sums of `parts` and the values of `more`, at one wait for the device."""
    named = [(name, pair) for part in parts for name, pair in part.items()]
    floats, read = iter(to_floats([*(x for _, pair in named for x in pair), *more])), []
    for name, _ in named:
        value, weight = next(floats), next(floats)
        if not weight >= 0:
            raise ConfigError(f"the metric {name!r} has the weight {weight:g}. Give 0 or more.")
        read.append({name: (value if weight else 0.0, weight)})  # A mean over nothing is NaN.
    return summed(read), list(floats)
