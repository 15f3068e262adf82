"""Which tokens may attend to which, and the kernel that computes it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, TypeAlias

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:  # Its import takes a second.
    from torch.nn.attention.flex_attention import BlockMask

Kernel = Literal["cudnn", "flash", "flex", "memory-efficient", "math"]
# None is the plain causal mask. A tensor is bool, or else a bias to add to the scores.
Mask: TypeAlias = "Tensor | BlockMask | None"

BLOCK = 128  # flex_attention skips squares of this many queries and keys.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FIRST_FAST_CUDNN = 91500  # torch prefers cuDNN's attention on Hopper from this version on.


def dense_mask(
    input_ids: Tensor, past: int, segments: Tensor | None, sep: Tensor | None, window: int | None
) -> Tensor | None:
    """[rows or 1, 1, length, past + length]: where a token may attend.

    None stands for the plain causal mask, where attention can do without a tensor.
    """
    length = input_ids.shape[1]
    if window is not None and past + length <= window:
        window = None
    if segments is None and sep is None and window is None and (past == 0 or length == 1):
        return None
    keys = torch.arange(-past, length, device=input_ids.device)
    distance = (keys[past:, None] - keys)[None, None]
    visible = distance >= 0
    if window is not None:
        visible = visible & (distance < window)
    if sep is not None:
        visible = visible | (keys < sep[:, None, None, None])
    if segments is not None:
        visible = visible & (segments[:, None, past:, None] == segments[:, None, None, :])
    return visible


def block_mask(
    input_ids: Tensor, past: int, segments: Tensor | None, sep: Tensor | None
) -> BlockMask:
    """`dense_mask` without a window, for flex_attention.

    torch's `create_block_mask` would evaluate every pair of tokens. This judges each pair of blocks
    by their lowest and highest values, and leaves the doubtful ones to the rule.
    """
    from torch.nn.attention.flex_attention import BlockMask

    (rows, length), device = input_ids.shape, input_ids.device
    last_key = torch.arange(past, past + length, device=device).expand(rows, length)
    if sep is not None:
        last_key = last_key.maximum(sep[:, None] + (past - 1))
    if segments is None:
        segments = input_ids.new_ones(rows, past + length)
    # Padding, which is segment 0, ends a row. As the highest it keeps its block's range narrow.
    beyond = torch.iinfo(torch.int32).max
    segments = segments.masked_fill(segments == 0, beyond - 1)
    last_key = _in_whole_blocks(last_key, -1)
    query_segments = _in_whole_blocks(segments[:, past:], beyond)
    key_segments = _in_whole_blocks(segments, beyond)

    def rule(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same_segment = query_segments[row, query] == key_segments[row, key]
        return same_segment & (key <= last_key[row, query])

    last_low, last_high = last_key.view(rows, 1, -1, 1, BLOCK).aminmax(dim=-1)
    query_low, query_high = query_segments.view(rows, 1, -1, 1, BLOCK).aminmax(dim=-1)
    key_low, key_high = key_segments.view(rows, 1, 1, -1, BLOCK).aminmax(dim=-1)
    first_key = torch.arange(0, past + length, BLOCK, device=device)
    some = (first_key <= last_high) & (query_low <= key_high) & (key_low <= query_high)
    full = (first_key + BLOCK - 1 <= last_low) & (query_low == key_high) & (key_low == query_high)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~full),
        *_listed(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=rule,
        seq_lengths=(length, past + length),
    )


def _in_whole_blocks(values: Tensor, filler: int) -> Tensor:
    return functional.pad(values.int(), (0, -values.shape[1] % BLOCK), value=filler).contiguous()


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are set, and their numbers, first."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int()


def choose_kernel(
    device: torch.device,
    dtype: torch.dtype,
    *,
    head_size: int,
    length: int | None,
    mask: Literal["causal", "segments", "bias"],
    dropout: float,
    flex: bool,
) -> Kernel | None:
    """The fastest kernel for rows of about `length` tokens, or of a length that changes each time.

    None leaves the choice to torch, on a device whose kernels it does not list.
    """
    if device.type == "cpu":
        return "math" if dropout or mask == "bias" else "flash"
    if device.type != "cuda":
        return None
    generation = torch.cuda.get_device_capability(device)[0]
    # flex_attention has no dropout, and a row of one block has nothing to skip.
    suits_flex = flex and mask == "segments" and not dropout and (length or 0) > BLOCK
    if suits_flex and generation >= 8 and 16 <= head_size <= 128 and _has_triton():
        return "flex"
    heads = torch.empty(1, 1, BLOCK, head_size, dtype=dtype, device=device, requires_grad=True)
    bias = None if mask == "causal" else heads.new_empty(1, 1, BLOCK, BLOCK)
    probe = cuda.SDPAParams(heads, heads, heads, bias, dropout, bias is None, False)
    # cuDNN plans anew for each shape, which takes longer than a step.
    suits_cudnn = mask == "causal" and length is not None and generation in (9, 10)
    is_recent = (torch.backends.cudnn.version() or 0) >= _FIRST_FAST_CUDNN
    if suits_cudnn and is_recent and cuda.can_use_cudnn_attention(probe):
        return "cudnn"
    if cuda.can_use_flash_attention(probe):
        return "flash"
    return "memory-efficient" if cuda.can_use_efficient_attention(probe) else "math"


def _has_triton() -> bool:
    """Triton builds each kernel's launcher with a C compiler."""
    compilers = os.environ.get("CC", "gcc"), "clang"
    return find_spec("triton") is not None and any(map(shutil.which, compilers))


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, dropout: float, kernel: Kernel | None
) -> Tensor:
    """The weighted values. All are [rows, heads, length, head size], with fewer heads of keys and
    values if the queries are grouped.
    """
    group = query.shape[1] // key.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        flex = _flex if torch.compiler.is_compiling() else _compiled_flex()
        return flex(query, key, value, mask)
    if group > 1 and not query.is_cpu and (mask is not None or kernel not in ("cudnn", "flash")):
        # The memory-efficient kernel takes no groups, so torch would fall to the math kernel.
        key, value = (
            x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value)
        )
    order = [SDPBackend.CUDNN_ATTENTION, *_BACKENDS] if kernel == "cudnn" else _BACKENDS
    with sdpa_kernel(order, set_priority=True) if kernel and query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout_p=dropout,
            is_causal=mask is None and query.shape[2] > 1,
            enable_gqa=key.shape[1] != query.shape[1],
        )


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(query, key, value, block_mask=mask, enable_gqa=True)


@cache
def _compiled_flex() -> Callable[[Tensor, Tensor, Tensor, BlockMask], Tensor]:
    """Uncompiled, flex_attention holds all scores. With `fullgraph` it fails rather than do so."""
    return torch.compile(_flex, fullgraph=True)
