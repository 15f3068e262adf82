"""Appends to a large file past the page cache.

A file takes ordinary writes from one thread at a time, and each must first get fresh pages. That
was a tenth of a build's work, and limited it to about ten cores.
"""

from __future__ import annotations

import errno
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from tokenmill.core.arrays import Bytes

_ALIGNMENT = 64 << 10  # A multiple of any disk's sector.
_BUFFER_BYTES = 8 << 20  # Handing one over holds the GIL.


def is_on_a_disk(path: Path) -> bool:
    """Without a device of its own, it may be in memory, or on a server that needs the cache."""
    return hasattr(os, "O_DIRECT") and os.major(path.stat().st_dev) != 0


def _buffer() -> Bytes:
    """Of huge pages where the system has them: a disk takes few large pieces faster than many."""
    memory = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class DirectAppender:
    """Fills one buffer while a thread writes the other. After an error, every `flush` raises it."""

    def __init__(self, path: Path, size: int) -> None:
        self._plain = self._direct = os.open(path, os.O_RDWR)
        with suppress(OSError):  # The file system may not offer it.
            self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
        self._filling, self._other = _buffer(), _buffer()
        self._used = size % _ALIGNMENT
        self._start = size - self._used  # Where `_filling` belongs in the file.
        self._filling.data[: self._used] = os.pread(self._plain, self._used, self._start)
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="tokenmill-writer")
        self._writing: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)
        while count := min(len(rest), _BUFFER_BYTES - self._used):
            self._filling[self._used : self._used + count] = rest[:count]
            rest, self._used = rest[count:], self._used + count
            if self._used == _BUFFER_BYTES:
                self._hand_over()

    def _hand_over(self) -> None:
        self._wait()
        full, size = self._filling, self._used - self._used % _ALIGNMENT
        self._writing = self._pool.submit(self._write, self._direct, full.data[:size], self._start)
        self._filling, self._other = self._other, full
        self._start, self._used = self._start + size, self._used - size
        self._filling[: self._used] = full[size : size + self._used]

    def _write(self, descriptor: int, rest: memoryview, at: int) -> None:
        while rest:
            try:
                count = os.pwrite(descriptor, rest, at)
            except OSError as error:
                if error.errno != errno.EINVAL or descriptor == self._plain:
                    raise
                descriptor, count = self._plain, 0  # A write that was cut short is not aligned.
            rest, at = rest[count:], at + count

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def flush(self) -> None:
        """Put all into the file. The bytes that fill no whole sector are written again later."""
        self._hand_over()
        self._wait()
        self._write(self._plain, self._filling.data[: self._used], self._start)

    def close(self) -> None:
        self._pool.shutdown()
        for descriptor in {self._plain, self._direct}:
            os.close(descriptor)
