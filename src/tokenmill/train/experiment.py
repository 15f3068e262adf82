"""An experiment is a config that fixes a run. Preparing it opens its data and gives a `Job`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Protocol

from tokenmill.core.checks import ChecksConfig
from tokenmill.core.config import field_types, from_data
from tokenmill.core.errors import require_whole
from tokenmill.parallel.settings import ParallelConfig
from tokenmill.runs.feeds import Feed
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.train.loop import Batch, Driver
from tokenmill.train.settings import TrainConfig
from tokenmill.train.theta_settings import PlacementConfig, ThetaConfig


@dataclass(frozen=True, kw_only=True)
class Experiment(ABC):
    """A frozen config that fixes a run, with the keys that every experiment has. For a problem of
    your own, derive from `Task` or `RecordTask`. A section may be given as a dict of its keys.
    """

    seed: int = 0  # For the initial weights, the order of samples and dropout.
    train: TrainConfig
    theta: ThetaConfig = field(default_factory=ThetaConfig)
    checks: ChecksConfig = field(default_factory=ChecksConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        require_whole(0, seed=self.seed)
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Mapping) and is_dataclass(kind := field_types(type(self))[name]):
                object.__setattr__(self, name, from_data(kind, value, name))

    def following(self, given: Collection[str]) -> Experiment:
        """This config once the keys `given` were overridden, if other keys must follow them."""
        return self

    def on_device(self, device: str) -> Experiment:
        """This config on `device`. Unless that is "auto", it holds all the weights."""
        placement = self.placement if device == "auto" else PlacementConfig()
        return replace(self, train=replace(self.train, device=device), placement=placement)

    @abstractmethod
    def prepare(self) -> Job:
        """Open and check the data, and build the model. Nothing is written."""


class Batches(Protocol):
    """An endless stream of batches, whose position is JSON data."""

    def __iter__(self) -> Iterator[Batch]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Experiment  # With every derived value filled in.
    driver: Driver
    batches: Batches
    feed: Feed | None = None  # How to make `batches` again, if they can be traced.
    tasks: Mapping[str, Job] = field(default_factory=dict)  # Of several: each has its own feed.
    eval_sets: Mapping[str, Callable[[], Iterable[Batch]]]  # Each call gives the same batches.
    test_sets: Mapping[str, Callable[[], Iterable[Batch]]] = field(default_factory=dict)  # At end.
    decode_prompts: Callable[[], list[str]] | None = None  # What `eval --decode` continues.
    fingerprints: dict[str, str]  # The content behind each key that holds a path.
    tokenizer: Tokenizer | None = None
    special_ids: Mapping[str, int] = field(default_factory=dict)  # The corpus's own end token.
    drops: Callable[[], list[str]] = list  # For the log: what the batches so far have left out.
    summary: str  # For the log: what is trained, on what.
