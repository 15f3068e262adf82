"""The layout of a run folder, and which changes of config a run may be resumed with."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import diff, from_data, load_config, save_config, to_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, exclusive, storage_errors
from tokenmill.runs.checkpoints import Checkpoints, atomic_folder, discard_folder
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.train.experiment import Experiment, Job

_FORMAT = "tokenmill run"
_VERSION = 1

FREE_KEYS = (
    "checks.asserts",
    "checks.numerics",
    "data.prefetch",
    "parallel.shard",
    "parallel.tensor",
    "placement.by_name",
    "placement.devices",
    "train.device",
    "train.steps",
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


def within_task(key: str) -> str:
    """`data.train` for `tasks.web.data.train`: a task's keys follow the rules of a lone run's."""
    return re.sub(r"^tasks\.\w+\.", "", key)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What config.json holds."""

    config: dict[str, Any]  # Resolved.
    derived: tuple[str, ...]  # The keys whose values followed from others.
    fingerprints: dict[str, str]  # The content behind each key that holds a path.
    tokenizer_fingerprint: str | None
    special_ids: dict[str, int] = field(default_factory=dict)
    working_folder: str | None = None  # What the config's relative paths start from.

    @staticmethod
    def of(experiment: Experiment, job: Job) -> RunRecord:
        return RunRecord(
            config=to_data(job.config),
            derived=tuple(diff(experiment, job.config)),
            fingerprints=job.fingerprints,
            tokenizer_fingerprint=job.tokenizer.fingerprint if job.tokenizer else None,
            special_ids=dict(job.special_ids),
            working_folder=os.getcwd(),
        )

    def experiment(self) -> Experiment:
        """The config as an object. Its classes must be loaded already: a file imports nothing."""
        return from_data(Experiment, self.config)

    def changes_since(self, old: RunRecord) -> dict[str, tuple[Any, Any]]:
        """The differences that make this another experiment than `old`."""
        # A derived value is judged by the keys it follows, and data by content, not by path.
        exempt = {*(set(old.derived) & set(self.derived)), *self.fingerprints}
        before = old.config
        with suppress(ConfigError):  # A key that was added since then had its default.
            before = to_data(old.experiment())
        changes = diff(before, self.config)
        exempt |= {key for key in changes if within_task(key) in FREE_KEYS}
        contents = diff(old.fingerprints, self.fingerprints)
        changes = {k: pair for k, pair in changes.items() if k not in exempt or k in contents}
        return changes | {f"{key} (its content)": pair for key, pair in contents.items()}


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.parameters = self.path / "parameters.txt"
        self.evaluations = self.path / "eval"
        self.feeds = self.path / "data.json"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config = self.path / "config.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder if need be, and be its only writer."""
        with storage_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        busy = f"another process is training in {self.path}. Stop it, or use another run folder."
        with exclusive(self.path / ".lock", busy):
            yield

    def feeds_of(self, task: str) -> Path:
        return self.path / f"data-{task}.json"

    def has_begun(self) -> bool:
        return self._config.exists()

    def read_record(self) -> RunRecord | None:
        """The record of the run that is here, if one is."""
        if self.has_begun():
            return load_config(self._config, RunRecord, format=_FORMAT, version=_VERSION)
        for path in (self.metrics, self.tokenizer, self.checkpoints.root):
            if path.exists():
                raise ConfigError(
                    f"{self.path} holds {path.name} but no config.json, so it is not a run that "
                    "can be resumed. Use another run folder."
                )
        return None

    def write_record(self, record: RunRecord) -> None:
        save_config(self._config, record, format=_FORMAT, version=_VERSION)

    def write_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        discard_folder(self.tokenizer)
        if tokenizer is not None:
            with atomic_folder(self.tokenizer) as folder:
                tokenizer.save(folder)

    def newest_checkpoint(self) -> Path:
        if steps := self.checkpoints.steps():
            return self.checkpoints.folder(steps[-1])
        if self.has_begun() and self.metrics.exists():
            raise DataError(f"{self.path} has no checkpoint yet. Let the run train for longer.")
        raise DataError(f"{self.path} is not a run folder. Give the --run-dir of a training run.")
