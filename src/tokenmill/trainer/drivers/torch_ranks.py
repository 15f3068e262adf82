"""Data parallelism over torch.distributed, for processes that torchrun started."""

from __future__ import annotations

import atexit
from typing import Any

import torch
from torch import distributed

from tokenmill.trainer.drivers.ranks import Ranks, T


class TorchRanks(Ranks):
    """Gradients are summed once a step, after accumulation.

    torch's wrapper would need every rank to run backward through `forward` equally often, which
    a `train_step` method or a batch without loss does not.
    """

    def __init__(self, model: Any, device: torch.device, *, share_weights: bool) -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)  # Collectives take the current device.
        if not distributed.is_initialized():
            distributed.init_process_group(distributed.get_default_backend_for_device(device))
            atexit.register(_leave)
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        for weight in model.parameters() if share_weights else ():
            distributed.broadcast(weight.detach(), 0)

    def gathered(self, value: T) -> list[T]:
        values = [value] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def share_buffers(self, model: Any) -> None:
        for buffer in model.buffers():
            distributed.broadcast(buffer, 0)

    def sum_gradients(self, weights: list[Any]) -> None:
        """A weight that no rank has used keeps no gradient, so that it does not decay."""
        own = [None if weight.grad is None else weight.grad.is_sparse for weight in weights]
        pending = []
        for weight, sparse in zip(weights, zip(*self.gathered(own), strict=True), strict=True):
            if set(sparse) - {None} == {True}:
                weight.grad = self._sparse_sum(weight)
            elif set(sparse) != {None}:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = gradient.to_dense()
                pending.append(distributed.all_reduce(weight.grad, async_op=True))
        for work in pending:
            work.wait()

    def _sparse_sum(self, weight: torch.Tensor) -> torch.Tensor:
        """NCCL reduces no sparse tensors, so the ranks exchange the rows that they have used."""
        own = None if weight.grad is None else weight.grad.coalesce().cpu()
        parts = self.gathered(None if own is None else (own.indices(), own.values()))
        indices, values = zip(*filter(None, parts), strict=True)
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), weight.shape, check_invariants=False
        )
        return total.coalesce().to(weight.device)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
