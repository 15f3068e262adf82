"""The driver for torch on one device: accumulation, mixed precision, clipping and the update."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.models.storage import (
    has_tensors,
    read_tensors,
    read_weights,
    save_model_config,
    write_tensors,
)
from tokenmill.train.evaluation import with_perplexities
from tokenmill.train.hardware import DTYPES, best_device, choose_precision, keyed_randomness
from tokenmill.train.loop import Batch, Sums, Update, Weight, summed, weighted_means
from tokenmill.train.loss_scale import LossScale
from tokenmill.train.optimizers import SLOTS, add_penalties, build_optimizer, trained_weights
from tokenmill.train.settings import TrainConfig
from tokenmill.train.tasks import WEIGHT_RATIO, TaskModule

logger = logging.getLogger(__name__)

_SCALE_FORMAT = "tokenmill loss scale"
_SCALE_VERSION = 1


class TorchDriver:
    def __init__(self, task: TaskModule, config: TrainConfig, seed: int) -> None:
        self.device = best_device()
        self.precision = choose_precision(config.precision, self.device)
        self._task = self._on_device(task)
        self._config = config
        self._seed = seed
        self._parameters = dict(task.model.named_parameters())
        in_model = set(self._parameters.values())
        self._task_weights = {  # Those that the task has beside its model's.
            f"task.{name}": weight
            for name, weight in task.named_parameters()
            if weight not in in_model
        }
        self._parameters |= self._task_weights
        self._trained = trained_weights(self._parameters, config)
        self._optimizer = build_optimizer(list(self._trained.values()), config)
        self._scale = LossScale(scale=config.loss_scale) if self.precision == "fp16" else None
        if config.compile:
            task.compile()
        if config.activation_checkpointing:
            task.model.checkpoint_activations = True

    def _on_device(self, task: TaskModule) -> TaskModule:
        task.place(self.device)
        return task

    def weights(self) -> list[Weight]:
        return [
            Weight(name, tuple(weight.shape), name in self._trained)
            for name, weight in self._parameters.items()
        ]

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        self._task.check(batch)
        self._task.train()
        self._optimizer.zero_grad()
        with _compiler_errors():
            metrics = self._accumulate(batch, step)
        if self._config.l1 or self._config.l2:
            metrics["penalty"] = self._penalize()
        norm = self._clip()
        if math.isfinite(metrics["loss"] + norm):
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
            metrics["grad_norm"] = norm
        else:
            metrics["skipped"] = 1
            self._clear_broken_state()
        if self._scale is not None:
            metrics["loss_scale"] = self._scale.scale
            if math.isfinite(metrics["loss"]):  # Otherwise no scale would have helped.
                if not math.isfinite(norm) and self._scale.can_fall(self._config):
                    metrics["overflow"] = 1
                self._scale = self._scale.after(not math.isfinite(norm), self._config)
        self._task.after_update(step)
        return Update(metrics, self._task.counts(batch))

    def _accumulate(self, batch: Batch, step: int) -> dict[str, float]:
        """Give the trained weights the gradient of the batch's loss, and return its metrics."""
        # One divisor for the whole batch: a mean of micro-batch means would weigh targets unevenly.
        weight = self._task.loss_weight(batch) or 1.0
        scale = 1.0 if self._scale is None else self._scale.scale
        metrics = self._backward(batch, step, weight, scale)
        if (scale := scale * (metrics.pop(WEIGHT_RATIO, 1.0) or 1.0)) != 1:
            for gradient in self._gradients():
                gradient.div_(scale)
        return metrics

    def _backward(self, batch: Batch, step: int, weight: float, scale: float) -> dict[str, float]:
        # Frozen by leaving them out, not by a flag: another task may share and train them.
        some = len(self._trained) < len(self._parameters)
        inputs = list(self._trained.values()) if some else None
        parts = []
        for index, rows in enumerate(self._micro_batches(batch, step)):
            with keyed_randomness(self.device, self._seed, "dropout", step, index):
                sums = self._forward(rows)
                torch.autograd.backward(sums["loss"][0] / weight * scale, inputs=inputs)
            parts.append(sums)
        return weighted_means(map(to_floats, parts))

    def _penalize(self) -> float:
        return add_penalties(self._trained.values(), self._config)

    def _clear_broken_state(self) -> None:
        """Memory that holds a NaN would spoil every later step."""
        carried = self._task.carried()
        if not all(value.isfinite().all() for value in carried.values()):
            self._task.restore({k: x.detach().nan_to_num(0, 0, 0) for k, x in carried.items()})

    def before_evaluation(self) -> None:
        self._task.before_evaluation()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Sums:
        self._task.check(batch)
        self._task.eval()
        with _compiler_errors():
            sums = self._scored(batch)
        return with_perplexities(sums) if self._task.per_token else sums

    def _scored(self, batch: Batch) -> Sums:
        return summed(to_floats(self._forward(r)) for r in self._micro_batches(batch, None))

    def _micro_batches(self, batch: Batch, step: int | None) -> Iterator[Batch]:
        rows = len(next(iter(batch.values())))
        size = self._config.micro_batch_size or rows
        for start in range(0, rows, size):
            self._task.before_rows(step, range(start, min(start + size, rows)))
            yield {key: value[start : start + size].to(self.device) for key, value in batch.items()}

    def _forward(
        self, rows: Batch, wrapper: nn.Module | None = None
    ) -> dict[str, tuple[Tensor, Tensor]]:
        mixed = self.precision != "fp32"
        with torch.autocast(self.device.type, DTYPES[self.precision] if mixed else None, mixed):
            return (self._task if wrapper is None else wrapper)(rows)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._trained.values() if weight.grad is not None]

    def _clip(self) -> float:
        """Clip the gradients, and return their norm before it."""
        parameters, limit = list(self._trained.values()), self._config.clip_norm
        norm = torch.nn.utils.get_total_norm(self._gradients(), foreach=True)
        if limit is not None and norm > limit:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
        return float(norm)

    @property
    def _leads(self) -> bool:
        """Whether this process writes what all ranks have alike."""
        return True

    def _write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        write_tensors(path, tensors)

    def _like(self, saved: Tensor, weight: Tensor) -> Tensor:
        """A whole tensor from a checkpoint, laid out as `weight` is."""
        return saved

    def _carried(self) -> dict[str, Tensor]:
        return self._task.carried()

    def _restore(self, carried: dict[str, Tensor]) -> None:
        self._task.restore({name: value.to(self.device) for name, value in carried.items()})

    def save(self, folder: Path) -> None:
        if self._leads:
            save_model_config(self._task.model.config, folder)
        self._write(folder / "model.safetensors", self._task.model.state_dict())
        moments = {
            f"{name}/{slot}": value
            for name, parameter in self._parameters.items()
            # A resume reorders the slots, and their order decides which rank writes which.
            for slot, value in sorted(self._optimizer.state.get(parameter, {}).items())
            if value is not None
        }
        self._write(folder / "optimizer.safetensors", moments)
        if carried := self._carried():
            self._write(folder / "task.safetensors", carried)
        if self._task_weights:
            own = {name: weight.detach() for name, weight in self._task_weights.items()}
            self._write(folder / "task_weights.safetensors", own)
        if self._scale is not None and self._leads:
            path = folder / "loss_scale.json"
            save_config(path, self._scale, format=_SCALE_FORMAT, version=_SCALE_VERSION)

    def load(self, folder: Path) -> None:
        """Restore weights and optimizer state. The optimizer's settings stay the config's."""
        self._load_model(folder)
        if has_tensors(carried := folder / "task.safetensors"):
            self._restore(read_tensors(carried))
        if self._task_weights:
            own = read_tensors(path := folder / "task_weights.safetensors")
            for name, weight in self._task_weights.items():
                if name not in own or own[name].shape != weight.shape:
                    raise DataError(f"{path} has no {name} of this shape. Use a new run folder.")
                weight.detach().copy_(self._like(own[name], weight))
        self._load_optimizer(folder / "optimizer.safetensors")
        dynamic = self._scale is not None and self._config.loss_scale_window is not None
        if dynamic and (path := folder / "loss_scale.json").exists():
            self._scale = load_config(path, LossScale, format=_SCALE_FORMAT, version=_SCALE_VERSION)

    def _load_model(self, folder: Path) -> None:
        model = self._task.model
        saved, own = read_weights(model, folder), model.state_dict()
        model.load_state_dict({name: self._like(x, own[name]) for name, x in saved.items()})

    def _load_optimizer(self, path: Path) -> None:
        saved, kind = read_tensors(path), self._config.optimizer
        self._optimizer.state.clear()
        if {key.rpartition("/")[2] for key in saved} - SLOTS[kind]:
            logger.warning("%s is another optimizer's, so %s starts afresh.", path, kind)
            return
        for key, value in saved.items():
            name, _, slot = key.rpartition("/")
            if name not in self._parameters:
                raise DataError(f"{path} belongs to another model: it has {name}. Restore it.")
            if (weight := self._trained.get(name)) is not None:
                on_cpu = slot == "step" and kind == "adafactor"
                device = value.device if on_cpu else weight.device
                placed = value if slot == "step" else self._like(value, weight)
                if placed.shape == weight.shape and not weight.is_contiguous():
                    placed = torch.empty_like(weight).copy_(placed)  # Fused AdamW ignores strides.
                self._optimizer.state[weight][slot] = placed.to(device, copy=True)


@contextmanager
def _compiler_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ not in ("BackendCompilerFailed", "InductorError"):
            raise
        raise ConfigError(
            f"torch.compile failed ({str(error).strip().splitlines()[0]}). Install a C++ compiler "
            "and Python's headers, or unset train.compile."
        ) from error


def to_floats(sums: dict[str, tuple[Tensor, Tensor]]) -> Sums:
    return {name: (value.item(), weight.item()) for name, (value, weight) in sums.items()}
