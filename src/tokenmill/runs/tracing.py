"""From a step of a run to the files and lines that it trained on, and from those to the steps."""

from __future__ import annotations

import logging
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError, TokenmillError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.selection import places_among
from tokenmill.corpus.splits import SPLIT_NAMES
from tokenmill.loader.loader import Loader
from tokenmill.loader.sought import Passages, checked_step, sorted_steps
from tokenmill.loader.source import Piece
from tokenmill.objectives.catalog import objective_from
from tokenmill.order.inverse import Holders
from tokenmill.runs.data_history import BatchSpec, DataPhase, Interleaved, Stacked, read_phases
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.metrics import last_step, read_tasks
from tokenmill.runs.mirror import fetch_run
from tokenmill.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_tokenizers: dict[object, Tokenizer | None] = {}


def trace(run_dir: StrPath, step: int) -> list[list[Piece]]:
    """For each row of the global batch of `step`, its pieces, as `Loader.trace` gives them."""
    return TracedStep(run_dir, step).pieces()


class TracedStep:
    """One step's batch, made again from what the run recorded."""

    def __init__(self, run_dir: StrPath, step: int) -> None:
        require_whole(1, step=step)
        run = _fetched(run_dir)
        self.task, steps = _task_of(run, step)  # Its name, in a run of several.
        history = run.data_history if self.task is None else run.data_history_of(self.task)
        phases = [phase for phase in read_phases(history) if phase.first_step <= step]
        if not phases:
            raise DataError(
                f"{run_dir} records no corpus for step {step}. Give the --run-dir of a run that "
                "trained on corpora."
            )
        if step > (reached := last_step(run.metrics)) + 1:
            message = "The run has reached step %d. This is what step %d would read."
            _log.warning(message, reached, step)
        self._spec, self._opened = phases[-1].feed, cache(partial(opened_corpus, run))
        batches = _batches(phases[-1], self._opened)
        own = batches.step + len(steps) - bisect_left(steps, phases[-1].first_step)
        self._parts = [(batches, own)] if isinstance(batches, Loader) else batches.parts_of(own)

    def pieces(self) -> list[list[Piece]]:
        spec, rows = self._spec, [row for loader, own in self._parts for row in loader.trace(own)]
        is_renumbered = spec.shuffle_split or any(x.span or x.documents for x in spec.sources)
        return [list(map(_in_whole_corpus, row)) for row in rows] if is_renumbered else rows

    def batch(self) -> dict[str, Any]:
        parts = [loader.batch_at(own) for loader, own in self._parts]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def tokenizer(self) -> Tokenizer | None:
        """With the commands that the objective adds."""
        corpora = (self._opened(source.path) for source in self._spec.sources)
        if (corpus := next((x for x in corpora if x.tokenizer_fingerprint), None)) is None:
            return None
        key = corpus.tokenizer_fingerprint, repr(self._spec.objective)
        if key not in _tokenizers:  # Loading one takes longer than all the rest.
            own = getattr(objective_from(self._spec.objective), "tokenizer", None)
            _tokenizers[key] = own(corpus) if own else corpus.tokenizer
        return _tokenizers[key]


def steps_of(
    run_dir: StrPath, corpus: Corpus | StrPath, document: int, until: int | None = None
) -> list[int]:
    """The steps of a run whose `trace` names `corpus[document]`, in order: up to and including
    `until`, or the step that the run has reached.
    """
    data = RunData(run_dir)
    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    passages = Passages.of_document(corpus, document).among(data.corpora)
    if not any(map(passages.lie_in, data.corpora)):
        raise ConfigError(
            f"{run_dir} did not train on {corpus.name}. Give one of its corpora, such as "
            f"{data.corpora[0].path}."
        )
    return sorted_steps(data.steps_holding(passages, until).numbers)


