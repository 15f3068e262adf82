"""One loader over several data sets."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np

from tokenmill.collate.collator import Collator
from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.keys import derive_key, digest
from tokenmill.order.interleave import Interleave
from tokenmill.tables.loading.fetching import Fetcher, choose_collate_fn
from tokenmill.tables.loading.foreign import Listed, Seeded
from tokenmill.tables.loading.loader import DataLoader
from tokenmill.tables.loading.passes import EpochStretch
from tokenmill.tables.loading.samplers import (
    RandomSampler,
    Sampler,
    length_of,
    step_sizes,
)
from tokenmill.tables.splitting import share_of

_MODES = ("sequential", "polling", "mix")
_RATIOS = {"truncate_to_least": min, "pad_to_most": max}


class MixDataLoader(DataLoader):
    """Batches of `{name: data set}`: set after set, a batch of each in turn, or shared.

    `ds_ratio` is `{name: factor}`, "truncate_to_least" or "pad_to_most". `sampler` is "seq", "rand"
    or one of those, a sampler or a list of indices for each name. Row numbers count through the
    sets laid end to end. `options` are `DataLoader`'s.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        mode: str = "sequential",
        collate_fn: Any = "auto",
        sampler: Any = None,
        num_workers: int = 0,
        batch_size: int = 16,
        drop_last: bool = False,
        ds_ratio: str | Mapping[str, float] | None = None,
        pin_memory: bool = False,
        *,
        backend: str | None = "torch",
        shuffle: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(datasets, Mapping) or not datasets:
            raise ConfigError("datasets must be {name: data set}, with at least one entry.")
        if mode not in _MODES:
            raise ConfigError(f"Unknown mode {mode!r}. {did_you_mean(str(mode), _MODES)}")
        self.datasets, self.mode, self.ds_ratio = dict(datasets), mode, ds_ratio
        joined = _Joined(list(datasets.values()))
        default = "rand" if shuffle else "seq"
        orders = [
            _sampler(datasets[name], default if given is None else given, seed, name)
            for name, given in _each("sampler", sampler, datasets, None).items()
        ]
        functions = {
            name: choose_collate_fn(datasets[name], given, backend)
            for name, given in _each("collate_fn", collate_fn, datasets, "auto").items()
        }
        order = _Mixed(joined, orders, _quotas(ds_ratio, datasets, orders), mode, seed)
        super().__init__(
            joined,
            batch_size,
            order.shuffle,
            order,
            num_workers=num_workers,
            pin_memory=pin_memory,
            drop_last=drop_last,
            backend=backend,
            seed=seed,
            **options,
        )
        self.collate_fn = _common(functions) if mode == "mix" else functions

    def _fetcher(self) -> Any:
        if self.mode == "mix":
            return super()._fetcher()
        given = _each("collate_fn", self.collate_fn, self.datasets, None)
        fetchers = [Fetcher(self.datasets[name], given[name]) for name in self.datasets]
        return _Routed(self.dataset, fetchers)


