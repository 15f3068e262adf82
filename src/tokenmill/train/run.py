"""A whole run: start or resume an experiment in a run folder, and train it to its last step."""

from __future__ import annotations

import logging
import os
from contextlib import closing
from functools import partial

from tokenmill.core.config import describe_changes
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.feeds import record_feed
from tokenmill.train.hooks import Evaluate, Report, SaveCheckpoint
from tokenmill.train.loop import Hook, run_loop
from tokenmill.train.metrics import EventsFile, MetricsFile
from tokenmill.train.run_folder import RunFolder, RunRecord
from tokenmill.train.schedules import learning_rate

logger = logging.getLogger(__name__)


def run(experiment: Experiment, folder: RunFolder, *, allow_change: bool) -> None:
    try:
        _run(experiment, folder, allow_change)
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch reports it as a plain `RuntimeError`.
        if "Memory" not in type(error).__name__ and "DefaultCPUAllocator" not in str(error):
            raise
        raise TokenmillError(
            "The run does not fit in memory. Lower train.micro_batch_size, data.batch_size or "
            "data.seq_length, or use a smaller model."
        ) from error


def _run(experiment: Experiment, folder: RunFolder, allow_change: bool) -> None:
    if (ranks := os.environ.get("WORLD_SIZE") or "1") != "1":
        raise ConfigError(
            f"WORLD_SIZE is {ranks}, but training runs on one process only. "
            "Start it without torchrun, or unset WORLD_SIZE."
        )
    job = experiment.prepare()
    record, settings = RunRecord.of(experiment, job), job.config.train
    with folder.locked():
        done = _resume(job, record, folder, allow_change)
        if done >= settings.steps:
            logger.info("%s is at step %d already. Raise train.steps to go on.", folder.path, done)
            return
        folder.write_record(record)
        if job.feed is not None:
            record_feed(folder.feeds, job.feed, done + 1, job.batches.state_dict())
        if done == 0:
            folder.write_tokenizer(job.tokenizer)
        else:
            logger.info("Resuming after step %d.", done)
        logger.info("Training %s.", job.summary)
        with (
            closing(MetricsFile(folder.metrics, done)) as metrics,
            closing(EventsFile(folder.path, done)) as events,
        ):
            hooks = _hooks(job, folder, Report(metrics, events, settings.log_every))
            batches = iter(job.batches)
            run_loop(
                job.driver,
                batches,
                partial(learning_rate, settings),
                hooks,
                first=done + 1,
                last=settings.steps,
            )
        logger.info("Saved %s.", folder.newest_checkpoint())


def _hooks(job: Job, folder: RunFolder, report: Report) -> list[Hook]:
    settings = job.config.train
    every, keep = settings.checkpoint_every, settings.keep_checkpoints
    return [
        report,
        Evaluate(job.driver, job.eval_sets, report, settings.eval_every),
        SaveCheckpoint(job.driver, job.batches, folder.checkpoints, report, every, keep),
    ]


def _resume(job: Job, record: RunRecord, folder: RunFolder, allow_change: bool) -> int:
    """Bring `job` to the newest checkpoint and return its step, or 0. Nothing is written."""
    old = folder.read_record()
    if old is None:
        return 0
    steps, changes = folder.checkpoints.steps(), record.changes_since(old)
    tokenizers = {old.tokenizer_fingerprint, record.tokenizer_fingerprint} - {None}
    if steps and len(tokenizers) > 1:
        raise ConfigError(
            f"{folder.path} was trained with another tokenizer than this corpus's, so their ids "
            "mean different things. Use a corpus of the same tokenizer, or a new run folder."
        )
    if changes and not allow_change:
        raise ConfigError(
            f"{folder.path} holds a run with other settings:\n{describe_changes(changes)}\n"
            "Pass --allow-change to go on with the new ones, or use a new run folder."
        )
    if steps:
        position = folder.checkpoints.load(job.driver, steps[-1])
        job.batches.load_state_dict(position.data, allow_change=allow_change)
    if changes:
        logger.info("Changed settings:\n%s", describe_changes(changes))
    return steps[-1] if steps else 0
