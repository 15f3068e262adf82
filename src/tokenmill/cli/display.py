"""The live line of a training run, below what is printed on a terminal."""

from __future__ import annotations

import logging
import os
import sys

from tokenmill.core.text import printable

_ERASE = "\r\x1b[K"
_BAR_COLUMNS = range(8, 31)


class LiveLine(logging.Handler):
    """Shows the latest record in place. Each has `done`, a share from 0 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self._shown = False

    def follow(self, logger: logging.Logger) -> None:
        live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        logger.setLevel(logging.DEBUG if live else logging.INFO)
        logger.propagate = False
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # The last column stays free, since a line that wraps cannot be erased.
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        text = printable(record.getMessage())
        if (columns := min(width - len(text) - 3, _BAR_COLUMNS[-1])) in _BAR_COLUMNS:
            text += f" [{'#' * round(columns * vars(record)['done']):<{columns}}]"
        self._draw(text[:width])

    def erase(self) -> None:
        if self._shown:
            self._draw("")

    def _draw(self, text: str) -> None:
        sys.stderr.write(_ERASE + text)
        sys.stderr.flush()
        self._shown = bool(text)
