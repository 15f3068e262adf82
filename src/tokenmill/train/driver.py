"""The driver: a task's steps in torch, on any device and any layout of ranks. Start reading at
`TorchDriver.train_step`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from tokenmill.core.checks import check_numerics, checking
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.ranks import current_ranks
from tokenmill.models import devices
from tokenmill.models.compiling import compiling
from tokenmill.models.storage import (
    AVERAGES,
    has_tensors,
    read_tensors,
    read_weights,
    save_model_config,
)
from tokenmill.parallel.layout import Layout
from tokenmill.runs.checksums import verify_file
from tokenmill.runs.figures import Weight
from tokenmill.train.evaluation import with_perplexities
from tokenmill.train.experiment import Experiment
from tokenmill.train.loop import Batch, Sums, Update, summed, weighted_means
from tokenmill.train.optimizer import Optimizer
from tokenmill.train.task_module import Metrics, TaskModule, read_metrics
from tokenmill.train.theta import Theta, place_weights

_MEMORY = "memory/"  # Starts the names of a task's memory in task.safetensors.


class TorchDriver:
    """Every rank gets the whole batch and computes its own rows. Every number that a decision
    rests on is gathered, so all ranks decide alike.
    """

    def __init__(
        self, task: TaskModule, experiment: Experiment, batch_sizes: Iterable[int] = ()
    ) -> None:
        """`experiment` is resolved. Any of `batch_sizes` that ranks cannot share is refused."""
        _refuse_conflicts(experiment)
        self.task, self._checks, self._seed = task.train(), experiment.checks, experiment.seed
        config = self._config = experiment.train
        self.device = devices.find_device(config.device)
        self.precision = devices.choose_precision(config.precision, self.device)
        self._dtype = devices.DTYPES[self.precision]
        self._layout = _layout_of(experiment, task.model, self.device)
        for size in batch_sizes:
            self._layout.share.require_even(size)
        self._layout.split(task, task.model)
        if not self._layout.is_sharded:
            place_weights(task.model, experiment.placement, self.device)
        self._theta = Theta(task.model, experiment.theta, self.device, experiment.seed)
        self.optimizer = Optimizer(task.model, config, self._layout, self.precision)
        self._attention = task.tune_attention(self.device, self._dtype, flex=config.flex_attention)
        # Frozen weights leave out some of the backward pass, so its operations are not known.
        peak = devices.peak_flops(self.device, self.precision)
        self._peak_flops = peak if self.optimizer.trains_all else None
        if config.compile:
            task.compile_step()
        if config.activation_checkpointing:
            task.model.checkpoint_activations = True

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        """The host queues all the work up to the gradient's norm, and only then waits, once."""
        self.task.train()
        self._theta.start_averages()
        self.optimizer.zero_grad()
        with self._computing(batch):
            parts = self._accumulate(batch, step)
        counts, peak_seconds = self.task.counts(batch), self._peak_seconds(batch)
        sums, penalty, norm = self._measure(parts, self.optimizer.add_penalties())
        _, loss_weight = sums["loss"]
        metrics = weighted_means([sums])
        if not loss_weight:  # Momentum and weight decay would move the weights without any cause.
            metrics |= {"loss": math.nan, "skipped": 1, "no_targets": 1}
            return Update(metrics, counts, peak_seconds)
        if self._config.l1 or self._config.l2:
            metrics["penalty"] = penalty
        if math.isfinite(metrics["loss"]) and math.isfinite(norm):
            self.optimizer.step(lr, norm)
            metrics["grad_norm"] = norm
        else:
            metrics["skipped"] = 1
            memory = self.task.memory().items()  # A NaN in it would spoil every later step.
            self.task.restore_memory({name: x.nan_to_num(0, 0, 0) for name, x in memory})
        metrics |= self.optimizer.update_loss_scale(metrics["loss"], norm)
        self._theta.update_averages(step)
        return Update(metrics, counts, peak_seconds)

    def _accumulate(self, batch: Batch, step: int) -> list[Metrics]:
        """Give the trained weights the batch's gradient, and return each micro-batch's metrics."""
        layout, optimizer = self._layout, self.optimizer
        layout.share.require_even(size := _size(batch))
        module, prefix = layout.for_training(self.task, optimizer.trained)
        # One divisor for the whole batch: a mean of micro-batch means would weigh targets unevenly.
        divisor = self.task.loss_weight(batch) or 1.0
        # The replicas' gradients are averaged, and their sum is wanted.
        factor = optimizer.loss_scale * layout.share.world_size
        micro_batches, parts = self._micro_batches(batch, layout.share.rows(size)), []
        for index, (micro_batch, rows) in enumerate(micro_batches):
            key = self._seed, "dropout", step, index, *layout.dropout_key
            with (
                layout.accumulating(is_last=index == len(micro_batches) - 1),
                devices.keyed_randomness(self.device, *key),
            ):
                metrics = self._forward(micro_batch, rows, step, module, prefix)
                loss, loss_weight = metrics["loss"]
                optimizer.backward(loss / divisor * factor, loss_weight)
            parts.append({name: (x.detach(), count) for name, (x, count) in metrics.items()})
        layout.average_gradients(optimizer.trained)
        optimizer.unscale(self._weight_ratio(parts, divisor) if self.task.guesses_weight else None)
        return parts

    def _micro_batches(self, batch: Batch, own: range) -> list[tuple[Batch, range]]:
        """The rows `own` of `batch` in slices, each with its place among them."""
        size = self._config.micro_batch_size or max(len(own), 1)
        spans = (range(at, min(at + size, len(own))) for at in range(0, len(own), size))
        return [(_rows(batch, own[span.start : span.stop]), span) for span in spans]

    def _forward(
        self, micro_batch: Batch, rows: range, step: int | None, module: nn.Module, prefix: str = ""
    ) -> Metrics:
        """`step` is None in evaluation. `module` and `prefix` are as from `Layout.for_training`."""
        inputs = self.task.to_device(micro_batch, rows, self.device)
        theta = {f"{prefix}model.{name}": x for name, x in self._theta.substitutes(step).items()}
        mixed = self.precision != "fp32"
        try:
            with torch.autocast(self.device.type, self._dtype if mixed else None, enabled=mixed):
                if theta:
                    metrics: Metrics = torch.func.functional_call(module, theta, (inputs,))
                else:
                    metrics = module(inputs)
            for name, (value, weight) in metrics.items():
                if self._checks.numerics and weight:
                    check_numerics(value, f"the metric {name}")
        except DataError as error:
            when = "in evaluation" if step is None else f"at step {step}"
            raise DataError(f"{when}, {error}") from error
        return metrics

    def _weight_ratio(self, parts: list[Metrics], guess: float) -> Tensor:
        """The loss's true weight over the one that it was divided by; 1 if it has none."""
        weight = torch.zeros((), device=self.device)
        for part in parts:
            weight += part["loss"][1]
        self._layout.sum_over_replicas(weight)
        return (weight / guess).masked_fill(weight == 0, 1)

    def _measure(self, parts: list[Metrics], penalties: list[Tensor]) -> tuple[Sums, float, float]:
        """The step's one wait. Returns its metrics, penalty and gradient norm, over all ranks."""
        norms = self.optimizer.gradient_norms()
        sums, floats = read_metrics(parts, [*norms.values(), *penalties])
        norm_values, penalty_values = floats[: len(norms)], floats[len(norms) :]
        # Of a piece that several ranks hold, each counts its share.
        squared_norm = sum(x**2 / holders for holders, x in zip(norms, norm_values, strict=True))
        gathered = self._layout.ranks.gather((sums, sum(penalty_values), squared_norm))
        all_sums, all_penalties, squared_norms = map(list, zip(*gathered, strict=True))
        sums = summed(self._layout.of_each_replica(all_sums))
        return sums, sum(all_penalties), math.sqrt(sum(squared_norms))

    def _peak_seconds(self, batch: Batch) -> float | None:
        if self._peak_flops is None or (flops := self.task.flops(batch)) is None:
            return None
        return flops / (self._peak_flops * self._layout.ranks.size)

    @contextmanager
    def _computing(self, batch: Batch) -> Iterator[None]:
        """Check `batch`, and set torch and the checks up for passes over it."""
        if self._checks.asserts:
            self.task.check(batch)
        with ExitStack() as stack:
            stack.enter_context(devices.tf32_products(self.device))
            stack.enter_context(compiling(asked=self._config.compile))
            stack.enter_context(checking(self._checks))
            if self._checks.numerics:
                for name, layer in self.task.model.named_modules(prefix="model"):
                    stack.enter_context(layer.register_forward_hook(partial(_check_output, name)))
            yield

    def before_evaluation(self) -> None:
        self.task.before_evaluation()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Sums:
        self.task.eval()
        size, layout = _size(batch), self._layout
        even = size - size % layout.share.world_size
        own = layout.share.rows(even)
        with self._computing(batch):
            parts = [self._forward(*x, None, self.task) for x in self._micro_batches(batch, own)]
            if even < size:  # Sharded weights need as many passes on each rank: some repeat a row.
                row = min(even + layout.share.rank, size - 1)
                place = range(len(own), len(own) + 1)
                last = self._forward(_rows(batch, range(row, row + 1)), place, None, self.task)
                if row == even + layout.share.rank:
                    parts.append(last)
        sums = summed(layout.of_each_replica(layout.ranks.gather(read_metrics(parts)[0])))
        return with_perplexities(sums) if self.task.per_token else sums

    def observe(self, step: int, set_name: str, scores: Mapping[str, float]) -> None:
        """Scores change nothing here."""

    @property
    def description(self) -> str:
        """The device, the precision and the attention kernel."""
        is_tf32 = self.precision == "fp32" and devices.uses_tf32(self.device)
        precision = "fp32 with TF32" if is_tf32 else self.precision
        return ", ".join(filter(None, [devices.describe(self.device), precision, self._attention]))

    def weights(self) -> list[Weight]:
        return [
            Weight(name, tuple(weight.shape), name in self.optimizer.trained)
            for name, weight in self.task.model.named_parameters()
        ]

    def save(self, folder: Path) -> None:
        layout, model = self._layout, self.task.model
        if layout.ranks.is_main:
            save_model_config(model.config, folder)
        layout.write(folder / "model.safetensors", model.state_dict())
        self.optimizer.save(folder)
        state = {_MEMORY + name: layout.joined_rows(x) for name, x in self.task.memory().items()}
        state |= {AVERAGES + name: average for name, average in self._theta.averages.items()}
        if state:
            layout.write(folder / "task.safetensors", state)

    def load(self, folder: Path) -> None:
        verify_file(folder / "model.json")  # Not read here, but the run may end with this one.
        self.load_weights(folder)
        self.optimizer.load(folder)

    def load_weights(self, folder: Path) -> None:
        layout, model = self._layout, self.task.model
        saved, own = read_weights(model, folder), model.state_dict()
        model.load_state_dict({name: layout.split_like(x, own[name]) for name, x in saved.items()})
        if not has_tensors(path := folder / "task.safetensors"):
            return
        state, memory = read_tensors(path), {}
        self._theta.load_averages(_under(AVERAGES, state))
        for name, whole in _under(_MEMORY, state).items():
            rows = layout.share.rows(len(whole))
            memory[name] = whole[rows.start : rows.stop].to(self.device, copy=True)
        self.task.restore_memory(memory)


