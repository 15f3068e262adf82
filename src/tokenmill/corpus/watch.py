"""Notices that a mapped file was cut or written over, as a rule before a read meets that."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import xxhash

from tokenmill.core.arrays import Bytes
from tokenmill.core.errors import DataError
from tokenmill.core.files import storage_errors
from tokenmill.corpus.manifest import CHUNK_BYTES, FileSums
from tokenmill.corpus.shard import Shard

_TIME_SHARE = 0.005  # Of the process's time, for all open corpora together.
_SAMPLED_CHUNKS = 16
_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


@dataclass
class _MappedFile:
    path: str
    content: Bytes
    sums: FileSums | None
    opened: os.stat_result

    def has_changed(self) -> bool:
        try:
            now = os.stat(self.path)
        except OSError:  # A file that was removed, or replaced by another, stays mapped as it was.
            return False
        if not os.path.samestat(now, self.opened):
            return False
        if now.st_size != len(self.content):
            return True
        if now.st_mtime_ns != self.opened.st_mtime_ns:
            # Files on a cluster are often touched, so that they are not purged.
            if self.sums is None or not self._fits(self.sums):
                return True
            self.opened = now
        return False

    def _fits(self, sums: FileSums) -> bool:
        count = len(sums.chunks) // 16
        sampled = {*range(0, count, count // _SAMPLED_CHUNKS + 1), *range(count)[-1:]}
        return all(
            xxhash.xxh3_64_hexdigest(self.content[n * CHUNK_BYTES : (n + 1) * CHUNK_BYTES].data)
            == sums.chunks[16 * n : 16 * (n + 1)]
            for n in sampled
        )


class Watch:
    """Looks at the files' sizes and times as often as `_TIME_SHARE` allows."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._files = []
        for shard in shards:
            for extension, content in shard.files.items():
                path = os.path.abspath(f"{shard.prefix}.{extension}")
                sums = shard.entry.files[extension] if shard.entry else None
                with storage_errors(path):
                    self._files.append(_MappedFile(path, content, sums, os.stat(path)))
        self._next_look = 0.0
        _WATCHES.add(self)

    def check(self) -> None:
        if (started := time.perf_counter()) < self._next_look:
            return
        for file in self._files:
            if file.has_changed():
                raise DataError(
                    f"{file.path} was cut or written to while it was open. Put the corpus back as "
                    "it was, and start this program again."
                )
        seconds = time.perf_counter() - started
        self._next_look = started + seconds * len(_WATCHES) / _TIME_SHARE
