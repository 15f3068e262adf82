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
from pathlib import Path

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

_log = logging.getLogger(__name__)


def trace(run_dir: StrPath, step: int) -> list[list[Piece]]:
    """For each row of the global batch of `step`, its pieces, as `Loader.trace` gives them."""
    require_whole(1, step=step)
    run = _fetched(run_dir)
    history, steps = _history_of(run, step)
    phases = [phase for phase in read_phases(history) if phase.first_step <= step]
    if not phases:
        raise DataError(
            f"{run_dir} records no corpus for step {step}. Give the --run-dir of a run that "
            "trained on corpora."
        )
    if step > (reached := last_step(run.metrics)) + 1:
        _log.warning("The run has reached step %d. This is what step %d would read.", reached, step)
    phase = phases[-1]
    spec, batches = phase.feed, _batches(phase, partial(_opened, run))
    rows = batches.trace(batches.step + len(steps) - bisect_left(steps, phase.first_step))
    is_renumbered = spec.shuffle_split or any(x.span or x.documents for x in spec.sources)
    return [list(map(_in_whole_corpus, row)) for row in rows] if is_renumbered else rows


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
        self._opened = cache(partial(_opened, run))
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
        path = list(self._specs)[self.corpora.index(passages.corpus)]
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


def _opened(run: RunFolder, path: str) -> Corpus:
    """In a project that was moved, a corpus lies to the current folder as it did to the run's."""
    try:
        return Corpus(path)
    except TokenmillError:
        record = run.read_record()
        if record and record.working_folder and os.path.isabs(path):
            with suppress(TokenmillError):
                return Corpus(os.path.relpath(path, record.working_folder))
        raise


def _history_of(run: RunFolder, step: int) -> tuple[Path, Sequence[int]]:
    """The record of the data that `step` read, and the steps through `step` that read from it."""
    record = run.read_record()
    if record is None or record.config.get("kind") != "multitask":
        return run.data_history, range(1, step + 1)
    tasks = read_tasks(run.metrics, record.config["tasks"])
    if step not in tasks:
        raise DataError(
            f"{run.path} has not logged step {step}, so its task is not known. Give a step up to "
            f"{max(tasks, default=0)}."
        )
    return run.data_history_of(tasks[step]), [
        n for n in tasks if n <= step and tasks[n] == tasks[step]
    ]
