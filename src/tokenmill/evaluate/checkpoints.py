"""Evaluating a run from another process: once, or checkpoint by checkpoint as it trains."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from tokenmill.core.config import require
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import StrPath
from tokenmill.core.remote import is_url
from tokenmill.evaluate.scoring import Evaluation, Scorer
from tokenmill.models.devices import describe, find_device
from tokenmill.runs.folder import RunFolder
from tokenmill.train.run import memory_errors

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def evaluate_run(
    run_dir: StrPath,
    *,
    sets: str | Sequence[str] = (),
    step: int | Literal["best"] | None = None,
    follow: bool = False,
    timeout: float | None = None,
    decode: bool = False,
    prompts: str | Sequence[str] = (),
    on_result: Callable[[Evaluation], None] | None = None,
    device: str = "auto",
    **decoding: Any,
) -> list[Evaluation]:
    """Score the run's newest checkpoint, or that of `step`, on `sets` or its validation sets.

    With `follow`, take each checkpoint that is not done yet, and wait for more until the run ends,
    or none has come for `timeout` seconds. `decode` continues `prompts`, or the experiment's own,
    with the `decoding` options of `generate`. Results are kept in the run's `eval` folder.
    `device` is as for `train.device`, and need not be the run's.
    """
    sets, prompts = ([x] if isinstance(x, str) else x for x in (sets, prompts))
    decode = decode or bool(prompts)
    require(timeout is None or (follow and timeout > 0), "timeout", timeout, "seconds, with follow")
    require(step is None or not follow, "step", step, "a step or follow, not both")
    if decoding and not decode:
        raise ConfigError(f"{next(iter(decoding))} is for decoding. Add --decode, or leave it out.")
    device = str(device)
    if (found := find_device(device, "device")).type != "cpu":
        logger.info("Evaluating on %s.", describe(found))
    if is_url(run_dir):
        raise ConfigError(
            f"eval writes into the run's folder, and {run_dir} is a URL. "
            "Copy the run to a local folder."
        )
    folder = RunFolder(os.path.abspath(run_dir))
    scorer: Scorer | None = None

    def current_scorer() -> Scorer:
        nonlocal scorer
        if (record := folder.read_record()) is None:
            raise DataError(f"{folder.path} is not a run folder. Give a run's --run-dir.")
        if scorer is None or scorer.record != record:  # A resume may have changed the settings.
            scorer = Scorer(folder, record, sets, prompts if decode else None, decoding, device)
        return scorer

    results = []
    steps = _as_they_come(folder, current_scorer, timeout) if follow else [_chosen(folder, step)]
    with memory_errors():
        for number in steps:
            if result := current_scorer().evaluate(number, again=not follow):
                results.append(result)
                if on_result is not None:
                    on_result(result)
            elif not follow:
                raise DataError(f"{folder.path} has moved on from step {number}. Run this again.")
    return results


def _chosen(folder: RunFolder, step: int | Literal["best"] | None) -> int:
    folder.newest_checkpoint()  # Says why, if there is none.
    steps = folder.checkpoints.steps()
    wanted = folder.checkpoints.position(steps[-1]).best.step if step == "best" else step
    if step is not None and wanted not in steps:
        raise ConfigError(
            f"{folder.path} has no checkpoint for the step {step!r}. "
            f"Choose from: {', '.join(map(str, steps))}."
        )
    return wanted or steps[-1]


def _as_they_come(
    folder: RunFolder, scorer: Callable[[], Scorer], timeout: float | None
) -> Iterator[int]:
    """Each checkpoint's step, the oldest first, through the run's last."""
    seen: set[int] = set()
    idle_since: float | None = None
    while True:
        steps = folder.checkpoints.steps()
        seen.intersection_update(steps)
        if new := [step for step in steps if step not in seen]:
            yield new[0]
            seen.add(new[0])
            idle_since = None
            continue
        if folder.has_begun():
            scorer()  # Refuses a wrong set now, not at the first checkpoint.
        if steps and _is_last(folder, steps[-1], scorer()):
            return
        if idle_since is None:
            idle_since = time.monotonic()
            if len(seen) == 0:
                logger.info("Waiting for the first checkpoint in %s.", folder.path)
        if timeout is not None and time.monotonic() - idle_since > timeout:
            raise TokenmillError(
                f"{folder.path} has had no new checkpoint for {timeout:g} seconds. Check that it "
                "is training, or raise --timeout."
            )
        time.sleep(_POLL_SECONDS)


def _is_last(folder: RunFolder, step: int, scorer: Scorer) -> bool:
    settings = scorer.job.config.train
    try:
        stalled = folder.checkpoints.position(step).best.has_stalled(settings.early_stop_steps)
    except TokenmillError:
        if folder.checkpoints.folder(step).exists():
            raise
        return False
    return stalled or step >= settings.last_step
