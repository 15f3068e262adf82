"""Processes that build batches, which come back in the order in which they were asked for."""

from __future__ import annotations

import os
import pickle
import random
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core import children
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, TokenmillError

_GRACE_SECONDS = 0.5  # After an error, how long the batches before it may still take.
_START = -1  # The ticket of an error that belongs to no batch.


class WorkerError(TokenmillError, RuntimeError):
    """A worker process died, or did not answer in time."""


class Job(NamedTuple):
    build: Callable[[Ints], Any]
    init: Callable[[int], object] | None


class Workers:
    """Batch `n` goes to worker `n % count`. The processes end with this object, or its process."""

    def __init__(self, job: Job, seeds: Sequence[int], context: Any) -> None:
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._ready: dict[int, Any] = {}
        self._asked = self._taken = 0
        self._error: tuple[int, BaseException] | None = None
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._pipes)
        try:
            self._start(job, seeds, context)
        except BaseException:
            self.close()
            raise

    def _start(self, job: Job, seeds: Sequence[int], context: Any) -> None:
        # Sent by pipe: as an argument, a large job would block for ever if the child died early.
        packed = None if context.get_start_method() == "fork" else _packed(job)
        for number, seed in enumerate(seeds):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            with theirs:
                process = context.Process(
                    target=_serve,
                    args=(theirs, None if packed else job, number, seed),
                    name=f"tokenmill-worker-{number}",
                    daemon=True,
                )
                process.start()
            self._processes.append(process)
        if packed:
            for number in range(len(seeds)):
                self._send(number, packed)

    @property
    def busy(self) -> bool:
        """Whether a batch that was asked for has not been taken."""
        return self._taken < self._asked

    def ask(self, indices: Ints) -> None:
        self._send(self._asked % len(self._pipes), pickle.dumps((self._asked, indices)))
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
                    f"Worker {self._taken % len(self._pipes)} gave no batch in {timeout} seconds. "
                    "Raise timeout, or set num_workers=0 to see where it waits."
                )
            self._collect(min(left, 1))

    def _send(self, number: int, message: bytes) -> None:
        with suppress(OSError):  # The worker has died, which `take` reports.
            self._pipes[number].send_bytes(message)

    def _collect(self, seconds: float) -> None:
        readable = wait(self._pipes, seconds)
        for number, pipe in enumerate(self._pipes):
            if pipe not in readable:
                # A child of the worker's may hold its pipe open.
                if seconds and not self._processes[number].is_alive() and not pipe.poll():
                    raise self._death(number)
                continue
            try:
                message = pipe.recv_bytes()
            except (EOFError, OSError):
                raise self._death(number) from None
            ticket, batch, trace = pickle.loads(message)
            if trace is None:
                self._ready[ticket] = batch
            elif self._error is None or ticket < self._error[0]:
                batch.__cause__ = WorkerError(f"In worker {number}:\n{trace}")
                self._error = ticket, batch

    def _death(self, number: int) -> WorkerError:
        process = self._processes[number]
        process.join(1)
        code = process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return WorkerError(
            f"Worker {number} (pid {process.pid}) {how}. If memory ran out, lower num_workers or "
            "prefetch_factor; otherwise set num_workers=0 to see the cause."
        )


def _packed(job: Job) -> bytes:
    try:
        return pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"Workers that are not forked need to pickle the data set, collate_fn and "
            f"worker_init_fn: {error}. Define them at the top of a module, or set num_workers=0."
        ) from error


def _stop(owner: int, processes: list[BaseProcess], pipes: list[Connection]) -> None:
    if os.getpid() != owner:  # A forked child collected its copy.
        return
    children.end(processes)
    for process in processes:
        process.close()
    for pipe in pipes:
        pipe.close()


def _serve(pipe: Connection, job: Job | None, number: int, seed: int) -> None:
    children.obey_parent()
    # Both directions have a thread, so neither side can block the other on a full pipe.
    inbox: SimpleQueue[bytes] = SimpleQueue()
    outbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox, os.getppid()), daemon=True).start()
    threading.Thread(target=_answer, args=(pipe, outbox), daemon=True).start()
    ticket = _START
    try:
        build, init = job or pickle.loads(inbox.get())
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
        while os.getppid() == parent:  # Forked workers hold the parent's end open themselves.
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
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        torch.default_generator.manual_seed(seed)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"{type(error).__name__}: {error}")
