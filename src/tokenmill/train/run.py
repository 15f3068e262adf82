"""A whole run: start or resume an experiment in a run folder, and train it to its last step."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tokenmill.core.config import describe_changes, from_data
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.core.files import atomic_write, storage_errors
from tokenmill.core.ranks import Ranks, current_ranks, joined
from tokenmill.runs.checkpoints import BackgroundSave, Best, Health, Position, Switch, Write
from tokenmill.runs.data_history import record_phase
from tokenmill.runs.figures import loss_curve, parameter_table
from tokenmill.runs.folder import RunFolder, RunRecord
from tokenmill.runs.metrics import (
    EventsFile,
    MetricsFile,
    copy_through,
    last_step,
    read_losses,
    steps_with,
)
from tokenmill.runs.mirror import mirror_run
from tokenmill.tokenizers.base import require_same_tokenizer
from tokenmill.train.evaluation import set_names, weights_in
from tokenmill.train.experiment import (
    Experiment,
    Job,
    basis_of,
    changes_between,
    record_of,
    within_task,
)
from tokenmill.train.hooks import (
    Interruption,
    NoReport,
    Report,
    SaveCheckpoint,
    ScoreAtEnd,
    ScoreBenchmarks,
    Scores,
    Validate,
    WatchLoss,
    watched_set,
)
from tokenmill.train.loop import Hook, Step, run_loop
from tokenmill.train.schedules import describe_leap, learning_rate
from tokenmill.train.settings import TrainConfig

logger = logging.getLogger(__name__)

_SHOWN_STEPS = 10


# Gives what scores a job's benchmarks, by set. It refuses bad ones before the first step.
BenchmarksOf = Callable[[Job], Scores]


class Branch(NamedTuple):
    """The checkpoint of another run that a new one goes on from."""

    folder: RunFolder
    step: int


def run(
    experiment: Experiment,
    folder: RunFolder,
    *,
    allow_change: bool,
    branch: Branch | None = None,
    benchmarks_of: BenchmarksOf = lambda job: dict,
) -> None:
    with joined() as ranks, memory_errors():
        _run(experiment, folder, allow_change, ranks, branch, benchmarks_of)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU and on Apple's GPU, torch reports it as a plain `RuntimeError`.
        signs = "MemoryError", "DefaultCPUAllocator", "out of memory"
        if not any(sign in f"{type(error).__name__}: {error}" for sign in signs):
            raise
        raise TokenmillError(
            "The run does not fit in memory. Lower train.micro_batch_size, data.batch_size or "
            "data.seq_length, or use a smaller model."
        ) from error


def _run(
    experiment: Experiment,
    folder: RunFolder,
    allow_change: bool,
    ranks: Ranks,
    branch: Branch | None,
    benchmarks_of: BenchmarksOf,
) -> None:
    if ranks.size == 1 and (tensor := experiment.parallel.tensor) > 1:
        raise ConfigError(
            f"parallel.tensor={tensor} needs several ranks, and this is one process. Start it "
            f"with torchrun --nproc-per-node {tensor}, or set parallel.tensor=1."
        )
    folder.require_mounted()
    job = experiment.prepare()
    record, settings = record_of(experiment, job), job.config.train
    watched, benchmarks = watched_set(settings, set_names(job.eval_sets)), benchmarks_of(job)
    _ = settings.last_step  # Refuses train.epochs where they were not made steps.
    background = BackgroundSave()
    with background.under(folder.locked() if ranks.is_main else nullcontext(), folder.path):
        ranks.wait()
        if not folder.path.is_dir():
            raise ConfigError(
                f"rank {ranks.rank} does not see {folder.path}. Put the run folder on a file "
                "system that all ranks share."
            )
        position = _resume(job, record, folder, allow_change)
        if branch and position.step:
            logger.info("%s has a checkpoint of its own, and goes on from there.", folder.path)
        elif branch:
            position = _start_branch(job, record, folder, branch, ranks)
        start = _under_new_settings(position, job, record, watched)
        if len(steps := set(ranks.gather(start.step))) > 1:
            raise ConfigError(
                f"the ranks find different checkpoints in {folder.path}, of the steps "
                f"{sorted(steps)}. Put the run folder on a file system that all ranks share."
            )
        if ranks.is_main and start.step:
            _finish_last_save(folder, start.step)
        ranks.for_saving().wait()  # That upload may outlast the patience of a step's collectives.
        if start.step >= settings.last_step:
            message = "%s is at step %d already. Raise train.steps to go on."
            logger.info(message, folder.path, start.step)
        elif start.best.has_stalled(settings.early_stop_steps):
            message = "%s stopped early at step %d. Raise train.early_stop_steps to go on."
            logger.info(message, folder.path, start.step)
        elif ranks.is_main:
            before = folder.read_record()
            _record_start(job, record, folder, start.step)
            _log_caveats(job, start, before)
            _train(job, folder, start, watched, benchmarks, background)
            _log_summary(job, folder, start, watched)
        else:
            _train(job, folder, start, watched, benchmarks, background)


def _start_branch(
    job: Job, record: RunRecord, folder: RunFolder, branch: Branch, ranks: Ranks
) -> Position:
    """Give `folder` the other run's past and that checkpoint, so that it stands by itself."""
    source, settings = branch.folder, job.config.train
    if settings.last_step <= branch.step:
        raise ConfigError(
            f"train.steps is {settings.last_step}, and the branch begins after step {branch.step}. "
            "Raise it: it counts from the start of the first run."
        )
    position = replace(_resume(job, record, source, True, branch.step), best=Best())
    _under_new_settings(position, job, record, None)  # It may refuse them.
    ranks.wait()
    if ranks.is_main:
        folder.write_record(record)
        folder.note_saved(0)
        folder.write_tokenizer(job.tokenizer)
        copy_through(source.metrics, folder.metrics, branch.step)
        with storage_errors(folder.path):
            for history in source.path.glob("data*.json"):
                shutil.copyfile(history, folder.path / history.name)
        logger.info("Branching from step %d of %s.", branch.step, source.path)
    ranks.wait()
    _store(folder, job.driver.snapshot(copy=False), position, settings, ranks.for_saving())
    return position


