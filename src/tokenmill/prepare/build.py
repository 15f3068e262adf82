"""Decides whether to start, resume or refuse a build, and publishes its corpora."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import exclusive, storage_errors
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.manifest import read_manifest
from tokenmill.corpus.publish import publish
from tokenmill.corpus.writer import WriterState
from tokenmill.prepare.calls import Call
from tokenmill.prepare.checking import EngineMismatch
from tokenmill.prepare.journal import Entry, Journal
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.staging import Job, Staging
from tokenmill.tokenizers.engines import REFERENCE

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    corpora: list[Corpus]  # One for each key.
    engine: str | None  # The engine that ran; None if the corpora were up to date.


def build(job: Job, prefix: str, *, engine: str, overwrite: bool, append: bool) -> Built:
    paths = job.recipe.corpus_paths(prefix)
    with storage_errors(prefix), _claimed(prefix, paths), closing(Journal(prefix)) as journal:
        entry = _earlier_work(job.call, journal, prefix, overwrite)
        if entry is None or entry.state != "staged":
            if not overwrite and all([_up_to_date(path, job.call) for path in paths]):  # noqa: C419
                return Built(list(map(Corpus, paths)), None)
            entry = _stage(job, journal, entry, engine)
        _publish(journal, paths)
        return Built(list(map(Corpus, paths)), entry.engine)


@contextmanager
def _claimed(prefix: str, paths: list[str]) -> Iterator[None]:
    if not os.path.basename(prefix):
        raise ConfigError(f"The output prefix {prefix!r} has no name. Write it like {prefix}web.")
    os.makedirs(os.path.dirname(prefix) or ".", exist_ok=True)
    with ExitStack() as locks:
        for path in (prefix, *paths):
            busy = f"Another build is writing {path}. Wait for it, or use another prefix."
            locks.enter_context(exclusive(f"{path}.lock", busy))
        yield


def _earlier_work(call: Call, journal: Journal, prefix: str, overwrite: bool) -> Entry | None:
    """The entry to go on from. Work that is of no use to this call is removed, or protected."""
    try:
        earlier, entry = journal.load() or (None, None)
    except DataError:
        if not overwrite:
            raise
        earlier = entry = None
    if earlier is not None and entry is not None:
        if entry.state == "failed" and "on_bad_record" in call.options:
            # No record was bad up to the entry, so skipping would have written the same.
            skipping = {**earlier.options, "on_bad_record": call.options["on_bad_record"]}
            earlier = replace(earlier, options=skipping)
        difference = call.difference(earlier)
        if difference is None:
            _log.info("Continuing the interrupted build in %s.", journal.folder)
            return entry
        if entry.state == "staged":  # Its renames may have begun, and only it can end them.
            keys = tuple(earlier.options.get("json_keys", Recipe.json_keys))
            _publish(journal, Recipe(json_keys=keys).corpus_paths(prefix))
        elif entry.state == "running" and earlier.repeatable and not overwrite:
            raise ConfigError(
                f"{journal.folder} holds an interrupted build, and since then {difference}. "
                "Undo that to continue it, or pass --overwrite to start over."
            )
    journal.remove()
    return None


def _up_to_date(path: str, call: Call) -> bool:
    """False if the place is free. Raises if anything else than this call's corpus is in it."""
    found = [f"{path}.{end}" for end in ("idx", "bin", "json") if os.path.lexists(f"{path}.{end}")]
    if not found:
        return False
    advice = "Pass --overwrite to replace it, or use another prefix."
    try:
        manifest = read_manifest(path)
        if manifest is None:
            raise ConfigError(f"{found[0]} exists, and tokenmill did not write it. {advice}")
        if difference := call.difference(msgspec.convert(manifest.build, Call)):
            raise ConfigError(f"The corpus {path} exists, and {difference}. {advice}")
        Corpus(path)
    except ConfigError:
        raise
    except (TokenmillError, msgspec.ValidationError) as error:
        raise DataError(f"{error} To rebuild it, pass --overwrite.") from None
    return True


def _stage(job: Job, journal: Journal, entry: Entry | None, engine: str) -> Entry:
    keys = job.recipe.json_keys
    entry = entry or Entry([WriterState() for _ in keys], [{} for _ in keys], engine)
    if engine == REFERENCE:
        entry = replace(entry, engine=REFERENCE)
    journal.begin(job.call)
    try:
        return Staging(job, journal, replace(entry, state="running")).run()
    except EngineMismatch as mismatch:
        journal.remove()
        if not job.call.repeatable:
            raise DataError(
                f"{mismatch}, and the input cannot be read again. Pass --engine reference."
            ) from None
        _log.warning("%s. Starting over on the reference.", mismatch)
        return _stage(job, journal, None, REFERENCE)


def _publish(journal: Journal, paths: list[str]) -> None:
    for number, path in enumerate(paths):
        publish(journal.stage(number), path)
    journal.remove()
