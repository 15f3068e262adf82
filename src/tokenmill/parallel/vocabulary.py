"""An embedding and a cross-entropy for a vocabulary of which each rank holds a range."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

from tokenmill.core.errors import ConfigError
from tokenmill.models.loss import add_product, chunked_loss


def summed(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum of every rank's `part`."""
    parts = DTensor.from_local(part, mesh, [Partial()], run_check=False)
    return parts.redistribute(mesh, [Replicate()]).to_local()


def as_computed(tensor: Tensor) -> Tensor:
    """In autocast's type, so that no more travels between ranks."""
    device = tensor.device.type
    return (
        tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
    )


def split_rows(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """The last rank gets fewer rows if they do not divide."""
    if math.ceil(len(weight) / mesh.size()) * (mesh.size() - 1) >= len(weight):
        raise ConfigError(
            f"parallel.tensor={mesh.size()} leaves a rank none of the {len(weight)} tokens. "
            "Lower it, or raise model.vocab_size to a multiple of it."
        )
    rows = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
    return nn.Parameter(rows, weight.requires_grad)


def _first_id(weight: DTensor) -> int:
    mesh = weight.device_mesh
    return math.ceil(len(weight) / mesh.size()) * mesh.get_local_rank()


def _own(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`ids` brought into a table of `count` rows, and which of them were in it."""
    inside = ids.clamp(0, count - 1)
    return inside, inside == ids


class SplitEmbedding(nn.Module):
    """Its gradient is split as its weight is, so an output layer can stay tied to it."""

    def __init__(self, weight: Tensor, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: Any = split_rows(weight, mesh)

    def forward(self, ids: Tensor) -> Tensor:
        table, mesh = self.weight.to_local(), self.weight.device_mesh
        rows, held = _own(ids - _first_id(self.weight), len(table))
        part = functional.embedding(rows, table).masked_fill(~held[..., None], 0)
        return summed(as_computed(part), mesh).to(self.weight.dtype)


def split_cross_entropy(
    hidden: Tensor, weight: Any, targets: Tensor, loss_mask: Tensor, scored: Tensor
) -> Tensor:
    """`summed_cross_entropy` for a `weight` from `split_rows`. No logits travel between ranks."""

    def loss(rows: Tensor, whole: Any, wanted: Tensor, *rest: Any) -> Any:
        group = whole.device_mesh.get_group()
        own = wanted - _first_id(whole)
        return _SplitCrossEntropy.apply(rows, whole.to_local(), own, *rest, group)

    return chunked_loss(loss, hidden, weight, targets, loss_mask, scored=scored)


class _SplitCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, so each chunk's logits are computed only once."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        table: Tensor,
        targets: Tensor,
        mask: Tensor,
        chunk_rows: int,
        with_gradients: bool,
        group: Any,
    ) -> Tensor:
        exact, matrix = torch.promote_types(rows.dtype, torch.float32), table.to(rows.dtype)
        total = rows.new_zeros((), dtype=exact)
        if with_gradients:
            rows_grad, table_grad = torch.empty_like(rows), torch.zeros_like(table)
        for start in range(0, len(rows), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            wanted, held = _own(targets[chunk, None], len(table))
            scores, weights = (rows[chunk] @ matrix.T).to(exact), mask[chunk, None]
            highest = scores.amax(1, keepdim=True)
            distributed.all_reduce(highest, distributed.ReduceOp.MAX, group)
            at_target = scores.sub_(highest).gather(1, wanted).masked_fill(~held, 0)
            sums = torch.stack([at_target, scores.exp_().sum(1, keepdim=True)])
            distributed.all_reduce(sums, group=group)
            total += ((sums[1].log() - sums[0]) * weights).sum()
            if with_gradients:
                scores.div_(sums[1]).scatter_add_(1, wanted, -held.to(exact))
                logits_grad = scores.mul_(weights).to(rows.dtype)
                rows_grad[chunk] = logits_grad @ matrix
                add_product(table_grad, logits_grad.T, rows[chunk])
        if with_gradients:
            distributed.all_reduce(rows_grad, group=group)
            ctx.save_for_backward(rows_grad, table_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.mul_(scale) for gradient in ctx.saved_tensors), *[None] * 5
