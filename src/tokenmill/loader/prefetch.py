"""Batches built ahead of their step on background threads, and pinned memory."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, TimeoutError
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tokenmill.core.errors import ConfigError, import_extra, require_whole

Batch = TypeVar("Batch")

_MAX_THREADS = 2  # A third mostly waits for the interpreter's lock, which training needs too.
_FORK_WAIT_SECONDS = 10  # Bounded, since the one who forks may be a build itself.


class Prefetcher(Generic[Batch]):
    """Runs a pure function of the step for the `depth` steps after the one last asked for.

    Keep one `Prefetcher(depth)`, and in `__next__` call `get(step + 1, self.batch_at)`. The step
    stays the caller's to count, so a state never includes what was only built. Call `reset()`
    before anything changes what a step holds. `build` runs on several threads at once. It is
    also called for steps past the end: what it raises there is dropped unless they are asked for.

    With `depth` 0 there is no thread. Threads end when the prefetcher is dropped, and a copy,
    a pickle or a forked child starts with none.
    """

    def __init__(self, depth: int) -> None:
        require_whole(0, prefetch=depth)
        self._depth = int(depth)
        self._pool: ThreadPoolExecutor | None = None
        self._ahead: dict[int, Future[Batch]] = {}

    def get(self, step: int, build: Callable[[int], Batch]) -> Batch:
        """`build(step)`, or its error. After an error, the same call builds the step anew."""
        if not self._depth:
            return build(step)
        if step not in self._ahead:
            self.reset()
        if self._pool is None:
            self._pool = ThreadPoolExecutor(min(self._depth, _MAX_THREADS), "tokenmill-prefetch")
            _running.add(self)
        for later in range(step, step + self._depth + 1):
            if later not in self._ahead:
                self._ahead[later] = self._pool.submit(build, later)
        try:
            self._ahead[step].result()
        except Exception:
            self.reset()  # What stopped this step has probably stopped the next ones too.
            raise
        return self._ahead.pop(step).result()

    def reset(self) -> None:
        """Drop what was built ahead, and return once the threads have ended."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._forget()

    def _forget(self) -> None:
        self._pool, self._ahead = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._depth,)


_running: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()


def _before_fork() -> None:
    # A child would inherit any lock that a busy thread holds, with no thread to release it.
    for prefetcher in list(_running):
        for future in list(prefetcher._ahead.values()):
            with suppress(CancelledError, TimeoutError):
                future.exception(_FORK_WAIT_SECONDS)


def _in_child() -> None:
    for prefetcher in list(_running):
        prefetcher._forget()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def pinned(tensor: Any) -> Any:
    """A torch tensor's copy in page-locked memory. Call `require_pinning` first."""
    return tensor.pin_memory()


def require_pinning(backend: str) -> None:
    """Refuse `pin_memory=True` where it cannot work."""
    if backend != "torch":
        raise ConfigError(
            f"pin_memory=True pins torch tensors, and backend is {backend!r}. "
            'Set backend="torch", or leave pin_memory out.'
        )
    torch = import_extra("torch", "train")
    if not (torch.cuda.is_available() or torch.xpu.is_available()):  # Apple's GPU needs none.
        raise ConfigError(
            "pin_memory=True needs a CUDA or XPU device, and torch finds none. "
            "Set pin_memory=torch.cuda.is_available()."
        )
