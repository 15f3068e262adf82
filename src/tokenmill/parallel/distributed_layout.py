"""The layout of one rank among several: DDP, FSDP2, tensor parallelism, or the last two at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from tokenmill.core.allocator import return_freed_memory
from tokenmill.core.files import storage_errors
from tokenmill.core.ranks import Ranks, Share
from tokenmill.models.base import LanguageModel
from tokenmill.models.classifier import Classifier
from tokenmill.models.hf import HFModel
from tokenmill.models.pieces import piece_file, pieces_folder, write_index
from tokenmill.models.storage import write_tensors
from tokenmill.models.translator import Translator
from tokenmill.parallel.grid import RankGrid, Spread
from tokenmill.parallel.layout import Layout, on_host
from tokenmill.parallel.plans import shard_weights, split_layers, split_sizes
from tokenmill.parallel.settings import ParallelConfig
from tokenmill.runs.checkpoints import Write


class DistributedLayout(Layout):
    def __init__(
        self, ranks: Ranks, config: ParallelConfig, model: nn.Module, device: torch.device
    ) -> None:
        config.require_divides({"the number of ranks": ranks.size} | split_sizes(model))
        self.ranks, self._config = ranks, config
        self.share = Share(ranks.rank // config.tensor, ranks.size // config.tensor)
        # Ranks that share a layer must drop the same values of its input.
        self.dropout_key = (self.share.rank,)
        self.is_sharded = config.shard and self.share.world_size > 1
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)  # Collectives take the current device.
        elif self.is_sharded:
            # Gathered weights would leave holes between the shards, of three times their size.
            # Trimming the heap after each block got back less, and not steadily.
            return_freed_memory(least_bytes=256 << 10)
        self.splits_weights = config.splits_weights
        self.leads_replica = ranks.rank % config.tensor == 0
        sharers = config.sharers(self.share.world_size)
        shape = self.share.world_size // sharers, sharers, config.tensor
        names = "replicate", "shard", "tensor"
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
        self._grid = RankGrid(dict(zip(names, shape, strict=True)))
        self._data_axes = names[:2] if shape[0] > 1 and config.shard else names[1:2]
        self._is_ours = isinstance(model, LanguageModel | Classifier | Translator)
        self._may_leave_unused = isinstance(model, HFModel)  # Such as experts that get no token.
        # DDP takes no split weights, and needs a gradient for every weight in every pass, which
        # only our own models promise.
        self._uses_ddp = self._is_ours and not config.splits_weights
        self._ddp: DistributedDataParallel | None = None
        self._sharded: FSDPModule | None = None

    def split(self, task: nn.Module, model: nn.Module, dtype: torch.dtype) -> None:
        if self._config.tensor > 1:
            split_layers(model, self._mesh["tensor"])
        if self.is_sharded:
            shard_weights(task, self._mesh[self._data_axes], dtype)
            self._sharded = cast(FSDPModule, task)

    def freeze_others(self, model: nn.Module, trained: Mapping[str, Tensor]) -> None:
        if self._config.splits_weights:  # FSDP2 goes by the flag. No other task shares these.
            for name, weight in model.named_parameters():
                weight.requires_grad_(name in trained)

    def for_training(self, task: nn.Module, trained: Mapping[str, Tensor]) -> tuple[nn.Module, str]:
        if not self._uses_ddp:
            return task, ""
        if self._ddp is None:  # Not before the first step: several tasks may yet share weights.
            kept = set(trained.values())
            frozen = [each for each in task.parameters() if each.requires_grad and each not in kept]
            for weight in frozen:  # Only while DDP looks, since another task may train them.
                weight.requires_grad_(False)
            self._ddp = DistributedDataParallel(task, find_unused_parameters=self._may_leave_unused)
            for weight in frozen:
                weight.requires_grad_(True)
        return self._ddp, "module."

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        if (
            self._sharded is not None and len(self._data_axes) > 1
        ):  # Groups of shards sum their gradients once in a step.
            self._sharded.set_requires_all_reduce(is_last)
        return nullcontext() if self._ddp is None or is_last else self._ddp.no_sync()

    def average_gradients(self, trained: Mapping[str, Tensor]) -> None:
        """A weight that no rank has used keeps no gradient, as in one process."""
        if self._uses_ddp or self.is_sharded or self.share.world_size == 1:
            return
        used = torch.tensor(
            [weight.grad is not None for weight in trained.values()], dtype=torch.uint8
        )
        if not self._is_ours:
            distributed.all_reduce(used, distributed.ReduceOp.MAX, self.ranks.group)
        for name in compress(trained, used.tolist()):
            if (weight := trained[name]).grad is None:
                weight.grad = torch.zeros_like(weight)
            self.sum_over_replicas(self.own_piece(weight.grad).div_(self.share.world_size))

    def sum_over_replicas(self, value: Tensor) -> None:
        for axis in self._data_axes:
            distributed.all_reduce(value, group=self._mesh.get_group(axis))

    @torch.no_grad()
    def own_piece(self, tensor: Tensor) -> Tensor:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def holders(self, tensor: Tensor) -> int:
        if not isinstance(tensor, DTensor):
            return self.ranks.size
        axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        pieces = math.prod(size for size, placement in axes if not placement.is_replicate())
        return self.ranks.size // pieces

    def offset_of(self, tensor: Tensor) -> Sequence[int]:
        return self._grid.piece_at(Spread.of(tensor), self._grid.coordinates(self.ranks.rank))[0]

    def joined_rows(self, own: Tensor) -> Tensor:
        mesh = self._mesh[self._data_axes]
        return DTensor.from_local(own, mesh, [Shard(0)] * mesh.ndim, run_check=False)

    def writing(self, name: str, tensors: Mapping[str, Tensor], *, copy: bool) -> Write:
        grid, rank = self._grid, self.ranks.rank
        # Whole weights are written by all ranks in turn. Otherwise what several ranks hold goes to
        # the first of them, so that a resume opens few files.
        plans = {
            key: (
                Spread.of(x),
                0 if self.splits_weights or isinstance(x, DTensor) else n % self.ranks.size,
            )
            for n, (key, x) in enumerate(tensors.items())
        }
        own = {
            k: self.own_piece(x) for k, x in tensors.items() if grid.is_written_by(*plans[k], rank)
        }
        held = on_host(own) if copy else own

        def write(checkpoint: Path) -> None:
            with storage_errors(folder := pieces_folder(checkpoint / name)):
                folder.mkdir(exist_ok=True)
            if held:
                write_tensors(piece_file(folder, rank), held)
            if self.ranks.is_main:
                write_index(folder, {key: grid.whole(*plan) for key, plan in plans.items()})

        return write
