"""The driver of one rank among several. Each gets the global batch, and computes its own rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import Share
from tokenmill.models.base import LanguageModel
from tokenmill.models.classifier import Classifier
from tokenmill.models.devices import find_device, keyed_randomness
from tokenmill.parallel.pieces import count_pieces, own_piece, split_like
from tokenmill.parallel.plans import shard_weights, split_layers, split_sizes
from tokenmill.parallel.ranks import Ranks
from tokenmill.parallel.saving import write_pieces
from tokenmill.train.assembly import TaskDriver
from tokenmill.train.driver import read_metrics
from tokenmill.train.experiment import Experiment
from tokenmill.train.loop import Batch, Sums, summed
from tokenmill.train.optimizers import add_penalties
from tokenmill.train.task_module import MEMORY, Metrics, TaskModule
from tokenmill.train.wrapped_task import WithChecks


class ParallelDriver(TaskDriver):
    """Every number that a decision rests on is gathered, so all ranks decide alike."""

    def __init__(self, task: TaskModule, experiment: Experiment, ranks: Ranks) -> None:
        self._ranks, self._layout = ranks, experiment.parallel
        tensor = self._layout.tensor
        self._layout.require_divides({"the number of ranks": ranks.size} | split_sizes(task.model))
        self._share = Share(ranks.rank // tensor, ranks.size // tensor)
        _refuse_unsupported(experiment)
        for key in ("batch_size", "supervised_batch_size"):
            self._share.require_even(getattr(getattr(experiment, "data", None), key, None) or 0)
        if (device := find_device(experiment.train.device)).type != "cpu":
            torch.accelerator.set_device_index(device)  # Collectives take the current device.
        self._mesh = init_device_mesh(
            device.type, (self._share.world_size, tensor), mesh_dim_names=("data", "tensor")
        )
        self._is_sharded = self._layout.shard and self._share.world_size > 1
        # DDP takes no split weights, and needs a gradient for every weight in every pass, which
        # only our own models promise.
        is_ours = isinstance(task.model, LanguageModel | Classifier)
        self._uses_ddp = is_ours and not self._layout.splits_weights
        super().__init__(task, experiment)
        self._peak_flops = self._peak_flops and self._peak_flops * ranks.size
        if self._layout.splits_weights:
            for name, weight in self._parameters.items():
                weight.requires_grad_(name in self._trained)

    def _wrapped(self, task: TaskModule, experiment: Experiment) -> TaskModule:
        if not self._layout.splits_weights:
            return super()._wrapped(task, experiment)
        if self._layout.tensor > 1:
            split_layers(task.model, self._mesh["tensor"])
        if self._is_sharded:
            shard_weights(task, self._mesh["data"])
        return WithChecks(task, experiment.checks)

    def _on_device(self, task: TaskModule) -> TaskModule:
        return task if self._is_sharded else super()._on_device(task)

    @cached_property
    def _replica(self) -> DistributedDataParallel:
        """Made at the first step, since a run of several tasks may yet replace weights."""
        frozen = [w for k, w in self._parameters.items() if k not in self._trained]
        frozen = [weight for weight in frozen if weight.requires_grad]
        for weight in frozen:  # Only while DDP looks: another task may train them.
            weight.requires_grad_(False)
        replica = DistributedDataParallel(self._task)
        for weight in frozen:
            weight.requires_grad_(True)
        return replica

    def _backward(self, batch: Batch, step: int, weight: float, scale: float) -> list[Metrics]:
        rows, replicas = len(next(iter(batch.values()))), self._share.world_size
        self._share.require_even(rows)
        own = self._share.rows(rows)
        passes = math.ceil(len(own) / (self._config.micro_batch_size or len(own)))
        inputs = None if self._layout.splits_weights else list(self._trained.values())
        parts = []
        for index, some in enumerate(self._micro_batches(_rows_of(batch, own), step)):
            sync: AbstractContextManager[object] = nullcontext()
            if self._uses_ddp and index < passes - 1:
                sync = self._replica.no_sync()
            # Ranks that share a layer must drop the same values of its input.
            key = (self._seed, "dropout", step, index, self._share.rank)
            with sync, keyed_randomness(self.device, *key):
                sums = self._forward(some, self._replica if self._uses_ddp else None)
                # The replicas' gradients are averaged, and their sum is wanted.
                parts.append(self._backpropagate(sums, weight, scale * replicas, inputs))
        if not self._uses_ddp and not self._is_sharded and replicas > 1:
            self._average_gradients()
        return parts

    def _sum_over_ranks(self, value: Tensor) -> None:
        distributed.all_reduce(value, group=self._mesh.get_group("data"))

    def _average_gradients(self) -> None:
        """A weight that no rank has used keeps no gradient, as in one process."""
        own = [name for name, weight in self._trained.items() if weight.grad is not None]
        for name in sorted(set().union(*self._ranks.gather(own))):
            if (weight := self._trained[name]).grad is None:
                weight.grad = torch.zeros_like(weight)
            gradient = own_piece(weight.grad).div_(self._share.world_size)
            distributed.all_reduce(gradient, group=self._mesh.get_group("data"))

    def _scored(self, batch: Batch) -> Sums:
        """Sharded weights need as many passes on each rank, so a spare rank repeats a row."""
        rows, (rank, replicas) = len(next(iter(batch.values()))), self._share
        even = rows - rows % replicas
        own = self._share.rows(even)
        passes = self._micro_batches(_rows_of(batch, own), None) if own else ()
        parts = [self._forward(some) for some in passes]
        if even < rows:
            row = min(even + rank, rows - 1)
            self._task.before_rows(None, range(len(own), len(own) + 1))
            metrics = self._forward(_rows_of(batch, range(row, row + 1)))
            if row == even + rank:
                parts.append(metrics)
        return summed(self._ranks.gather(read_metrics(parts)[0])[:: self._layout.tensor])

    def _gradients(self) -> list[Tensor]:
        return [own_piece(gradient) for gradient in super()._gradients()]

    def _measure(self, parts: list[Metrics]) -> tuple[Sums, float, float]:
        """A piece that several ranks hold is counted once: each rank adds its share of it."""
        penalties = []
        for weight in self._trained.values():
            piece = own_piece(weight)
            piece.grad = None if weight.grad is None else own_piece(weight.grad)
            share = count_pieces(weight) / self._ranks.size
            penalties += [penalty * share for penalty in add_penalties([piece], self._config)]
        gradients = super()._gradients()
        norms = [own_piece(gradient).norm() for gradient in gradients]
        sums, floats = read_metrics(parts, [*norms, *penalties])
        squares = sum(norm**2 * count_pieces(x) for x, norm in zip(gradients, floats, strict=False))
        own = sums, sum(floats[len(norms) :]), squares / self._ranks.size
        all_sums, all_penalties, all_squares = zip(*self._ranks.gather(own), strict=True)
        norm = math.sqrt(sum(all_squares))
        return summed(all_sums[:: self._layout.tensor]), sum(all_penalties), norm

    @property
    def _leads(self) -> bool:
        return self._ranks.leads

    def _write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        write_pieces(path, tensors, self._ranks)

    def _like(self, saved: Tensor, weight: Tensor) -> Tensor:
        return split_like(saved, weight)

    def _carried(self) -> dict[str, Tensor]:
        mesh = self._mesh["data"]
        return {
            name: DTensor.from_local(x, mesh, [Shard(0)]) if name.startswith(MEMORY) else x
            for name, x in super()._carried().items()
        }

    def _restore(self, carried: dict[str, Tensor]) -> None:
        for name, value in carried.items():
            if name.startswith(MEMORY):
                own = self._share.rows(len(value))
                carried[name] = value[own.start : own.stop]
        super()._restore(carried)


def _rows_of(batch: Batch, rows: range) -> Batch:
    return {key: value[rows.start : rows.stop] for key, value in batch.items()}


def _refuse_unsupported(experiment: Experiment) -> None:
    if experiment.placement.devices or experiment.placement.by_name:
        raise ConfigError("placement is for one process. Unset it, and use parallel.shard=true.")
    needs_whole_weights = {
        "theta.noise_scale": experiment.theta.noise_scale,
        "theta.ema_decay": experiment.theta.ema_decay,
        "train.optimizer=adafactor": experiment.train.optimizer == "adafactor",
        "train.compile": experiment.train.compile,
    }
    for key, is_set in needs_whole_weights.items():
        if is_set and experiment.parallel.splits_weights:
            raise ConfigError(
                f"{key} needs whole weights on each rank. Unset it, or unset parallel.shard and "
                "parallel.tensor."
            )
