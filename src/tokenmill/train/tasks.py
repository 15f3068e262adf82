"""A task is a model with its loss. It is a module, so that a parallel wrapper sees both."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tokenmill.models.base import Model
from tokenmill.train.loop import Batch

MEMORY = "memory/"  # Starts the name of each carried tensor whose first axis is the batch's rows.
# A task that learns its loss's weight only in `forward` reports it in training under this name,
# over the `loss_weight` that it guessed. The driver corrects the gradients, and does not log it.
WEIGHT_RATIO = "weight_ratio"


class TaskModule(nn.Module, ABC):
    """A model with its loss and other weighted metrics."""

    model: Model
    per_token = False  # Whether losses are weighted by tokens: evaluation then adds perplexities.

    def place(self, device: torch.device) -> None:
        """Compute on `device`. Unlike `to`, this reaches a task that is inside another."""
        self.to(device)

    def check(self, batch: Batch) -> None:
        """Refuse a batch that the model cannot take, while it is still on the CPU."""

    @abstractmethod
    def loss_weight(self, batch: Batch) -> float:
        """What the summed loss of `batch` is divided by. Known before any forward pass."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """What `batch` holds, for measuring speed."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        """Each metric's sum over `batch` and its weight, "loss" among them.

        "loss/NAME" is a part of the loss, such as one mode's. A metric without weight is left out.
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
