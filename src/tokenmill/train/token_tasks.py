"""The task of language models."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.core.errors import DataError
from tokenmill.models.base import LanguageModel
from tokenmill.models.loss import summed_cross_entropy
from tokenmill.models.memory import Memory
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.train.loop import Batch
from tokenmill.train.tasks import MEMORY, TaskModule


class _Past:
    """The memory of a batch's rows, which micro-batches take and give back a few at a time."""

    def __init__(self, tensors: dict[str, Tensor] | None = None) -> None:
        self._whole = tensors or {}
        self._given: list[dict[str, Tensor]] = []

    def whole(self) -> dict[str, Tensor]:
        if given := self._given:
            self._whole = {name: torch.cat([part[name] for part in given]) for name in given[0]}
            self._given = []
        return self._whole

    def take(self, memory: Memory, rows: range, reset: Tensor) -> Memory:
        whole = self.whole() if rows.start == 0 else self._whole
        tensors = {name: tensor[rows.start : rows.stop] for name, tensor in whole.items()}
        memory.load_state_dict(tensors)
        memory.hide(reset.bool())
        return memory

    def give(self, memory: Memory) -> None:
        self._given.append(memory.state_dict())


class PredictTokens(TaskModule):
    """The cross-entropy of `targets`, wherever `loss_mask` is set.

    Batches with `reset` continue each other, so the model's memory is carried along them.
    """

    model: LanguageModel
    per_token = True

    def __init__(self, model: LanguageModel, source: str) -> None:
        super().__init__()
        self.model = model
        self._source = source
        self._trained, self._evaluated = _Past(), _Past()
        self._past, self._rows = self._trained, range(0)

    def check(self, batch: Batch) -> None:
        for ids in (batch["input_ids"], batch["targets"] * (batch["loss_mask"] != 0)):
            low, high = torch.aminmax(ids)
            check_ids(int(low), int(high), len(self.model.output_weight), self._source)

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["loss_mask"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        """The tokens that are not padding."""
        if "sep" in batch:
            return {"tokens": int(batch["sep"].sum() + batch["position_ids"][:, 1].count_nonzero())}
        real = batch.get("segment_ids")
        return {"tokens": batch["input_ids"].numel() if real is None else int(real.count_nonzero())}

    def forward(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        memory = None
        if "reset" in batch:
            memory = self._past.take(self.model.new_memory(), self._rows, batch["reset"])
        hidden = self.model.hidden_states(
            batch["input_ids"],
            position_ids=batch["position_ids"],
            segment_ids=batch.get("segment_ids"),
            sep=batch.get("sep"),
            memory=memory,
        )
        if memory is not None:
            self._past.give(memory)

        def scored(mask: Tensor) -> tuple[Tensor, Tensor]:
            weight = self.model.output_weight
            if hasattr(weight, "device_mesh"):  # Imported late: one process needs no DTensor.
                from tokenmill.parallel.vocabulary import split_cross_entropy

                return split_cross_entropy(hidden, weight, batch["targets"], mask), mask.sum()
            return summed_cross_entropy(hidden, weight, batch["targets"], mask), mask.sum()

        if self.training or "mode" not in batch:
            return {"loss": scored(batch["loss_mask"])}
        modes = {
            f"loss/{name}": scored(batch["loss_mask"] * (batch["mode"] == number)[:, None])
            for number, name in enumerate(BlankInfilling.MODES)
        }
        total, count = (torch.stack(parts).sum() for parts in zip(*modes.values(), strict=True))
        return {"loss": (total, count), **modes}

    def before_rows(self, step: int | None, rows: range) -> None:
        self._past, self._rows = self._evaluated if step is None else self._trained, rows

    def before_evaluation(self) -> None:
        self._evaluated = _Past()

    def carried(self) -> dict[str, Tensor]:
        return {MEMORY + name: tensor for name, tensor in self._trained.whole().items()}

    def restore(self, carried: dict[str, Tensor]) -> None:
        own = {name: tensor for name, tensor in carried.items() if name.startswith(MEMORY)}
        self._trained = _Past({name.removeprefix(MEMORY): own[name] for name in own})


def check_ids(low: int, high: int, vocab_size: int, source: str) -> None:
    """Refuse ids from `low` to `high` unless all lie in the vocabulary."""
    if low < 0:
        raise DataError(f"{source} holds the id {low}, which no token has. Build the corpus again.")
    if high >= vocab_size:
        raise DataError(
            f"{source} holds the id {high}, beyond the model's vocabulary of {vocab_size}. Set "
            f"model.vocab_size to the size of the corpus's tokenizer (at least {high + 1})."
        )
