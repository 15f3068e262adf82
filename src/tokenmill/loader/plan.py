"""What a loader needs of a sample order: the rows of each step, and a state.

`Loader` makes its plan from a `Request`: `loader.megatron.MegatronPlan(request)` for
`order="megatron"`, `loader.scatter.ScatterPlan(request)` for `scatter=`, and otherwise
`loader.mixture.MixturePlan(request)`. A plan refuses the options that it cannot honour.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenmill.core.ranks import Share
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.sought import Passages
from tokenmill.objectives.base import Objective
from tokenmill.order.inverse import Holders
from tokenmill.order.pieces import OrderWindow, Pieces


class Weighted(NamedTuple):
    corpus: Corpus
    weight: float | None  # None, for all sources or for none: by size.
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """A loader's arguments."""

    sources: Sequence[Weighted]
    objective: Objective
    batch_size: int  # Over all ranks.
    seed: int
    share: Share
    epochs: int | None = None
    num_samples: int | None = None
    schedule: Sequence[tuple[int, Sequence[float]]] = ()  # A first sample, and its weights.
    sampler: str | None = None
    scatter: Any = None


class Part(NamedTuple):
    """The rows that one corpus gives to a batch."""

    corpus: Corpus
    pieces: Pieces
    places: Sequence[int]  # For each of those rows, its row in this rank's batch.


class Draw(NamedTuple):
    """A rank's batch. The parts' places, together, count from 0; rows after them are padding."""

    objective: Objective
    parts: Sequence[Part]
    num_rows: int


class Plan(Protocol):
    """It keeps no cursor: the loader counts the steps, from 1."""

    @property
    def samples_per_epoch(self) -> int: ...

    def draw(self, step: int) -> Draw | None:
        """This rank's rows, or None on all ranks after the last step. Threads call it at once."""

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        """Those of `steps`, which are some, in which this rank's rows hold part of a passage."""

    def state(self, step: int) -> dict[str, Any]:
        """JSON, equal on all ranks, for a loader that has consumed `step`."""

    def load(self, state: Mapping[str, Any], allow_change: bool) -> int:
        """Take over `state` and return its step, or refuse it and stay unchanged."""

    def report(self, step: int) -> list[dict[str, Any]]:
        """For each source after `step`: `name`, `weight`, `samples`, `passes`, `tokens_dropped`."""


class SourceWindow(NamedTuple):
    """Where a source stands, counted in its own samples."""

    number: int
    corpus: Corpus
    sample: int
    window: OrderWindow
    following: Callable[[], OrderWindow | None]  # None if the loader ends before it.


@runtime_checkable
class KnowsWindows(Protocol):
    """A plan whose sources read a window at a time."""

    def windows(self, step: int) -> list[SourceWindow]:
        """Those of the remote sources as `step` begins, the most drawn first."""
