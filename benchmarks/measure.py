"""Fair timing on a noisy machine."""

import statistics
from collections.abc import Callable


def alternate(contenders: dict[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
    """The median of each contender's figure, over rounds in which they take turns."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}
