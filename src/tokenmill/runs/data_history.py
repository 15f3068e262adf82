"""Which batches a run read, from which step on: enough to make any step's batch again."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.config import load_config, save_config, to_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.splits import SPLIT_NAMES, split_weights
from tokenmill.loader.loader import Loader
from tokenmill.loader.sought import Passages
from tokenmill.objectives.base import Objective
from tokenmill.objectives.streams import CausalStreams
from tokenmill.order.inverse import Holders

_FORMAT = "tokenmill run data"
_VERSION = 2  # Adds `shuffle_split`, and what a user's own loader needs.
_MOST_LISTED = 1_000_000  # Documents that data.json names one by one.


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    path: str
    fingerprint: str
    weight: float | None
    # A user's own loader reads the documents from `span[0]` to before `span[1]`, or these.
    span: tuple[int, ...] = ()
    documents: tuple[int, ...] = ()
    name: str | None = None

    def view_of(self, corpus: Corpus) -> Corpus | None:
        if self.documents:
            return corpus.select(self.documents)
        return corpus.select(range(*self.span)) if self.span else None

    def require_same(self, corpus: Corpus) -> None:
        if corpus.fingerprint != self.fingerprint:
            raise DataError(
                f"{self.path} is no longer the corpus that the run read. Put that one back."
            )


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """The arguments of a run's loader, as data.json holds them."""

    sources: tuple[SourceSpec, ...]
    split: str
    shuffle_split: bool = False
    objective: dict[str, Any]  # Its settings.
    batch_size: int
    seed: int
    order: str = "tokenmill"
    num_samples: int | None = None
    pool: BatchSpec | None = None  # Takes `pool_share` of the steps.
    pool_share: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # Further ones of a user's own loader.

    @classmethod
    def of(cls, loader: Loader) -> BatchSpec | None:
        """None if `loader` could not be made again from files and a few numbers."""
        request, order = loader._request, loader._order
        views = [source.corpus for source in request.sources]
        listed = sum(len(x) for x in views if not isinstance(x.documents, range))
        is_ours = type(request.objective).__module__.startswith("tokenmill.")
        if not is_ours or listed > _MOST_LISTED or not all(x.store.has_files for x in views):
            return None
        schedule = [[sample, list(weights)] for sample, weights in request.schedule] or None
        options = {"schedule": schedule, "sampler": request.sampler, "scatter": request.scatter}
        return cls(
            sources=tuple(_source_of(*source) for source in request.sources),
            split="1,0,0",
            objective=request.objective.settings(),
            batch_size=request.batch_size,
            seed=request.seed,
            order=order,
            num_samples=request.num_samples,
            options={key: x for key, x in (options | {"epochs": request.epochs}).items() if x},
        )

    def content(self) -> str:
        """The mixture, with each corpus named by its content."""
        if len(self.sources) == 1:
            return self.sources[0].fingerprint
        named = ((source.weight, source.fingerprint) for source in self.sources)
        return " ".join(name if weight is None else f"{weight!r} {name}" for weight, name in named)

    def batches(
        self,
        objective: Objective,
        pool_objective: Objective | None,
        opened: Callable[[str], Corpus],
        **options: Any,
    ) -> Loader | Interleaved | Stacked:
        """`opened` gives the corpus at a path, and `options` go to each loader."""
        if len(self.sources) > 1 and isinstance(objective, CausalStreams):
            specs = self.by_source(opened)
            return Stacked([spec._loader(objective, opened, options) for spec in specs])
        main = self._loader(objective, opened, options)
        if self.pool is None or pool_objective is None:
            return main
        pool = self.pool._loader(pool_objective, opened, options)
        return Interleaved(main, pool, self.pool_share)

    def by_source(self, opened: Callable[[str], Corpus]) -> list[BatchSpec]:
        weights = [
            opened(x.path).num_tokens if x.weight is None else x.weight for x in self.sources
        ]
        return [
            replace(self, sources=(replace(source, weight=None),), batch_size=rows)
            for source, rows in zip(
                self.sources, rows_by_weight(weights, self.batch_size), strict=True
            )
            if rows
        ]

    def _loader(
        self, objective: Objective, opened: Callable[[str], Corpus], options: dict[str, Any]
    ) -> Loader:
        splits = [self._training_split(source, opened(source.path)) for source in self.sources]
        weights = [source.weight for source in self.sources]
        data: Any = splits if None in weights else dict(zip(splits, weights, strict=True))
        if any(names := [source.name for source in self.sources]):
            pairs = zip(names, splits, weights, strict=True)
            data = dict((name, (x, weight)) if name else (x, weight) for name, x, weight in pairs)
        own = {k: dict(x) if k == "schedule" else x for k, x in self.options.items()}
        return Loader(
            data,
            objective,
            batch_size=self.batch_size,
            seed=self.seed,
            order=self.order,
            num_samples=self.num_samples,
            **{"world_size": 1, **own, **options},
        )

    def part(self, corpus: Corpus, number: int, *, allow_empty: bool = False) -> Corpus | None:
        """The training (0), validation (1) or test (2) split. None if its weight is 0."""
        for source in self.sources:
            if source.fingerprint == corpus.fingerprint and (view := source.view_of(corpus)):
                return None if number else view
        others = [name for name in SPLIT_NAMES[1:] if allow_empty or name != SPLIT_NAMES[number]]
        if not self.shuffle_split:
            return corpus.split(self.split, allow_empty=others)[number]
        # All three, since a shuffled split gives what is missing from 1 to the next.
        weights = ",".join(
            np.format_float_positional(x, trim="-") for x in split_weights(self.split)
        )
        drawn = corpus.split(weights, allow_empty=others, shuffle=True)[number]
        if drawn is None:
            return None
        # In the corpus's order, so that reading stays local.
        part = corpus.select(np.sort(drawn.documents))
        part.name = drawn.name
        return part

    def _training_split(self, source: SourceSpec, corpus: Corpus) -> Corpus:
        source.require_same(corpus)
        train = source.view_of(corpus) or self.part(corpus, 0)
        if train is None:
            raise ConfigError(
                f"data.split={self.split} leaves nothing to train on. Raise its first weight."
            )
        return train


