"""Passes over any loader, which can be taken up again in the middle."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.errors import ConfigError, DataError

_log = logging.getLogger(__name__)


class Fetched(NamedTuple):
    batch: Any
    rows: list[int] | None
    filler: bool  # It only keeps this rank in step with the others, and must add no loss.


def check_loader(loader: Any, title: str) -> None:
    table = hasattr(loader, "add_field")
    if table or isinstance(loader, Iterator | Mapping | str) or not hasattr(loader, "__iter__"):
        raise ConfigError(
            f"A {type(loader).__name__} was given as {title}. Give batches that can be read "
            "more than once: a tm.DataLoader, a framework's loader, or a list."
        )


def shares_itself_out(loader: Any) -> bool:
    """Whether another library's loader has a sampler such as torch's `DistributedSampler`."""
    samplers = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
    return any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers)


def require_shared_out(loader: Any) -> None:
    """On several ranks, each must get batches of its own, and equally many."""
    if hasattr(loader, "even_out_for_training"):
        loader.even_out_for_training()
    elif not shares_itself_out(loader):
        raise ConfigError(
            "Every rank would train on all of train_dataloader. Give a tm.DataLoader, or a loader "
            "with a DistributedSampler."
        )


def batch_rows(loader: Any) -> list[int] | None:
    rows = loader.get_batch_indices() if hasattr(loader, "get_batch_indices") else None
    return None if rows is None else list(rows)


@contextmanager
def reporting_rows(place: str, rows: list[int] | None) -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.error("Failed at %s%s.", place, "" if rows is None else f", which holds rows {rows}")
        raise


class Epoch:
    """One pass. It reads a batch ahead, so that its end is known without a length.

    A loader without `state_dict` is resumed by reading it again up to the place. It gives the same
    batches because `seed(index)` precedes each read.
    """

    def __init__(
        self, loader: Any, number: int, seed: Callable[[int], None], saved: Mapping[str, Any] | None
    ) -> None:
        self._loader, self._seed = loader, seed
        self._resumable = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.taken = saved["taken"] if saved else 0
        if saved and self._resumable != (saved["loader"] is not None):
            raise DataError("The checkpoint is of another kind of loader. Build it as it was.")
        owners = loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
        if set_epoch := next(filter(None, (getattr(o, "set_epoch", None) for o in owners)), None):
            set_epoch(number)
        self._length = None if self._resumable else length(loader)
        if saved and self._resumable:
            loader.load_state_dict(saved["loader"])
        elif saved and saved["length"] != self._length:
            raise DataError(
                f"The checkpoint is of a loader with {saved['length']} batches, and this one has "
                f"{self._length}. Build it as it was: only a tm.DataLoader can change batch size."
            )
        seed(0)
        if not self._resumable and hasattr(getattr(loader, "generator", None), "manual_seed"):
            loader.generator.manual_seed(np.random.randint(2**31))
        self._batches = iter(loader)
        for index in range(0 if self._resumable else self.taken):
            self._read(index)
        self._state = saved["loader"] if saved else None
        self._next = self._read(self.taken)
        if self._next is None:
            raise DataError(
                f"The training loader has no batch {self.taken + 1} in epoch {number + 1}. "
                "Check its data set and drop_last."
            )

    @property
    def ended(self) -> bool:
        return self._next is None

    def take(self, count: int) -> list[Fetched]:
        """`count` batches, or what is left of the pass."""
        group: list[Fetched] = []
        while self._next is not None and len(group) < count:
            group.append(self._next)
            self.taken += 1
            if self._resumable and len(group) == count:
                self._state = self._loader.state_dict()
            self._next = self._read(self.taken)
        return group

    def state(self) -> dict[str, Any]:
        return {"taken": self.taken, "loader": self._state, "length": self._length}

    def _read(self, index: int) -> Fetched | None:
        if index:  # The first was seeded before `iter`: a Paddle thread may be shuffling by now.
            self._seed(index)
        try:
            batch = next(self._batches)
        except StopIteration:
            return None
        rows = batch_rows(self._loader)
        repeats = getattr(self._loader, "cur_batch_repeats", 0)
        return Fetched(batch, rows, filler=0 < repeats == len(rows or ()))


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError):  # Paddle's loader of a stream raises the second.
        return None
