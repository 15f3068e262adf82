"""The task of language models."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.core.errors import DataError
from tokenmill.models.base import LanguageModel, starts_of
from tokenmill.models.devices import upload
from tokenmill.models.loss import scored_positions, summed_cross_entropy, summed_loss_of_logits
from tokenmill.models.memory import Memory
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.spelling import token_bytes
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule

_USED = ("input_ids", "targets", "loss_mask", "position_ids", "segment_ids", "sep", "reset")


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
    Rows have about `length` tokens, and are `masked` if they come with `segment_ids` or `sep`.
    """

    model: LanguageModel
    per_token = True

    def __init__(
        self, model: LanguageModel, source: str, *, length: int | None = None, masked: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self._source, self._length, self._masked = source, length, masked
        self._compiled = False
        # Counted before any is sharded. A table is looked up, and the output layer counted apart.
        tables = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
        tables.add(id(model.output_weight))
        matrices = (x for x in model.parameters() if x.ndim > 1 and id(x) not in tables)
        self._token_flops = 2 * sum(matrix.numel() for matrix in matrices)
        self._target_flops = 2 * model.output_weight.numel()
        self._pair_flops = model.attention_flops()
        self._trained, self._evaluated = _Past(), _Past()
        self._token_bytes: Tensor | None = None

    def count_bytes(self, tokenizer: Tokenizer) -> None:
        """Evaluation then gives bits per byte, of all targets but special tokens."""
        if spellings := token_bytes(tokenizer):
            self._token_bytes = torch.tensor([*map(len, spellings), 0], device="cpu")
            self._token_bytes[[*tokenizer.control_ids, *tokenizer.special_ids.values()]] = 0

    def tune_attention(self, device: torch.device, dtype: torch.dtype, *, flex: bool) -> str | None:
        return self.model.tune_attention(
            device, dtype, length=self._length, masked=self._masked, flex=flex
        )

    def compile_step(self) -> None:
        self.model.compile_layers()
        self._compiled = True

    def check(self, batch: Batch) -> None:
        for ids in (batch["input_ids"], batch["targets"] * (batch["loss_mask"] != 0)):
            low, high = torch.aminmax(ids)
            check_ids(int(low), int(high), self.model.vocab_size, self._source)

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["loss_mask"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        """The tokens that are not padding."""
        if "sep" in batch:
            return {"tokens": int(batch["sep"].sum() + batch["position_ids"][:, 1].count_nonzero())}
        real = batch.get("segment_ids")
        return {"tokens": batch["input_ids"].numel() if real is None else int(real.count_nonzero())}

    def flops(self, batch: Batch) -> float | None:
        """As in the PaLM paper, which counts every pair of tokens and not only the causal half.

        Packed documents are counted each by itself, and the output layer only where it is used.
        """
        rows, length = batch["input_ids"].shape
        pairs = rows * length * (length + (self.model.new_memory().length or 0))
        if "cu_seqlens" in batch:  # Positions restart, and the first n odd numbers add up to n².
            pairs = 2 * int(batch["position_ids"].sum()) + rows * length
        forward = rows * length * self._token_flops + pairs * self._pair_flops
        return 3.0 * (forward + int(batch["loss_mask"].count_nonzero()) * self._target_flops)

    def to_device(self, micro_batch: Batch, rows: range, device: torch.device) -> Batch:
        """Adds `losses`: for each loss to take, where its targets are and their total weight.

        Also adds the host's `rows` and `segment_starts`.
        """
        if "probe" in micro_batch:
            return micro_batch
        ready: dict[str, Any] = {
            key: upload(micro_batch[key], device) for key in _USED if key in micro_batch
        }
        masks = {"loss": micro_batch["loss_mask"]}
        if "mode" in micro_batch and not self.training:
            masks = {
                f"loss/{name}": micro_batch["loss_mask"] * (micro_batch["mode"] == number)[:, None]
                for number, name in enumerate(BlankInfilling.MODES)
            }
        ready["losses"] = {
            name: (upload(scored_positions(mask), device), float(mask.sum()))
            for name, mask in masks.items()
        }
        if self._token_bytes is not None and not self.training:
            mask = micro_batch["loss_mask"]
            sizes = self._token_bytes[micro_batch["targets"].clamp(0, len(self._token_bytes) - 1)]
            specials = upload(scored_positions(mask * (sizes == 0)), device)
            ready["text"] = specials, float((mask * sizes).sum())
        if "segment_ids" in micro_batch:
            ready["segment_starts"] = starts_of(micro_batch["segment_ids"])
        return ready | {"rows": rows}

    def forward(self, batch: Batch) -> Metrics:
        if "probe" in batch:  # Sharded weights are whole only inside this call.
            batch["probe"](self.model)
            return {}
        hidden = self.hidden_states(batch)
        losses: Metrics = {
            name: (self._summed_loss(hidden, batch, scored), weight)
            for name, (scored, weight) in batch["losses"].items()
        }
        if "text" in batch:
            specials, size = batch["text"]
            of_text = losses["loss"][0] - self._summed_loss(hidden, batch, specials)
            losses["bits_per_byte"] = of_text / math.log(2), size
        if "loss" in losses:
            return losses
        parts, weights = zip(*losses.values(), strict=True)
        return {"loss": (torch.stack(parts).sum(), sum(weights)), **losses}

    def hidden_states(self, batch: Batch) -> Tensor:
        memory, past = None, self._trained if self.training else self._evaluated
        if "reset" in batch:
            memory = past.take(self.model.new_memory(), batch["rows"], batch["reset"])
        hidden = self.model.hidden_states(
            batch["input_ids"],
            position_ids=batch["position_ids"],
            segment_ids=batch.get("segment_ids"),
            sep=batch.get("sep"),
            memory=memory,
            segment_starts=batch.get("segment_starts"),
        )
        if memory is not None:
            past.give(memory)
        return hidden

    def _summed_loss(self, hidden: Tensor, batch: Batch, scored: Tensor) -> Tensor:
        if self.model.gives_logits:
            return summed_loss_of_logits(hidden, batch["targets"], batch["loss_mask"], scored)
        inputs = hidden, self.model.output_weight, batch["targets"], batch["loss_mask"]
        if hasattr(inputs[1], "device_mesh"):  # Imported late: one process needs no DTensor.
            from tokenmill.parallel.vocabulary import split_cross_entropy

            return split_cross_entropy(*inputs, scored)
        return summed_cross_entropy(*inputs, scored=scored, compiled=self._compiled)

    def before_evaluation(self) -> None:
        self._evaluated = _Past()

    def memory(self) -> dict[str, Tensor]:
        return self._trained.whole()

    def restore_memory(self, memory: dict[str, Tensor]) -> None:
        self._trained = _Past(memory)


def check_ids(low: int, high: int, vocab_size: int, source: str) -> None:
    """Refuse ids from `low` to `high` unless all lie in the vocabulary."""
    if low < 0:
        raise DataError(f"{source} holds the id {low}, which no token has. Build the corpus again.")
    if high >= vocab_size:
        raise DataError(
            f"{source} holds the id {high}, beyond the model's vocabulary of {vocab_size}. Set "
            f"model.vocab_size to the size of the corpus's tokenizer (at least {high + 1})."
        )
