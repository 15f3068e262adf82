"""Steps from two loaders: GLM's pretraining batches, and a share of supervised ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.core.nested import NestedMap
from tokenmill.loader.loader import Loader
from tokenmill.loader.source import Piece


class Interleaved:
    """The pool's steps are evenly spaced, so any step is found without replaying the others."""

    def __init__(self, main: Loader, pool: Loader, share: float) -> None:
        self._main, self._pool, self._share = main, pool, share

    @property
    def step(self) -> int:
        return self._main.step + self._pool.step

    def _pool_steps(self, step: int) -> int:
        """How many of the steps after this one's, up to `step`, are the pool's."""
        return math.floor(step * self._share) - math.floor(self.step * self._share)

    def __iter__(self) -> Interleaved:
        return self

    def __next__(self) -> NestedMap:
        return next(self._pool if self._pool_steps(self.step + 1) else self._main)

    def trace(self, step: int) -> list[list[Piece]]:
        """For a step that is still to come."""
        pooled = self._pool_steps(step)
        if pooled > self._pool_steps(step - 1):
            return self._pool.trace(self._pool.step + pooled)
        return self._main.trace(step - self._pool.step - pooled)

    def state_dict(self) -> dict[str, Any]:
        """The main loader's with one more key, so that a run may gain or lose its pool."""
        return {**self._main.state_dict(), "pool": self._pool.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        self._main.load_state_dict(state, allow_change=allow_change)
        if "pool" in state:
            self._pool.load_state_dict(state["pool"], allow_change=allow_change)
