"""How a model's training texts were laid out, which prompts must follow and no weight shows."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import StrPath, read_json
from tokenmill.corpus.corpus import Corpus
from tokenmill.models.base import Model
from tokenmill.models.glm import GLM
from tokenmill.models.hf import HFModel
from tokenmill.models.pretrained import DECODING_FILE, Pretrained, find_pretrained
from tokenmill.prepare.conversations.formats import ChatFormat
from tokenmill.runs.data_history import BatchSpec, read_phases
from tokenmill.runs.folder import RunFolder, TextFormat
from tokenmill.tokenizers.base import Tokenizer, require_same_tokenizer
from tokenmill.tokenizers.loading import load_tokenizer

_log = logging.getLogger(__name__)
_FORMAT = "tokenmill decoding"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Conventions:
    start_ids: tuple[int, ...] = ()  # Before every prompt.
    end_ids: tuple[int, ...] = ()  # Each ends a text. Without any, the tokenizer's does.
    objective: dict[str, Any] = field(default_factory=dict)  # As `Objective.settings` gives them.

    def save(self, folder: Path) -> None:
        save_config(folder / DECODING_FILE, self, format=_FORMAT, version=_VERSION)


def conventions_of(found: Pretrained, model: Model, tokenizer: Tokenizer | None) -> Conventions:
    spec = _last_batches(found) if found.run else None
    if found.run and (spec or not isinstance(model, GLM)):  # A GLM's cloze tasks read no corpus.
        record = RunFolder(found.run).read_record()
        ids = record.special_ids if record else {}
        eod = ids.get("eop" if spec and spec.objective.get("encoder_decoder") else "eod")
        trained = trained_format(found) or TextFormat()
        return Conventions(
            start_ids=trained.start_ids or (),
            end_ids=trained.end_ids or (() if eod is None else (eod,)),
            objective=spec.objective if spec else {},
        )
    if (found.path / DECODING_FILE).is_file():
        return load_config(
            found.path / DECODING_FILE, Conventions, format=_FORMAT, version=_VERSION
        )
    if isinstance(model, GLM) and model.config.block_positions:
        infilling: dict[str, Any] = {"objective": "BlankInfilling"}
        if tokenizer is not None:
            size = model.vocab_size
            infilling["task_mask"] = tokenizer.special_ids.get("gmask", size) < size
        return Conventions(objective=infilling)
    if found.layout != "hub":
        return Conventions()
    start = tokenizer.template()[0] if tokenizer else []
    return Conventions(start_ids=tuple(start), end_ids=_hub_end_ids(found.path))


def source_frame(
    model: Model, tokenizer: Tokenizer, conventions: Conventions
) -> tuple[list[int], list[int], int]:
    """For an encoder-decoder: the ids before and after a source, and the decoder's first."""
    assert isinstance(model, HFModel)
    if (start := model.config.decoder_start_id) is None:
        raise DataError("the model's config has no decoder_start_token_id. Add it.")
    if conventions.objective.get("encoder_decoder"):
        ids = tokenizer.special_ids
        return [ids["cls"]], [ids["mask"], ids["eos"]], start
    return *tokenizer.template(), start


def text_format_of(corpora: Sequence[Corpus], init_from: str | None = None) -> TextFormat:
    """That of a run on `corpora`. A first model's several end ids stay ends."""
    starts: set[tuple[int, ...] | None] = set()
    turn_ends: list[int] = []
    text_ends: list[int] = []
    templates: dict[str, str] = {}
    for corpus in corpora:
        framing = corpus.store.manifest.framing if corpus.store.manifest else None
        if framing is None:
            starts.add(None)
            continue
        chat, ids = ChatFormat.of_corpus(corpus), corpus.special_ids
        start = [ids["bos" if "bos" in ids else "cls"]] if "prepend_bos" in framing else []
        if "apply_template" in framing and corpus.tokenizer:
            before, after = corpus.tokenizer.template()
            start, text_ends = start + before, text_ends + after[-1:]
        text_ends += [ids["eod"]] if "append_eod" in framing else []
        if chat and corpus.tokenizer:
            own = chat.standalone(corpus.tokenizer.decode(start))
            if templates and own != templates:
                _log.warning("%s has a second chat template. An export has the first.", corpus.path)
            templates = templates or own
            turn_ends += chat.end_ids(corpus.tokenizer)
            start = start or chat.start_ids(corpus.tokenizer)
        starts.add(tuple(start))
    inherited = _end_ids_of(find_pretrained(init_from)) if init_from else ()
    ends = [*turn_ends, *text_ends, *(inherited if len(inherited) > 1 else ())]
    return TextFormat(
        start_ids=starts.pop() if len(starts) == 1 else None,
        end_ids=tuple(dict.fromkeys(ends)),
        chat_templates=templates,
    )


def trained_format(found: Pretrained) -> TextFormat | None:
    """A run's. tokenmill 0.1 recorded none, so there the corpora must still be in their place."""
    record = RunFolder(found.run).read_record() if found.run else None
    if record is None or record.text_format:
        return record.text_format if record else None
    spec = _last_batches(found)
    if spec is None or spec.objective.get("objective") not in ("Causal", "CausalStreams"):
        return None
    with suppress(TokenmillError):
        corpora = [Corpus(source.path) for source in spec.sources]
        if [each.fingerprint for each in corpora] == [each.fingerprint for each in spec.sources]:
            return text_format_of(corpora)
    return TextFormat()


def _last_batches(found: Pretrained) -> BatchSpec | None:
    assert found.run
    run, task = RunFolder(found.run), _task_of(found.path)
    phases = read_phases(run.data_history if task is None else run.data_history_of(task))
    return phases[-1].feed if phases else None


def _end_ids_of(found: Pretrained) -> tuple[int, ...]:
    if found.run:
        return (trained_format(found) or TextFormat()).end_ids
    return _hub_end_ids(found.path)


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
