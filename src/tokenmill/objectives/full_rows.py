"""The kernels that write a causal batch whose rows are each one range of tokens."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.native_compiler import (
    fence,
    inlined,
    prefetch,
    routine,
    stream_line,
    write_line,
)

_LINE_BYTES = 64
_AHEAD = 128  # Ids between a line's prefetch and its writing.


@routine
def fill(
    tokens: Tokens, starts: Ints, num_rows: int, length: int, pad_id: int, memory: Ints
) -> int:
    """Write inputs, targets, positions and a float32 loss mask, in turn, into `memory`.

    Returns where they begin, which is at a cache line, or -1 if a row is not within `tokens`.
    Rows after the last of `starts` are padding. In the others, every token has loss.
    """
    for start in starts:
        if start < 0 or start >= len(tokens) - length:
            return -1
        prefetch(tokens, start)  # Rows lie far apart, where the processor cannot foresee them.
        prefetch(tokens, start + length)
    size = num_rows * length
    first = -int(np.int64(memory.ctypes.data)) % _LINE_BYTES // 8
    weights = memory[first + 3 * size :].view(np.float32)
    for row in range(num_rows):
        if 0 < row < len(starts) and length % 16 == 0:
            _fill_by_lines(tokens, starts, row, length, size, memory[first:], weights)
            continue
        if row + 1 < len(starts):
            for i in range(0, length + 1, _LINE_BYTES // tokens.itemsize):
                prefetch(tokens, starts[row + 1] + i)
        at = first + row * length
        inputs, targets = memory[at:], memory[at + size :]
        positions, loss = memory[at + 2 * size :], weights[row * length :]
        for i in range(length):
            positions[i] = i
        for i in range(length):
            loss[i] = row < len(starts)
        if row < len(starts):
            own = tokens[starts[row] :]
            for i in range(length):
                inputs[i] = own[i]
            for i in range(length):
                targets[i] = own[i + 1]
        else:
            for i in range(length):
                inputs[i] = targets[i] = pad_id
    fence()
    return first


@inlined
def _fill_by_lines(
    tokens: Tokens,
    starts: Ints,
    row: int,
    length: int,
    size: int,
    ids: Ints,
    weights: NDArray[np.float32],
) -> None:
    """A row of whole cache lines. Positions and weights are the first row's.

    A batch is about as large as a core's cache. So those two go past it, beside the ids.
    """
    start, following, at = starts[row], starts[min(row + 1, len(starts) - 1)], row * length
    for line in range(0, length, 16):
        prefetch(tokens, following + line)
        stream_line(weights, at + line, weights, line)
        for i in (line, line + 8):
            prefetch(ids, at + i + _AHEAD)
            prefetch(ids, size + at + i + _AHEAD)
            write_line(ids, at + i, tokens, start + i)
            write_line(ids, size + at + i, tokens, start + i + 1)
            stream_line(ids, 2 * size + at + i, ids, 2 * size + i)


@routine
def copy_loss(has_loss: Bytes, starts: Ints, loss_mask: NDArray[np.float32]) -> int:
    """Give the rows that `fill` accepted the loss of their targets."""
    for row in range(len(starts)):
        own = has_loss[starts[row] + 1 :]
        for i in range(loss_mask.shape[1]):
            loss_mask[row, i] = own[i]
    return 0
