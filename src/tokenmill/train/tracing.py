"""From a step of a run back to the files and lines that it trained on."""

from __future__ import annotations

import logging
from pathlib import Path

from tokenmill.core.errors import DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.data.source import Piece
from tokenmill.train.feeds import read_phases
from tokenmill.train.metrics import last_step
from tokenmill.train.run_folder import RunFolder

_log = logging.getLogger(__name__)


def trace(run_dir: StrPath, step: int) -> list[list[Piece]]:
    """For each row of the global batch of `step`, its pieces, as `Loader.trace` gives them."""
    require_whole(1, step=step)
    run = RunFolder(run_dir)
    phases = [phase for phase in read_phases(run.feeds) if phase.first_step <= step]
    if not phases:
        raise DataError(
            f"{Path(run_dir)} records no corpus for step {step}. Give the --run-dir of a run that "
            "trained on corpora."
        )
    if step > (reached := last_step(run.metrics)) + 1:
        _log.warning("The run has reached step %d. This is what step %d would read.", reached, step)
    phase = phases[-1]
    batches = phase.feed.batches()
    batches.load_state_dict(phase.state)
    return batches.trace(batches.step + 1 + step - phase.first_step)
