"""Checkpoints: a folder per step, which has its name only while it is whole."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.files import storage_errors, sync_folder
from tokenmill.train.loop import Driver

_FORMAT = "tokenmill checkpoint"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a run has come."""

    step: int
    data: dict[str, Any]  # The state of its batches.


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
        with storage_errors(self.root):
            names = os.listdir(self.root) if self.root.is_dir() else []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name))

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def save(self, driver: Driver, position: Position, keep: int) -> None:
        """Add a checkpoint, and only then remove all but the newest `keep`."""
        for leftover in self.root.glob(".step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        with atomic_folder(self.folder(position.step)) as folder:
            driver.save(folder)
            save_config(folder / "state.json", position, format=_FORMAT, version=_VERSION)
        for step in self.steps()[:-keep]:
            discard_folder(self.folder(step))

    def load(self, driver: Driver, step: int) -> Position:
        folder = self.folder(step)
        position = load_config(folder / "state.json", Position, format=_FORMAT, version=_VERSION)
        driver.load(folder)
        return position
