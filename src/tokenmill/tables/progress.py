"""A progress bar for whoever watches a terminal or a notebook. It leaves nothing behind."""

from __future__ import annotations

import html
import sys
import time
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.text import printable

Style = str | bool | None
_REFRESH_SECONDS = 0.1


class Bar:
    """Quick work shows nothing, and neither does a program whose stderr is a file or a pipe."""

    def __init__(self, style: Style) -> None:
        if style not in ("auto", "rich", "tqdm", "raw", True, False, None):  # fastNLP's names.
            raise ConfigError(f'progress_bar is {style!r}. Give "auto" for a bar, or None.')
        self._wanted = bool(style)
        self._view: _Terminal | _Notebook | None = None
        self._due = 0.0

    def __enter__(self) -> Bar:
        self._due = time.monotonic() + _REFRESH_SECONDS
        return self

    def __exit__(self, *_: object) -> None:
        if self._view is not None:
            self._view.close()
            self._view = None

    def show(self, title: str, done: int, total: int | None) -> None:
        if self._wanted and time.monotonic() >= self._due:
            self._view = self._view or _open_view()
            if self._view is None:
                self._wanted = False
            else:
                self._view.draw(printable(title), done, total)
            self._due = time.monotonic() + _REFRESH_SECONDS

    def make_room(self) -> None:
        """Free the terminal's line for a log record, until the next `show`."""
        if isinstance(self._view, _Terminal):
            self._view.close()


def _open_view() -> _Terminal | _Notebook | None:
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_jupyter:
        return _Notebook()
    return _Terminal(console) if console.is_interactive else None


class _Terminal:
    def __init__(self, console: Any) -> None:
        from rich import progress

        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # No thread, so that forking stays safe.
            transient=True,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),  # Prints go above the bar.
        )
        self._task = self._progress.add_task("", total=None)

    def draw(self, title: str, done: int, total: int | None) -> None:
        self._progress.update(self._task, description=title, completed=done, total=total)
        self._progress.start()
        self._progress.refresh()

    def close(self) -> None:
        self._progress.stop()


class _Notebook:
    """Plain HTML, since rich draws nothing in a notebook that lacks ipywidgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, title: str, done: int, total: int | None) -> None:
        text = f"{title} {done:,}/{'?' if total is None else format(total, ',')}"
        amounts = f' value="{done}" max="{total}"' if total else ""
        page = f"<progress{amounts}></progress> <code>{html.escape(text)}</code>"
        self._handle.update({"text/plain": text, "text/html": page}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
