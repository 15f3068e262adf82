"""From a step of a run back to the files and lines that it trained on."""

from __future__ import annotations

import logging
import os
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.core.errors import DataError, TokenmillError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.source import Piece
from tokenmill.objectives.catalog import objective_from
from tokenmill.runs.data_history import read_phases
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.metrics import last_step, read_tasks
from tokenmill.runs.mirror import fetch_run

_log = logging.getLogger(__name__)


def trace(run_dir: StrPath, step: int) -> list[list[Piece]]:
    """For each row of the global batch of `step`, its pieces, as `Loader.trace` gives them."""
    require_whole(1, step=step)
    read = "config.json", "data*.json", "metrics.jsonl"
    run = RunFolder(fetch_run(run_dir, existing=True, files=read, checkpoint_files=()))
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
    spec = phase.feed
    pool_objective = objective_from(spec.pool.objective) if spec.pool else None
    batches = spec.batches(objective_from(spec.objective), pool_objective, partial(_opened, run))
    batches.load_state_dict(phase.state)
    rows = batches.trace(batches.step + len(steps) - bisect_left(steps, phase.first_step))
    return [list(map(_in_whole_corpus, row)) for row in rows] if spec.shuffle_split else rows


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
