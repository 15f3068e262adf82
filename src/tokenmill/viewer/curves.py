"""A run's metrics as curves and marks. Of a run that goes on, only the new lines are read."""

from __future__ import annotations

import json
import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.native import NativeKernel

_read_lines = NativeKernel("tokenmill.viewer.kernels", "read_lines")
_CHUNK_BYTES = 2 << 20
_FIRST_BYTES = 1 << 16  # Python reads these lines, and so learns the keys.
_MOST_KEYS = 64
_BUCKETS = 700  # Each keeps its lowest and its highest point.
_MOST_MARKS = 200  # Of each kind.
AXES = ("step", "tokens", "seconds")
_FLAGS = ("skipped", "passed_over", "no_targets")
_UNPLOTTED = ("images", "rows", "data_wait", "overflow")
# A spike is this many deviations and this share above the mean of the few steps before it. The
# deviation comes from the differences between steps, so that a falling curve does not inflate it.
_SIGMAS, _RISE, _LEVEL_STEPS, _NOISE_STEPS, _FIRST_STEPS = 6.0, 0.05, 10, 50, 10
_DEVIATION_PER_DIFFERENCE = math.sqrt(math.pi) / 2  # Of a normal distribution.


class Curves:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._offset, self._tail, self._damaged = 0, b"", 0
        self._columns: dict[str, Any] = {"step": np.empty(0)}
        self._sets: dict[str, list[dict[str, Any]]] = {}
        self._spikes: Any = None
        self._keys = ["step", "loss"]  # Those of the training steps so far.

    def described(
        self, axis: str, low: float, high: float, later: Mapping[str, list[Any]] | None = None
    ) -> dict[str, Any]:
        """The part from `low` to `high` on `axis`. A point is its place there, value and step.

        `later` has more lines for each set, from evaluations outside the run.
        """
        with self._lock:
            self._catch_up()
            steps, columns = self._columns["step"], self._columns
            if len(steps) and np.isnan(places := columns.get(axis, steps * np.nan)).all():
                raise DataError(f"This run has not logged its {axis}. Plot it by step.")
            places = columns.get(axis, steps)
            shown = np.flatnonzero((places >= low) & (places <= high))
            part = slice(max(shown[0] - 1, 0), shown[-1] + 2) if len(shown) else slice(0)
            marks = list(self._marks())
            spikes = [mark["step"] for mark in marks if mark["kind"] == "spike"]
            curves = {
                name: _thinned(places[part], values[part], steps[part], spikes)
                for name, values in columns.items()
                if name not in AXES + _FLAGS
            }
            scores: dict[str, dict[int, float | None]] = defaultdict(dict)
            for name, lines in [*(later or {}).items(), *self._sets.items()]:
                for line in lines:
                    for metric in line.keys() - {"step"}:
                        scores[f"{name}: {metric}"][line["step"]] = line[metric]
            for name, by_step in sorted(scores.items()):
                at, values = np.array(sorted(by_step.items()), float).T
                own = self._at(axis, at)
                curves[name] = _thinned(
                    own, np.where((own >= low) & (own <= high), values, np.nan), at
                )
            return {
                "curves": {name: curve for name, curve in curves.items() if curve["step"]},
                "marks": marks,
                "damaged_lines": self._damaged,
            }

    def last_step(self) -> int:
        with self._lock:
            self._catch_up()
            return int(self._columns["step"].max(initial=0))

    def placed(self, marks: list[dict[str, Any]], axis: str) -> list[dict[str, Any]]:
        """`marks`, each with its place on `axis` and its step's loss."""
        with self._lock:
            at = np.array([mark["step"] for mark in marks], float)
            both = zip(
                marks, self._at(axis, at).tolist(), self._at("loss", at).tolist(), strict=True
            )
            return [mark | {"x": _number(x), "loss": _number(loss)} for mark, x, loss in both]

    def _at(self, name: str, steps: Any) -> Any:
        logged = self._columns["step"]
        if name == "step" or name not in self._columns or not len(logged):
            return steps if name == "step" else steps * np.nan
        return self._columns[name][np.searchsorted(logged, steps).clip(max=len(logged) - 1)]

    def _marks(self) -> Iterator[dict[str, Any]]:
        columns, steps = self._columns, self._columns["step"]
        if self._spikes is None:  # Each task of several has its own level.
            names = [name for name in columns if name.startswith("loss/")] or ["loss"]
            found = [pair for name in names if name in columns for pair in _spikes(columns[name])]
            self._spikes = sorted(found, reverse=True)[:_MOST_MARKS]
        for rise, row in self._spikes:
            text = f"The loss rises by {rise:.3g}"
            yield {"kind": "spike", "step": int(steps[row]), "text": text, "rise": rise}
        for row in np.flatnonzero(columns.get("skipped", steps * 0) > 0)[:_MOST_MARKS]:
            flags = [name for name in _FLAGS if name in columns and columns[name][row] > 0]
            causes = {"passed_over": "in data.skip_steps", "no_targets": "no targets"}
            text = f"Skipped: {causes.get(flags[-1], 'not finite')}"
            yield {"kind": "skipped", "step": int(steps[row]), "text": text}

    def _catch_up(self) -> None:
        if not self._path.exists():
            return self._forget()
        with storage_errors(self._path), open(self._path, "rb") as file:
            # A resume cuts the file back, and writes those steps again.
            if (
                os.pread(file.fileno(), len(self._tail), self._offset - len(self._tail))
                != self._tail
            ):
                self._forget()
            parts = [self._columns]
            while True:
                wanted = _CHUNK_BYTES if self._offset else _FIRST_BYTES
                chunk = os.pread(file.fileno(), wanted, self._offset)
                if not (size := chunk.rfind(b"\n") + 1):  # The run may be writing the last line.
                    self._damaged += len(chunk) == wanted
                    break
                parts.append(self._parsed(chunk, size))
                self._offset, self._tail = self._offset + size, chunk[max(size - 256, 0) : size]
        if len(parts) > 1:
            self._columns, self._spikes = _joined(parts), None

    def _parsed(self, chunk: bytes, size: int) -> dict[str, Any]:
        """The columns of its training steps. Its evaluations go to their sets."""
        text = np.frombuffer(chunk, np.uint8, size)
        count, keys = np.count_nonzero(text == ord("\n")), list(self._keys)
        spelled = [f"{json.dumps(key)}: ".encode() for key in keys]
        offsets = offsets_of(np.array([len(each) for each in spelled]))
        table, odd = np.full((len(keys), count), np.nan), np.empty((count, 3), np.int64)
        found = _read_lines(text, np.frombuffer(b"".join(spelled), np.uint8), offsets, table, odd)
        table[:, odd[:found, 0]] = np.nan
        columns = dict(zip(keys, table, strict=True))
        for row, start, stop in odd[:found].tolist():
            if (line := _line(chunk[start:stop])) is None:
                self._damaged += 1
            elif "set" in line:
                self._sets.setdefault(line.pop("set"), []).append(line)
            else:
                for key, value in line.items():
                    if key not in columns and len(self._keys) < _MOST_KEYS:
                        self._keys.append(key)
                        columns[key] = np.full(count, np.nan)
                    if key in columns:
                        columns[key][row] = np.nan if value is None else value
        is_step = slice(None) if np.isfinite(table[0]).all() else np.isfinite(table[0])
        return {key: values[is_step] for key, values in columns.items() if key not in _UNPLOTTED}


