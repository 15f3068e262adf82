"""Checkpoints: a folder per step, which has its name only while it is whole."""

from __future__ import annotations

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import StorageError
from tokenmill.core.files import explain, storage_errors, sync_folder
from tokenmill.parallel.ranks import current_ranks
from tokenmill.runs.step_folders import saved_steps, step_folder
from tokenmill.train.best import Best
from tokenmill.train.health import Health
from tokenmill.train.loop import Driver
from tokenmill.train.schedules import Switch

_FORMAT = "tokenmill checkpoint"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a run has come."""

    step: int
    data: dict[str, Any]  # The state of its batches.
    lr: float | None = None  # That step's.
    switch: Switch | None = None
    best: Best = field(default_factory=Best)
    health: Health = field(default_factory=Health)
    basis: str = ""  # A digest of what `best` and `health` were measured on.


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target`, flushed to disk, if the block ends without error."""
    partial = _partial(target)
    with storage_errors(target):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync_folder(path)
            partial.rename(target)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        sync_folder(target.parent)


def discard_folder(folder: Path) -> None:
    """Remove `folder` if it exists. A kill leaves no part of it under that name."""
    if folder.exists():
        with storage_errors(folder):
            shutil.rmtree(_partial(folder), ignore_errors=True)
            shutil.rmtree(folder.rename(_partial(folder)))


def _partial(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in ascending order."""
        return saved_steps(self.root)

    def folder(self, step: int) -> Path:
        return step_folder(self.root, step)

    def save(self, driver: Driver, position: Position, keep: int, best: int | None = None) -> None:
        """Add a checkpoint, and only then remove all but the newest `keep` and that of `best`.

        Every rank calls this. Rank 0 makes the folder, and names it once all have written.
        """
        ranks = current_ranks()
        if not ranks.leads:
            ranks.wait()
            driver.save(_partial(self.folder(position.step)))
            ranks.wait()
            return
        self._remove_leftovers()
        with atomic_folder(self.folder(position.step)) as folder:
            ranks.wait()
            driver.save(folder)
            ranks.wait()
            save_config(folder / "state.json", position, format=_FORMAT, version=_VERSION)
        self.prune(keep, best)

    def prune(self, keep: int, best: int | None) -> None:
        """The end of a save, which may be repeated: link `best`, and remove what is not kept."""
        self._remove_leftovers()
        self._link_best(best)
        for step in self.steps()[:-keep]:
            if step != best:
                discard_folder(self.folder(step))

    def _remove_leftovers(self) -> None:
        for leftover in self.root.glob(".step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _link_best(self, step: int | None) -> None:
        link = self.root.with_name("best")
        if link.exists() and not link.is_symlink():  # The user's, or a copy that followed links.
            return
        try:
            if step is None or not self.folder(step).exists():
                link.unlink()
            elif link.resolve() != self.folder(step).resolve():
                _partial(link).unlink(missing_ok=True)
                _partial(link).symlink_to(self.folder(step).relative_to(link.parent))
                _partial(link).replace(link)
        except OSError as error:  # Some file systems have no links. state.json names the best too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The old link would mislead.
                raise StorageError(explain(OSError(error.errno, error.strerror), link)) from error

    def position(self, step: int) -> Position:
        path = self.folder(step) / "state.json"
        return load_config(path, Position, format=_FORMAT, version=_VERSION)

    def load(self, driver: Driver, step: int) -> Position:
        position = self.position(step)
        driver.load(self.folder(step))
        return position