def _layout_of(experiment: Experiment, model: nn.Module, device: torch.device) -> Layout:
    if (ranks := current_ranks()).size == 1:
        return Layout()
    from tokenmill.parallel.distributed_layout import DistributedLayout  # DTensor is slow to load.

    return DistributedLayout(ranks, experiment.parallel, model, device)


def _refuse_conflicts(experiment: Experiment) -> None:
    train, theta = experiment.train, experiment.theta
    is_placed = experiment.placement.devices or experiment.placement.by_name
    if train.activation_checkpointing and (theta.noise_scale or is_placed):
        raise ConfigError(
            "train.activation_checkpointing would recompute layers with other weights than "
            "theta.noise_scale or placement gave them. Unset one or the other."
        )
    if current_ranks().size == 1:
        return
    if is_placed:
        raise ConfigError("placement is for one process. Unset it, and use parallel.shard=true.")
    needs_whole_weights = {
        "theta.noise_scale": theta.noise_scale,
        "theta.ema_decay": theta.ema_decay,
        "train.optimizer=adafactor": train.optimizer == "adafactor",
        "train.compile": train.compile,
    }
    for key, is_set in needs_whole_weights.items():
        if is_set and experiment.parallel.splits_weights:
            raise ConfigError(
                f"{key} needs whole weights on each rank. Unset it, or unset parallel.shard and "
                "parallel.tensor."
            )


def _size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _rows(batch: Batch, rows: range) -> Batch:
    return {key: value[rows.start : rows.stop] for key, value in batch.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _check_output(name: str, layer: nn.Module, inputs: object, output: object) -> None:
    for part in output if isinstance(output, tuple) else (output,):
        if isinstance(part, Tensor):
            check_numerics(part.detach(), f"the output of {name}")
