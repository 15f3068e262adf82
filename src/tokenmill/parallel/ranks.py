"""The processes of a run: joining them, agreeing among them, and ending them together."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill.core.errors import ConfigError, TokenmillError, import_extra
from tokenmill.core.ranks import find_share

T = TypeVar("T")

_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class AnotherRankError(TokenmillError):
    """The run has failed, and another rank reports why."""


@dataclass(frozen=True)
class Ranks:
    """One process's view of all. By default it is alone, and needs no torch."""

    rank: int = 0
    size: int = 1
    group: Any = None  # Over gloo, for small values on the CPU.

    @property
    def leads(self) -> bool:
        """Whether this is the rank that keeps the run folder and the log."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """The `value` of each rank, in their order. Every rank must call this."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value, self.group)
        return values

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
        _connect(distributed)
    store = distributed.distributed_c10d._get_default_store()
    key = f"tokenmill/failures/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_attempts)}"
    ranks = Ranks(share.rank, share.world_size, distributed.new_group(backend="gloo"))
    logger, token = logging.getLogger("tokenmill"), _joined.set(ranks)
    level = logger.level
    if not ranks.leads:
        logger.setLevel(logging.CRITICAL)
    try:
        yield ranks
        ranks.wait()
    except Exception as error:
        if not _fails_first(store, key):
            later = AnotherRankError("another rank has failed. See its message.")
            later.exit_code = getattr(error, "exit_code", 1)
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


def _connect(distributed: Any) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {missing[0]} is not set, so the ranks "
            "cannot find each other. Start them with torchrun, or unset WORLD_SIZE."
        )
    distributed.init_process_group(_backends(distributed))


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
