"""DataLoader: a sampler's batches, collated for one framework."""

from __future__ import annotations

import copy
import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.collate.collator import Collator
from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.keys import derive_key
from tokenmill.core.ranks import find_share
from tokenmill.loader.locking import LoaderLock
from tokenmill.tables.loading.fetching import (
    Fetcher,
    choose_collate_fn,
    finish,
    flatten_columns,
    pin,
    should_pin,
)
from tokenmill.tables.loading.foreign import Foreign, Listed
from tokenmill.tables.loading.passes import Dealing, Passes, PlannedStep, deliver
from tokenmill.tables.loading.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    length_of,
)
from tokenmill.tables.loading.workers import BatchJob, Workers
from tokenmill.tables.pool import start_method

_FIXED = ("shuffle", "seed", "sampler", "batch_sampler", "backend", "pin_memory")


class DataLoader:
    """Batches of anything with `len` and integer indexing. `batch_size` is per rank.

    With `training`, all ranks take the same number of steps; without, each sample comes once.
    It defaults to whether the order is shuffled. `rank` and `world_size` default to the launcher's.
    """

    _backend: str | None = None  # Of a subclass that fixes it.

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 16,
        shuffle: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        num_workers: int = 0,
        collate_fn: str | Callable[[list[Any]], Any] | None = "auto",
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = False,
        *,
        backend: str | None = "auto",
        seed: int = 0,
        endless: bool = False,
        training: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_whole(0, num_workers=num_workers, seed=seed)
        if num_workers and prefetch_factor is not None:
            require_whole(1, prefetch_factor=prefetch_factor)
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise ConfigError(f"timeout is {timeout!r}. Give seconds, or 0 for no limit.")
        if worker_init_fn is not None and not callable(worker_init_fn):
            raise ConfigError(f"worker_init_fn is {worker_init_fn!r}. Give a function.")
        _context(multiprocessing_context)
        backend = (self._backend or "numpy") if backend == "auto" else backend
        if self._backend not in (None, backend):
            raise ConfigError(
                f"backend is {backend!r}, and a {type(self).__name__} makes {self._backend} "
                "batches. Leave it out, or use DataLoader."
            )
        self._own_sampler = sampler is None and batch_sampler is None
        if self._own_sampler:
            sampler = RandomSampler(dataset, shuffle, seed)
        self.dataset, self.batch_size, self.shuffle = dataset, batch_size, bool(shuffle)
        self.sampler, self.batch_sampler, self.drop_last = sampler, batch_sampler, bool(drop_last)
        self.backend, self.seed, self.endless = backend, seed, endless
        self.num_workers, self.prefetch_factor, self.timeout = num_workers, prefetch_factor, timeout
        self.worker_init_fn, self.generator = worker_init_fn, generator
        self.multiprocessing_context = multiprocessing_context
        self.persistent_workers, self.pin_memory = persistent_workers, pin_memory
        self.rank, self.world_size = rank, world_size
        self.cur_batch_indices: list[int] | None = None
        self.cur_batch_repeats = 0  # How many of those, at the end, only even the ranks out.
        self._trimming = False
        self._passes = self._choose_passes()
        self.collate_fn = choose_collate_fn(dataset, collate_fn, backend)
        self.training = (self._passes.shuffle or self.drop_last) if training is None else training
        self._pinning = pin_memory and should_pin(backend)
        self._workers: Workers | None = None
        self._pass = 0
        self._dealing()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self):
            raise ConfigError(f"A loader's {name} is fixed when it is made. Make another loader.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """This rank's batches in a whole pass."""
        return self._current_passes()._count(self._dealing())

    def __iter__(self) -> Iterator[Any]:
        self._pass += 1
        return _Pass(self._iterate(self._pass))

    def get_batch_indices(self) -> list[int] | None:
        """The row numbers of the batch last yielded."""
        return self.cur_batch_indices

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._passes.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order until a pass ends. A loaded position is left only for a later epoch."""
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What was yielded, over all ranks, as JSON values. Any rank's state serves every other."""
        return self._current_passes().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the samples that `state` had not seen."""
        self._current_passes().load_state_dict(state)
        self._pass += 1

    def set_pad(self, *args: Any, **settings: Any) -> DataLoader:
        """As `Collator.set_pad`, for this loader alone."""
        for collator in self._collators("set_pad"):
            collator.set_pad(*args, **settings)
        return self

    def set_ignore(self, *fields: Any) -> DataLoader:
        """As `Collator.set_ignore`, for this loader alone."""
        for collator in self._collators("set_ignore"):
            collator.set_ignore(*fields)
        return self

    def for_evaluation(self) -> DataLoader:
        """A twin with its own position, that gives each sample exactly once over all ranks."""
        twin = copy.copy(self)
        twin._passes = copy.copy(self._current_passes())
        twin._passes._restart()
        twin.training = twin.drop_last = twin.endless = False
        return twin

    def even_out_for_training(self) -> None:
        """Give all ranks equally many steps, and a repeat only to one that would have no row."""
        self.training = self._trimming = True

    def close(self) -> None:
        """End the worker processes. They start again when a batch is next needed."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}

    def _choose_passes(self) -> Passes:
        length = length_of(self.dataset)
        given = self.sampler if self.batch_sampler is None else self.batch_sampler
        if isinstance(given, BatchSampler):
            self.batch_size, self.drop_last = given.batch_size, given.drop_last or self.drop_last
        elif isinstance(given, Sampler) and given is self.batch_sampler:
            raise ConfigError(f"{type(given).__name__} gives single indices. Pass it as sampler.")
        if isinstance(given, Sampler):
            return given
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ConfigError(f"The sampler is {given!r}. Give something that yields indices.")
        if given is self.sampler and isinstance(given, list | tuple | range | np.ndarray):
            return Listed(self.dataset, given)
        return Foreign(length, given, batched=self.batch_sampler is not None)

    def _current_passes(self) -> Passes:
        """The order, which must be of the data set as it is now."""
        passes, length = self._passes, len(self.dataset)
        if passes._length != length:
            if not (self._own_sampler or isinstance(passes, Foreign)):
                raise DataError(
                    f"The sampler was made for {passes._length} rows, and the data set has "
                    f"{length}. Make the sampler for this data set."
                )
            passes._resize(length)
            self.close()
        return passes

    def _dealing(self) -> Dealing:
        require_whole(1, batch_size=self.batch_size)
        share, pad = self._passes._ranks or (None, True if self.training else None)
        if share is None or (self.rank, self.world_size) != (None, None):
            share = find_share(self.rank, self.world_size)
        return Dealing(int(self.batch_size), self.drop_last, share, pad)

    def _collators(self, method: str) -> list[Collator]:
        given = self.collate_fn
        functions = list(given.values()) if isinstance(given, Mapping) else [given]
        if not all(isinstance(function, Collator) for function in functions):
            raise ConfigError(
                f"{method} changes a Collator, and this loader has a custom collate_fn. "
                'Do it in that function, or use collate_fn="auto".'
            )
        self.close()  # Workers hold the old settings.
        return functions

    def _fetcher(self) -> Any:
        return Fetcher(self.dataset, self.collate_fn)

    def _iterate(self, number: int) -> Generator[Any]:
        while True:
            self._require_current(number)
            passes, dealing = self._current_passes(), self._dealing()
            whole = passes._begun or not passes._position.samples
            position, steps = passes._begin(dealing)
            if self._trimming:
                steps = map(_trimmed, steps)
            empty, length = True, passes._length
            with closing(self._fetch(steps)) as batches:
                for step, batch in batches:
                    if self._pinning:
                        batch = pin(batch)
                    deliver(position, step)
                    self.cur_batch_indices, empty = step.indices.tolist(), False
                    self.cur_batch_repeats = step.repeats
                    yield batch
                    self._require_current(number)
                    if len(self.dataset) != length:
                        raise DataError(
                            f"The data set went from {length} rows to {len(self.dataset)} during "
                            "a pass. Add or remove rows between passes."
                        )
            passes._finish(position)
            if not self.endless:
                return
            if empty and whole:
                raise DataError(
                    "endless=True, but a pass has no batch. Add rows, or unset drop_last."
                )

    def _require_current(self, number: int) -> None:
        if number != self._pass:
            raise ConfigError(
                "This pass was abandoned when the loader began another or loaded a state. "
                "Make a second loader to read the data twice at once."
            )

    def _fetch(self, steps: Iterator[PlannedStep]) -> Generator[tuple[PlannedStep, Any]]:
        fetcher = self._fetcher()
        if not self.num_workers:
            for step in steps:
                yield step, finish(fetcher.build(step.indices))
            return
        if self._workers is not None and self._workers.busy:
            self.close()
        depth = self.num_workers * (self.prefetch_factor or 2)
        pending = deque(islice(steps, depth))
        workers = None
        try:
            while pending:
                if workers is None or workers is not self._workers:
                    workers = self._workers = self._workers or self._start(fetcher)
                    for step in pending:
                        workers.ask(step.indices)
                step, built = pending.popleft(), workers.take(self.timeout)
                if (later := next(steps, None)) is not None:
                    pending.append(later)
                    workers.ask(later.indices)
                yield step, finish(built)
        finally:
            mine = workers is not None and workers is self._workers
            if mine and (workers.busy or not self.persistent_workers):  # type: ignore[union-attr]
                self.close()

    def _start(self, fetcher: Any) -> Workers:
        base = self.seed if self.generator is None else _draw(self.generator)
        rank = self._dealing().share.rank
        seeds = [derive_key(base, "worker", self.epoch, rank, n) for n in range(self.num_workers)]
        flatten_columns(self.dataset)
        job = BatchJob(fetcher.build, self.worker_init_fn)
        return Workers(job, seeds, _context(self.multiprocessing_context))


class _Pass(Iterator[Any]):
    """A loader's iterator. Threads may share it, as they may not share a generator."""

    def __init__(self, batches: Generator[Any]) -> None:
        self._batches, self._lock = batches, LoaderLock()

    def __next__(self) -> Any:
        with self._lock:
            return next(self._batches)

    def close(self) -> None:
        with self._lock:
            self._batches.close()


def _context(given: Any) -> Any:
    if hasattr(given, "Process"):
        return given
    known = multiprocessing.get_all_start_methods()
    if given is not None and given not in known:
        raise ConfigError(
            f"multiprocessing_context is {given!r}. {did_you_mean(str(given), known)}"
        )
    return multiprocessing.get_context(given or start_method())


def _trimmed(step: PlannedStep) -> PlannedStep:
    if 0 < step.repeats < len(step.indices):
        return step._replace(indices=step.indices[: -step.repeats], repeats=0)
    return step


def _draw(generator: Any) -> int:
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**63))
    if hasattr(generator, "getrandbits"):
        return generator.getrandbits(63)
    if type(generator).__module__.partition(".")[0] == "torch":
        import torch

        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    raise ConfigError(
        f"generator is a {type(generator).__name__}. Give torch's, NumPy's or a random.Random."
    )


class TorchDataLoader(DataLoader):
    """A `DataLoader` of torch tensors."""

    _backend = "torch"


class PaddleDataLoader(DataLoader):
    """A `DataLoader` of Paddle tensors."""

    _backend = "paddle"


class JittorDataLoader(DataLoader):
    """A `DataLoader` of Jittor variables."""

    _backend = "jittor"


class OneflowDataLoader(DataLoader):
    """A `DataLoader` of OneFlow tensors."""

    _backend = "oneflow"
