"""How long work tells of its progress: on a live line if there is one, or else in the log."""

import logging
import time

# At DEBUG, a line for a live display several times a second, with the share done as `done`.
live_logger = logging.getLogger("tokenmill.live")

_LOG_SECONDS = 10.0


class StatusLine:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger, self._logged_at = logger, time.monotonic()

    def show(self, status: str, done: float) -> None:
        if live_logger.isEnabledFor(logging.DEBUG):
            live_logger.debug(status, extra={"done": done})
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            self._logger.info("%s", status)