class RunData:
    """The corpora that a run has trained on, through all its changes and tasks."""

    def __init__(self, run_dir: StrPath) -> None:
        run = _fetched(run_dir)
        self.reached = last_step(run.metrics)
        self._opened = cache(partial(opened_corpus, run))
        record = run.read_record()
        # Each record of data, with the steps that read from it, or None for all steps.
        self._histories: list[tuple[Sequence[DataPhase], Ints | None]]
        if record and record.config.get("kind") == "multitask":
            tasks = read_tasks(run.metrics, record.config["tasks"])
            self._histories = [
                (
                    read_phases(run.data_history_of(name)),
                    np.array([step for step in tasks if tasks[step] == name], np.int64),
                )
                for name in record.config["tasks"]
            ]
        else:
            self._histories = [(read_phases(run.data_history), None)]
        feeds = [phase.feed for phases, _ in self._histories for phase in phases]
        self._specs: dict[str, BatchSpec] = {}  # By a corpus's path, the last that names it.
        for spec in (each for feed in feeds for each in (feed.pool, feed) if each):
            for source in spec.sources:
                source.require_same(self._opened(source.path))
                self._specs[source.path] = spec
        if not self._specs:
            raise DataError(
                f"{run_dir} records no corpus. Give the --run-dir of a run that trained on corpora."
            )
        self.corpora = list(map(self._opened, self._specs))
        self._batches = cache(lambda h, p: _batches(self._histories[h][0][p], self._opened))
        self._part = cache(
            lambda path, n: self._specs[path].part(self._opened(path), n, allow_empty=True)
        )

    def last_step(self, given: int | None) -> int:
        return self.reached if given is None else checked_step("step", given)

    def splits_of(self, passages: Passages) -> list[str | None]:
        """The split that each passage's document is in, under the run's last settings."""
        contents = [corpus.fingerprint for corpus in self.corpora]
        path = list(self._specs)[contents.index(passages.corpus.fingerprint)]
        names = np.full(len(passages.documents), None, object)
        for number, name in enumerate(SPLIT_NAMES):
            if (part := self._part(path, number)) is not None:
                names[places_among(part.documents, passages.documents)[0]] = name
        return list(names)

    def steps_holding(self, passages: Passages, until: int | None) -> Holders:
        until, found = self.last_step(until), []
        for number, (phases, own) in enumerate(self._histories):
            ends = [*(phase.first_step for phase in phases), until + 1]
            for place, (first, stop) in enumerate(pairwise(ends)):
                if first >= (stop := min(stop, until + 1)):
                    continue
                batches = self._batches(number, place)
                steps = None if own is None else own[(own >= first) & (own < stop)]
                count, begin = stop - first if steps is None else len(steps), batches.step + 1
                held = batches.steps_holding(passages, range(begin, begin + count)).shifted(-begin)
                found.append(held.shifted(first) if steps is None else held.mapped(steps.take))
        return Holders.joined(found)


def _fetched(run_dir: StrPath) -> RunFolder:
    read = "config.json", "data*.json", "metrics.jsonl"
    return RunFolder(fetch_run(run_dir, existing=True, files=read, checkpoint_files=()))


def _batches(phase: DataPhase, opened: Callable[[str], Corpus]) -> Loader | Interleaved | Stacked:
    """Those of the phase, before its first step."""
    spec = phase.feed
    pool_objective = objective_from(spec.pool.objective) if spec.pool else None
    batches = spec.batches(objective_from(spec.objective), pool_objective, opened)
    batches.load_state_dict(phase.state)
    return batches


def _in_whole_corpus(piece: Piece) -> Piece:
    """A shuffled split numbers its documents anew, and `inspect` takes the corpus's numbers."""
    split = piece.corpus
    assert split.parent is not None
    return replace(piece, corpus=split.parent, document=int(split.documents[piece.document]))


def opened_corpus(run: RunFolder, path: str) -> Corpus:
    """In a project that was moved, a corpus lies to the current folder as it did to the run's."""
    try:
        return Corpus(path)
    except TokenmillError:
        record = run.read_record()
        if record and record.working_folder and os.path.isabs(path):
            with suppress(TokenmillError):
                return Corpus(os.path.relpath(path, record.working_folder))
        raise


def _task_of(run: RunFolder, step: int) -> tuple[str | None, Sequence[int]]:
    """The task that `step` trained, if there are several, and its steps through `step`."""
    record = run.read_record()
    if record is None or record.config.get("kind") != "multitask":
        return None, range(1, step + 1)
    tasks = read_tasks(run.metrics, record.config["tasks"])
    if step not in tasks:
        raise DataError(
            f"{run.path} has not logged step {step}, so its task is not known. Give a step up to "
            f"{max(tasks, default=0)}."
        )
    return tasks[step], [n for n in tasks if n <= step and tasks[n] == tasks[step]]


def piece_facts(piece: Piece) -> dict[str, Any]:
    """The documents have the numbers that `inspect` takes."""
    names = ("document", "start", "stop", "path", "line")
    return {"corpus": piece.corpus.path, **{name: getattr(piece, name) for name in names}}
