"""Shows how far a build has come: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tokenmill.cli.terminal import tell

if TYPE_CHECKING:
    from tokenmill.curation.options import ScanProgress
    from tokenmill.prepare.options import Progress

_BAR_SECONDS = 0.2
_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 10.0


class BuildProgress:
    def __init__(self) -> None:
        self.latest: Progress | ScanProgress | None = None
        self._first: tuple[float, int] | None = None  # A resumed build's rate counts from here.
        self._terminal = sys.stderr.isatty()
        self._next = 0.0
        self._bar: Any = None

    def __call__(self, progress: Progress | ScanProgress) -> None:
        now, self.latest = time.monotonic(), progress
        if self._first is None or progress.bytes_read <= self._first[1]:
            self._first = now, progress.bytes_read
            # Blocks arrive in bursts, so a rate needs some time.
            self._next = now + (_BAR_SECONDS if self._terminal else _FIRST_LINE_SECONDS)
        elif now >= self._next:
            self._next = now + (_BAR_SECONDS if self._terminal else _LINE_SECONDS)
            rate = (progress.bytes_read - self._first[1]) / max(now - self._first[0], 1e-6)
            self._show(progress, _status(progress, rate))

    def _show(self, progress: Progress | ScanProgress, status: str) -> None:
        if not self._terminal:
            tell(status)
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, TextColumn
            from rich.progress import Progress as Bar

            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            console = Console(file=sys.stderr)
            self._bar = Bar(*columns, console=console, auto_refresh=False, transient=True)
            self._bar.add_task(status, total=progress.total_bytes)
            self._bar.start()
        self._bar.update(0, description=status, completed=progress.bytes_read, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _status(progress: Progress | ScanProgress, bytes_per_second: float) -> str:
    done, speed = f"{progress.bytes_read / 1e6:,.0f}", f"{bytes_per_second / 1e6:,.1f} MB/s"
    if progress.total_bytes is None:
        return f"{done} MB, {speed}, {progress.documents:,} documents"
    left = round(max(progress.total_bytes - progress.bytes_read, 0) / bytes_per_second)
    return f"{done} of {progress.total_bytes / 1e6:,.0f} MB, {speed}, {timedelta(0, left)} left"


@contextmanager
def tally_not_logged() -> Iterator[None]:
    """The summary prints those lines."""
    logger = logging.getLogger("tokenmill.readers.tally")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
