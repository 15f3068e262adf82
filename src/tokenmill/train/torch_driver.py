"""The driver for torch on one device: accumulation, mixed precision, clipping and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.core.files import read_json, write_json
from tokenmill.models.storage import load_weights, read_tensors, save_model, write_tensors
from tokenmill.train.hardware import DTYPES, best_device, choose_precision, keyed_randomness
from tokenmill.train.loop import Batch, Sums, Update, weighted_means
from tokenmill.train.settings import TrainConfig
from tokenmill.train.tasks import Task


class TorchDriver:
    def __init__(self, task: Task, config: TrainConfig, seed: int) -> None:
        self.device = best_device()
        self.precision = choose_precision(config.precision, self.device)
        self._task = task.to(self.device)
        self._config = config
        self._seed = seed
        self._parameters = dict(task.model.named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in task.parameters() if p.ndim >= 2]},
            {"params": [p for p in task.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(
            groups,
            betas=(config.beta1, config.beta2),
            eps=config.epsilon,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        self._task.check(batch)
        self._task.train()
        self._optimizer.zero_grad()
        # One divisor for the whole batch: a mean of micro-batch means would weigh targets unevenly.
        weight = self._task.loss_weight(batch) or 1.0
        parts = []
        for index, rows in enumerate(self._micro_batches(batch, step)):
            with keyed_randomness(self.device, self._seed, "dropout", step, index):
                sums = self._forward(rows)
                self._scaler.scale(sums["loss"][0] / weight).backward()
            parts.append(sums)
        metrics = weighted_means(map(_to_floats, parts))
        self._scaler.unscale_(self._optimizer)
        norm = self._clip()
        # Under loss scaling an overflow is routine: the scaler skips the update and scales down.
        if not math.isfinite(metrics["loss"] + (0 if self._scaler.is_enabled() else norm)):
            raise TokenmillError(
                f"training diverged at step {step}: the loss is {metrics['loss']:.4g} and the "
                f"gradient norm {norm:.4g}. Lower train.lr, and run again with --allow-change."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._task.after_update(step)
        metrics.update({"grad_norm": norm} if math.isfinite(norm) else {"skipped": 1})
        return Update(metrics, self._task.counts(batch))

    def before_evaluation(self) -> None:
        self._task.before_evaluation()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Sums:
        self._task.check(batch)
        self._task.eval()
        parts = [_to_floats(self._forward(rows)) for rows in self._micro_batches(batch, None)]
        return {
            name: (sum(part[name][0] for part in parts), sum(part[name][1] for part in parts))
            for name in parts[0]
        }

    def _micro_batches(self, batch: Batch, step: int | None) -> Iterator[Batch]:
        rows = len(next(iter(batch.values())))
        size = self._config.micro_batch_size or rows
        for start in range(0, rows, size):
            self._task.before_rows(step, range(start, min(start + size, rows)))
            yield {key: value[start : start + size].to(self.device) for key, value in batch.items()}

    def _forward(self, rows: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        mixed = self.precision != "fp32"
        with torch.autocast(self.device.type, DTYPES[self.precision] if mixed else None, mixed):
            return self._task(rows)

    def _clip(self) -> float:
        """Clip the gradients, and return their norm before it."""
        parameters, limit = list(self._parameters.values()), self._config.clip_norm
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if limit is not None and norm > limit:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
        return float(norm)

    def save(self, folder: Path) -> None:
        save_model(self._task.model, folder)
        moments = {
            f"{name}/{slot}": value
            for name, parameter in self._parameters.items()
            for slot, value in self._optimizer.state.get(parameter, {}).items()
        }
        write_tensors(folder / "optimizer.safetensors", moments)
        if carried := self._task.carried():
            write_tensors(folder / "task.safetensors", carried)
        if self._scaler.is_enabled():
            write_json(folder / "loss_scale.json", self._scaler.state_dict())

    def load(self, folder: Path) -> None:
        """Restore weights and optimizer state. The optimizer's settings stay the config's."""
        load_weights(self._task.model, folder)
        if (carried := folder / "task.safetensors").exists():
            self._task.restore({k: v.to(self.device) for k, v in read_tensors(carried).items()})
        path = folder / "optimizer.safetensors"
        for key, value in read_tensors(path).items():
            name, _, slot = key.rpartition("/")
            if name not in self._parameters:
                raise DataError(f"{path} belongs to another model: it has {name}. Restore it.")
            self._optimizer.state[self._parameters[name]][slot] = value.to(self.device, copy=True)
        if self._scaler.is_enabled() and (folder / "loss_scale.json").exists():
            self._scaler.load_state_dict(read_json(folder / "loss_scale.json"))


def _to_floats(sums: dict[str, tuple[Tensor, Tensor]]) -> Sums:
    return {name: (value.item(), weight.item()) for name, (value, weight) in sums.items()}
