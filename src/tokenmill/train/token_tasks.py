"""The tasks of language models."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.core.errors import DataError
from tokenmill.models.base import LanguageModel
from tokenmill.models.loss import summed_cross_entropy
from tokenmill.train.loop import Batch
from tokenmill.train.tasks import Task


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
