"""A process's share of every global batch."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from tokenmill.core.errors import ConfigError, require_whole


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
    world_size = _variable("WORLD_SIZE", 1)
    if world_size > 1 and not os.environ.get("RANK"):
        raise ConfigError(
            f"The environment sets WORLD_SIZE={world_size} but no RANK, so every process would "
            "read the same rows. Set RANK, or give rank and world_size."
        )
    rank = _variable("RANK", 0)  # Importing OneFlow sets it to -1 in a lone process.
    return Share(0 if (rank, world_size) == (-1, 1) else rank, world_size)


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise ConfigError(
            f"The environment sets {name}={text!r}. Set it to a whole number, or unset it."
        ) from None
