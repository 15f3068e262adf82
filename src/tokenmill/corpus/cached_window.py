"""The chunks that one window of an order reads, which the cache keeps while it is in use."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.corpus.chunk_cache import Chunk, chunk_cache
from tokenmill.corpus.manifest import CHUNK_BYTES
from tokenmill.corpus.remote_arrays import Excerpts, Kept, RemoteFile

_REQUESTS_AT_ONCE = 256  # So that the chunks of the coming batches do not queue for long.


class CachedWindow:
    """A window is hundreds of scattered blocks, whose whole chunks are three times its size."""

    def __init__(self, ranges: Iterable[tuple[RemoteFile, Ints, Ints]]) -> None:
        """`ranges` are of bytes."""
        self._kept = {file: _by_chunk(starts, stops) for file, starts, stops in ranges}
        chunks = [each for kept in self._kept.values() for each in kept.values()]
        self.whole_bytes = len(chunks) * CHUNK_BYTES
        self.needed_bytes = sum(stop - start for each in chunks for start, stop in each)
        self.cached_bytes = 0
        self._chunks: list[Chunk] = []
        self._excerpts: dict[RemoteFile, Excerpts] = {}  # In use for as long as we hold them.
        self._requested = 0

    def reserve(self, *, whole: bool) -> None:
        """Have the cache keep its chunks, or only the bytes that it needs of each."""
        for file, kept in self._kept.items():
            if whole:
                self._chunks += map(file.described, kept)
            else:
                self._excerpts[file] = file.keep_only(kept)
                self._chunks += self._excerpts[file].chunks()
        self.cached_bytes = self.whole_bytes if whole else self.needed_bytes
        # The ranks of a node share the cache. In the same order, all would fetch each chunk.
        random.SystemRandom().shuffle(self._chunks)
        chunk_cache().reserve(self, [chunk.name for chunk in self._chunks])

    def release(self) -> None:
        """Its chunks may go, and can be read until they do."""
        chunk_cache().reserve(self, [])
        for file, excerpts in self._excerpts.items():
            file.put_last(excerpts)

    def request(self, share: float) -> None:
        """Start to fetch its chunks, up to this share of them."""
        cache, stop = chunk_cache(), min(round(share * len(self._chunks)), len(self._chunks))
        while self._requested < stop and cache.num_pending < _REQUESTS_AT_ONCE:
            if not cache.request(self._chunks[self._requested]):
                return
            self._requested += 1


def _by_chunk(starts: Ints, stops: Ints) -> dict[int, Kept]:
    """The ranges within each chunk, sorted, and joined where they touch."""
    kept: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    order = np.argsort(starts)
    for start, stop in zip(starts[order].tolist(), stops[order].tolist(), strict=True):
        for number in range(start // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES + 1):
            base, own = number * CHUNK_BYTES, kept[number]
            low, high = max(start - base, 0), min(stop - base, CHUNK_BYTES)
            if own and low <= own[-1][1]:
                own[-1] = own[-1][0], max(high, own[-1][1])
            else:
                own.append((low, high))
    return dict(kept)
