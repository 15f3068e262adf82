"""The driver: a task's steps in torch, on any device and any layout of ranks. Start reading at
`TorchDriver.train_step`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tokenmill.core.checks import check_numerics, checking
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.ranks import current_ranks
from tokenmill.models import devices
from tokenmill.models.base import config_of
from tokenmill.models.compiling import compiling
from tokenmill.models.pieces import StoredTensor
from tokenmill.models.storage import (
    AVERAGES,
    has_tensors,
    open_tensors,
    open_weights,
    save_model_config,
)
from tokenmill.parallel.layout import Layout
from tokenmill.runs.checkpoints import Write
from tokenmill.runs.checksums import verify_file
from tokenmill.runs.figures import Weight
from tokenmill.train.evaluation import with_perplexities
from tokenmill.train.experiment import Experiment
from tokenmill.train.loop import Batch, OwnRows, Sums, Update, weighted_means
from tokenmill.train.optimizer import Optimizer
from tokenmill.train.settings import TrainConfig, WeightGroup
from tokenmill.train.task_module import Metrics, TaskModule, read_metrics
from tokenmill.train.theta import Theta, place_weights

_MEMORY = "memory/"  # Starts the names of a task's memory in task.safetensors.
_SUM, _WEIGHT, _COUNT = "sum of ", "weight of ", "count of "  # Start the names of a step's totals.
T = TypeVar("T")


class TorchDriver:
    """Each rank computes its own rows. Every number that a decision rests on is summed over the
    ranks, so all decide alike.
    """

    def __init__(
        self,
        task: TaskModule,
        experiment: Experiment,
        batch_sizes: Iterable[int] = (),
        initial: Iterable[tuple[str, StoredTensor]] | None = None,
    ) -> None:
        """`experiment` is resolved. Any of `batch_sizes` that ranks cannot share is refused.

        A model on the meta device gets the `initial` weights, unless others are loaded first.
        """
        self._initial = initial
        refuse_conflicts(experiment, current_ranks().size)
        self.task, self._checks, self._seed = task.train(), experiment.checks, experiment.seed
        config = self._config = experiment.train
        self.device = devices.find_device(config.device)
        self.precision = devices.choose_precision(config.precision, self.device)
        self._dtype = devices.DTYPES[self.precision]
        self._layout = _layout_of(experiment, task.model, self.device)
        for size in batch_sizes:
            self._layout.share.require_even(size)
        self.share = self._layout.share
        self._layout.split(task, task.model, self._dtype)
        if initial is not None:
            task.model.to_empty(device=self.device)
        elif not self._layout.is_sharded:
            place_weights(task.model, experiment.placement, self.device)
        self._theta = Theta(
            task.model, experiment.theta, self.device, experiment.seed, self._layout
        )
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
        self._start_weights()
        self._theta.start_averages()
        self.optimizer.zero_grad()
        divisor, is_nominal = self._divisor(batch)
        with self._computing(batch):
            parts = self._accumulate(batch, step, divisor)
        sums, totals = self._measure(batch, parts, self.optimizer.add_penalties())
        counts, peak_seconds = _under(_COUNT, totals), totals.get("peak seconds")
        _, loss_weight = sums["loss"]
        metrics = weighted_means([sums])
        if not loss_weight:  # Momentum and weight decay would move the weights without any cause.
            metrics |= {"loss": math.nan, "skipped": 1, "no_targets": 1}
            return Update(metrics, counts, peak_seconds)
        if self._config.l1 or self._config.l2:
            metrics["penalty"] = totals["penalty"]
        correction = divisor / loss_weight if is_nominal else 1.0
        norm = math.sqrt(totals["squared norm"]) * correction
        if math.isfinite(metrics["loss"]) and math.isfinite(norm):
            self.optimizer.step(lr, norm, correction)
            metrics["grad_norm"] = norm
        else:
            metrics["skipped"] = 1
            memory = self.task.memory().items()  # A NaN in it would spoil every later step.
            self.task.restore_memory({name: x.nan_to_num(0, 0, 0) for name, x in memory})
        metrics |= self.optimizer.update_loss_scale(metrics["loss"], norm)
        self._theta.update_averages(step)
        return Update(metrics, counts, peak_seconds)

    def _divisor(self, batch: Batch) -> tuple[float, bool]:
        """What the summed loss is divided by, and whether that is only nominal.

        It is one for the whole batch: a mean of micro-batch means would weigh targets unevenly. A
        rank with only its own rows learns the true one with the step's figures, and the update is
        corrected then. Penalties and fp16's loss scale need it before, at one more all-reduce.
        """
        if not isinstance(batch, OwnRows):
            return self.task.loss_weight(batch) or 1.0, False
        if not (self._config.l1 or self._config.l2 or self.precision == "fp16"):
            return float(_size(batch) * self.share.world_size * batch.length), True
        own = self.task.loss_weight(batch) if self._layout.leads_replica else 0.0
        return self._layout.ranks.add_up({"divisor": own})["divisor"] or 1.0, False

    def _own_rows(self, batch: Batch) -> range:
        if isinstance(batch, OwnRows):
            return range(_size(batch))
        self.share.require_even(_size(batch))
        return self.share.rows(_size(batch))

    def _accumulate(self, batch: Batch, step: int, divisor: float) -> list[Metrics]:
        """Give the trained weights the batch's gradient, and return each micro-batch's metrics."""
        layout, optimizer = self._layout, self.optimizer
        module, prefix = layout.for_training(self.task, optimizer.trained)
        # The replicas' gradients are averaged, and their sum is wanted.
        factor = optimizer.loss_scale * layout.share.world_size
        micro_batches, parts = self._micro_batches(batch, self._own_rows(batch)), []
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
        # Autocast's cache would keep a narrow copy of every weight that a recomputed block frees.
        cached = not self._config.activation_checkpointing
        try:
            with torch.autocast(self.device.type, self._dtype if mixed else None, mixed, cached):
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

    def _measure(
        self, batch: Batch, parts: list[Metrics], penalties: list[Tensor]
    ) -> tuple[Sums, dict[str, float]]:
        """The step's one wait and one all-reduce. Returns its metrics and its other totals."""
        layout, norms = self._layout, self.optimizer.gradient_norms()
        own = self._work_of(batch)
        sums, floats = read_metrics(parts, [*norms.values(), *penalties])
        norm_values, own["penalty"] = floats[: len(norms)], sum(floats[len(norms) :])
        # Of a piece that several ranks hold, each counts its share.
        own["squared norm"] = sum(x**2 / n for n, x in zip(norms, norm_values, strict=True))
        totals = layout.ranks.add_up(own | self._reported(sums))
        return _sums_in(totals), totals

    def _reported(self, sums: Sums) -> dict[str, float]:
        if not self._layout.leads_replica:
            return {}
        values = {_SUM + name: total for name, (total, _) in sums.items()}
        return values | {_WEIGHT + name: weight for name, (_, weight) in sums.items()}

    def _work_of(self, batch: Batch) -> dict[str, float]:
        """This rank's share of what the step consumes."""
        layout = self._layout
        if not (layout.leads_replica if isinstance(batch, OwnRows) else layout.ranks.is_main):
            return {}
        work = {_COUNT + name: count for name, count in self.task.counts(batch).items()}
        if self._peak_flops is not None and (flops := self.task.flops(batch)) is not None:
            work["peak seconds"] = flops / (self._peak_flops * layout.ranks.size)
        return work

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
        self._start_weights()
        size, layout = _size(batch), self._layout
        even = size - size % layout.share.world_size
        own = layout.share.rows(even)
        with self._computing(batch), self._theta.evaluating():
            parts = [self._forward(*x, None, self.task) for x in self._micro_batches(batch, own)]
            if even < size:  # Sharded weights need as many passes on each rank: some repeat a row.
                row = min(even + layout.share.rank, size - 1)
                place = range(len(own), len(own) + 1)
                last = self._forward(_rows(batch, range(row, row + 1)), place, None, self.task)
                if row == even + layout.share.rank:
                    parts.append(last)
        sums = _sums_in(layout.ranks.add_up(self._reported(read_metrics(parts)[0])))
        return with_perplexities(sums) if self.task.per_token else sums

    @torch.no_grad()
    def probe(self, function: Callable[[Any], T]) -> T:
        """`function` of the model as evaluation sees it. All ranks must call this together."""
        self.task.eval()
        self._start_weights()
        results: list[T] = []
        with compiling(asked=self._config.compile), self._theta.evaluating():
            batch = {"probe": lambda model: results.append(function(model))}
            self._forward(batch, range(0), None, self.task)
        return results[0]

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

    def snapshot(self, *, copy: bool) -> Write:
        layout, model = self._layout, self.task.model
        self._start_weights()
        state = {_MEMORY + name: layout.joined_rows(x) for name, x in self.task.memory().items()}
        state |= {AVERAGES + name: average for name, average in self._theta.averages.items()}
        writes = [layout.writing("model.safetensors", model.state_dict(), copy=copy)]
        writes.append(self.optimizer.snapshot(copy=copy))
        if state:
            writes.append(layout.writing("task.safetensors", state, copy=copy))
        if layout.ranks.is_main:
            writes.append(partial(save_model_config, config_of(model)))

        def write(folder: Path) -> None:
            for each in writes:
                each(folder)

        return write

    def save(self, folder: Path) -> None:
        self.snapshot(copy=False)(folder)

    def load(self, folder: Path) -> None:
        verify_file(folder / "model.json")  # Not read here, but the run may end with this one.
        self.load_weights(folder)
        self.optimizer.load(folder)

    def load_weights(self, folder: Path) -> None:
        layout, model = self._layout, self.task.model
        saved = open_weights(model, folder, verify=layout.ranks.is_main)
        if layout.splits_weights:
            self._fill(saved.items())
        else:  # A user's module may have its own way to load.
            model.load_state_dict({name: stored.whole() for name, stored in saved.items()})
        self._initial = None
        if not has_tensors(path := folder / "task.safetensors"):
            return
        state, memory = open_tensors(path, verify=layout.ranks.is_main), {}
        self._theta.load_averages(_under(AVERAGES, state))
        for name, stored in _under(_MEMORY, state).items():
            rows = layout.share.rows(stored.shape[0])
            memory[name] = stored.whole()[rows.start : rows.stop].to(self.device, copy=True)
        self.task.restore_memory(memory)

    def _start_weights(self) -> None:
        """Not at construction, since a run that resumes need not draw them."""
        if self._initial is not None:
            self._fill(self._initial)
            self._initial = None

    def _fill(self, weights: Iterable[tuple[str, StoredTensor]]) -> None:
        own = self.task.model.state_dict()
        for name, stored in weights:
            self._layout.fill(own[name], stored)


