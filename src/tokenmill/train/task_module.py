"""A task is a model with its loss. It is a module, so that a parallel wrapper sees both."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tokenmill.models.base import Model
from tokenmill.models.devices import upload
from tokenmill.train.loop import Batch

MEMORY = "memory/"  # Starts the name of each carried tensor whose first axis is the batch's rows.

# Each metric's sum over some rows, and its weight. They stay on the device until the step's end.
Metrics = dict[str, tuple[Tensor, Tensor | float]]


class TaskModule(nn.Module, ABC):
    """A model with its loss and other weighted metrics."""

    model: Model
    per_token = False  # Whether losses are weighted by tokens: evaluation then adds perplexities.
    # Whether `loss_weight` is a guess, and only `forward` tells the true one. The driver then
    # corrects the gradients.
    guesses_weight = False

    def place(self, device: torch.device) -> None:
        """Compute on `device`. Unlike `to`, this reaches a task that is inside another."""
        self.to(device)

    def tune_attention(self, device: torch.device, dtype: torch.dtype, *, flex: bool) -> str | None:
        """Choose the attention kernel and give its name, if the task knows of one."""
        return None

    def compile_step(self) -> None:
        """Apply torch.compile to the model and the loss."""
        self.compile()

    def check(self, batch: Batch) -> None:
        """Refuse a batch that the model cannot take, while it is still on the CPU."""

    @abstractmethod
    def loss_weight(self, batch: Batch) -> float:
        """What the summed loss of `batch` is divided by. Known before any forward pass."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """What `batch` holds, for measuring speed."""

    def flops(self, batch: Batch) -> float | None:
        """The operations of a forward and a backward pass over `batch`, if they are known."""
        return None

    def to_device(self, rows: Batch, device: torch.device) -> Batch:
        """What `forward` gets of a micro-batch. Anything that the host needs is found here."""
        return {key: upload(value, device) for key, value in rows.items()}

    @abstractmethod
    def forward(self, batch: Batch) -> Metrics:
        """Each metric's sum over `batch` and its weight, "loss" among them.

        "loss/NAME" is a part of the loss, such as one mode's. A metric without weight is left out.
        It must not read a tensor, since the host would wait for the device.
        """

    # A task with state of its own overrides these.

    def before_rows(self, step: int | None, rows: range) -> None:
        """Called before `forward` gets these rows of a batch. In evaluation, `step` is None."""

    def before_evaluation(self) -> None:
        """Called before the first batch of each evaluation set."""

    def after_update(self, step: int) -> None:
        """Called after the optimizer's step."""

    def carried(self) -> dict[str, Tensor]:
        """What a checkpoint must hold beside the model's weights, such as memory."""
        return {}

    def restore(self, carried: dict[str, Tensor]) -> None:
        """The inverse of `carried`."""
