"""Orders that a user supplies: a list of indices, or any sampler or batch sampler."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import derive_key, digest
from tokenmill.tables.loading.passes import (
    FORMAT,
    Dealing,
    EpochPosition,
    EpochStretch,
    Passes,
    PlannedStep,
    Saved,
)
from tokenmill.tables.loading.samplers import Sampler


class Listed(Sampler):
    """Given indices. They are the same in every process, so ranks can share them."""

    _kind = "listed"

    def __init__(self, dataset: Any, indices: Iterable[int]) -> None:
        super().__init__(dataset)
        self._indices = _checked(indices, self._length)
        self._digest = digest(self._indices)

    def _fingerprint(self) -> str:
        return self._digest

    def _rows(self, epoch: int) -> Ints:
        return self._indices

    def _totals(self) -> list[int]:
        return [len(self._indices)]


class Seeded(Listed):
    """Another library's sampler, run whole for each epoch under seeded generators.

    So its order is a function of the epoch, which ranks can share and a state can go back to.
    """

    _kind = "seeded"

    def __init__(self, dataset: Any, sampler: Iterable[int], seed: int, title: str) -> None:
        if (ranks := _replicas(sampler)) > 1:
            raise ConfigError(
                f"{title} gives the share of one of {ranks} ranks, and the loader shares the rows "
                "out itself. Give a sampler of the whole data set."
            )
        self._sampler, self._key, self._title = sampler, seed, title
        super().__init__(dataset, self._draw(0))
        self.shuffle = not np.array_equal(self._rows(1), self._indices)
        if not np.array_equal(self._draw(0), self._indices):
            raise ConfigError(
                f"{title} does not repeat its order, so it could not be resumed or shared among "
                "ranks. Give it a set_epoch method that seeds it, or give a list of indices."
            )

    def _rows(self, epoch: int) -> Ints:
        rows = _checked(self._draw(epoch), self._length) if epoch else self._indices
        if len(rows) != len(self._indices):
            raise ConfigError(
                f"{self._title} gave {len(self._indices)} indices in one pass and {len(rows)} in "
                "another. Give a sampler whose passes are equally long, or a list of indices."
            )
        return rows

    def _draw(self, epoch: int) -> list[int]:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        with _seeded(derive_key(self._key, epoch), getattr(self._sampler, "generator", None)):
            return list(self._sampler)


@contextmanager
def _seeded(key: int, own: Any) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators and a sampler's `own`, then put them back."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(key)
        np.random.seed(key % 2**32)
        if torch := sys.modules.get("torch"):
            generator = torch.default_generator
            if isinstance(own, torch.Generator):
                generator, key = own, derive_key(key, own.initial_seed())
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(key)
        yield


def _replicas(sampler: Any) -> int:
    """Among how many ranks a sampler shares the data itself, by torch's or Paddle's name."""
    return getattr(sampler, "num_replicas", getattr(sampler, "nranks", 1))


class Foreign(Passes):
    """Another library's sampler, read lazily. It resumes by running again and skipping."""

    _kind = "custom"

    def __init__(self, length: int, sampler: Iterable[Any], batched: bool) -> None:
        super().__init__(length)
        self._sampler, self._batched = sampler, batched
        self._inner = getattr(sampler, "sampler", sampler)  # What torch's BatchSampler wraps.
        self._told: int | None = 0  # The sampler's epoch as we left it; None if ours must win.

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._told = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._told = None

    @property
    def _replicas(self) -> int:
        return _replicas(self._inner)

    def _check(self, saved: Saved) -> None:
        if len(saved.stretches) > 1:
            raise FORMAT.damaged("a custom sampler has one stretch")
        if saved.stretches and (ranks := saved.stretches[0].step_samples) != self._replicas:
            raise DataError(
                f"The state is of a custom sampler on {ranks} ranks, and this one is on "
                f"{self._replicas}. Resume on {ranks}: only tokenmill's samplers can change that."
            )

    def _count(self, dealing: Dealing) -> int:
        if not isinstance(self._sampler, Sized):
            raise TypeError("The loader has no len(), because its sampler has none.")
        if self._batched:
            return len(self._sampler)
        full, extra = divmod(len(self._sampler), dealing.batch_size)
        return full + bool(extra and not dealing.drop_last)

    def _steps(self, position: EpochPosition, dealing: Dealing) -> Iterator[PlannedStep]:
        ranks = self._replicas
        if dealing.share.world_size not in (1, ranks):
            raise ConfigError(
                f"{dealing.share.world_size} ranks would each read all of this "
                f"{type(self._sampler).__name__}. Use one of tokenmill's samplers or a list of "
                "indices, or pass world_size=1 if the sampler already gives one rank's share."
            )
        self._tell_epoch(position.epoch)
        if not position.stretches:
            position.stretches.append(EpochStretch(step_samples=ranks, drop_last=False))
        # Each rank of a distributed sampler has its own indices, and any rank's state must serve.
        return self._read(dealing, position.samples, position.checksum, verify=ranks == 1)

    def _tell_epoch(self, epoch: int) -> None:
        target = self._sampler if hasattr(self._sampler, "set_epoch") else self._inner
        if not hasattr(target, "set_epoch"):
            return
        # An epoch that the user set on the sampler itself stands.
        if self._told in (None, getattr(target, "epoch", self._told)):
            target.set_epoch(epoch)
            self._told = epoch

    def _read(
        self, dealing: Dealing, skip: int, expected: int, verify: bool
    ) -> Iterator[PlannedStep]:
        source = iter(self._sampler)
        samples = checksum = 0

        def count(batch: Iterable[int]) -> PlannedStep:
            nonlocal samples, checksum
            indices = _checked(batch, self._length)
            samples += len(indices)
            if verify:  # A sum, so that it does not depend on where batches end.
                positions = range(samples - len(indices), samples)
                checksum += sum(map(derive_key, positions, indices.tolist()))
                checksum %= 2**63
            return PlannedStep(indices, samples, checksum)

        if self._batched:
            while samples < skip and (seen := next(source, None)) is not None:
                count(seen)
        else:
            count(islice(source, skip))
        if (samples, checksum) != (skip, expected):
            raise DataError(
                f"The sampler does not repeat the {skip} indices it gave before the state was "
                "saved. Seed it by the epoch, or use one of tokenmill's samplers."
            )
        if self._batched:
            yield from map(count, source)
            return
        fewest = dealing.batch_size if dealing.drop_last else 1
        while len(batch := list(islice(source, dealing.batch_size))) >= fewest:
            yield count(batch)


def _checked(given: Iterable[int], length: int) -> Ints:
    if not isinstance(given, Iterable):
        raise ConfigError(f"batch_sampler gave {given!r}, not a list. Pass it as sampler.")
    values = list(given)
    if not values:
        return np.empty(0, np.int64)
    if isinstance(values[0], list | tuple):
        raise ConfigError("sampler gave a list, not an index. Pass it as batch_sampler.")
    indices = np.asarray(values)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ConfigError(f"The sampler gave {values[:5]!r}. Give whole numbers as indices.")
    if len(outside := indices[(indices < 0) | (indices >= length)]):
        raise DataError(
            f"The sampler gave index {outside[0]}, and the data set has {length} rows. "
            "Make the sampler for this data set."
        )
    return indices.astype(np.int64)
