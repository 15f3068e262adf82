"""Random, sequential, sorted and bucketed orders, which resume on any batch size and ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, TypeVar

import msgspec
import numpy as np

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.keys import derive_key, digest
from tokenmill.core.ranks import Share, find_share
from tokenmill.order.permutation import subkeys
from tokenmill.order.windows import shuffled
from tokenmill.tables.dataset import DataSet
from tokenmill.tables.loading.passes import (
    FORMAT,
    Dealing,
    EpochPosition,
    EpochStretch,
    Passes,
    PlannedStep,
    Saved,
    deliver,
)

AnySampler = TypeVar("AnySampler", bound="Sampler")


def length_of(dataset: Any) -> int:
    if hasattr(dataset, "iloc"):  # Its index is by label, not by position.
        raise ConfigError("dataset is of pandas. Give DataSet.from_pandas(df).")
    if hasattr(dataset, "iter_datasets") or (isinstance(dataset, Mapping) and 0 not in dataset):
        raise ConfigError(
            f"dataset is a {type(dataset).__name__}, which has names and no rows. Give several "
            "data sets to prepare_dataloader, and {field: values} to DataSet first."
        )
    if isinstance(dataset, str | bytes) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise ConfigError(
            f"dataset is a {type(dataset).__name__}. Give a DataSet, a list of samples or another "
            "object with len() and integer indexing."
        )
    return len(dataset)


def step_sizes(samples: int, step_samples: int) -> Ints:
    """Full steps, then a short one for what is left."""
    return np.minimum(samples - np.arange(0, samples, step_samples, dtype=np.int64), step_samples)


class Sampler(Passes):
    """One order for all ranks, cut into steps. Each step's rows are dealt to the ranks in turn."""

    def __init__(self, dataset: Any, shuffle: bool = False, seed: int = 0) -> None:
        super().__init__(length_of(dataset))
        require_whole(0, seed=seed)
        self.dataset, self.shuffle, self.seed = dataset, bool(shuffle), int(seed)

    def set_distributed(
        self: AnySampler, num_replicas: int, rank: int, pad: bool | None = True
    ) -> AnySampler:
        """Take one rank's share. `pad` evens ranks out by repeating, or if False by dropping.

        With None, which is for evaluation, each sample comes once and ranks may differ by one.
        """
        self._ranks = find_share(rank, num_replicas), pad
        return self

    def __len__(self) -> int:
        return self._count(self._alone())

    def __iter__(self) -> Iterator[Any]:
        return (indices[0] for indices in self._batches())

    def _alone(self) -> Dealing:
        """How it is dealt without a loader."""
        return Dealing(1, False, *(self._ranks or (Share(0, 1), None)))

    def _stretch(self, dealing: Dealing) -> EpochStretch:
        step_samples = dealing.batch_size * dealing.share.world_size
        return EpochStretch(step_samples=step_samples, drop_last=dealing.drop_last)

    def _batches(self) -> Iterator[list[int]]:
        position, steps = self._begin(self._alone())
        for step in steps:
            deliver(position, step)
            yield step.indices.tolist()
        self._finish(position)

    def _rows(self, epoch: int) -> Ints:
        """The epoch's samples."""
        return np.arange(self._length, dtype=np.int64)

    def _arrange(self, rows: Ints, stretch: EpochStretch, key: int) -> tuple[Ints, Ints]:
        """`rows` in the order of their steps, and each step's size."""
        return rows, step_sizes(len(rows), stretch.step_samples)

    def _totals(self) -> list[int]:
        """The samples in each part of an epoch that is cut into steps on its own."""
        return [self._length]

    def _replay(self, position: EpochPosition) -> tuple[Ints, Ints, int]:
        """The last stretch's rows, the bounds of its steps, and the first that is undelivered."""
        rows, done = self._rows(position.epoch), 0
        bounds: Ints = np.zeros(1, np.int64)
        for number, stretch in enumerate(position.stretches):
            key = derive_key(self.seed, "sampler steps", position.epoch, number)
            rows, sizes = self._arrange(rows[bounds[done] :], stretch, key)
            if stretch.drop_last:  # Short steps go last, where a later stretch can still use them.
                full = sizes == stretch.step_samples
                kept = full.repeat(sizes)
                rows, sizes = np.concatenate([rows[kept], rows[~kept]]), sizes[full]
            bounds = offsets_of(sizes)
            done = int(np.searchsorted(bounds, stretch.samples))
            if done == len(bounds) or bounds[done] != stretch.samples:
                raise FORMAT.damaged(f"no step ends after {stretch.samples} samples")
        return rows, bounds, done

    def _check(self, saved: Saved) -> None:
        self._replay(saved)

    def _steps(self, position: EpochPosition, dealing: Dealing) -> Iterator[PlannedStep]:
        stretch = self._stretch(dealing)
        begun = position.stretches
        if not begun or msgspec.structs.replace(begun[-1], samples=0) != stretch:
            position.stretches.append(stretch)
        return _dealt(*self._replay(position), dealing)

    def _count(self, dealing: Dealing) -> int:
        rank, world_size = dealing.share
        step_samples = dealing.batch_size * world_size
        fewest = {True: 1, False: world_size, None: rank + 1}[dealing.pad]
        steps = 0
        for total in self._totals():
            full, rest = divmod(total, step_samples)
            steps += full + (rest >= fewest and not dealing.drop_last)
        return steps