def _source_of(view: Corpus, weight: float | None, name: str | None) -> SourceSpec:
    documents = view.documents
    return SourceSpec(
        path=view._location,
        fingerprint=view.store.fingerprint,
        weight=None if weight is None else float(weight),
        name=name,
        span=(documents.start, documents.stop) if isinstance(documents, range) else (),
        documents=() if isinstance(documents, range) else tuple(documents.tolist()),
    )


@dataclass(frozen=True, kw_only=True)
class DataPhase:
    first_step: int
    feed: BatchSpec  # Under its stored name.
    state: dict[str, Any]  # The loader's, before that step.


@dataclass(frozen=True, kw_only=True)
class _History:
    phases: tuple[DataPhase, ...]


def read_phases(path: Path) -> tuple[DataPhase, ...]:
    if not path.exists():
        return ()
    return load_config(
        path, _History, format=_FORMAT, version=_VERSION, migrations={1: dict}
    ).phases


def record_phase(path: Path, spec: BatchSpec, first_step: int, state: dict[str, Any]) -> None:
    """Steps from `first_step` on are taken anew, so what an earlier try recorded of them goes."""
    sources = spec.sources + (spec.pool.sources if spec.pool else ())
    paths = {source.fingerprint: source.path for source in sources}
    phases = [
        replace(phase, feed=_moved(phase.feed, paths))
        for phase in read_phases(path)
        if phase.first_step < first_step
    ]
    if not phases or to_data(phases[-1].feed) != to_data(spec):
        phases.append(DataPhase(first_step=first_step, feed=spec, state=state))
    save_config(path, _History(phases=tuple(phases)), format=_FORMAT, version=_VERSION)


def _moved(spec: BatchSpec, paths: dict[str, str]) -> BatchSpec:
    sources = (replace(each, path=paths.get(each.fingerprint, each.path)) for each in spec.sources)
    return replace(spec, sources=tuple(sources), pool=spec.pool and _moved(spec.pool, paths))


class Interleaved:
    """GLM's pretraining batches, with a share of supervised ones from a second loader, the pool.

    The pool's steps are evenly spaced, so any step is found without replaying the others.
    """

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

    def parts_of(self, step: int) -> list[tuple[Loader, int]]:
        """The loader that gives a step that is still to come, and its own number for it."""
        pooled = self._pool_steps(step)
        if pooled > self._pool_steps(step - 1):
            return [(self._pool, self._pool.step + pooled)]
        return [(self._main, step - self._pool.step - pooled)]

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        """For the steps from the next one on."""

        def main_steps(step: int) -> int:
            return step - self.step - self._pool_steps(step)

        found = []
        for loader, taken in (self._main, main_steps), (self._pool, self._pool_steps):
            own = range(loader.step + 1, loader.step + 1 + taken(steps.stop - 1))
            which, numbers = loader.steps_holding(passages, own)
            places = [bisect_left(steps, n, key=taken) for n in (numbers - loader.step).tolist()]
            found.append(Holders(which, np.array(places, np.int64) + steps.start))
        return Holders.joined(found)

    def report(self) -> list[dict[str, Any]]:
        return self._main.report() + self._pool.report()

    def state_dict(self) -> dict[str, Any]:
        """The main loader's with one more key, so that a run may gain or lose its pool."""
        return {**self._main.state_dict(), "pool": self._pool.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        self._main.load_state_dict(state, allow_change=allow_change)
        if "pool" in state:
            self._pool.load_state_dict(state["pool"], allow_change=allow_change)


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
    """A mixture of streams. A row must stay with its corpus, so each corpus has a loader of its
    own, and a batch is their batches, one below the other.
    """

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

    def parts_of(self, step: int) -> list[tuple[Loader, int]]:
        return [(loader, step) for loader in self._loaders]

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        return Holders.joined(loader.steps_holding(passages, steps) for loader in self._loaders)

    def report(self) -> list[dict[str, Any]]:
        return [entry for loader in self._loaders for entry in loader.report()]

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