def _layout_of(experiment: Experiment, model: nn.Module, device: torch.device) -> Layout:
    if (ranks := current_ranks()).size == 1:
        return Layout()
    from tokenmill.parallel.distributed_layout import DistributedLayout  # DTensor is slow to load.

    return DistributedLayout(ranks, experiment.parallel, model, device)


def refuse_conflicts(experiment: Experiment, ranks: int) -> None:
    train, theta = experiment.train, experiment.theta
    is_placed = experiment.placement.devices or experiment.placement.by_name
    if train.activation_checkpointing and (theta.noise_scale or is_placed):
        raise ConfigError(
            "train.activation_checkpointing would recompute layers with other weights than "
            "theta.noise_scale or placement gave them. Unset one or the other."
        )
    if ranks == 1:
        return
    if is_placed:
        raise ConfigError("placement is for one process. Unset it, and use parallel.shard=true.")
    optimizers: list[TrainConfig | WeightGroup] = [train, *train.groups.values()]
    needs_whole_weights = {
        "theta.noise_scale": theta.noise_scale,
        "train.optimizer=adafactor": "adafactor" in (each.optimizer for each in optimizers),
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


def _under(prefix: str, values: dict[str, T]) -> dict[str, T]:
    return {name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)}


def _sums_in(totals: dict[str, float]) -> Sums:
    return {name: (total, totals[_WEIGHT + name]) for name, total in _under(_SUM, totals).items()}


def _check_output(name: str, layer: nn.Module, inputs: object, output: object) -> None:
    for part in output if isinstance(output, tuple) else (output,):
        if isinstance(part, Tensor):
            check_numerics(part.detach(), f"the output of {name}")
