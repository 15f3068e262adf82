"""The processes that work together: each one's share of a batch, and how they join, agree and
fail together. A process that is alone needs no torch.
"""

from __future__ import annotations

import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from tokenmill.core.errors import ConfigError, TokenmillError, import_extra, require_whole


class Share(NamedTuple):
    rank: int
    world_size: int

    def rows(self, batch_size: int) -> range:
        """This rank's contiguous slice of a global batch."""
        return range(
            batch_size * self.rank // self.world_size,
            batch_size * (self.rank + 1) // self.world_size,
        )

    def require_even(self, batch_size: int) -> None:
        if extra := batch_size % self.world_size:
            lower = batch_size - extra
            choices = " or ".join(str(size) for size in (lower, lower + self.world_size) if size)
            raise ConfigError(
                f"batch_size {batch_size} counts the rows of all ranks, and does not divide among "
                f"{self.world_size}. Set batch_size to {choices}."
            )


def find_share(rank: int | None, world_size: int | None) -> Share:
    """The given values, with the launcher's for those left out."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        launched = _launched()
        if (
            rank is None
            and launched.world_size > 1
            and world_size not in (None, launched.world_size)
        ):
            raise ConfigError(
                f"world_size is {world_size}, but {launched.world_size} processes were launched, "
                "so the launcher's rank does not apply. Give the data-parallel rank as rank."
            )
        rank = launched.rank if rank is None else rank
        world_size = launched.world_size if world_size is None else world_size
    require_whole(0, rank=rank)
    require_whole(1, world_size=world_size)
    if rank >= world_size:
        raise ConfigError(
            f"rank is {rank} and world_size is {world_size}. Ranks count from 0: "
            f"give a rank below {world_size}, or the true world_size."
        )
    return Share(int(rank), int(world_size))


def _launched() -> Share:
    # Processes started with torch.multiprocessing have a group, but none of the variables.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Share(distributed.get_rank(), distributed.get_world_size())
    task = _cluster_task()
    if not os.environ.get("WORLD_SIZE") and task is not None:
        return _share_of_task(task)
    world_size = _variable("WORLD_SIZE", 1)
    if world_size > 1 and not os.environ.get("RANK"):
        if task is not None and _variable(task.size, 0) == world_size:
            return _share_of_task(task)
        raise ConfigError(
            f"The environment sets WORLD_SIZE={world_size} but no RANK, so every process would "
            "read the same rows. Set RANK, or give rank and world_size."
        )
    rank = _variable("RANK", 0)  # Importing OneFlow sets it to -1 in a lone process.
    return Share(0 if (rank, world_size) == (-1, 1) else rank, world_size)


class _TaskVariables(NamedTuple):
    """The names under which a launcher tells a task its place."""

    rank: str
    size: str
    local_rank: str


# MPI comes first: inside an allocation, its tasks inherit Slurm's values for its own daemons.
# SLURM_NTASKS is not used: it counts what was allocated, and a lone process sees it too.
_SRUN = _TaskVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_LAUNCHERS = (
    _TaskVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _TaskVariables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _TaskVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _SRUN,
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on: the batch script, salloc's shell and the like.
_SAY_THE_RANK = (
    "Set RANK and WORLD_SIZE, or give rank and world_size. A process that works alone needs "
    "only WORLD_SIZE=1."
)


def _cluster_task() -> _TaskVariables | None:
    """The variables of `srun` or `mpirun`, if one of them started this process."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    launchers = _LAUNCHERS if in_step or not step else _LAUNCHERS[:-1]
    for names in launchers:
        if os.environ.get(names.rank) and os.environ.get(names.size):
            return names
    if in_step and _variable("SLURM_NTASKS", 1) > 1:
        return _SRUN
    for name in (*(names.rank for names in launchers), "PMIX_RANK", "PALS_RANKID"):
        if _variable(name, 0) > 0:
            return _TaskVariables(name, size="", local_rank="")
    return None


def _share_of_task(task: _TaskVariables) -> Share:
    rank, world_size = _variable(task.rank, 0), _variable(task.size, 0)
    if not world_size:
        raise ConfigError(
            f"The environment sets {task.rank}={rank}, but not how many tasks were started, so "
            f"every task would read the same rows. {_SAY_THE_RANK}"
        )
    if world_size > 1 and task is _SRUN and os.environ.get("SLURM_PTY_PORT"):
        raise ConfigError(
            f"srun --pty started {world_size} tasks, and this process may be one of them or be "
            f"alone in that shell. {_SAY_THE_RANK}"
        )
    return Share(rank, world_size)


def local_rank() -> int:
    """This process's number among the ranks on its node."""
    task = _cluster_task()
    if os.environ.get("LOCAL_RANK") or task is None or _launched().world_size == 1:
        return _variable("LOCAL_RANK", 0)
    return _variable(task.local_rank, _variable(_SRUN.local_rank, 0))


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise ConfigError(
            f"The environment sets {name}={text!r}. Set it to a whole number, or unset it."
        ) from None


T = TypeVar("T")