class _Joined:
    """Data sets laid end to end."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self.offsets = offsets_of(np.array([length_of(part) for part in parts]))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Any:
        part = self.owners(index)
        return self.parts[part][int(index - self.offsets[part])]

    def owners(self, indices: Any) -> Any:
        return np.searchsorted(self.offsets, indices, side="right") - 1


@dataclasses.dataclass(frozen=True)
class _Routed:
    """Builds a batch of one set's rows with that set's own collator."""

    dataset: _Joined
    fetchers: list[Fetcher]

    def build(self, indices: Ints) -> Any:
        part = self.dataset.owners(indices[0])
        return self.fetchers[part].build(indices - self.dataset.offsets[part])


class _Mixed(Sampler):
    def __init__(
        self, joined: _Joined, orders: list[Sampler], quotas: list[int], mode: str, seed: int
    ) -> None:
        super().__init__(joined, any(order.shuffle for order in orders), seed)
        self._kind, self._mode = f"mixture ({mode})", mode
        self._orders, self._quotas = orders, quotas

    def _fingerprint(self) -> str:
        parts = [(o._kind, o._length, o.seed, o.shuffle, o._fingerprint()) for o in self._orders]
        return digest(parts, self._quotas)

    def _rows(self, epoch: int) -> Ints:
        parts = [
            _drawn(order, epoch, quota) + offset
            for order, quota, offset in zip(
                self._orders, self._quotas, self.dataset.offsets, strict=False
            )
        ]
        rows = np.concatenate(parts)
        if self._mode == "mix" and len(rows):
            for part, _, positions in Interleave(self._quotas).deal(0, range(len(rows))):
                rows[positions] = parts[part]
        return rows

    def _arrange(self, rows: Ints, stretch: EpochStretch, key: int) -> tuple[Ints, Ints]:
        if self._mode == "mix":
            return super()._arrange(rows, stretch, key)
        owners = self.dataset.owners(rows)
        counts = np.bincount(owners, minlength=len(self._orders)).tolist()
        each = [step_sizes(count, stretch.step_samples) for count in counts]
        rows, sizes = rows[np.argsort(owners, kind="stable")], np.concatenate(each)
        if self._mode == "sequential":
            return rows, sizes
        turns = np.argsort(np.concatenate([np.arange(len(part)) for part in each]), kind="stable")
        return rows[ranges_of(offsets_of(sizes)[turns], sizes[turns])], sizes[turns]

    def _totals(self) -> list[int]:
        return [sum(self._quotas)] if self._mode == "mix" else self._quotas


def _drawn(order: Sampler, epoch: int, quota: int) -> Ints:
    """`quota` rows of one set. It repeats only once it is used up, each time in a new order."""
    rounds = -(-quota // max(len(order._rows(0)), 1))
    passes = [order._rows(epoch * rounds + turn) for turn in range(rounds)]
    return np.concatenate([np.empty(0, np.int64), *passes])[:quota]


def _each(argument: str, given: Any, datasets: Mapping[str, Any], default: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(datasets, given)
    for name in given:
        if name not in datasets:
            hint = did_you_mean(str(name), map(str, datasets))
            raise ConfigError(f"{argument} names {name!r}, which is not a data set. {hint}")
    return {name: given.get(name, default) for name in datasets}


def _sampler(dataset: Any, given: Any, seed: int, name: str) -> Sampler:
    key = derive_key(seed, "mixed set", name)
    if isinstance(given, str) and given in ("seq", "rand"):
        return RandomSampler(dataset, given == "rand", key)
    if isinstance(given, list | tuple | range | np.ndarray):
        return Listed(dataset, given)
    batched = hasattr(given, "batch_size")
    if batched or isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigError(
            f'The sampler of {name!r} is {given!r}. Give "seq", "rand", a list of indices, or a '
            "sampler of single indices, such as tokenmill's or torch's RandomSampler."
        )
    if not isinstance(given, Sampler):
        source = getattr(given, "data_source", dataset)  # Of torch's samplers.
        _require_rows(len(source) if isinstance(source, Sized) else len(dataset), dataset, name)
        return Seeded(dataset, given, key, f"The sampler of {name!r}")
    _require_rows(given._length, dataset, name)
    return given


def _require_rows(rows: int, dataset: Any, name: str) -> None:
    if rows != len(dataset):
        raise DataError(
            f"The sampler of {name!r} was made for {rows} rows, and the data set has "
            f"{len(dataset)}. Give each data set its own, as {{name: sampler}}."
        )


def _quotas(ratio: Any, datasets: Mapping[str, Any], orders: list[Sampler]) -> list[int]:
    sizes = [len(order._rows(0)) for order in orders]
    if isinstance(ratio, str) and ratio in _RATIOS:
        if 0 in sizes:
            empty = list(datasets)[sizes.index(0)]
            raise DataError(f"ds_ratio is {ratio!r}, and {empty!r} has no rows. Leave it out.")
        return [_RATIOS[ratio](sizes)] * len(sizes)
    if ratio is not None and not isinstance(ratio, Mapping):
        raise ConfigError(f"ds_ratio is {ratio!r}. Give {{name: factor}}, {' or '.join(_RATIOS)}.")
    factors = _each("ds_ratio", ratio or {}, datasets, 1)
    quotas = []
    for size, (name, factor) in zip(sizes, factors.items(), strict=True):
        if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
            raise ConfigError(f"ds_ratio of {name!r} is {factor!r}. Give a number of 0 or more.")
        quotas.append(share_of(size, factor))
    return quotas


def _common(functions: dict[str, Any]) -> Any:
    """The one function that can collate the rows of all the sets."""

    def settings(function: Any) -> Any:
        if isinstance(function, Collator):
            return function.input_fields, function.ignore_fields
        return function

    chosen = {name: f for name, f in functions.items() if settings(f) != ({}, set())} or functions
    (first, function), *rest = chosen.items()
    for name, other in rest:
        if settings(other) != settings(function):
            raise ConfigError(
                f'In mode "mix" sets share batches, but {first!r} and {name!r} are collated '
                "differently. Give them the same set_pad and set_ignore, or one collate_fn."
            )
    return function
