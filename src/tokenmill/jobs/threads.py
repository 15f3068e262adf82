"""Runs a function on threads, and gives its results in order, in bounded memory."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(workers: int | None) -> int:
    """At most one thread more than the cores: it has work ready while another waits for the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = (cores or 1) + 1
    if workers is None or (most > 2 and workers == cores):
        return most
    return min(workers, most)


def in_order(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    weight: Callable[[Item], float],
) -> Generator[Result, None, None]:
    """Like `map`. Errors come in order too: one from `items` waits for the results before it.

    An ordinary item weighs 1. Fewer are under way at once when they are heavier.
    """
    waiting: deque[tuple[Future[Result], float]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tokenmill")
    source = iter(items)

    def full() -> bool:
        return len(waiting) > workers + 1 or sum(load for _, load in waiting) > 16 + 2 * workers

    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                waiting.append((Future(), 0))
                waiting[-1][0].set_exception(error)
                break
            waiting.append((pool.submit(function, item), weight(item)))
            del item
            while waiting and (full() or waiting[0][0].done()):
                yield waiting.popleft()[0].result()
        while waiting:
            yield waiting.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