def _line(text: bytes) -> dict[str, Any] | None:
    """None unless it is a step's numbers."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return None
    kinds = {key: str if key == "set" else int | float | None for key in line}
    return line if all(isinstance(line[key], kinds[key]) for key in line) else None


def _joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        name: np.concatenate([x[name] if name in x else x["step"] * np.nan for x in parts])
        for name in dict.fromkeys(name for part in parts for name in part)
    }


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _thinned(
    places: Any, values: Any, steps: Any, spikes: Sequence[int] = ()
) -> dict[str, list[float]]:
    """Where a curve falls steeply, a spike is not its bucket's highest point."""
    if not (known := np.isfinite(values) & np.isfinite(places)).all():
        places, values, steps = places[known], values[known], steps[known]
    kept = np.arange(min(len(values), 2 * _BUCKETS))
    if len(values) > len(kept):
        size = len(values) // _BUCKETS
        starts = np.arange(0, len(values) - size + 1, size)
        buckets, rest = values[: starts[-1]].reshape(-1, size), values[starts[-1] :]
        last = starts[-1] + np.array([rest.argmin(), rest.argmax(), len(rest) - 1])
        extremes = starts[:-1] + buckets.argmin(1), starts[:-1] + buckets.argmax(1)
        marked = np.searchsorted(steps, np.array(spikes)).clip(max=len(steps) - 1)
        kept = np.unique(np.concatenate([[0], *extremes, last, marked]))
    return {"x": places[kept].tolist(), "y": values[kept].tolist(), "step": steps[kept].tolist()}


def _spikes(losses: Any) -> list[tuple[float, int]]:
    """The rise and the row of each. Of several steps in a row, the first counts."""
    rows = np.flatnonzero(np.isfinite(losses))
    values = calm = losses[rows]
    if len(values) <= _FIRST_STEPS:
        return []

    def mean_before(series: Any, window: int) -> Any:
        totals = np.concatenate([np.zeros(window + 1), series.cumsum()])
        return (totals[window:-1] - totals[: -window - 1]) / np.arange(len(series)).clip(1, window)

    for _ in range(2):  # Again without the first ones found, which would hide those soon after.
        mean = mean_before(calm, _LEVEL_STEPS)
        noise = mean_before(np.abs(np.diff(calm, prepend=calm[0])), _NOISE_STEPS)
        least = np.maximum(_SIGMAS * _DEVIATION_PER_DIFFERENCE * noise, _RISE * np.abs(mean))
        is_high = values - mean > least
        is_high[:_FIRST_STEPS] = False
        calm = np.where(is_high, mean, values)
    firsts = np.flatnonzero(is_high & ~np.roll(is_high, 1))
    return list(zip((values - mean)[firsts].tolist(), rows[firsts].tolist(), strict=True))
