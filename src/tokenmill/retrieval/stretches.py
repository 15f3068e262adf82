"""The longest stretches of a sequence that pass a test, with few calls of it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

Test = Callable[[int, int], bool]


def maximal_stretches(size: int, least: int, tests: Sequence[Test]) -> Iterator[tuple[int, int]]:
    """Each start and stop, `least` or more apart, that passes the last test while no wider do.

    A part of what passes a test passes too. The earlier tests are quick and pass less.
    """
    floor, stop = 0, least
    while stop <= size:
        start = stop - least
        if any(test(start, stop) for test in tests):
            for test in tests:
                start -= _furthest(partial(_leftwards, test, start, stop), start - floor)
            for test in tests:
                stop += _furthest(partial(_rightwards, test, start, stop), size - stop)
            yield start, stop
            floor = start + 1
        stop += 1


def _leftwards(test: Test, start: int, stop: int, more: int) -> bool:
    return test(start - more, stop)


def _rightwards(test: Test, start: int, stop: int, more: int) -> bool:
    return test(start, stop + more)


def _furthest(passes: Callable[[int], bool], most: int) -> int:
    """The largest number up to `most` that passes, or 0. Small ones are tried first."""
    known, trial = 0, 1
    while trial <= most and passes(trial):
        known, trial = trial, 2 * trial
    between = range(known + 1, min(trial, most + 1))
    return known + bisect_left(between, True, key=lambda number: not passes(number))
