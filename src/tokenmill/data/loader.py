"""Training batches from a corpus."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from tokenmill.collate.backends import converter
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.data.ranks import find_share
from tokenmill.data.source import Piece, Source
from tokenmill.data.state import Cursor, State
from tokenmill.objectives.base import Objective
from tokenmill.order.steps import Steps, Stretch


class Loader:
    """An iterator of shuffled batches, each a pure function of the data, the seed and the step.

    `batch_size` is global: rank r gets the r-th contiguous slice of the rows. `rank` is the
    data-parallel rank; it and `world_size` default to the launcher's. A loader never ends unless
    it is given `epochs`; then its last batch is filled up with rows whose `loss_mask` is 0.
    Every batch is new memory, the caller's to keep or change.
    """

    def __init__(
        self,
        data: Corpus | StrPath | Mapping[Any, float],
        objective: Objective,
        *,
        batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        backend: str = "numpy",
        epochs: int | None = None,
    ) -> None:
        if isinstance(objective, type) or not isinstance(objective, Objective):
            raise ConfigError(
                f"objective is {objective!r}. Give one such as tokenmill.Causal(seq_length=1024)."
            )
        require_whole(1, batch_size=batch_size, epochs=1 if epochs is None else epochs)
        require_whole(0, seed=seed)
        self._objective = objective
        self._batch_size = int(batch_size)
        self._seed = int(seed)
        self._share = find_share(rank, world_size)
        self._share.require_even(self._batch_size)
        self._convert = converter(backend)
        self._source = Source(_only_corpus(data), objective, self._seed)
        self._builder = objective.builder(self._source.corpus)
        self._end = None if epochs is None else int(epochs) * self.samples_per_epoch
        self._steps = Steps((Stretch(first_step=1, first_sample=0, batch_size=self._batch_size),))
        self._step = 0
        self._consumed = 0

    @property
    def step(self) -> int:
        """The step of the last batch that `next` gave; 0 before the first."""
        return self._step

    @property
    def samples_per_epoch(self) -> int:
        """The rows, over all ranks, of one pass over the corpus."""
        return self._source.order.samples_per_epoch

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> NestedMap:
        samples, batch_size = self._global_batch(self._step + 1)
        if not samples:
            raise StopIteration
        batch = self._build(*self._own_part(samples, batch_size))
        # Only now, so that a read that failed can be tried again.
        self._step, self._consumed = self._step + 1, samples.stop
        return batch

    def batch_at(self, step: int) -> NestedMap:
        """This rank's batch of `step`, counted from 1. The loader stays where it is."""
        return self._build(*self._locate(step))

    def trace(self, step: int) -> list[list[Piece]]:
        """For each row of `batch_at(step)`, the pieces of documents in it; none for padding."""
        samples, num_rows = self._locate(step)
        return self._source.trace(samples) + [[] for _ in range(num_rows - len(samples))]

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as a few hundred bytes of JSON that are equal on all ranks."""
        return self._state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after the last batch that `state` counts, on any ranks and at any batch size.

        Another corpus, objective or seed is refused.
        """
        saved = State.from_dict(state)
        saved.require_same_data(self._state())
        self._steps = saved.steps_from_here(self._batch_size)
        self._step, self._consumed = saved.step, saved.sources[0].samples

    def _state(self) -> State:
        corpus = self._source.corpus
        cursor = Cursor(
            fingerprint=corpus.fingerprint,
            num_tokens=int(corpus.num_tokens),
            samples=self._consumed,
        )
        return State(
            settings={"seed": self._seed, **self._objective.settings()},
            step=self._step,
            sources=[cursor],
            stretches=list(self._steps.stretches),
        )

    def _global_batch(self, step: int) -> tuple[range, int]:
        samples, batch_size = self._steps.batch(step)
        if self._end is not None:
            samples = range(samples.start, min(samples.stop, self._end))
        return samples, batch_size

    def _own_part(self, samples: range, batch_size: int) -> tuple[range, int]:
        """This rank's samples of a global batch, and its number of rows with the padding."""
        rows = self._share.rows(batch_size)
        return samples[rows.start : rows.stop], len(rows)

    def _locate(self, step: int) -> tuple[range, int]:
        require_whole(1, step=step)
        samples, batch_size = self._global_batch(int(step))
        if not samples:
            raise ConfigError(
                f"Step {step} would begin after sample {samples.start:,}, and this loader's epochs "
                f"end with sample {self._end:,}. Ask for an earlier step, or for more epochs."
            )
        return self._own_part(samples, batch_size)

    def _build(self, samples: range, num_rows: int) -> NestedMap:
        batch = self._builder(self._source.read(samples), num_rows)
        for key, array in batch.items():
            batch[key] = self._convert(array)
        return batch


def _only_corpus(data: object) -> Corpus:
    if isinstance(data, Mapping):
        if len(data) != 1:
            raise ConfigError(
                f"data names {len(data)} corpora, and a Loader reads one. Give one corpus; "
                "tokenmill preprocess builds it from any number of input files."
            )
        [(data, weight)] = data.items()
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise ConfigError(f"The corpus's weight is {weight!r}. Give a number above 0.")
    if isinstance(data, Corpus):
        return data
    if isinstance(data, str | os.PathLike):
        return Corpus(data)
    cause = "None, which a split of weight 0 gives" if data is None else f"a {type(data).__name__}"
    raise ConfigError(f"data is {cause}. Give a Corpus or its path.")
