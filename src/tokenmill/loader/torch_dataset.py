"""A loader as torch's `IterableDataset`, without importing torch for those who do not use it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Any

from tokenmill.core.errors import ConfigError, import_extra
from tokenmill.core.nested import NestedMap


class TorchIterable(ABC):
    """The base of `Loader`: what torch's `DataLoader` needs, from a step and a way to build one."""

    _step: int

    @abstractmethod
    def __next__(self) -> NestedMap: ...

    @abstractmethod
    def _batch_or_none(self, step: int) -> NestedMap | None: ...

    def __iter__(self) -> Iterator[NestedMap]:
        """Itself, or in a worker of torch's `DataLoader` that worker's share of the steps."""
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data and hasattr(data, "get_worker_info") else None
        if worker is None:
            return self
        # Torch asks its workers in turn, so worker w of n takes every n-th step from the w-th.
        steps = count(self._step + 1 + worker.id, worker.num_workers)
        return iter(lambda: self._batch_or_none(next(steps)), None)

    def to_torch(self, **options: Any) -> CountingLoader:
        """These batches through torch's `DataLoader(**options)`, counted as they arrive."""
        return CountingLoader(self, options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this first. It is our last chance to become an `IterableDataset`, since
        # torch may be imported after a loader is made.
        if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            base.register(type(self))
        return type(self)


class CountingLoader:
    """Torch's `DataLoader` over a loader, whose step follows the batches that have arrived.

    Workers advance only their own copies, and run ahead of the training loop.
    """

    def __init__(self, loader: Any, options: dict[str, Any]) -> None:
        # The last two would let workers repeat steps, or deliver them out of order.
        fixed = {"batch_size": None, "persistent_workers": False, "in_order": True}
        for name, value in fixed.items():
            if options.pop(name, value) != value:
                raise ConfigError(
                    f"to_torch needs {name}={value} to give whole steps in order. Leave {name} out."
                )
        data = import_extra("torch.utils.data", "train")
        self.dataset = loader
        self._batches = data.DataLoader(loader, batch_size=None, **options)

    def __iter__(self) -> Iterator[Any]:
        if not self._batches.num_workers:
            yield from self._batches
            return
        step = self.dataset.step
        for batch in self._batches:
            if self.dataset.step != step:
                raise ConfigError(
                    f"The loader moved from step {step} to {self.dataset.step} while its workers "
                    "were running. Start a new loop after load_state_dict or next."
                )
            self.dataset._step = step = step + 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return dict(self.dataset.state_dict())

    def load_state_dict(self, state: dict[str, Any], *, allow_change: bool = False) -> None:
        self.dataset.load_state_dict(state, allow_change=allow_change)