_LONGEST_SAVE = timedelta(hours=12)
_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class AnotherRankError(TokenmillError):
    """The run has failed, and another rank reports why."""


@dataclass
class StepTally:
    """What `Ranks.add_up` keeps between steps."""

    names: dict[str, None] = field(default_factory=dict)  # In the same order on every rank.
    last: dict[str, float] = field(default_factory=dict)
    rider: Callable[[], Mapping[str, float]] = dict  # More values, which need no call of their own.


@dataclass(frozen=True)
class Ranks:
    """One process's view of all. By default it is alone, and needs no torch."""

    rank: int = 0
    size: int = 1
    group: Any = None  # For small values on the CPU. Unset: torch's default group.
    saving_group: Any = None  # For the thread that saves, where a wait may take hours.
    tally: StepTally = field(default_factory=StepTally, compare=False)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which keeps the run folder and the log."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """The `value` of each rank, in their order. Every rank must call this."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value, self.group)
        return values

    def add_up(self, values: Mapping[str, float]) -> dict[str, float]:
        """Each named value's sum over the ranks, by one all-reduce. Every rank must call this.

        A name that only some ranks give counts as 0 on the others. A new name costs one gather.
        """
        if self.size == 1:
            return dict(values)
        import torch.distributed

        tally, values = self.tally, {**values, **self.tally.rider()}
        while True:
            row = [values.get(name, 0.0) for name in tally.names]
            row += [float(name in values) for name in tally.names]
            sums = torch.tensor([*row, len(values.keys() - tally.names)], dtype=torch.float64)
            torch.distributed.all_reduce(sums, group=self.group)
            *totals, unknown = sums.tolist()
            if not unknown:
                break
            tally.names |= {name: None for names in self.gather(list(values)) for name in names}
        given = zip(tally.names, totals, totals[len(tally.names) :], strict=False)
        tally.last = {name: total for name, total, ranks in given if ranks}
        return tally.last

    def for_saving(self) -> Ranks:
        return Ranks(self.rank, self.size, self.saving_group)

    def wait(self) -> None:
        """Return once every rank has called this."""
        self.gather(None)


_joined: ContextVar[Ranks | None] = ContextVar("ranks", default=None)
_attempts = itertools.count()


def current_ranks() -> Ranks:
    """Outside `joined`, a process is alone, whatever launched it."""
    return _joined.get() or Ranks()


@contextmanager
def joined() -> Iterator[Ranks]:
    """Work with the launcher's other processes. Only rank 0 logs, and only one reports an error."""
    if _joined.get() is not None or (share := find_share(None, None)).world_size == 1:
        yield current_ranks()
        return
    distributed = import_extra("torch.distributed", "train")
    ours = not distributed.is_initialized()
    if ours:
        connect(distributed)
    store = distributed.distributed_c10d._get_default_store()
    key = f"tokenmill/failures/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_attempts)}"
    backend = "fake" if distributed.get_backend() == "fake" else "gloo"  # torch's simulated ranks.
    groups = (distributed.new_group(backend=backend, timeout=x) for x in (None, _LONGEST_SAVE))
    ranks = Ranks(share.rank, share.world_size, *groups)
    logger, token = logging.getLogger("tokenmill"), _joined.set(ranks)
    level = logger.level
    if not ranks.is_main:
        logger.setLevel(logging.CRITICAL)
    try:
        yield ranks
        ranks.wait()
    except Exception as error:
        if not _fails_first(store, key):
            later = AnotherRankError("another rank has failed. See its message.")
            later.exit_code = error.exit_code if isinstance(error, TokenmillError) else 1
            raise later from error
        if isinstance(error, RuntimeError) and "Duplicate GPU" in str(error):
            raise ConfigError(
                "two ranks use the same GPU. Start one rank for each GPU, and leave train.device "
                "without a number."
            ) from error
        if isinstance(error, RuntimeError) and any(x in str(error) for x in _LOST_CONTACT):
            raise TokenmillError(
                f"rank {ranks.rank} lost contact with another, which was killed or cut off. "
                "The same command goes on from the last checkpoint."
            ) from error
        raise
    finally:
        logger.setLevel(level)
        _joined.reset(token)
    if ours:
        distributed.destroy_process_group()


def connect(distributed: Any) -> None:
    """Start torch's default process group, from the launcher's variables."""
    rank, world_size = _launched()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(
            f"{world_size} processes were launched, but {missing[0]} is not set, so they cannot "
            "find each other. Start them with torchrun, or set MASTER_ADDR and MASTER_PORT. For a "
            "process that works alone, set WORLD_SIZE=1."
        )
    distributed.init_process_group(_backends(distributed), rank=rank, world_size=world_size)


def _backends(distributed: Any) -> str:
    """Gloo, and the accelerator's own library, which connects only when it is first used."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cpu"
    backend = distributed.Backend.default_device_backend_map.get(kind, "gloo")
    return "gloo" if backend == "gloo" else f"cpu:gloo,{kind}:{backend}"


def _fails_first(store: Any, key: str) -> bool:
    try:
        return bool(store.add(key, 1) == 1)
    except RuntimeError:  # The store went with its process. Better two messages than none.
        return True
