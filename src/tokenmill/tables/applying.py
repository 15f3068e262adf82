"""Runs a user's function over the rows of a table, in this process or in several."""

from __future__ import annotations

import multiprocessing
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.text import printable
from tokenmill.tables.cells import Columns, copied
from tokenmill.tables.pool import Pool, WorkerDied, start_method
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


class WorkerTraceback(Exception):
    """Where a function failed in another process."""


def _in_processes(work: Work, count: int, show: Callable[[int], None]) -> list[Any]:
    """Each process takes one shard, and sends lists of results or one `(message, traceback)`."""
    context = multiprocessing.get_context(start_method())
    if multiprocessing.current_process().daemon:
        raise ConfigError("A daemon process cannot start workers. Set num_proc=0 here.")
    size = len(work.rows)
    shards = [work.shard(size * n // count, size * (n + 1) // count) for n in range(count)]
    # The row that each worker has begun is in shared memory, so that it outlives a crash.
    current = [context.RawValue("q", -1) for _ in shards]
    results: list[list[Any]] = [[] for _ in shards]
    busy = list(range(count))
    pool = Pool(context, daemon=False)  # So that the function may start processes of its own.
    try:
        for shard, row in zip(shards, current, strict=True):
            pool.start(_serve, shard, row)
        if not pool.forks:
            for number, shard in enumerate(shards):
                pool.send(number, _packed(shard))
        while busy:
            for number, message in pool.receive(busy, 0.1):
                if isinstance(message, tuple):
                    raise DataError(message[0]) from WorkerTraceback(message[1])
                results[number] += message
            busy = [n for n in busy if len(results[n]) < len(shards[n].rows)]
            show(sum(max(current[n].value + 1 - shards[n].rows.start, 0) for n in range(count)))
        for number in range(count):
            pool.join(number)
    except WorkerDied as died:
        if (row := current[died.number].value) < 0:
            raise ConfigError(
                f"A worker process {died.how} before its first row. Put the script's code under "
                '`if __name__ == "__main__":`, or set num_proc=0.'
            ) from None
        raise DataError(
            f"{work.place(row)}: the worker process {died.how}. If memory ran out, lower "
            "num_proc; to debug the function, set num_proc=0."
        ) from None
    finally:
        pool.close()
    return [result for own in results for result in own]


def _packed(work: Work) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise ConfigError(
            f"The function or the rows cannot be sent to another process: {error}. Make such "
            "objects inside the function, or set num_proc=0."
        ) from error


def _serve(pipe: Connection, load: Callable[[], Work], current: Any) -> None:
    np.random.seed()  # Forks would all draw the same numbers.
    with suppress(ConnectionError, EOFError):
        try:
            for message in _messages(load(), current):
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
