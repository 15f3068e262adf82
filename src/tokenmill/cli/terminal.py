"""What commands print: results to stdout, everything else to stderr, users' text as text."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING, TextIO

from tokenmill.cli.display import LiveLine
from tokenmill.core.text import printable

if TYPE_CHECKING:
    from rich.text import Text

_live = LiveLine()


def _write(stream: TextIO, text: str, end: str = "\n") -> None:
    _live.erase()
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + end)
    stream.flush()


def show(text: str = "") -> None:
    """Print a result."""
    _write(sys.stdout, text)


def show_part(text: str) -> None:
    """Print a result that goes on in the same line."""
    _write(sys.stdout, text, "")


def show_styled(text: Text) -> None:
    """Print a result, in colour on a terminal. Users' text in it is `printable` already."""
    from rich.console import Console

    console = Console(file=sys.stdout, soft_wrap=True)
    if console.is_terminal and console.encoding.startswith("utf"):
        _live.erase()
        console.print(text)
    else:
        show(text.plain)


def tell(text: str) -> None:
    """Print progress, a warning or an error."""
    _write(sys.stderr, text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_logs() -> None:
    """Send what the library logs to stderr."""
    logger = logging.getLogger("tokenmill")
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())
    logger.setLevel(logging.INFO)
    _live.follow(logging.getLogger("tokenmill.live"))
