"""A loader as torch's `IterableDataset`, without importing torch for those who do not use it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from tokenmill.core.errors import ConfigError, import_extra
from tokenmill.core.nested import NestedMap


def declare_iterable(kind: type) -> None:
    """Make `kind` count as an `IterableDataset`, if the program has imported torch."""
    base = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
    if base is not None:
        base.register(kind)


def worker_batches(
    first_step: int, build: Callable[[int], NestedMap | None]
) -> Iterator[NestedMap] | None:
    """In a worker of torch's `DataLoader`, its share of the steps; None in any other process.

    Torch asks its workers in turn, so worker w of n takes every n-th step from the w-th.
    """
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker is None:
        return None
    steps = count(first_step + worker.id, worker.num_workers)
    return iter(lambda: build(next(steps)), None)


class CountingLoader:
    """Torch's `DataLoader` over a loader, whose step follows the batches that have arrived.

    Workers advance only their own copies, and run ahead of the training loop.
    """

    def __init__(self, loader: Any, received: Callable[[], None], options: dict[str, Any]) -> None:
        # The last two would let workers repeat steps, or deliver them out of order.
        fixed = {"batch_size": None, "persistent_workers": False, "in_order": True}
        for name, value in fixed.items():
            if options.pop(name, value) != value:
                raise ConfigError(
                    f"to_torch needs {name}={value} to give whole steps in order. Leave {name} out."
                )
        data = import_extra("torch.utils.data", "train")
        self.dataset, self._received = loader, received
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
            self._received()
            step += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return dict(self.dataset.state_dict())

    def load_state_dict(self, state: dict[str, Any], allow_change: bool = False) -> None:
        self.dataset.load_state_dict(state, allow_change=allow_change)
