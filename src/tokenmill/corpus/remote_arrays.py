"""Remote files that are indexed like mapped ones, and fetch only the chunks that are read."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from tokenmill.core import remote
from tokenmill.core.arrays import Bytes, Ints, ranges_of
from tokenmill.core.errors import DataError
from tokenmill.core.keys import digest
from tokenmill.core.retries import ObjectChanged
from tokenmill.corpus.chunk_cache import DOWNLOADS, Chunk, chunk_cache
from tokenmill.corpus.manifest import CHUNK_BYTES, FileSums

_TRIES = 2  # A chunk may have been damaged on its way.


class RemoteFile:
    def __init__(self, url: str, size: int, found: remote.Stat, sums: FileSums | None) -> None:
        self.url, self.size, self._found, self._sums = url, size, found, sums
        self._key = digest(url, sums.chunks if sums else found.version, found.size)

    def _described(self, number: int) -> Chunk:
        checksum = self._sums.chunks[16 * number : 16 * number + 16] if self._sums else None
        return Chunk(f"{self._key}-{number}", checksum, partial(self._download, number, checksum))

    def _download(self, number: int, checksum: str | None) -> bytes:
        start, stop = number * CHUNK_BYTES, min((number + 1) * CHUNK_BYTES, self.size)
        for _ in range(_TRIES):
            try:
                content = remote.read(self.url, start, stop, self._found)
            except ObjectChanged:
                message = f"{self.url} was replaced while in use. Start this program again."
                if checksum is None:
                    raise DataError(message) from None
                content = remote.read(self.url, start, stop)  # It may be a copy of the same bytes.
                if checksum != xxhash.xxh3_64_hexdigest(content):
                    raise DataError(message) from None
            if checksum in (None, xxhash.xxh3_64_hexdigest(content)):
                return content
        raise DataError(
            f"{self.url} is damaged: chunk {number} (bytes {start:,} to {stop - 1:,}) fails its "
            "checksum. Copy it again, or rebuild the corpus."
        )

    def request(self, numbers: Iterable[int]) -> None:
        cache = chunk_cache()
        for number in numbers:
            if f"{self._key}-{number}" not in cache.mapped:
                cache.request(self._described(number))

    def chunk(self, number: int) -> Bytes:
        content = chunk_cache().mapped.get(f"{self._key}-{number}")
        return chunk_cache().get(self._described(number)) if content is None else content

    def read(self, start: int, stop: int) -> Bytes:
        if stop <= start:
            return np.empty(0, np.uint8)
        first, last = start // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES
        if first == last:
            return self.chunk(first)[start - first * CHUNK_BYTES : stop - first * CHUNK_BYTES]
        content = np.empty(stop - start, np.uint8)
        for number in range(first, last + 1):
            self.request(range(number + 1, min(number + DOWNLOADS, last) + 1))
            low, high = max(start, number * CHUNK_BYTES), min(stop, (number + 1) * CHUNK_BYTES)
            content[low - start : high - start] = self.read(low, high)
        return content


class RemoteBytes:
    """A stretch of a file. Slicing it reads nothing."""

    def __init__(self, file: RemoteFile, span: range | None = None) -> None:
        self._file, self._span = file, range(file.size) if span is None else span

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, part: slice) -> RemoteBytes:
        return RemoteBytes(self._file, self._span[part])

    def tobytes(self) -> bytes:
        return self._file.read(self._span.start, self._span.stop).tobytes()

    def view(self, dtype: DTypeLike) -> RemoteArray:
        return RemoteArray(self._file, self._span, np.dtype(dtype))


class RemoteArray:
    """Indexing it by a number, a slice or an array of numbers reads those items."""

    def __init__(self, file: RemoteFile, span: range, dtype: np.dtype[Any]) -> None:
        self._file, self._start, self.dtype = file, span.start, dtype
        self._width, self._count = dtype.itemsize, len(span) // dtype.itemsize

    def __len__(self) -> int:
        return self._count

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            start, stop, step = key.indices(self._count)
            assert step == 1
            base, width = self._start, self._width
            return self._file.read(base + start * width, base + stop * width).view(self.dtype)
        positions = np.asarray(key, np.int64)
        if positions.size and not -self._count <= positions.min() <= positions.max() < self._count:
            raise IndexError(f"{self._file.url} has no such entry")
        return self._gather(positions.ravel() % max(self._count, 1)).reshape(positions.shape)[()]

    def _gather(self, positions: Ints) -> NDArray[Any]:
        # The columns of an index are not aligned, so an item may lie in two chunks: go by bytes.
        at = ((self._start + positions * self._width)[:, None] + np.arange(self._width)).ravel()
        order = np.argsort(at // CHUNK_BYTES, kind="stable")
        numbers, firsts = np.unique(at[order] // CHUNK_BYTES, return_index=True)
        self._file.request(numbers[1:].tolist())
        content = np.empty(len(at), np.uint8)
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            content[own] = self._file.chunk(number)[at[own] % CHUNK_BYTES]
        return content.view(self.dtype)

    def request(self, starts: Ints, stops: Ints) -> None:
        """Start to fetch these ranges of items."""
        filled = starts < stops
        firsts = (self._start + starts[filled] * self._width) // CHUNK_BYTES
        lasts = (self._start + stops[filled] * self._width - 1) // CHUNK_BYTES
        self._file.request(ranges_of(firsts, lasts + 1 - firsts).tolist())
