"""The table of parameters and the loss curve, as plain text."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_COLUMNS, _ROWS = 64, 10


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    trained: bool


def parameter_table(weights: Sequence[Weight]) -> str:
    """Like weights of numbered layers share a line."""
    kinds = Counter((re.sub(r"\.\d+\.", ".*.", w.name), w.shape, w.trained) for w in weights)
    rows = [("weight", "shape", "tensors", "parameters", "")]
    for (name, shape, trained), count in kinds.items():
        sizes, total = " x ".join(map(str, shape)), f"{count * math.prod(shape):,}"
        rows.append((name, sizes, str(count), total, "" if trained else "frozen"))
    sums = {"total": weights}
    if not all(weight.trained for weight in weights):
        sums["trained"] = [weight for weight in weights if weight.trained]
    for name, some in sums.items():
        rows.append((name, "", str(len(some)), f"{sum(math.prod(w.shape) for w in some):,}", ""))
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]}" for r in rows)
    return "\n".join(line.rstrip() for line in lines)


def loss_curve(train: Sequence[tuple[int, float]], valid: Sequence[tuple[int, float]]) -> str:
    """A chart of (step, loss) pairs; empty if there are too few. A column shows its mean."""
    if len(train) < 2:
        return ""
    first, last = train[0][0], train[-1][0]
    width = min(_COLUMNS, last - first + 1)
    marks: dict[tuple[str, int], list[float]] = {}
    for mark, points in (("*", train), ("o", valid)):
        for step, loss in points:
            if first <= step <= last:
                column = (step - first) * width // (last - first + 1)
                marks.setdefault((mark, column), []).append(loss)
    means = {key: sum(losses) / len(losses) for key, losses in marks.items()}
    low, high = min(means.values()), max(means.values())
    grid = [[" "] * width for _ in range(_ROWS)]
    for (mark, column), mean in means.items():
        grid[round((high - mean) / ((high - low) or 1) * (_ROWS - 1))][column] = mark
    lines = ["loss (* training" + (", o validation)" if valid else ")")]
    for index, row in enumerate(grid):
        label = high - (high - low) * index / (_ROWS - 1)
        lines.append(f"{label:9.4g} |{''.join(row)}".rstrip())
    lines.append(f"{'step':>9}  {first} {last:>{max(width - len(str(first)) - 1, 1)}}")
    return "\n".join(lines)
