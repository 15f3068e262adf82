"""What commands print: results to stdout, everything else to stderr, users' text as text."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from tokenmill.cli.display import LiveLine
from tokenmill.core.text import printable

_live = LiveLine()


def _write(stream: TextIO, text: str) -> None:
    _live.erase()
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def show(text: str = "") -> None:
    """Print a result."""
    _write(sys.stdout, text)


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
