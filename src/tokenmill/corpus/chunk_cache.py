"""Chunks of remote files on the local disk: a bounded folder that any number of processes share.

A chunk gets its name only when it is whole, and is mapped, so removing one harms no reader.
"""

from __future__ import annotations

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenmill.core import remote
from tokenmill.core.arrays import Bytes
from tokenmill.core.errors import StorageError
from tokenmill.core.files import storage_errors
from tokenmill.core.retries import setting
from tokenmill.corpus.manifest import CHUNK_BYTES
from tokenmill.corpus.mapping import map_file

DOWNLOADS = 16  # At a time, in each process.
_MAX_MAPPED = 16_384  # Linux allows a process 65,530 mappings.
_ABANDONED_SECONDS = 600


class Chunk(NamedTuple):
    name: str  # It stands for the content.
    download: Callable[[], bytes]
    is_intact: Callable[[Bytes], bool] | None  # A bare pair has no checksums.


class ChunkCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.mapped: dict[str, Bytes] = {}
        self.downloads = 0
        self._pending: dict[str, Future[Bytes]] = {}
        self._queue: queue.SimpleQueue[tuple[Chunk, Future[Bytes]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._room = 0  # The bytes that may be added before the folder is measured again.
        self._reserved: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    def reserve(self, owner: object, names: Iterable[str]) -> None:
        """While `owner` lives, the chunks `names` are the last to go."""
        with self._lock:
            self._reserved[owner] = set(names)

    def request(self, chunk: Chunk) -> bool:
        """Start to fetch `chunk`. False if so much is asked for that it would not stay."""
        with self._lock:
            if chunk.name in self._pending or (self.folder / chunk.name).exists():
                return True
            if 2 * len(self._pending) * CHUNK_BYTES >= min(self.limit, 4 << 30):
                return False
            future: Future[Bytes] = Future()
            self._pending[chunk.name] = future
            self._queue.put((chunk, future))
            if self._threads < min(DOWNLOADS, len(self._pending)):
                self._threads += 1  # Daemons, so that a dead store cannot hold up the exit.
                threading.Thread(target=self._work, name="tokenmill-fetch", daemon=True).start()
            return True

    def get(self, chunk: Chunk) -> Bytes:
        future = self._pending.get(chunk.name)
        # One that is still queued is fetched here, so a reader waits for one request at most.
        return self._load(chunk) if future is None or future.cancel() else future.result()

    def _work(self) -> None:
        while True:
            chunk, future = self._queue.get()
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(self._load(chunk))
            except Exception as error:  # For the reader, if one waits; a later one tries anew.
                future.set_exception(error)
            with self._lock:
                del self._pending[chunk.name]
            del future

    def _load(self, chunk: Chunk) -> Bytes:
        content = self.stored(chunk)
        if content is None:
            content = self._store(chunk, chunk.download())
        with self._lock:
            if len(self.mapped) >= _MAX_MAPPED:
                del self.mapped[next(iter(self.mapped))]
            self.mapped[chunk.name] = content
        return content

    def stored(self, chunk: Chunk) -> Bytes | None:
        try:
            content = map_file(str(self.folder / chunk.name))
        except StorageError:
            return None
        if chunk.is_intact and not chunk.is_intact(content):
            return None
        with suppress(OSError):
            os.utime(self.folder / chunk.name)
        return content

    def _store(self, chunk: Chunk, downloaded: bytes) -> Bytes:
        partial = self.folder / f".{os.urandom(8).hex()}"
        with storage_errors(self.folder):
            with self._lock:
                self.folder.mkdir(parents=True, exist_ok=True)
                self.downloads += 1
                if self._room < len(downloaded):
                    self._make_room()
                self._room -= len(downloaded)
            try:
                with open(partial, "wb") as file:
                    file.write(downloaded)
                    if chunk.is_intact is None:  # Nothing else would show what a power cut lost.
                        file.flush()
                        os.fsync(file.fileno())
                content = map_file(str(partial))
                os.replace(partial, self.folder / chunk.name)
            finally:
                partial.unlink(missing_ok=True)
        return content

    def _make_room(self) -> None:
        """Remove the chunks that were opened longest ago, until a sixteenth is free.

        Reserved ones go last, and may fill that sixteenth too.
        """
        self._room = max(self.limit // 16, CHUNK_BYTES)
        reserved, files = set().union(*self._reserved.values()), []
        for name in os.listdir(self.folder):
            with suppress(FileNotFoundError):  # Another process is making room too.
                status = os.stat(self.folder / name)
                files.append((name in reserved, status.st_mtime, status.st_size, name))
        total, kept = 0, set()
        for is_reserved, changed, size, name in sorted(files, reverse=True):
            total += size
            recent = time.time() - changed < _ABANDONED_SECONDS
            fits = total <= (self.limit if is_reserved else self.limit - self._room)
            if recent if name.startswith(".") else fits:
                kept.add(name)
            else:
                (self.folder / name).unlink(missing_ok=True)
        for name in self.mapped.keys() - kept:  # A removed file takes up the disk while mapped.
            del self.mapped[name]


@functools.cache
def chunk_cache() -> ChunkCache:
    """This process's."""
    limit = int(setting("TOKENMILL_CACHE_GB", 10) * 1e9)
    return ChunkCache(remote.cache_folder() / "chunks", limit)


os.register_at_fork(after_in_child=chunk_cache.cache_clear)  # Threads do not survive a fork.
