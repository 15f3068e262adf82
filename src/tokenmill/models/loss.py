"""Cross-entropy over a large vocabulary, without ever holding all the logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# Logits held at once. An accelerator needs larger chunks to stay busy.
_CPU_CHUNK_LOGITS = 1 << 24
_DEVICE_CHUNK_LOGITS = 1 << 28
_LEAST_PROBABILITY = 1e-30  # Near underflow, the logarithm of a probability is no longer exact.
_ALIGNMENT = 128  # Tensor cores lose most of their speed on a vocabulary such as 50,257.


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_mask: Tensor,
    chunk_rows: int | None = None,
    *,
    scored: Tensor | None = None,
    compiled: bool = False,
) -> Tensor:
    """The sum of `loss_mask * cross_entropy(hidden @ weight.T, targets)`, in float32 or better.

    `hidden` is [..., width] and `weight` [vocabulary, width]. Positions whose mask is 0 cost
    nothing, and their targets may be anything. `scored` is `scored_positions(loss_mask)`, from a
    caller who has the mask on the host: it spares a wait. `compiled` fuses the softmax with the
    loss and its gradient.
    """

    def loss(*arguments: Any) -> Tensor:
        return _ChunkedCrossEntropy.apply(*arguments, compiled)

    return chunked_loss(loss, hidden, weight, targets, loss_mask, chunk_rows, scored)


def summed_loss_of_logits(
    logits: Tensor, targets: Tensor, loss_mask: Tensor, scored: Tensor
) -> Tensor:
    """`summed_cross_entropy`, for a model whose logits are more than a product."""
    rows = logits.flatten(0, 1)[scored].float()
    losses = functional.cross_entropy(rows, targets.flatten()[scored], reduction="none")
    return (losses * loss_mask.flatten()[scored]).sum()


def scored_positions(loss_mask: Tensor) -> Tensor:
    """Where the flattened mask is not 0."""
    return loss_mask.flatten().nonzero().squeeze(1)


def chunked_loss(
    loss: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_mask: Tensor,
    chunk_rows: int | None = None,
    scored: Tensor | None = None,
) -> Tensor:
    """Call `loss` with the positions that count, as flat rows in the type to compute in."""
    scored = scored_positions(loss_mask) if scored is None else scored
    if chunk_rows is None:  # Equal chunks: a short last one would cost a whole pass over `weight`.
        budget = _CPU_CHUNK_LOGITS if hidden.is_cpu else _DEVICE_CHUNK_LOGITS
        chunks = max(1, round(len(scored) * len(weight) / budget))
        chunk_rows = max(1, math.ceil(len(scored) / chunks))
        chunk_rows += 0 if hidden.is_cpu else -chunk_rows % _ALIGNMENT
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    rows, targets, mask = hidden.flatten(0, -2).to(dtype), targets.flatten(), loss_mask.flatten()
    if len(scored) < len(rows):
        rows, targets, mask = (x.index_select(0, scored) for x in (rows, targets, mask))
    with torch.autocast(device, enabled=False):
        return loss(rows, weight, targets, mask, chunk_rows, torch.is_grad_enabled())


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
        compiled: bool,
    ) -> Tensor:
        size, matrix = len(weight), weight.to(rows.dtype)
        if (
            rows.is_cpu
        ):  # A product is far faster if its rows are an odd number of cache lines apart.
            width = 16 * (math.ceil(size / 16) | 1)
        else:
            width = size + -size % _ALIGNMENT
            matrix = functional.pad(matrix, (0, 0, 0, width - size)) if width > size else matrix
        buffer = _large_empty(rows, min(chunk_rows, len(rows)), width)
        losses = rows.new_empty(len(rows), dtype=torch.promote_types(rows.dtype, torch.float32))
        if with_gradients:
            rows_grad = torch.empty_like(rows)
            is_trained = ctx.needs_input_grad[1]
            weight_grad = _large_empty(weight, len(matrix) * is_trained, matrix.shape[1]).zero_()
            weighted_rows = rows * mask[:, None].to(rows.dtype)
        score = _compiled_score() if compiled else _score_in_place if rows.is_cpu else _score
        for start in range(0, len(rows), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            logits = buffer[: len(targets[chunk])]
            torch.mm(rows[chunk], matrix.T, out=logits[:, : len(matrix)])
            logits[:, size:].fill_(-torch.inf)
            # Detached, since torch.compile would specialize on the tensors that these are views of.
            wanted = targets[chunk, None].clone()
            losses[chunk], gradient = score(logits.detach(), wanted, with_gradients)
            if with_gradients:
                gradient = gradient[:, : len(matrix)]
                torch.mm(gradient, matrix, out=rows_grad[chunk])
                if is_trained:
                    add_product(weight_grad, gradient.T, weighted_rows[chunk])
            del gradient  # Or two would exist while the next is computed.
        if score is _score_in_place:
            for rare in (losses > -math.log(_LEAST_PROBABILITY)).nonzero()[:, 0].split(chunk_rows):
                logits = (rows[rare] @ matrix.T).to(losses.dtype)
                losses[rare] = functional.cross_entropy(logits, targets[rare], reduction="none")
        if with_gradients:
            ctx.save_for_backward(rows_grad * mask[:, None], weight_grad[:size])
        return (losses * mask).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        rows_grad, weight_grad = ctx.saved_tensors
        # In place, to spare a copy of the largest tensor. Autograd refuses a second backward pass.
        return rows_grad * scale, weight_grad.mul_(scale) if len(weight_grad) else None, *[None] * 5


def _score(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of the logits: their softmax, less one at the target."""
    log_probabilities = logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
    at_targets = log_probabilities.gather(1, targets)
    if with_gradient:
        logits = log_probabilities.exp_().to(logits.dtype)
        logits.scatter_(1, targets, at_targets.expm1().to(logits.dtype))
    return -at_targets[:, 0], logits


@cache
def _compiled_score() -> Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]:
    return torch.compile(_score)


def _score_in_place(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """`_score` in one pass and no new memory, which a CPU needs. A very high loss is inexact."""
    probabilities = logits.to(torch.promote_types(logits.dtype, torch.float32))
    torch.softmax(probabilities, 1, out=probabilities)
    at_targets = probabilities.gather(1, targets)
    if with_gradient:
        logits = probabilities.scatter_(1, targets, at_targets - 1).to(logits.dtype)
    return -at_targets[:, 0].log(), logits


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may be wider than its factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif (
        total.is_cuda
        and not torch.version.hip
        and torch.cuda.get_device_capability(total.device)[0] >= 8
    ):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # No other kernel sums into a wider type.
        total += left @ right


def _large_empty(like: Tensor, rows: int, columns: int) -> Tensor:
    """NumPy asks the kernel for huge pages. Torch does not, and takes a fault for every 4 kB."""
    if not like.is_cpu or rows == 0:
        return like.new_empty(rows, columns)
    raw = torch.from_numpy(np.empty(rows * columns * like.element_size() + 64, np.uint8))
    start = -raw.data_ptr() % 64  # Aligned, since a BLAS may round by the address otherwise.
    return raw[start : start - 64 or None].view(like.dtype).view(rows, columns).detach()
