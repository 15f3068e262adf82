"""Keeps results on disk until their turn comes."""

from __future__ import annotations

import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from tokenmill.core.files import storage_errors

Value = TypeVar("Value")


class Overflow:
    """A file without a name, so that a kill leaves nothing, and no other pickle can get into it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size, self._lock = folder, 0, threading.Lock()
        self._file: IO[bytes] | None = None

    def put(self, value: Value) -> Callable[[], Value]:
        """Returns what loads it again. Arrays are written and read without the GIL."""
        arrays: list[pickle.PickleBuffer] = []
        parts = [memoryview(pickle.dumps(value, 5, buffer_callback=arrays.append))]
        parts += [each.raw() for each in arrays]
        with self._lock, storage_errors(self._folder):
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            places = []
            for rest in parts:
                places.append((self._size, len(rest)))
                while rest:
                    count = os.pwrite(self._file.fileno(), rest, self._size)
                    rest, self._size = rest[count:], self._size + count

        def load() -> Value:
            first, *others = (self._read(*place) for place in places)
            return pickle.loads(first, buffers=others)

        return load

    def _read(self, at: int, size: int) -> Any:
        assert self._file is not None
        rest = (content := np.empty(size, np.uint8)).data
        with storage_errors(self._folder):
            while rest:
                if not (count := os.preadv(self._file.fileno(), [rest], at)):
                    raise OSError("a temporary file was cut short")
                rest, at = rest[count:], at + count
        return content

    def close(self) -> None:
        if self._file:
            self._file.close()
