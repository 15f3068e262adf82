"""The driver for torch on one device: accumulation, mixed precision, clipping and the update."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.models import devices
from tokenmill.models.compiling import compiling
from tokenmill.models.devices import DTYPES, keyed_randomness, to_floats
from tokenmill.models.storage import (
    has_tensors,
    read_tensors,
    read_weights,
    save_model_config,
    write_tensors,
)
from tokenmill.train.evaluation import with_perplexities
from tokenmill.train.loop import Batch, Sums, Update, Weight, summed, weighted_means
from tokenmill.train.loss_scale import LossScale
from tokenmill.train.optimizers import SLOTS, add_penalties, build_optimizer, trained_weights
from tokenmill.train.settings import TrainConfig
from tokenmill.train.task_module import Metrics, TaskModule

logger = logging.getLogger(__name__)

_SCALE_FORMAT = "tokenmill loss scale"
_SCALE_VERSION = 1


class TorchDriver:
    def __init__(self, task: TaskModule, config: TrainConfig, seed: int) -> None:
        self.device = devices.find_device(config.device)
        self.precision = devices.choose_precision(config.precision, self.device)
        self._task = self._on_device(task).train()
        self._attention = task.tune_attention(
            self.device, DTYPES[self.precision], flex=config.flex_attention
        )
        self._peak_flops = devices.peak_flops(self.device, self.precision)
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
            task.compile_step()
        if config.activation_checkpointing:
            task.model.checkpoint_activations = True

    def _on_device(self, task: TaskModule) -> TaskModule:
        task.place(self.device)
        return task

    @property
    def description(self) -> str:
        """The device, the precision and the attention kernel."""
        is_tf32 = self.precision == "fp32" and devices.uses_tf32(self.device)
        parts = [devices.describe(self.device), self.precision + (" with TF32" if is_tf32 else "")]
        return ", ".join(parts + ([self._attention] if self._attention else []))

    def weights(self) -> list[Weight]:
        return [
            Weight(name, tuple(weight.shape), name in self._trained)
            for name, weight in self._parameters.items()
        ]

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        """The host queues all the work up to the gradient's norm, and only then waits, once."""
        self._task.check(batch)
        self._task.train()
        self._optimizer.zero_grad()
        with self._computing():
            parts = self._accumulate(batch, step)
        counts, peak_seconds = self._task.counts(batch), self._peak_seconds(batch)
        sums, penalty, norm = self._measure(parts)
        metrics = weighted_means([sums])
        if self._config.l1 or self._config.l2:
            metrics["penalty"] = penalty
        if self._task.guesses_weight and not sums["loss"][1]:
            self._optimizer.zero_grad()  # A batch without weight must not decay the weights.
        if math.isfinite(metrics["loss"] + norm):
            self._clip(norm)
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
        return Update(metrics, counts, peak_seconds)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with devices.tf32_products(self.device), compiling(asked=self._config.compile):
            yield

    def _peak_seconds(self, batch: Batch) -> float | None:
        """Unknown with frozen weights, which leave out some of the backward pass."""
        if self._peak_flops is None or len(self._trained) < len(self._parameters):
            return None
        flops = self._task.flops(batch)
        return None if flops is None else flops / self._peak_flops

    def _accumulate(self, batch: Batch, step: int) -> list[Metrics]:
        """Give the trained weights the batch's gradient, and return each micro-batch's metrics."""
        # One divisor for the whole batch: a mean of micro-batch means would weigh targets unevenly.
        weight = self._task.loss_weight(batch) or 1.0
        scale = 1.0 if self._scale is None else self._scale.scale
        parts = self._backward(batch, step, weight, scale)
        if self._task.guesses_weight:
            true_weight = torch.zeros((), device=self.device)
            for part in parts:
                true_weight += part["loss"][1]
            self._sum_over_ranks(true_weight)
            divisor = (true_weight / weight).masked_fill(true_weight == 0, 1) * scale
            for gradient in self._gradients():
                gradient.div_(divisor.to(gradient.device))
        elif scale != 1:
            for gradient in self._gradients():
                gradient.div_(scale)
        return parts

    def _backward(self, batch: Batch, step: int, weight: float, scale: float) -> list[Metrics]:
        # Frozen by leaving them out, not by a flag: another task may share and train them.
        some = len(self._trained) < len(self._parameters)
        inputs = list(self._trained.values()) if some else None
        parts = []
        for index, rows in enumerate(self._micro_batches(batch, step)):
            with keyed_randomness(self.device, self._seed, "dropout", step, index):
                parts.append(self._backpropagate(self._forward(rows), weight, scale, inputs))
        return parts

    def _backpropagate(
        self, metrics: Metrics, weight: float, scale: float, inputs: Sequence[Tensor] | None
    ) -> Metrics:
        """Add the gradient of a micro-batch's loss, and return its metrics without their graph."""
        (loss, own_weight), hooks = metrics["loss"], []
        # A user's mean over nothing has the gradient 0/0. Asking the device would be a wait, so
        # each gradient is filtered there.
        if isinstance(own_weight, Tensor) and not (own_weight.is_cpu and own_weight):
            empty = own_weight == 0
            hooks = [
                each.register_hook(
                    lambda gradient: gradient.masked_fill(empty.to(gradient.device), 0)
                )
                for each in self._trained.values()
            ]
        try:
            torch.autograd.backward(loss / weight * scale, inputs=inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return {name: (value.detach(), count) for name, (value, count) in metrics.items()}

    def _sum_over_ranks(self, value: Tensor) -> None:
        """Replace `value` by its sum over the data-parallel ranks."""

    def _measure(self, parts: list[Metrics]) -> tuple[Sums, float, float]:
        """Add the penalties' gradients. Return the metrics, the penalty and the gradient's norm."""
        penalties = add_penalties(self._trained.values(), self._config)
        norm = torch.nn.utils.get_total_norm(self._gradients())
        sums, (*paid, total_norm) = read_metrics(parts, [*penalties, norm])
        return sums, sum(paid), total_norm

    def _clip(self, norm: float) -> None:
        if (limit := self._config.clip_norm) is not None and norm > limit:
            factor = limit / (torch.tensor(norm) + 1e-6)  # In fp32, as torch's own clipping does.
            gradients = self._gradients()
            for device in {gradient.device for gradient in gradients}:
                torch._foreach_mul_([x for x in gradients if x.device == device], factor.item())

    def _clear_broken_state(self) -> None:
        """Memory that holds a NaN would spoil every later step."""
        if carried := self._task.carried():
            self._task.restore({k: x.detach().nan_to_num(0, 0, 0) for k, x in carried.items()})

    def before_evaluation(self) -> None:
        self._task.before_evaluation()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Sums:
        self._task.check(batch)
        self._task.eval()
        with self._computing():
            sums = self._scored(batch)
        return with_perplexities(sums) if self._task.per_token else sums

    def _scored(self, batch: Batch) -> Sums:
        return read_metrics([self._forward(rows) for rows in self._micro_batches(batch, None)])[0]

    def _micro_batches(self, batch: Batch, step: int | None) -> Iterator[Batch]:
        rows = len(next(iter(batch.values())))
        size = self._config.micro_batch_size or rows
        for start in range(0, rows, size):
            self._task.before_rows(step, range(start, min(start + size, rows)))
            yield {key: value[start : start + size] for key, value in batch.items()}

    def _forward(self, rows: Batch, wrapper: nn.Module | None = None) -> Metrics:
        rows, mixed = self._task.to_device(rows, self.device), self.precision != "fp32"
        with torch.autocast(self.device.type, DTYPES[self.precision] if mixed else None, mixed):
            return (self._task if wrapper is None else wrapper)(rows)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._trained.values() if weight.grad is not None]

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

    def load_weights(self, folder: Path) -> None:
        self._load_model(folder)
        if has_tensors(carried := folder / "task.safetensors"):
            self._restore(read_tensors(carried))
        if self._task_weights:
            own = read_tensors(path := folder / "task_weights.safetensors")
            for name, weight in self._task_weights.items():
                if name not in own or own[name].shape != weight.shape:
                    raise DataError(f"{path} has no {name} of this shape. Use a new run folder.")
                weight.detach().copy_(self._like(own[name], weight))

    def load(self, folder: Path) -> None:
        """Restore weights and optimizer state. The optimizer's settings stay the config's."""
        self.load_weights(folder)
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


def read_metrics(parts: Sequence[Metrics], more: Sequence[Tensor] = ()) -> tuple[Sums, list[float]]:
    """The sums of `parts` and the values of `more`, at one wait for the device."""
    numbers = [number for part in parts for pair in part.values() for number in pair]
    floats, read = iter(to_floats([*numbers, *more])), []
    for name in (name for part in parts for name in part):
        value, weight = next(floats), next(floats)
        if weight < 0:
            raise ConfigError(f"the metric {name!r} has the weight {weight:g}. Give 0 or more.")
        read.append({name: (value if weight else 0.0, weight)})  # A mean over nothing is NaN.
    return summed(read), list(floats)
