"""Cross-entropy over a large vocabulary, without ever holding all the logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# Logits held at once. A GPU needs larger chunks to stay busy.
_CPU_CHUNK_LOGITS = 1 << 24
_GPU_CHUNK_LOGITS = 1 << 27
_LEAST_CHANCE = 1e-30  # Near underflow, the logarithm of a probability is no longer exact.


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_mask: Tensor,
    chunk_rows: int | None = None,
) -> Tensor:
    """The sum of `loss_mask * cross_entropy(hidden @ weight.T, targets)`, in float32 or better.

    `hidden` is [..., width] and `weight` [vocabulary, width]. Positions whose mask is 0 cost
    nothing, and their targets may be anything.
    """
    return chunked_loss(_ChunkedCrossEntropy.apply, hidden, weight, targets, loss_mask, chunk_rows)


def chunked_loss(
    loss: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_mask: Tensor,
    chunk_rows: int | None = None,
) -> Tensor:
    """Call `loss` with the positions that count, as flat rows in the type to compute in."""
    kept = loss_mask.flatten().nonzero().squeeze(1)
    if chunk_rows is None:  # Equal chunks: a short last one would cost a whole pass over `weight`.
        budget = _CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS
        chunks = max(1, round(len(kept) * len(weight) / budget))
        chunk_rows = max(1, math.ceil(len(kept) / chunks))
    rows = hidden.flatten(0, -2).index_select(0, kept)
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return loss(
            rows.to(dtype),
            weight,
            targets.flatten()[kept],
            loss_mask.flatten()[kept],
            chunk_rows,
            torch.is_grad_enabled(),
        )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, so each chunk's logits are computed only once."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        targets: Tensor,
        mask: Tensor,
        chunk_rows: int,
        with_gradients: bool,
    ) -> Tensor:
        exact = torch.promote_types(rows.dtype, torch.float32)
        matrix = weight.to(rows.dtype)
        chances = rows.new_empty(len(rows), 1, dtype=exact)
        # A product fills rows far faster if they are an odd number of whole cache lines apart.
        size = len(weight)
        buffer = _large_empty(rows, min(chunk_rows, len(rows)), 16 * (math.ceil(size / 16) | 1))
        if with_gradients:
            rows_grad, weight_grad = torch.empty_like(rows), _large_empty(weight, *weight.shape)
            weight_grad.zero_()
            weighted_rows = rows * mask[:, None].to(rows.dtype)
        for start in range(0, len(rows), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            wanted = targets[chunk, None]
            scores = buffer[: len(wanted)]
            torch.mm(rows[chunk], matrix.T, out=scores[:, :size])
            scores[:, size:] = -torch.inf
            scores = scores.to(exact)
            torch.softmax(scores, 1, out=scores)
            chances[chunk] = scores.gather(1, wanted)
            if with_gradients:
                # The gradient of the logits is their softmax, less one at the target.
                slopes = scores.scatter_(1, wanted, chances[chunk] - 1).to(rows.dtype)[:, :size]
                torch.mm(slopes, matrix, out=rows_grad[chunk])
                if weight.dtype == rows.dtype:
                    weight_grad.addmm_(slopes.T, weighted_rows[chunk])
                else:
                    weight_grad += slopes.T @ weighted_rows[chunk]
        if with_gradients:
            ctx.save_for_backward(rows_grad * mask[:, None], weight_grad)
        losses = -chances[:, 0].log()
        for rare in (chances[:, 0] < _LEAST_CHANCE).nonzero()[:, 0].split(chunk_rows):
            logits = (rows[rare] @ matrix.T).to(exact)
            losses[rare] = functional.cross_entropy(logits, targets[rare], reduction="none")
        return (losses * mask).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        rows_grad, weight_grad = ctx.saved_tensors
        # In place, to spare a copy of the largest tensor. Autograd refuses a second backward pass.
        return rows_grad * scale, weight_grad.mul_(scale), None, None, None, None


def _large_empty(like: Tensor, rows: int, columns: int) -> Tensor:
    """NumPy asks the kernel for huge pages. Torch does not, and takes a fault for every 4 kB."""
    if not like.is_cpu or rows == 0:
        return like.new_empty(rows, columns)
    raw = torch.from_numpy(np.empty(rows * columns * like.element_size() + 64, np.uint8))
    start = -raw.data_ptr() % 64  # Aligned, since a BLAS may round by the address otherwise.
    return raw[start : start - 64 or None].view(like.dtype).view(rows, columns).detach()
