"""Runs a user's function over the rows of a table, in this process or in several."""

from __future__ import annotations

import multiprocessing
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import numpy as np

from tokenmill.core import children
from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.text import printable
from tokenmill.tables.cells import Columns, copied
from tokenmill.tables.progress import Bar, Style

_ROWS_PER_MESSAGE = 256


@dataclass(frozen=True)
class Work:
    """Calls `func` on a copy of each cell of `field`, or without one, of each row."""

    func: Callable[[Any], Any]
    columns: Columns
    rows: range
    field: str | None = None
    mappings: bool = False  # Each result is a mapping, and is kept as a dict.

    def shard(self, start: int, stop: int) -> Work:
        names = self.columns if self.field is None else [self.field]
        columns = {name: self.columns[name][start:stop] for name in names}
        return replace(self, columns=columns, rows=self.rows[start:stop])

    def place(self, row: int) -> str:
        return f"Row {row}" if self.field is None else f"Field {self.field!r}, row {row}"

    def result(self, row: int) -> Any:
        at = row - self.rows.start
        if self.field is None:
            given = {name: copied(cells[at]) for name, cells in self.columns.items()}
        else:
            given = copied(self.columns[self.field][at])
        try:
            result = self.func(given)
        except Exception as error:
            said = f"{self.place(row)}: the function raised {type(error).__name__}: {error}"
            key = error.args[0] if isinstance(error, KeyError) and error.args else None
            if self.field is None and isinstance(key, str) and key not in self.columns:
                said += f". If that is a field, there is none. {did_you_mean(key, self.columns)}"
            raise DataError(printable(said)) from error
        if not self.mappings:
            return copied(result)  # The function may go on changing what it returned.
        if not isinstance(result, Mapping):
            raise DataError(
                f"{self.place(row)}: the function returned a value of type "
                f"{type(result).__name__}. Return a mapping from new fields to their values."
            )
        return {key: copied(value) for key, value in result.items()}


def run(
    work: Work, num_proc: int = 0, progress_bar: Style = None, title: str | None = None
) -> list[Any]:
    """The results in the order of the rows."""
    require_whole(0, num_proc=num_proc)
    if not callable(work.func):
        raise ConfigError(f"func is {work.func!r}. Give a function as the first argument.")
    title, size = title or "Applying", len(work.rows)
    with Bar(progress_bar) as bar:
        if num_proc > 1 and size:
            return _in_processes(work, min(num_proc, size), lambda n: bar.show(title, n, size))
        results = []
        for row in work.rows:
            results.append(work.result(row))
            bar.show(title, row + 1, size)
        return results


def start_method() -> str:
    """multiprocessing's. Asking for its context would fix it, and fail `set_start_method`."""
    return multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]


class WorkerTraceback(Exception):
    """Where a function failed in another process."""


class _Worker:
    """A process with one shard. It sends lists of results, or one `(message, traceback)`."""

    def __init__(self, context: Any, work: Work, others: list[_Worker]) -> None:
        self.work = work
        self.results: list[Any] = []
        self.row = context.RawValue("q", -1)  # The row in hand, which outlives a crash.
        self.pipe, theirs = context.Pipe()
        self.forked = context.get_start_method() == "fork"
        # A fork inherits our ends of the pipes, and would not notice our death with them open.
        inherited = (work, [each.pipe for each in (*others, self)]) if self.forked else (None, [])
        self.process = context.Process(target=_serve, args=(theirs, self.row, *inherited))
        with theirs:
            self.process.start()

    @property
    def busy(self) -> bool:
        return len(self.results) < len(self.work.rows)

    def send_work(self) -> None:
        """Not as an argument: `start` would wait for ever on a process that dies reading it."""
        try:
            content = cloudpickle.dumps(self.work)
        except Exception as error:
            raise ConfigError(
                f"The function or the rows cannot be sent to another process: {error}. Make such "
                "objects inside the function, or set num_proc=0."
            ) from error
        with suppress(ConnectionError):  # `receive` reports the death.
            self.pipe.send_bytes(content)

    def receive(self) -> None:
        alive = self.process.is_alive()
        with suppress(EOFError, OSError):
            while self.busy and self.pipe.poll():
                message = pickle.loads(self.pipe.recv_bytes())
                if isinstance(message, tuple):
                    raise DataError(message[0]) from WorkerTraceback(message[1])
                self.results += message
        if self.busy and not alive:
            code = self.process.exitcode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            if self.row.value < 0:
                raise ConfigError(
                    f"A worker process {how} before its first row. Put the script's code under "
                    '`if __name__ == "__main__":`, or set num_proc=0.'
                )
            raise DataError(
                f"{self.work.place(self.row.value)}: the worker process {how}. If memory ran out, "
                "lower num_proc; to debug the function, set num_proc=0."
            )

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(0 if self.busy else 1)  # One that is done flushes what it printed.
        children.end([self.process])


def _in_processes(work: Work, count: int, show: Callable[[int], None]) -> list[Any]:
    context = multiprocessing.get_context(start_method())
    if multiprocessing.current_process().daemon:
        raise ConfigError("A daemon process cannot start workers. Set num_proc=0 here.")
    size = len(work.rows)
    workers: list[_Worker] = []
    try:
        for number in range(count):
            shard = work.shard(size * number // count, size * (number + 1) // count)
            workers.append(_Worker(context, shard, workers))
        for worker in workers:
            if not worker.forked:
                worker.send_work()
        while busy := [worker for worker in workers if worker.busy]:
            wait([worker.pipe for worker in busy], timeout=0.1)
            for worker in busy:
                worker.receive()
            show(sum(max(w.row.value + 1 - w.work.rows.start, 0) for w in workers))
    finally:
        for worker in workers:
            worker.stop()
    return [result for worker in workers for result in worker.results]


def _serve(pipe: Any, current: Any, work: Work | None, inherited: list[Any]) -> None:
    children.obey_parent()
    for other in inherited:
        other.close()
    np.random.seed()  # Forks would all draw the same numbers.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    with suppress(ConnectionError, EOFError):
        try:
            for message in _messages(work or pickle.loads(pipe.recv_bytes()), current):
                pipe.send_bytes(message)
        except DataError as error:
            trace = "".join(traceback.format_exception(error.__cause__ or error))
            pipe.send((str(error), "\n" + printable(trace)))


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)  # By name, so that a script's own classes arrive as themselves.
    except Exception:
        return cloudpickle.dumps(value)


def _messages(work: Work, current: Any) -> Iterator[bytes]:
    for start in range(0, len(work.rows), _ROWS_PER_MESSAGE):
        rows, results = work.rows[start : start + _ROWS_PER_MESSAGE], []
        for row in rows:
            current.value = row
            results.append(work.result(row))
        try:
            message = _pickled(results)
        except Exception:
            for row, result in zip(rows, results, strict=True):
                try:
                    _pickled(result)
                except Exception as error:
                    raise DataError(
                        f"{work.place(row)}: the result cannot be sent between processes: {error}. "
                        "Return plain values, or set num_proc=0."
                    ) from error
            raise
        yield message
