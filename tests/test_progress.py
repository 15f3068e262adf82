"""Progress in a log, on a clock that the tests set."""

import logging
import time
from types import SimpleNamespace

import pytest

from tokenmill.cli.progress import BuildProgress
from tokenmill.core.progress import StatusLine, live_logger


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


def test_blocks_that_arrive_together_after_a_slow_start_are_not_taken_for_the_rate(clock, capsys):
    show = BuildProgress()
    for clock.now, megabytes in (9.0, 10), (9.0001, 20), (9.5, 30), (11.0, 50):
        show(SimpleNamespace(bytes_read=megabytes * 10**6, total_bytes=10**8, documents=1))
    assert capsys.readouterr().err == "50 of 100 MB, 20.0 MB/s, 0:00:02 left\n"


@pytest.mark.parametrize(
    ("level", "shown"), [(logging.INFO, ["11", "22"]), (logging.DEBUG, ["1", "11", "12", "22"])]
)
def test_a_log_gets_some_lines_and_a_live_display_all(clock, caplog, level, shown):
    caplog.set_level(logging.INFO, "work")
    caplog.set_level(level, live_logger.name)
    line = StatusLine(logging.getLogger("work"))
    for clock.now in 1, 11, 12, 22:
        line.show(str(clock.now), clock.now / 22)
    assert caplog.messages == shown
