"""What a run was fed, from which step on: enough to make any step's batch again, without torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config, to_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.loader import Loader
from tokenmill.objectives.catalog import objective_from
from tokenmill.objectives.streams import CausalStreams
from tokenmill.runs.interleaving import Interleaved
from tokenmill.runs.stacking import Stacked, rows_by_weight

_FORMAT = "tokenmill run data"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class FeedSource:
    path: str
    fingerprint: str
    weight: float | None


@dataclass(frozen=True, kw_only=True)
class Feed:
    sources: tuple[FeedSource, ...]
    split: str
    objective: dict[str, Any]
    batch_size: int
    seed: int
    order: str = "tokenmill"
    num_samples: int | None = None
    pool: Feed | None = None  # Takes `pool_share` of the steps.
    pool_share: float = 0.0

    def content(self) -> str:
        """The mixture, with each corpus named by its content."""
        if len(self.sources) == 1:
            return self.sources[0].fingerprint
        named = ((source.weight, source.fingerprint) for source in self.sources)
        return " ".join(name if weight is None else f"{weight!r} {name}" for weight, name in named)

    def batches(
        self, opened: Callable[[str], Corpus] = Corpus, **options: Any
    ) -> Loader | Interleaved | Stacked:
        """`opened` gives the corpus at a path, and `options` go to each loader."""
        if len(self.sources) > 1 and isinstance(objective_from(self.objective), CausalStreams):
            return Stacked([feed._loader(opened, options) for feed in self._by_source(opened)])
        main = self._loader(opened, options)
        if self.pool is None:
            return main
        return Interleaved(main, self.pool._loader(opened, options), self.pool_share)

    def _by_source(self, opened: Callable[[str], Corpus]) -> list[Feed]:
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

    def _loader(self, opened: Callable[[str], Corpus], options: dict[str, Any]) -> Loader:
        splits = [self._training_split(source, opened(source.path)) for source in self.sources]
        weights = [source.weight for source in self.sources]
        return Loader(
            splits if None in weights else dict(zip(splits, weights, strict=True)),
            objective_from(self.objective),
            batch_size=self.batch_size,
            seed=self.seed,
            order=self.order,
            num_samples=self.num_samples,
            **{"world_size": 1, **options},
        )

    def _training_split(self, source: FeedSource, corpus: Corpus) -> Corpus:
        if corpus.fingerprint != source.fingerprint:
            raise DataError(
                f"{source.path} is no longer the corpus that the run read. Put that one back."
            )
        train = corpus.split(self.split, allow_empty=("validation", "test"))[0]
        if train is None:
            raise ConfigError(
                f"data.split={self.split} leaves nothing to train on. Raise its first weight."
            )
        return train


@dataclass(frozen=True, kw_only=True)
class Phase:
    first_step: int
    feed: Feed
    state: dict[str, Any]  # The loader's, before that step.


@dataclass(frozen=True, kw_only=True)
class _History:
    phases: tuple[Phase, ...]


def read_phases(path: Path) -> tuple[Phase, ...]:
    if not path.exists():
        return ()
    return load_config(path, _History, format=_FORMAT, version=_VERSION).phases


def record_feed(path: Path, feed: Feed, first_step: int, state: dict[str, Any]) -> None:
    """Steps from `first_step` on are taken anew, so what an earlier try recorded of them goes."""
    sources = feed.sources + (feed.pool.sources if feed.pool else ())
    paths = {source.fingerprint: source.path for source in sources}
    phases = [
        replace(phase, feed=_moved(phase.feed, paths))
        for phase in read_phases(path)
        if phase.first_step < first_step
    ]
    if not phases or to_data(phases[-1].feed) != to_data(feed):
        phases.append(Phase(first_step=first_step, feed=feed, state=state))
    save_config(path, _History(phases=tuple(phases)), format=_FORMAT, version=_VERSION)


def _moved(feed: Feed, paths: dict[str, str]) -> Feed:
    sources = (replace(each, path=paths.get(each.fingerprint, each.path)) for each in feed.sources)
    return replace(feed, sources=tuple(sources), pool=feed.pool and _moved(feed.pool, paths))