def _finish_last_save(folder: RunFolder, step: int) -> None:
    """A kill may have come between a checkpoint's rename and the pruning and upload that follow.

    They are done with the settings that the checkpoint was saved under.
    """
    record = folder.read_record()
    assert record is not None
    saved_with, best = record.config["train"], folder.checkpoints.position(step).best.step
    kept = best if saved_with.get("keep_best", True) else None
    folder.checkpoints.prune(saved_with["keep_checkpoints"], kept)
    if (saved := folder.saved_step()) > step:
        message = "the checkpoint of step %d is gone from %s, so the run goes back to step %d."
        logger.warning(message, saved, folder.checkpoints.root, step)
    folder.note_saved(step)
    mirror_run(folder.path)


def _record_start(job: Job, record: RunRecord, folder: RunFolder, done: int) -> None:
    folder.write_record(record)
    jobs_by_history = {folder.data_history: job} | {
        folder.data_history_of(name): task for name, task in job.tasks.items()
    }
    for path, each in jobs_by_history.items():
        if each.batch_spec is not None:
            record_phase(path, each.batch_spec, done + 1, each.batches.state_dict())
    if done == 0:
        if logged := last_step(folder.metrics):
            logger.info("The run saved nothing in its %d steps, so it starts again.", logged)
        folder.note_saved(0)
        folder.checkpoints.prune(1, None)  # What an earlier try has left, and its link `best`.
        folder.write_tokenizer(job.tokenizer)
    else:
        logger.info("Resuming after step %d.", done)
    table = parameter_table(job.driver.weights())
    with atomic_write(folder.parameters) as file:
        file.write(f"{table}\n".encode())
    if done == 0:
        logger.info("%s", table)
    logger.info("Training %s.", job.summary)
    if (size := current_ranks().size) > 1:
        layout = job.config.parallel
        kind = "sharded" if layout.shard else "data-parallel"
        message = "On %d ranks: %d %s by %d tensor-parallel."
        logger.info(message, size, size // layout.tensor, kind, layout.tensor)


def _log_caveats(job: Job, start: Position, before: RunRecord | None) -> None:
    """What the figures to come do not show."""
    settings = job.config.train
    if passes := job.passes(settings.last_step - start.step):
        logger.info("Passes over the training data by step %d: %s.", settings.last_step, passes)
    for note in job.set_notes:
        logger.info("%s", note)
    for warning in job.warnings():
        logger.warning("%s", warning)
    if start.step and before:
        earlier = from_data(TrainConfig, before.config["train"])
        if leap := describe_leap(earlier, settings, start):
            logger.warning("%s", leap)


@contextmanager
def _reporting(folder: RunFolder, done: int, every: int) -> Iterator[Report]:
    if not current_ranks().is_main:
        yield NoReport()
        return
    with (
        closing(MetricsFile(folder.metrics, done)) as metrics,
        closing(EventsFile(folder.path, done)) as events,
    ):
        yield Report(metrics, events, every)


def _train(
    job: Job,
    folder: RunFolder,
    start: Position,
    watched: str | None,
    benchmarks: Scores,
    background: BackgroundSave,
) -> None:
    """The hooks keep `start.best` and `start.health` up to date."""
    settings, best = job.config.train, start.best
    traceable = all(each.batch_spec is not None for each in job.tasks.values() or [job])
    with (
        _reporting(folder, start.step, settings.log_every) as report,
        Interruption() as interruption,
        background,
    ):

        def save(step: Step, goes_on: bool) -> None:
            background.wait()  # Or two copies of the state would be held.
            report.sync()
            data, lr = job.batches.state_dict(), step.metrics["lr"]
            position = deepcopy(replace(start, step=step.number, data=data, lr=lr))
            write = job.driver.snapshot(copy=goes_on)
            store = partial(_store, folder, write, position, settings, current_ranks().for_saving())
            if goes_on:
                background.start(store)
            else:
                store()

        hooks: list[Hook] = [
            report,
            WatchLoss(start.health, settings, folder.path if traceable else None),
            Validate(job.driver, job.eval_sets, job.set_weights, report, settings, best, watched),
            ScoreBenchmarks(benchmarks, report, settings.eval_every),
            ScoreAtEnd(job.driver, job.test_sets, job.set_weights, report),
            lambda _: background.check(),
            SaveCheckpoint(save, settings, best, interruption),
        ]
        schedule = partial(learning_rate, settings, switch=start.switch)
        batches = iter(job.batches)
        run_loop(
            job.driver,
            batches,
            schedule,
            hooks,
            first=start.step + 1,
            last=settings.last_step,
            skipped=job.skip_steps,
        )


def _store(
    folder: RunFolder, write: Write, position: Position, settings: TrainConfig, ranks: Ranks
) -> None:
    kept = position.best.step if settings.keep_best else None
    folder.checkpoints.save(write, position, settings.keep_checkpoints, kept, ranks)
    if ranks.is_main:
        folder.note_saved(position.step)
        mirror_run(folder.path)
    ranks.wait()  # Once a rank has left, its launcher may end rank 0.


def _log_summary(job: Job, folder: RunFolder, end: Position, watched: str | None) -> None:
    if curve := loss_curve(*read_losses(folder.metrics, watched)):
        logger.info("%s", curve)
    for line in job.drops():
        logger.info("Left out: %s.", line)
    if end.health.skipped:
        logger.info("Updates skipped since they were not finite: %d.", end.health.skipped)
    if empty := steps_with(folder.metrics, "no_targets"):
        named = ", ".join(map(str, empty[:_SHOWN_STEPS]))
        more = ", ..." if len(empty) > _SHOWN_STEPS else ""
        message = "Updates skipped since they had no targets: %d (step %s%s)."
        logger.info(message, len(empty), named, more)
    if passes := job.passes(0):
        logger.info("Passes over the training data: %s.", passes)
    if end.best.step is not None:
        message = "The best %s %s was %.5g, at step %d."
        logger.info(message, watched, job.config.train.best_metric, end.best.score, end.best.step)
    logger.info("Saved %s.", folder.newest_checkpoint())


def _under_new_settings(
    position: Position, job: Job, record: RunRecord, watched: str | None
) -> Position:
    """`position` under the settings of this start."""
    settings = job.config.train
    switch = position.switch if settings.switch_linear else None
    if settings.switch_linear and switch is None:
        if position.step == 0:
            raise ConfigError(
                "train.switch_linear goes on from a checkpoint's rate, and this run has none. "
                "Unset it, or use train.schedule=linear."
            )
        lr = learning_rate(settings, position.step) if position.lr is None else position.lr
        switch = Switch(step=position.step, lr=lr)
    basis = basis_of(record, weights_in(watched, job.set_weights))
    if basis != position.basis:
        if position.best.step is not None:
            message = (
                "The best score, of step %d, was measured in another way. The search restarts."
            )
            logger.info(message, position.best.step)
        position = replace(position, best=Best(), health=Health(skipped=position.health.skipped))
    return replace(position, switch=switch, basis=basis)


def _resume(
    job: Job, record: RunRecord, folder: RunFolder, allow_change: bool, step: int | None = None
) -> Position:
    """Bring `job` to the checkpoint of `step`, or to the newest if any. Nothing is written."""
    position = Position(step=0, data={})
    old = folder.read_record()
    if old is None:
        return position
    steps, changes = [step] if step else folder.checkpoints.steps(), changes_between(old, record)
    if steps:
        require_same_tokenizer(
            [
                ("this corpus", record.tokenizer_fingerprint),
                (str(folder.path), old.tokenizer_fingerprint),
            ],
            "Use a corpus of the same tokenizer, or a new run folder",
            ConfigError,
        )
    else:
        folder.refuse_lost_checkpoints()
    if changes and not allow_change:
        raise ConfigError(
            f"{folder.path} holds a run with other settings:\n{describe_changes(changes)}\n"
            "Pass --allow-change to go on with the new ones, or use a new run folder."
        )
    if steps:
        position = folder.checkpoints.position(steps[-1])
        job.driver.load(folder.checkpoints.folder(steps[-1]))
        job.batches.load_state_dict(position.data, allow_change=allow_change)
    if changes:
        logger.info("Changed settings:\n%s", describe_changes(changes))
        position.health.skipped_in_a_row = position.health.spikes_in_a_row = 0  # A new try.
    if steps and any(within_task(key) in ("data.split", "data.shuffle_split") for key in changes):
        logger.warning(
            "the split has changed, so validation and test may now hold documents that the run "
            "has trained on. For true scores, use a new run folder."
        )
    return position
