"""Next-token rows whose pieces are segments, or that need padding."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.jit import kernel
from tokenmill.core.nested import NestedMap
from tokenmill.objectives.base import Text


def segmented(text: Text, num_rows: int, width: int, pad_id: int, *, across: bool) -> NestedMap:
    """A row's first `width` tokens are inputs. With `across`, a piece predicts the next's start.

    Segments count from 1. Padding is segment 0, and has its own positions.
    """
    ids = np.empty((4, num_rows, width), np.int64)
    loss_mask = np.empty((num_rows, width), np.float32)
    cu_seqlens = np.full((num_rows, width + 1), width, np.int32)
    mask = np.empty(0, np.uint8) if text.loss_mask is None else text.loss_mask
    assert len(text.row_offsets) <= num_rows + 1
    assert text.lengths.sum() == len(text.tokens)
    _fill(
        text.tokens,
        mask,
        text.lengths,
        text.row_offsets,
        pad_id,
        across,
        ids,
        loss_mask,
        cu_seqlens,
    )
    return NestedMap(
        input_ids=ids[0],
        targets=ids[1],
        loss_mask=loss_mask,
        position_ids=ids[2],
        segment_ids=ids[3],
        cu_seqlens=cu_seqlens,
    )


@kernel
def _fill(
    tokens: Tokens,
    mask: Bytes,
    lengths: Ints,
    row_offsets: Ints,
    pad_id: int,
    across: bool,
    ids: Ints,
    loss_mask: NDArray[Any],
    cu_seqlens: NDArray[Any],
) -> None:
    rows, width = loss_mask.shape
    start = 0
    for row in range(rows):
        own = (
            lengths[row_offsets[row] : row_offsets[row + 1]]
            if row + 1 < len(row_offsets)
            else lengths[:0]
        )
        size = own.sum()
        inputs, targets, loss = ids[0, row], ids[1, row], loss_mask[row]
        text, following = tokens[start : start + size], tokens[start + 1 : start + size]
        filled, predicted = min(size, width), min(len(following), width)
        for i in range(filled):
            inputs[i] = text[i]
        for i in range(predicted):
            targets[i] = following[i]
        loss[:predicted] = 1
        if len(mask):
            for i in range(predicted):
                loss[i] = mask[start + 1 + i]
        inputs[filled:] = pad_id
        targets[predicted:] = pad_id
        loss[predicted:] = 0
        cu_seqlens[row, 0] = at = segment = 0
        for length in own:
            if length == 0 or at >= width:
                continue
            segment += 1
            positions = ids[2, row, at : at + length]
            for i in range(len(positions)):
                positions[i] = i
            ids[3, row, at : at + length] = segment
            at += length
            cu_seqlens[row, segment] = min(at, width)
            if not across and at <= width:
                loss[at - 1] = 0
        for i in range(filled, width):
            ids[2, row, i], ids[3, row, i] = i - filled, 0
        start += int(size)
