"""A task is a model with its loss. It is a module, so that a parallel wrapper sees both."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tokenmill.core.errors import DataError
from tokenmill.models.base import LanguageModel, Model
from tokenmill.models.loss import summed_cross_entropy
from tokenmill.train.loop import Batch


class Task(nn.Module, ABC):
    model: Model

    @abstractmethod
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
        """Each metric's sum over `batch` and its weight, "loss" among them."""


class PredictTokens(Task):
    """The cross-entropy of `targets`, wherever `loss_mask` is set."""

    model: LanguageModel

    def __init__(self, model: LanguageModel, source: str) -> None:
        super().__init__()
        self.model = model
        self._source = source

    def check(self, batch: Batch) -> None:
        for ids in (batch["input_ids"], batch["targets"] * (batch["loss_mask"] != 0)):
            low, high = torch.aminmax(ids)
            check_ids(int(low), int(high), len(self.model.output_weight), self._source)

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["loss_mask"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"tokens": int(batch["loss_mask"].count_nonzero())}

    def forward(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        hidden = self.model.hidden_states(
            batch["input_ids"],
            position_ids=batch["position_ids"],
            segment_ids=batch.get("segment_ids"),
        )
        mask = batch["loss_mask"]
        loss = summed_cross_entropy(hidden, self.model.output_weight, batch["targets"], mask)
        return {"loss": (loss, mask.sum())}


def check_ids(low: int, high: int, vocab_size: int, source: str) -> None:
    """Refuse ids from `low` to `high` unless all lie in the vocabulary."""
    if low < 0:
        raise DataError(f"{source} holds the id {low}, which no token has. Build the corpus again.")
    if high >= vocab_size:
        raise DataError(
            f"{source} holds the id {high}, beyond the model's vocabulary of {vocab_size}. Set "
            f"model.vocab_size to the size of the corpus's tokenizer (at least {high + 1})."
        )
