"""A mixture of streams. A row must stay with its corpus, so each corpus gets rows of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.nested import NestedMap
from tokenmill.loader.loader import Loader
from tokenmill.loader.source import Piece


def rows_by_weight(weights: Sequence[float], batch_size: int) -> list[int]:
    """The nearest whole numbers of rows. The largest remainders are rounded up."""
    exact = [weight * batch_size / sum(weights) for weight in weights]
    rows = [int(share) for share in exact]
    for n in sorted(range(len(rows)), key=lambda n: rows[n] - exact[n])[: batch_size - sum(rows)]:
        rows[n] += 1
    if any(weight and not count for weight, count in zip(weights, rows, strict=True)):
        raise ConfigError(
            f"each corpus of data.train keeps its own rows, and data.batch_size={batch_size} gives "
            f"them {rows}. Raise the batch size or the smallest weight, or join the corpora with "
            "tokenmill merge."
        )
    return rows


class Stacked:
    """Each batch is the loaders' batches, one below the other."""

    def __init__(self, loaders: Sequence[Loader]) -> None:
        self._loaders = loaders

    @property
    def step(self) -> int:
        return self._loaders[0].step

    def __iter__(self) -> Stacked:
        return self

    def __next__(self) -> NestedMap:
        import torch  # Not before: a trace needs none.

        parts = [next(loader) for loader in self._loaders]
        return NestedMap({key: torch.cat([part[key] for part in parts]) for key in parts[0]})

    def trace(self, step: int) -> list[list[Piece]]:
        return [row for loader in self._loaders for row in loader.trace(step)]

    def state_dict(self) -> dict[str, Any]:
        """The first loader's with one more key, so that a lone loader can say what changed."""
        first, *others = (loader.state_dict() for loader in self._loaders)
        return {**first, "below": others}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        states = [state, *state.get("below", ())]
        if len(states) != len(self._loaders):
            raise ConfigError(
                f"data.train has {len(self._loaders)} corpora and had {len(states)}, but each row "
                "continues the last step's. Go back to those, or use a new run folder."
            )
        for loader, own in zip(self._loaders, states, strict=True):
            loader.load_state_dict(own, allow_change=allow_change)
