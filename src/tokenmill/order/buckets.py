"""Steps of rows of similar length, under a budget of tokens."""

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.order.windows import shuffled

WINDOW_BATCHES = 64  # Rows are sorted this many full batches at a time.


def bucket_steps(widths: Ints, max_tokens: int, max_rows: int, key: int) -> list[Ints]:
    """Each step's rows, with the steps shuffled. A row wider than the budget goes alone."""
    longest_first = np.argsort(-widths, kind="stable").astype(np.int64, copy=False)
    steps, start = [], 0
    while start < len(widths):
        fitting = max_tokens // max(int(widths[longest_first[start]]), 1)
        steps.append(longest_first[start : start + min(max(fitting, 1), max_rows)])
        start += len(steps[-1])
    return [steps[number] for number in shuffled(len(steps), key)]
