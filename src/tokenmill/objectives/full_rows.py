"""The kernels that write a causal batch whose rows are each one range of tokens."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.native_compiler import prefetch, routine

_LINE_BYTES = 64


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
    size = num_rows * length
    first = -int(np.int64(memory.ctypes.data)) % _LINE_BYTES // 8
    weights = memory[first + 3 * size :].view(np.float32)
    for row in range(num_rows):
        if row + 1 < len(starts):  # Rows lie far apart, where the processor cannot foresee them.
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
    return first


@routine
def copy_loss(has_loss: Bytes, starts: Ints, loss_mask: NDArray[np.float32]) -> int:
    """Give the rows that `fill` accepted the loss of their targets."""
    for row in range(len(starts)):
        own = has_loss[starts[row] + 1 :]
        for i in range(loss_mask.shape[1]):
            loss_mask[row, i] = own[i]
    return 0
