"""Files that are checksummed chunk by chunk as they grow, and can be taken up again."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.core.errors import DataError
from tokenmill.corpus.direct import DirectAppender, is_on_a_disk
from tokenmill.corpus.manifest import CHUNK_BYTES, FileSums

_CACHED_BYTES = 32 << 20  # A small corpus is likely to be read at once, so it stays in the cache.


class GrowingFile:
    """A file to append to, first cut back to `size`: what lies beyond was never journaled."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        found = path.stat().st_size if path.exists() else 0
        if found < size:
            raise DataError(
                f"{path} has {found:,} bytes, and the interrupted build wrote {size:,}. "
                f"Delete {path.parent} and build again."
            )
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 - open until `close`.
        self._file.truncate(size)
        self._on_a_disk = is_on_a_disk(path)
        self._direct: DirectAppender | None = None

    def write(self, data: bytes | memoryview) -> None:
        if not self._direct and self._on_a_disk and self.size >= _CACHED_BYTES:
            self._direct = DirectAppender(self.path, self.size)
        if self._direct:
            self._direct.write(data)
        else:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        self.size += len(data)

    def flush(self) -> None:
        """Before anything else opens the file."""
        if self._direct:
            self._direct.flush()

    def pieces(self, dtype: str) -> Iterator[NDArray[Any]]:
        self.flush()
        with open(self.path, "rb") as file:
            while piece := file.read(CHUNK_BYTES):
                yield np.frombuffer(piece, dtype)

    def paths(self) -> list[Path]:
        return [self.path]

    def close(self) -> None:
        self._file.close()
        if direct := self._direct:
            self._direct = None
            direct.close()


class SummedFile(GrowingFile):
    """Keeps the checksums of its whole chunks in a second file, so resuming rereads one chunk."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, size)
        chunks, rest = divmod(size, CHUNK_BYTES)
        self._sums = GrowingFile(path.with_name(f"{path.name}-sums"), 8 * chunks)
        with open(path, "rb") as file:
            file.seek(size - rest)
            self._hasher = xxhash.xxh3_64(file.read(rest))

    def write(self, data: bytes | memoryview) -> None:
        position, rest = self.size, memoryview(data)
        super().write(data)
        while rest:
            room = CHUNK_BYTES - position % CHUNK_BYTES
            self._hasher.update(rest[:room])
            if len(rest) >= room:
                self._sums.write(self._hasher.digest())
                self._hasher.reset()
            position, rest = position + room, rest[room:]

    def flush(self) -> None:
        super().flush()
        self._sums.flush()

    def sums(self) -> FileSums:
        """After a `flush`."""
        last = self._hasher.hexdigest() if self.size % CHUNK_BYTES else ""
        return FileSums(self.size, self._sums.path.read_bytes().hex() + last)

    def paths(self) -> list[Path]:
        return [self.path, self._sums.path]

    def close(self) -> None:
        super().close()
        self._sums.close()


def sums_of(content: bytes) -> FileSums:
    chunks = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
    return FileSums(len(content), "".join(map(xxhash.xxh3_64_hexdigest, chunks)))


def sync_files(paths: list[Path]) -> None:
    """Flush to disk. Takes paths, so that another thread may do it while the files grow."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
