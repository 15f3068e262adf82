"""Checkpoints: a folder per step, which has its name only while it is whole."""

from __future__ import annotations

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import DataError, StorageError
from tokenmill.core.files import (
    atomic_folder,
    discard_folder,
    explain,
    partial_path,
    read_json,
)
from tokenmill.core.ranks import Ranks
from tokenmill.runs.checksums import (
    STATE,
    STATE_FORMAT,
    STATE_VERSION,
    damaged_file,
    steps_in,
    verify_file,
    write_checksums,
)

Write = Callable[[Path], None]  # Writes this rank's files into a checkpoint's folder.


@dataclass(kw_only=True)
class Best:
    """The best evaluation so far."""

    step: int | None = None
    score: float | None = None
    evaluated: int = 0  # The step of the latest evaluation.

    def has_stalled(self, patience: int | None) -> bool:
        """Whether the latest evaluation is `patience` steps or more after the best."""
        return patience is not None and self.evaluated - (self.step or self.evaluated) >= patience


@dataclass(kw_only=True)
class Health:
    """The recent losses, and how many steps were skipped or spiked."""

    # Steps that report other parts of the loss (another task, or mode) are judged apart.
    recent: dict[str, tuple[float, ...]] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    spikes_in_a_row: int = 0


@dataclass(frozen=True, kw_only=True)
class Switch:
    """Where `switch_linear` took over."""

    step: int
    lr: float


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


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in ascending order."""
        require_mounted(self.root)
        return steps_in(self.root)

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def save(
        self,
        write: Write,
        position: Position,
        keep: int,
        best: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """Add a checkpoint, and only then remove all but the newest `keep` and that of `best`.

        Every rank calls this, and writes its files. Rank 0 makes the folder, and names it once all
        have written.
        """
        ranks = ranks or Ranks()
        if not ranks.is_main:
            ranks.wait()
            write(folder := partial_path(self.folder(position.step)))
            ranks.wait()
            write_checksums(folder, ranks)
            return
        self._remove_leftovers()
        with atomic_folder(self.folder(position.step)) as folder:
            ranks.wait()
            write(folder)
            save_config(folder / STATE, position, format=STATE_FORMAT, version=STATE_VERSION)
            ranks.wait()
            write_checksums(folder, ranks)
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
                partial_path(link).unlink(missing_ok=True)
                partial_path(link).symlink_to(self.folder(step).relative_to(link.parent))
                partial_path(link).replace(link)
        except OSError as error:  # Some file systems have no links. state.json names the best too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The old link would mislead.
                raise StorageError(explain(OSError(error.errno, error.strerror), link)) from error

    def position(self, step: int) -> Position:
        require_mounted(self.folder(step))
        verify_file(path := self.folder(step) / STATE)
        try:
            read_json(path)
        except DataError:
            raise damaged_file(path, "it is not valid JSON") from None
        return load_config(
            path, Position, format=STATE_FORMAT, version=STATE_VERSION, migrations={1: dict}
        )


# By run folder: the thread that ends once an interrupted run has given up its lock.
_left_behind: dict[Path, threading.Thread] = {}


def _release_after(save: Future[None], held: ExitStack) -> None:
    with held:
        save.exception()


class BackgroundSave:
    """One save at a time, on a thread of its own. Leaving the context waits for it."""

    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, save: Callable[[], None]) -> None:
        self.wait()
        pending = self._pending = Future()

        def run() -> None:
            try:
                save()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        # A daemon, so that a second Ctrl-C ends the process at once.
        threading.Thread(target=run, name="tokenmill-save", daemon=True).start()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if pending := self._pending:
            try:
                pending.result()
            finally:
                if pending.done():  # Ctrl-C may have ended the wait.
                    self._pending = None

    @contextmanager
    def under(self, lock: AbstractContextManager[None], folder: Path) -> Iterator[None]:
        """Hold the `lock` of `folder`, until a save that Ctrl-C has left behind ends too.

        A notebook's process outlives a second Ctrl-C, and that save goes on in it. The process's
        next run in `folder` waits for it, and other processes are refused.
        """
        key = folder.resolve()
        if earlier := _left_behind.get(key):
            earlier.join()
        with ExitStack() as held:
            held.enter_context(lock)
            try:
                yield
            finally:
                if pending := self._pending:
                    arguments = pending, held.pop_all()
                    thread = threading.Thread(target=_release_after, args=arguments, daemon=True)
                    thread.start()
                    _left_behind[key] = thread

    def __enter__(self) -> BackgroundSave:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.wait()
        elif not isinstance(error, KeyboardInterrupt):
            with suppress(Exception):  # The first error is the one to report.
                self.wait()


def require_mounted(path: Path) -> None:
    """Refuse a path that goes through a link to nothing, which would pass for an empty folder."""
    for part in (path, *path.parents):
        if os.path.exists(part):
            return
        if os.path.islink(part):
            raise StorageError(
                f"{part} is a link to {os.readlink(part)}, which is not there. Mount that volume, "
                "or mend the link."
            )
