"""How a model's training texts were laid out, which prompts must follow and no weight shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, read_json
from tokenmill.models.base import Model
from tokenmill.models.glm import GLM
from tokenmill.models.pretrained import Pretrained
from tokenmill.runs.data_history import read_phases
from tokenmill.runs.folder import RunFolder
from tokenmill.tokenizers.base import Tokenizer, require_same_tokenizer
from tokenmill.tokenizers.loading import load_tokenizer

_FILE = "tokenmill_decoding.json"
_FORMAT = "tokenmill decoding"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Conventions:
    start_ids: tuple[int, ...] = ()  # Before every prompt.
    end_ids: tuple[int, ...] = ()  # Each ends a text. Without any, the tokenizer's does.
    objective: dict[str, Any] = field(default_factory=dict)  # As `Objective.settings` gives them.

    def save(self, folder: Path) -> None:
        save_config(folder / _FILE, self, format=_FORMAT, version=_VERSION)


def conventions_of(found: Pretrained, model: Model, tokenizer: Tokenizer | None) -> Conventions:
    if found.run:
        run = RunFolder(found.run)
        record, task = run.read_record(), _task_of(found.path)
        phases = read_phases(run.data_history if task is None else run.data_history_of(task))
        eod = record.special_ids.get("eod") if record else None
        objective = phases[-1].feed.objective if phases else {}
        return Conventions(end_ids=() if eod is None else (eod,), objective=objective)
    if (found.path / _FILE).is_file():
        return load_config(found.path / _FILE, Conventions, format=_FORMAT, version=_VERSION)
    if isinstance(model, GLM) and model.config.block_positions:
        infilling: dict[str, Any] = {"objective": "BlankInfilling"}
        if tokenizer is not None:
            size = len(model.output_weight)
            infilling["task_mask"] = tokenizer.special_ids.get("gmask", size) < size
        return Conventions(objective=infilling)
    if found.layout != "hub":
        return Conventions()
    start = tokenizer.template()[0] if tokenizer else []
    return Conventions(start_ids=tuple(start), end_ids=_hub_end_ids(found.path))


def _task_of(checkpoint: Path) -> str | None:
    """Of several tasks, the first by name lies at the top of a checkpoint."""
    path = checkpoint / "tasks.json"
    return min(read_json(path)) if path.is_file() else None


def _hub_end_ids(folder: Path) -> tuple[int, ...]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        content = read_json(path) if path.is_file() else None
        if isinstance(content, dict) and (ids := content.get("eos_token_id")) is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(type(each) is int for each in ids):
                raise DataError(f"{path} has an eos_token_id that is no id. Correct it.")
            return tuple(ids)
    return ()


def tokenizer_of(found: Pretrained, given: StrPath | Tokenizer | None) -> Tokenizer | None:
    """The stored tokenizer, or else the `given` one. A run refuses any but its own."""
    if given is None:
        return found.tokenizer()
    tokenizer = load_tokenizer(given)
    record = RunFolder(found.run).read_record() if found.run else None
    if record:
        require_same_tokenizer(
            [(str(given), tokenizer.fingerprint), (str(found.run), record.tokenizer_fingerprint)],
            "Leave out --tokenizer",
            ConfigError,
        )
    return tokenizer
