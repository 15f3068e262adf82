"""An experiment is a config that fixes a run. Preparing it opens its data and gives a `Job`."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tokenmill.core.checks import ChecksConfig
from tokenmill.core.config import diff, field_types, flatten, from_data, to_data
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.keys import derive_key
from tokenmill.parallel.settings import ParallelConfig
from tokenmill.runs.data_history import BatchSpec
from tokenmill.runs.folder import RunRecord, TextFormat
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.train.loop import Batch, Driver
from tokenmill.train.settings import PlacementConfig, ThetaConfig, TrainConfig

if TYPE_CHECKING:
    from tokenmill.decoding.beams import BeamSearch

# A run may resume with other values of these, without --allow-change.
FREE_KEYS = (
    "checks.asserts",
    "checks.numerics",
    "data.prefetch",
    "parallel.shard",
    "parallel.shard_ranks",
    "parallel.tensor",
    "placement.by_name",
    "placement.devices",
    "train.device",
    "train.steps",
    "train.benchmarks",
    "train.benchmark_limit",
    "train.micro_batch_size",
    "train.log_every",
    "train.eval_every",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "train.keep_best",
    "train.early_stop_steps",
    "train.activation_checkpointing",
    "train.compile",
    "train.flex_attention",
    "train.spike_sigmas",
    "train.max_spike_steps",
    "train.max_skipped_steps",
)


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

    @abstractmethod
    def prepare(self) -> Job:
        """Open and check the data, and build the model. Nothing is written."""


class Batches(Protocol):
    """An endless stream of batches, whose position is JSON data."""

    def __iter__(self) -> Iterator[Batch]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None: ...


class Decoded(NamedTuple):
    scores: dict[str, float]
    outputs: list[tuple[str, str]]  # Each source, with what was decoded from it.


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Experiment  # With every derived value filled in.
    driver: Driver
    batches: Batches
    batch_spec: BatchSpec | None = None  # How to make `batches` again, if they can be traced.
    skip_steps: Collection[int] = ()  # Their batches are read and not trained on.
    tasks: Mapping[str, Job] = field(default_factory=dict)  # Of several: each has its own spec.
    eval_sets: Mapping[str, Callable[[], Iterable[Batch]]]  # Each call gives the same batches.
    test_sets: Mapping[str, Callable[[], Iterable[Batch]]] = field(default_factory=dict)  # At end.
    set_weights: Mapping[str, float] = field(default_factory=dict)  # Of a mixture's sets.
    decode_prompts: Callable[[], list[str]] | None = None  # What `eval --decode` continues.
    # In its place: decodes a whole set, by its name, a search and a limit of tokens.
    decode_set: Callable[[str, BeamSearch, int | None], Decoded] | None = None
    fingerprints: dict[str, str]  # The content behind each key that holds a path.
    tokenizer: Tokenizer | None = None
    special_ids: Mapping[str, int] = field(default_factory=dict)  # The corpus's own end token.
    text_format: TextFormat | None = None
    drops: Callable[[], list[str]] = list  # For the log: what the batches so far have left out.
    set_notes: Sequence[str] = ()  # For the log: what the scores of the sets stand for.
    warnings: Callable[[], list[str]] = list  # Of the data, for the start of a run.
    # For the log: how often each corpus will have been read after so many more steps, if known.
    passes: Callable[[int], str] = lambda steps: ""
    summary: str  # For the log: what is trained, on what.


def record_of(experiment: Experiment, job: Job) -> RunRecord:
    return RunRecord(
        config=to_data(job.config),
        derived=tuple(diff(experiment, job.config)),
        fingerprints=job.fingerprints,
        tokenizer_fingerprint=job.tokenizer.fingerprint if job.tokenizer else None,
        special_ids=dict(job.special_ids),
        working_folder=os.getcwd(),
        text_format=job.text_format,
    )


def recorded_experiment(record: RunRecord) -> Experiment:
    """The config as an object. Its classes must be loaded already: a file imports nothing."""
    return from_data(Experiment, record.config)


def changes_between(old: RunRecord, new: RunRecord) -> dict[str, tuple[Any, Any]]:
    """The differences that make `new` another experiment than `old`."""
    # A derived value is judged by the keys it follows, and data by content, not by path.
    exempt = {*(set(old.derived) & set(new.derived)), *new.fingerprints}
    before = old.config
    with suppress(ConfigError):  # A key that was added since then had its default.
        before = to_data(recorded_experiment(old))
    changes = diff(before, new.config)
    exempt |= {key for key in changes if _is_free(within_task(key))}
    contents = diff(old.fingerprints, new.fingerprints)
    changes = {k: pair for k, pair in changes.items() if k not in exempt or k in contents}
    return changes | {f"{key} (its content)": pair for key, pair in contents.items()}


def _is_free(key: str) -> bool:
    return key in FREE_KEYS or key.rpartition(".")[0] in FREE_KEYS  # A part of a mapping.


def basis_of(record: RunRecord, weights: Sequence[float] = ()) -> str:
    """A digest of what losses are measured on: those of two bases cannot be compared.

    `weights` are those of the sets that make up the score.
    """
    measured = ("data.", "train.best_", "train.eval_batches")
    keys = {k: x for k, x in flatten(record.config).items() if within_task(k).startswith(measured)}
    keys |= {key: 0 for key in keys if within_task(key) in FREE_KEYS}
    # A run from before this key keeps its basis.
    keys = {k: x for k, x in keys.items() if x or within_task(k) != "data.shuffle_split"}
    keys = {k: x for k, x in keys.items() if within_task(k) != "data.skip_steps"}
    if weights:
        keys["set weights"] = list(weights)
    return f"{derive_key(repr(sorted((keys | record.fingerprints).items()))):x}"


def within_task(key: str) -> str:
    """`data.train` for `tasks.web.data.train`: a task's keys follow the rules of a lone run's."""
    return re.sub(r"^tasks\.\w+\.", "", key)
