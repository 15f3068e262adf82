"""The worker processes of `DataSet.apply` and `DataLoader`: starting, hearing and ending them."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any


def start_method() -> str:
    """multiprocessing's. Asking for its context would fix it, and fail `set_start_method`."""
    return multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]


class WorkerDied(Exception):
    """The pool's user turns this into an error that names the work and the remedy."""

    def __init__(self, number: int, process: BaseProcess) -> None:
        process.join(5)  # Its pipe closes before its exit code is known.
        code = process.exitcode or 0
        self.number, self.pid = number, process.pid
        self.how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class Pool:
    """Numbered processes, each with a pipe. They end with `close`, this object, or its process."""

    def __init__(self, context: Any, *, daemon: bool) -> None:
        self.forks = context.get_start_method() == "fork"
        self._context, self._daemon = context, daemon
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._pipes)

    def start(self, serve: Callable[..., None], job: object, *args: object) -> None:
        """Run `serve(pipe, load, *args)` in a new process, where `load()` gives the `job`.

        Unless the pool `forks`, the caller must next `send` the pickled job. As an argument of the
        process, a large job would block this call for ever if the child died while reading it.
        """
        ours, theirs = self._context.Pipe()
        self._pipes.append(ours)
        inherited = (job, self._pipes) if self.forks else (None, [])
        process = self._context.Process(
            target=_run_child,
            args=(serve, theirs, *inherited, *args),
            name=f"tokenmill-worker-{len(self._processes)}",
            daemon=self._daemon,
        )
        with theirs:
            process.start()
        self._processes.append(process)

    def send(self, number: int, message: bytes) -> None:
        with suppress(OSError):  # The worker has died, which `receive` reports.
            self._pipes[number].send_bytes(message)

    def receive(self, numbers: Iterable[int], seconds: float) -> Iterator[tuple[int, Any]]:
        """The number and the next message of each of these workers that has one in `seconds`."""
        pipes = {number: self._pipes[number] for number in numbers}
        readable = wait(pipes.values(), seconds)
        for number, pipe in pipes.items():
            process = self._processes[number]
            if pipe in readable:
                try:
                    message = pipe.recv_bytes()
                except (EOFError, OSError):
                    raise WorkerDied(number, process) from None
                yield number, pickle.loads(message)
            # A dead worker's pipe stays open if a child of its own has inherited it.
            elif seconds and not process.is_alive() and not pipe.poll():
                raise WorkerDied(number, process)

    def join(self, number: int) -> None:
        """Give a worker that has finished a second to exit, and so to flush what it printed."""
        self._processes[number].join(1)


def _run_child(
    serve: Callable[..., None], pipe: Connection, job: object, others: list[Connection], *args: Any
) -> None:
    # Ctrl-C is for the parent to act on, and a fork must not keep the parent's handlers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in others:  # With the parent's ends open here, its death would go unnoticed.
        other.close()

    def load() -> Any:
        loaded = pickle.loads(pipe.recv_bytes()) if job is None else job
        if torch := sys.modules.get("torch"):  # Unpickling may have imported it.
            torch.set_num_threads(1)  # Its thread pool does not survive a fork.
        return loaded

    serve(pipe, load, *args)


def _stop(owner: int, processes: list[BaseProcess], pipes: list[Connection]) -> None:
    if os.getpid() != owner:  # A forked child collected its copy of the pool.
        return
    # SIGTERM comes first: Jittor quits the whole program when a child dies of another signal.
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(1)
        process.kill()
        process.join()
        process.close()
    for pipe in pipes:
        pipe.close()
