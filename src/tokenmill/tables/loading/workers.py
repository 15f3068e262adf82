"""Processes that build batches, which come back in the order in which they were asked for."""

from __future__ import annotations

import os
import pickle
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.tables.pool import Pool, WorkerDied

_GRACE_SECONDS = 0.5  # After an error, how long the batches before it may still take.
_START = -1  # The ticket of an error that belongs to no batch.


class WorkerError(TokenmillError, RuntimeError):
    """A worker process died, or did not answer in time."""


class BatchJob(NamedTuple):
    build: Callable[[Ints], Any]
    init: Callable[[int], object] | None


class Workers:
    """Batch `n` goes to worker `n % count`. The processes end with this object, or its process."""

    def __init__(self, job: BatchJob, seeds: Sequence[int], context: Any) -> None:
        self._count = len(seeds)
        self._ready: dict[int, Any] = {}
        self._asked = self._taken = 0
        self._error: tuple[int, BaseException] | None = None
        self._pool = Pool(context, daemon=True)
        self.close = self._pool.close
        packed = None if self._pool.forks else _packed(job)
        try:
            for number, seed in enumerate(seeds):
                self._pool.start(_serve, job, number, seed)
            if packed:
                for number in range(self._count):
                    self._pool.send(number, packed)
        except BaseException:
            self.close()
            raise

    @property
    def busy(self) -> bool:
        """Whether a batch that was asked for has not been taken."""
        return self._taken < self._asked

    def ask(self, indices: Ints) -> None:
        self._pool.send(self._asked % self._count, pickle.dumps((self._asked, indices)))
        self._asked += 1

    def take(self, timeout: float) -> Any:
        """The oldest batch that was asked for. A `timeout` of 0 waits without limit."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while True:
            self._collect(0)
            if self._error and self._error[0] <= self._taken:
                raise self._error[1]
            if self._taken in self._ready:
                self._taken += 1
                return self._ready.pop(self._taken - 1)
            if self._error:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                if self._error:
                    raise self._error[1]
                raise WorkerError(
                    f"Worker {self._taken % self._count} gave no batch in {timeout} seconds. "
                    "Raise timeout, or set num_workers=0 to see where it waits."
                )
            self._collect(min(left, 1))

    def _collect(self, seconds: float) -> None:
        try:
            for number, (ticket, batch, trace) in self._pool.receive(range(self._count), seconds):
                if trace is None:
                    self._ready[ticket] = batch
                elif self._error is None or ticket < self._error[0]:
                    batch.__cause__ = WorkerError(f"In worker {number}:\n{trace}")
                    self._error = ticket, batch
        except WorkerDied as died:
            raise WorkerError(
                f"Worker {died.number} (pid {died.pid}) {died.how}. If memory ran out, lower "
                "num_workers or prefetch_factor; otherwise set num_workers=0 to see the cause."
            ) from None


def _packed(job: BatchJob) -> bytes:
    try:
        return pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"Workers that are not forked need to pickle the data set, collate_fn and "
            f"worker_init_fn: {error}. Define them at the top of a module, or set num_workers=0."
        ) from error


def _serve(pipe: Connection, load: Callable[[], BatchJob], number: int, seed: int) -> None:
    # Both directions have a thread, so neither side can block the other on a full pipe.
    inbox: SimpleQueue[bytes] = SimpleQueue()
    outbox: SimpleQueue[bytes] = SimpleQueue()
    listener = threading.Thread(target=_listen, args=(pipe, inbox, os.getppid()), daemon=True)
    threading.Thread(target=_answer, args=(pipe, outbox), daemon=True).start()
    ticket = _START
    try:
        try:
            build, init = load()
        finally:
            listener.start()  # Only now, because `load` may read the pipe too.
        _seed(seed)
        if init is not None:
            init(number)
        while True:
            ticket, indices = pickle.loads(inbox.get())
            message = pickle.dumps((ticket, build(indices), None), pickle.HIGHEST_PROTOCOL)
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # The worker is killed, not asked to exit.
            outbox.put(message)
    except Exception as error:
        outbox.put(pickle.dumps((ticket, _portable(error), traceback.format_exc())))
        threading.Event().wait()


def _listen(pipe: Connection, inbox: SimpleQueue[bytes], parent: int) -> None:
    with suppress(EOFError, OSError):
        while os.getppid() == parent:  # Later forks of the parent hold its end of the pipe open.
            if pipe.poll(0.25):
                inbox.put(pipe.recv_bytes())
    os._exit(1)


def _answer(pipe: Connection, outbox: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        while True:
            pipe.send_bytes(outbox.get())


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"{type(error).__name__}: {error}")
