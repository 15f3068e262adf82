"""The layout of one rank among several: DDP, FSDP2, tensor parallelism, or the last two at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tokenmill.core.ranks import Ranks, Share
from tokenmill.models.base import LanguageModel
from tokenmill.models.classifier import Classifier
from tokenmill.parallel.layout import Layout, T
from tokenmill.parallel.plans import shard_weights, split_layers, split_sizes
from tokenmill.parallel.saving import write_pieces
from tokenmill.parallel.settings import ParallelConfig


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
        shape = self.share.world_size, config.tensor
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "tensor"))
        # DDP takes no split weights, and needs a gradient for every weight in every pass, which
        # only our own models promise.
        self._uses_ddp = isinstance(model, LanguageModel | Classifier) and not config.splits_weights
        self._ddp: DistributedDataParallel | None = None

    def split(self, task: nn.Module, model: nn.Module) -> None:
        if self._config.tensor > 1:
            split_layers(model, self._mesh["tensor"])
        if self.is_sharded:
            shard_weights(task, self._mesh["data"])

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
            self._ddp = DistributedDataParallel(task)
            for weight in frozen:
                weight.requires_grad_(True)
        return self._ddp, "module."

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if self._ddp is None or is_last else self._ddp.no_sync()

    def average_gradients(self, trained: Mapping[str, Tensor]) -> None:
        """A weight that no rank has used keeps no gradient, as in one process."""
        if self._uses_ddp or self.is_sharded or self.share.world_size == 1:
            return
        used = [name for name, weight in trained.items() if weight.grad is not None]
        for name in sorted(set().union(*self.ranks.gather(used))):
            if (weight := trained[name]).grad is None:
                weight.grad = torch.zeros_like(weight)
            self.sum_over_replicas(self.own_piece(weight.grad).div_(self.share.world_size))

    def sum_over_replicas(self, value: Tensor) -> None:
        distributed.all_reduce(value, group=self._mesh.get_group("data"))

    def of_each_replica(self, of_each_rank: list[T]) -> list[T]:
        return of_each_rank[:: self._config.tensor]

    @torch.no_grad()
    def own_piece(self, tensor: Tensor) -> Tensor:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()

    def holders(self, tensor: Tensor) -> int:
        if not isinstance(tensor, DTensor):
            return self.ranks.size
        axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        pieces = math.prod(size for size, placement in axes if not placement.is_replicate())
        return self.ranks.size // pieces

    def split_like(self, whole: Tensor, like: Tensor) -> Tensor:
        if not isinstance(like, DTensor) or whole.shape != like.shape:
            return whole
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)

    def joined_rows(self, own: Tensor) -> Tensor:
        return DTensor.from_local(own, self._mesh["data"], [Shard(0)])

    def write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        write_pieces(path, tensors, self.ranks)
