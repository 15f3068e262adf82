"""The `data.*` keys of a run on corpora."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.corpus.corpus import Corpus
from tokenmill.data.loader import Loader
from tokenmill.data.mixture_spec import parse_mixture
from tokenmill.objectives.base import Objective
from tokenmill.objectives.causal import Causal
from tokenmill.train.feeds import Feed, FeedSource
from tokenmill.train.loop import Batch

FixedSet = Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class SplitSource:
    corpus: Corpus
    weight: float | None
    train: Corpus
    valid: Corpus | None


@dataclass(frozen=True, kw_only=True)
class CorpusData:
    train: str | None = None  # A corpus's path without ".bin", or a mixture: "3 web 1 code".
    split: str = "949,50,1"  # Weights of each corpus's training, validation and test documents.
    seq_length: int
    batch_size: int  # Rows per optimizer step.
    packing: Literal["stream", "whole"] = "stream"
    isolate_documents: bool = False

    def __post_init__(self) -> None:
        require_counts(self, "data", "seq_length", "batch_size")

    def objective(self) -> Objective:
        return Causal(
            self.seq_length, packing=self.packing, isolate_documents=self.isolate_documents
        )

    def sources(self) -> list[SplitSource]:
        if not self.train:
            raise ConfigError("data.train is not set. Name a corpus: --set data.train=CORPUS")
        return [self._source(path, weight) for path, weight in parse_mixture(self.train)]

    def _source(self, path: str, weight: float | None) -> SplitSource:
        corpus = Corpus(path)
        train, valid, _ = corpus.split(self.split, allow_empty=("test",))
        if train is None:
            raise ConfigError(
                f"data.split={self.split} leaves nothing to train on. Raise its first weight."
            )
        return SplitSource(corpus, weight, train, valid)

    def feed(self, sources: list[SplitSource], seed: int) -> Feed:
        return Feed(
            sources=tuple(
                FeedSource(
                    path=os.path.abspath(source.corpus.path),
                    fingerprint=source.corpus.fingerprint,
                    weight=source.weight,
                )
                for source in sources
            ),
            split=self.split,
            objective=self.objective().settings(),
            batch_size=self.batch_size,
            seed=seed,
        )

    def validation_sets(self, sources: list[SplitSource], batches: int) -> dict[str, FixedSet]:
        """`valid`, or `valid/NAME` for each corpus of a mixture."""
        uses = Counter(source.corpus.name for source in sources)
        sets = {}
        for source in sources:
            name = source.corpus.name if uses[source.corpus.name] == 1 else source.corpus.path
            if source.valid is not None:
                label = "valid" if len(sources) == 1 else f"valid/{name}"
                sets[label] = self._fixed_set(source.valid, batches)
        return sets

    def _fixed_set(self, corpus: Corpus, batches: int) -> FixedSet:
        # The seed is fixed too, so that runs of different seeds are scored on the same samples.
        loader = Loader(
            corpus,
            self.objective(),
            batch_size=self.batch_size,
            world_size=1,
            backend="torch",
            epochs=1,
        )
        available = math.ceil(loader.samples_per_epoch / self.batch_size)
        return lambda: map(loader.batch_at, range(1, min(available, batches) + 1))
