"""Cross-entropy over a large vocabulary, without ever holding all the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# Logits held at once. A GPU needs larger chunks to stay busy.
_CPU_CHUNK_LOGITS = 1 << 24
_GPU_CHUNK_LOGITS = 1 << 27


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
    if chunk_rows is None:
        budget = _CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS
        chunk_rows = max(1, budget // len(weight))
    kept = loss_mask.flatten().nonzero().squeeze(1)
    rows = hidden.flatten(0, -2).index_select(0, kept)
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _ChunkedCrossEntropy.apply(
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
        losses = rows.new_empty(len(rows), dtype=exact)
        # One buffer serves all chunks: fresh memory of this size costs a page fault per 4 kB.
        buffer = rows.new_empty(min(chunk_rows, len(rows)), len(weight))
        if with_gradients:
            rows_grad, weight_grad = torch.empty_like(rows), torch.zeros_like(weight)
            weighted_rows = rows * mask[:, None].to(rows.dtype)
        for start in range(0, len(rows), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            wanted = targets[chunk, None]
            scores = torch.mm(rows[chunk], matrix.T, out=buffer[: len(wanted)]).to(exact)
            torch.log_softmax(scores, 1, out=scores)
            picked = scores.gather(1, wanted)
            losses[chunk] = -picked[:, 0]
            if with_gradients:
                # The gradient of the logits is their softmax, less one at the target.
                slopes = scores.exp_().scatter_(1, wanted, picked.expm1()).to(rows.dtype)
                torch.mm(slopes, matrix, out=rows_grad[chunk])
                if weight.dtype == rows.dtype:
                    weight_grad.addmm_(slopes.T, weighted_rows[chunk])
                else:
                    weight_grad += slopes.T @ weighted_rows[chunk]
        if with_gradients:
            ctx.save_for_backward(rows_grad * mask[:, None], weight_grad)
        return (losses * mask).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        rows_grad, weight_grad = ctx.saved_tensors
        return rows_grad * scale, weight_grad * scale, None, None, None, None
