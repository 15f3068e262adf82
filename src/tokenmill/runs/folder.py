"""The files of a run folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, atomic_folder, discard_folder, storage_errors
from tokenmill.core.locks import exclusive
from tokenmill.runs.checkpoints import Checkpoints, require_mounted
from tokenmill.runs.metrics import last_step, read_losses
from tokenmill.tokenizers.base import Tokenizer

_FORMAT = "tokenmill run"
_VERSION = 1
_SAVED_FORMAT, _SAVED_VERSION = "tokenmill last save", 1


@dataclass(frozen=True, kw_only=True)
class TextFormat:
    """How the texts that a run trains on begin and end."""

    start_ids: tuple[int, ...] | None = None  # None if the corpora do not say, or disagree.
    end_ids: tuple[int, ...] = ()  # Each ends a text or a turn. The usual one is first.
    chat_templates: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What config.json holds."""

    config: dict[str, Any]  # Resolved.
    derived: tuple[str, ...]  # The keys whose values followed from others.
    fingerprints: dict[str, str]  # The content behind each key that holds a path.
    tokenizer_fingerprint: str | None
    special_ids: dict[str, int] = field(default_factory=dict)
    working_folder: str | None = None  # What the config's relative paths start from.
    text_format: TextFormat | None = None


@dataclass(frozen=True, kw_only=True)
class _LastSave:
    """What saved.json holds. It lies outside checkpoints/, so that it tells when those are gone."""

    step: int


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.parameters = self.path / "parameters.txt"
        self.evaluations = self.path / "eval"
        self.data_history = self.path / "data.json"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config = self.path / "config.json"
        self._last_save = self.path / "saved.json"

    def require_mounted(self) -> None:
        for path in (self._config, self.metrics, self.checkpoints.root):
            require_mounted(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder if need be, and be its only writer."""
        with storage_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        busy = f"another process is training in {self.path}. Stop it, or use another run folder."
        with exclusive(self.path / ".lock", busy):
            yield

    def data_history_of(self, task: str) -> Path:
        return self.path / f"data-{task}.json"

    def data_histories(self) -> list[Path]:
        """The run's one, or those of its tasks."""
        alone = self.data_history
        return [alone] if alone.exists() else sorted(self.path.glob("data-*.json"))

    def has_begun(self) -> bool:
        return self._config.exists()

    def read_record(self) -> RunRecord | None:
        """The record of the run that is here, if one is."""
        require_mounted(self._config)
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

    def saved_step(self) -> int:
        """The step that was last noted as saved, or 0."""
        if not self._last_save.exists():
            return 0
        path = self._last_save
        return load_config(path, _LastSave, format=_SAVED_FORMAT, version=_SAVED_VERSION).step

    def note_saved(self, step: int) -> None:
        if step != self.saved_step() or not self._last_save.exists():
            saved = _LastSave(step=step)
            save_config(self._last_save, saved, format=_SAVED_FORMAT, version=_SAVED_VERSION)

    def refuse_lost_checkpoints(self) -> None:
        """For a run without a checkpoint: refuse it if it has logged steps, and once had one."""
        if (logged := last_step(self.metrics)) and self._had_saved(logged):
            raise DataError(
                f"{self.path} has trained to step {logged} and saved, but {self.checkpoints.root} "
                "holds no checkpoint. Mount their volume or put them back. To start over, use a "
                "new run folder."
            )

    def _had_saved(self, logged: int) -> bool:
        if self.saved_step() or (self.path / "best").is_symlink():
            return True
        if self._last_save.exists():  # Steps are logged while the first save is still under way.
            return False
        # The first release kept no saved.json. But it logged no step before the last was saved,
        # and a checkpoint that was due waited only for a finite loss.
        record = self.read_record()
        every = record.config["train"]["checkpoint_every"] if record else 0
        if not 0 < every < logged:
            return False
        return any(every <= step < logged for step, _ in read_losses(self.metrics, None)[0])

    def newest_checkpoint(self) -> Path:
        if steps := self.checkpoints.steps():
            return self.checkpoints.folder(steps[-1])
        self.refuse_lost_checkpoints()
        if self.has_begun():
            raise DataError(f"{self.path} has no checkpoint yet. Let the run train for longer.")
        raise DataError(f"{self.path} is not a run folder. Give the --run-dir of a training run.")
