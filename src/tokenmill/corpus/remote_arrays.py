"""Remote files that are indexed like mapped ones, and fetch only the chunks that are read."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from operator import itemgetter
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
_CHECKSUM_BYTES = 8
Kept = list[tuple[int, int]]  # Sorted ranges within a chunk.


class Excerpts:
    """For some chunks of a file, a stand-in with only some of their bytes, and a checksum."""

    def __init__(self, excerpts: dict[int, tuple[Chunk, Kept]]) -> None:
        self._excerpts = excerpts
        sizes = {n: [stop - start for start, stop in kept] for n, (_, kept) in excerpts.items()}
        self._offsets = {n: list(accumulate(each, initial=0)) for n, each in sizes.items()}

    def chunks(self) -> list[Chunk]:
        return [chunk for chunk, _ in self._excerpts.values()]

    def find(self, number: int, start: int, stop: int) -> tuple[Chunk, int] | None:
        """The stand-in with this range of the chunk `number`, and where in it the range starts."""
        if number in self._excerpts:
            chunk, kept = self._excerpts[number]
            at = bisect_right(kept, start, key=itemgetter(0)) - 1
            if at >= 0 and stop <= kept[at][1]:
                return chunk, self._offsets[number][at] + start - kept[at][0]
        return None


def _ends_in_its_checksum(content: Bytes) -> bool:
    checksum = xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES].data)
    return checksum == content[-_CHECKSUM_BYTES:].tobytes()


def _has_checksum(checksum: str, content: Bytes) -> bool:
    return checksum == xxhash.xxh3_64_hexdigest(content.data)


class RemoteFile:
    def __init__(self, url: str, size: int, found: remote.Stat, sums: FileSums | None) -> None:
        self.url, self.size, self._found, self._sums = url, size, found, sums
        self._key = digest(url, sums.chunks if sums else found.version, found.size)
        self._excerpts: list[weakref.ref[Excerpts]] = []  # Replaced, since threads share it.

    def described(self, number: int) -> Chunk:
        checksum = self._sums.chunks[16 * number : 16 * number + 16] if self._sums else None
        is_intact = partial(_has_checksum, checksum) if checksum else None
        return Chunk(f"{self._key}-{number}", partial(self._download, number, checksum), is_intact)

    def keep_only(self, chunks: dict[int, Kept]) -> Excerpts:
        """While the result lives, reads within these ranges cache nothing else of their chunks."""

        def stand_in(number: int, kept: Kept) -> Chunk:
            name = f"{self._key}-{number}-{xxhash.xxh3_64_hexdigest(repr(kept).encode())}"
            return Chunk(name, partial(self._excerpt, number, kept), _ends_in_its_checksum)

        excerpts = Excerpts({n: (stand_in(n, kept), kept) for n, kept in chunks.items()})
        self.put_last(excerpts)
        return excerpts

    def put_last(self, excerpts: Excerpts) -> None:
        """Two windows may share a token. It is read from the first of them here."""
        others = [each for each in self._excerpts if each() not in (None, excerpts)]
        self._excerpts = [*others, weakref.ref(excerpts)]

    def _excerpt(self, number: int, kept: Kept) -> bytes:
        """The whole chunk is fetched, since the manifest has no checksum for less."""
        stored = chunk_cache().stored(chunk := self.described(number))
        whole = memoryview(chunk.download()) if stored is None else stored.data
        content = b"".join(whole[start:stop] for start, stop in kept)
        return content + xxhash.xxh3_64_digest(content)

    def _in_excerpt(self, number: int, start: int, stop: int) -> tuple[Chunk, int] | None:
        """For the part of a range of the file that lies in the chunk `number`."""
        base = number * CHUNK_BYTES
        for reference in self._excerpts:
            within = max(start - base, 0), min(stop - base, CHUNK_BYTES)
            if (excerpts := reference()) and (found := excerpts.find(number, *within)):
                return found
        return None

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
                cache.request(self.described(number))

    def request_ranges(self, starts: Ints, stops: Ints) -> None:
        """Start to fetch these ranges of bytes, none of them empty."""
        firsts = starts // CHUNK_BYTES
        counts = (stops - 1) // CHUNK_BYTES + 1 - firsts
        numbers = ranges_of(firsts, counts).tolist()
        if not self._excerpts:
            return self.request(numbers)
        cache, ranges = chunk_cache(), (each.repeat(counts).tolist() for each in (starts, stops))
        for number, start, stop in zip(numbers, *ranges, strict=True):
            if (found := self._in_excerpt(number, start, stop)) is None:
                self.request([number])
            elif found[0].name not in cache.mapped:
                cache.request(found[0])

    def chunk(self, number: int) -> Bytes:
        content = chunk_cache().mapped.get(f"{self._key}-{number}")
        return chunk_cache().get(self.described(number)) if content is None else content

    def read(self, start: int, stop: int) -> Bytes:
        if stop <= start:
            return np.empty(0, np.uint8)
        first, last = start // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES
        if first == last:
            if self._excerpts and (found := self._in_excerpt(first, start, stop)):
                (chunk, at), cache = found, chunk_cache()
                excerpt = cache.mapped.get(chunk.name)
                return (cache.get(chunk) if excerpt is None else excerpt)[at : at + stop - start]
            return self.chunk(first)[start - first * CHUNK_BYTES : stop - first * CHUNK_BYTES]
        content = np.empty(stop - start, np.uint8)
        for number in range(first, last + 1):
            low, high = max(start, number * CHUNK_BYTES), min(stop, (number + 1) * CHUNK_BYTES)
            if high < stop:
                ahead = min(high + DOWNLOADS * CHUNK_BYTES, stop)
                self.request_ranges(np.array([high]), np.array([ahead]))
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

    def in_file(self, starts: Ints, stops: Ints) -> tuple[RemoteFile, Ints, Ints]:
        """Ranges of items as ranges of bytes, without those that are empty."""
        filled, base, width = starts < stops, self._start, self._width
        return self._file, base + starts[filled] * width, base + stops[filled] * width
