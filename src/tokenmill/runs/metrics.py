"""Where a run's numbers go: metrics.jsonl and TensorBoard. Both forget what a resume repeats."""

from __future__ import annotations

import json
import math
import os
import shutil
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.core.errors import DataError, import_extra
from tokenmill.core.files import storage_errors
from tokenmill.readers.example import proto_fields, varint
from tokenmill.readers.records import Damage, InputPosition
from tokenmill.readers.streams import Stream
from tokenmill.readers.tfrecord import framed

_TOTALS = ("tokens", "images", "rows", "seconds")
_STEP_FIELD = 2  # Of TensorBoard's `Event`.
_TAIL_BYTES = 1 << 22  # Holds a step's line, with the evaluations of thousands of sets after it.


class _AppendOnly:
    """A file with no buffer: a kill loses nothing written, and a full disk is met at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with storage_errors(path):
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115 - see `close`.

    def write(self, content: bytes) -> None:
        with storage_errors(self._path):
            while content:
                content = content[self._file.write(content) :]

    def sync(self) -> None:
        with storage_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class MetricsFile(_AppendOnly):
    """metrics.jsonl, continued after `resumed_step`."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        with storage_errors(path), suppress(FileNotFoundError):
            os.truncate(path, _bytes_through(path, resumed_step))
        super().__init__(path)
        last = deque((x for x in _lines(path, _TAIL_BYTES) if "set" not in x), 1)
        self._totals = {name: x for name, x in (last[0] if last else {}).items() if name in _TOTALS}
        # The first release logged no totals, and a wrong one is worse than none.
        self._has_totals = not resumed_step or bool(self._totals)

    def totals_after(self, spent: Mapping[str, float]) -> dict[str, float]:
        """The tokens and seconds of the run so far, once a step has `spent` some more."""
        for name in _TOTALS if self._has_totals else ():
            if name in spent:
                total = self._totals.get(name, 0) + spent[name]
                self._totals[name] = total if name == "seconds" else round(total)
        return self._totals

    def add(self, step: int, values: Mapping[str, float], eval_set: str | None = None) -> None:
        line: dict[str, object] = {"step": step, "set": eval_set} if eval_set else {"step": step}
        line.update(json_numbers(values))
        self.write(json.dumps(line).encode() + b"\n")


def last_step(path: Path) -> int:
    """The step of the last whole line of metrics.jsonl, or 0."""
    with storage_errors(path), suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - (1 << 16), 0))
        for line in reversed(file.readlines()):
            with suppress(ValueError, KeyError, TypeError):
                return int(json.loads(line)["step"])
    return 0


def read_losses(path: Path, eval_set: str | None) -> tuple[list[tuple[int, float]], ...]:
    """The finite (step, loss) pairs of training, and those of `eval_set`."""
    curves: dict[str | None, list[tuple[int, float]]] = {None: [], eval_set or "": []}
    for line in _lines(path):
        if line.get("set") in curves and line.get("loss") is not None:
            curves[line.get("set")].append((line["step"], line["loss"]))
    return tuple(curves.values())


def steps_with(path: Path, metric: str) -> list[int]:
    """The training steps that have logged `metric`."""
    return [line["step"] for line in _lines(path) if metric in line and "set" not in line]


def read_tasks(path: Path, names: Collection[str]) -> dict[int, str]:
    """Which of the tasks `names` each logged step has trained."""
    steps = (line for line in _lines(path) if "set" not in line)
    return {line["step"]: name for line in steps for name in names if f"loss/{name}" in line}


def copy_through(source: Path, target: Path, step: int) -> None:
    """Copy the lines of the steps up to `step`."""
    with storage_errors(target):
        shutil.copyfile(source, target)
        os.truncate(target, _bytes_through(target, step))


def _lines(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    with storage_errors(path), suppress(FileNotFoundError), open(path, "rb") as file:
        if last_bytes:
            file.seek(max(file.seek(0, os.SEEK_END) - last_bytes, 0))
        for text in file:
            with suppress(ValueError):  # The run may be writing this line.
                if isinstance(line := json.loads(text), dict) and "step" in line:
                    yield line


def json_numbers(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity, so they become null."""
    return {name: x if math.isfinite(x) else None for name, x in values.items()}


def _bytes_through(path: Path, step: int) -> int:
    """The length of the whole lines of steps up to `step`."""
    length = reached = 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                reached = int(json.loads(line)["step"])
            except (ValueError, KeyError, TypeError):
                if reached >= step or not line.endswith(b"\n"):  # Cut off by a kill or a crash.
                    break
                raise DataError(f"{path}, line {number}, is damaged. Remove that line.") from None
            if reached > step or not line.endswith(b"\n"):
                break
            length += len(line)
    return length


class EventsFile(_AppendOnly):
    """TensorBoard's events, written without its background thread, which would hide errors."""

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        self._protos = import_extra("tensorboard.compat.proto.event_pb2", "train")
        records = import_extra("tensorboard.summary.writer.record_writer", "train")
        super().__init__(folder / f"events.out.tfevents.{time.time():.6f}.tokenmill")
        self._records = records.RecordWriter(self)
        self._event(file_version="brain.Event:2")
        if resumed_step is not None:  # TensorBoard then drops later steps of earlier files.
            self._event(step=resumed_step + 1, session_log={"status": "START"})

    def add(self, step: int, values: Mapping[str, float], group: str) -> None:
        scalars = [{"tag": f"{group}/{name}", "simple_value": x} for name, x in values.items()]
        self._event(step=step, summary={"value": scalars})

    def _event(self, **fields: Any) -> None:
        event = self._protos.Event(wall_time=time.time(), **fields)
        self._records.write(event.SerializeToString())


def resumed_steps(folder: Path) -> list[int]:
    """The steps after which a run was resumed. Each start's second event says where it began."""
    steps = set()
    for path in folder.glob("events.out.tfevents.*.tokenmill"):
        with storage_errors(path), open(path, "rb") as file, suppress(Damage, DataError):
            for event, _ in islice(framed(Stream(str(path), file), InputPosition()), 1, 2):
                fields = {number: value for number, _, value in proto_fields(memoryview(event))}
                steps.add(varint(fields.get(_STEP_FIELD, memoryview(b"\1")), 0)[0] - 1)
    return sorted(steps - {0})