def _dealt(rows: Ints, bounds: Ints, first: int, dealing: Dealing) -> Iterator[PlannedStep]:
    rank, world_size = dealing.share
    start = int(bounds[first])
    for stop in map(int, bounds[first + 1 :]):
        step, start = rows[start:stop], stop
        if (extra := len(step) % world_size) and dealing.pad is not None:
            step = np.resize(step, len(step) - extra + (world_size if dealing.pad else 0))
        if len(step) > rank:
            repeats = bool(dealing.pad) and 0 < extra <= rank
            yield PlannedStep(step[rank::world_size], stop, repeats=int(repeats))


class BatchSampler(Sampler):
    """A sampler that yields lists of indices, and so decides the batch size."""

    batch_size: int
    drop_last: bool

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches()

    def _alone(self) -> Dealing:
        return super()._alone()._replace(batch_size=self.batch_size, drop_last=self.drop_last)


class RandomSampler(Sampler):
    """Row numbers in an order that the seed and the epoch choose."""

    _kind = "random"

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int = 0) -> None:
        super().__init__(dataset, shuffle, seed)

    def _rows(self, epoch: int) -> Ints:
        if not self.shuffle:
            return super()._rows(epoch)
        return shuffled(self._length, derive_key(self.seed, "sampler rows", epoch))


class RandomBatchSampler(RandomSampler, BatchSampler):
    """`RandomSampler`'s order, cut into batches."""

    _kind = "random batches"

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 32,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        require_whole(1, batch_size=batch_size)
        super().__init__(dataset, shuffle, seed)
        self.batch_size, self.drop_last = int(batch_size), bool(drop_last)


class SequentialSampler(Sampler):
    """Row numbers in their stored order."""

    _kind = "sequential"

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)


class _ByLength(Sampler):
    def __init__(
        self, dataset: Any, length: str | Sequence[int], shuffle: bool = False, seed: int = 0
    ) -> None:
        super().__init__(dataset, shuffle, seed)
        self.length = _lengths(dataset, length)
        self._hashed: tuple[Ints, str] | None = None

    def _fingerprint(self) -> str:
        """Hashed once, since `Trainer` asks for a state at every step."""
        if self._hashed is None or self._hashed[0] is not self.length:
            self._hashed = self.length, digest(self.length)
        return self._hashed[1]

    def _longest_first(self, rows: Ints) -> Ints:
        return rows[np.lexsort((rows, -self.length[rows]))]


class SortedSampler(_ByLength):
    """Longest first, ties by index. `length` is a list, or a field of ints or of sequences."""

    _kind = "sorted"

    def __init__(self, dataset: Any, length: str | Sequence[int]) -> None:
        super().__init__(dataset, length)

    def _rows(self, epoch: int) -> Ints:
        return self._longest_first(super()._rows(epoch))


class BucketedBatchSampler(_ByLength, BatchSampler):
    """Batches of similar lengths, in random order. The one that may be short comes last."""

    _kind = "bucketed"

    def __init__(
        self,
        dataset: Any,
        length: str | Sequence[int],
        batch_size: int = 32,
        num_batch_per_bucket: int = 10,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        require_whole(1, batch_size=batch_size, num_batch_per_bucket=num_batch_per_bucket)
        super().__init__(dataset, length, shuffle, seed)
        self.batch_size, self.num_batch_per_bucket = int(batch_size), int(num_batch_per_bucket)
        self.drop_last = bool(drop_last)

    def _stretch(self, dealing: Dealing) -> EpochStretch:
        plain = super()._stretch(dealing)
        return msgspec.structs.replace(plain, bucket_steps=self.num_batch_per_bucket)

    def _arrange(self, rows: Ints, stretch: EpochStretch, key: int) -> tuple[Ints, Ints]:
        rows, sizes = super()._arrange(self._longest_first(rows), stretch, key)
        if not self.shuffle or not len(rows):
            return rows, sizes
        bucket_samples = min(stretch.step_samples * stretch.bucket_steps, len(rows))
        rows = rows[np.lexsort((subkeys(key, rows), np.arange(len(rows)) // bucket_samples))]
        steps = np.append(shuffled(len(sizes) - 1, derive_key(key, "steps")), len(sizes) - 1)
        return rows[ranges_of(offsets_of(sizes)[steps], sizes[steps])], sizes[steps]


def _lengths(dataset: Any, length: str | Sequence[int]) -> Ints:
    values: Any = _field(dataset, length) if isinstance(length, str) else length
    if not hasattr(values, "__len__") or len(values) != len(dataset):
        raise ConfigError(
            f"length must name a field, or list one length for each of the {len(dataset)} rows."
        )
    lengths = np.empty(len(values), np.int64)
    for row, value in enumerate(values):
        try:
            lengths[row] = int(value) if isinstance(value, Integral) else len(value)
        except TypeError:
            where = f"Field {length!r}" if isinstance(length, str) else "length"
            raise DataError(
                f"{where} has {value!r} in row {row}. Give a whole number or a sequence there."
            ) from None
    return lengths


def _field(dataset: Any, name: str) -> Sequence[Any]:
    if isinstance(dataset, DataSet):
        return dataset.column_values(name, np.arange(len(dataset)))
    values = []
    for row in range(len(dataset)):
        sample = dataset[row]
        try:
            values.append(sample[name])
        except (LookupError, TypeError):
            raise DataError(
                f"Row {row} has no field {name!r}. Give length as a field of every row, or a list."
            ) from None
    return values
