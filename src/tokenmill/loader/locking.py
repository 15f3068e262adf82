"""The lock under which threads that share a loader take their batches in turn."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any


class LoaderLock:
    """A reentrant lock that is free in a deep copy, a pickle and a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderLock, ()


_locks: weakref.WeakSet[LoaderLock] = weakref.WeakSet()


def _free_in_child() -> None:
    """A lock that another thread holds has nobody to release it in the child."""
    for lock in _locks:
        if lock._lock.acquire(blocking=False):  # Free, or held by the thread that forked.
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)
