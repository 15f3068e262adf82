"""The files that workers share, on a file system or on S3."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill.core import remote
from tokenmill.core.files import storage_errors
from tokenmill.core.retries import side_by_side
from tokenmill.core.uploads import Upload

_REMOVALS = 16


class SharedDisk:
    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        with storage_errors(path), open(path, "rb") as file:
            file.seek(start)
            return file.read(size)

    def write(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Whole or not at all, even beside another try of the same task. Not flushed to disk."""
        partial = f"{path}.{uuid.uuid4().hex}"
        with storage_errors(path):
            with open(partial, "wb") as file:
                file.writelines(chunks)
            os.replace(partial, path)

    def begin(self, path: str, size: int) -> DiskFile:
        with open(path, "wb") as file:
            file.truncate(size)
        return DiskFile(path)


@dataclass(frozen=True)
class DiskFile:
    """A file whose ranges are written by different workers, as an `Upload`'s are."""

    path: str

    def write(self, number: int, start: int, chunks: Iterable[bytes | memoryview]) -> str:
        with storage_errors(self.path), open(self.path, "r+b") as file:
            file.seek(start)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # The next range reuses these pages of the cache.
                os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)
        return ""


class ObjectStore:
    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        return remote.read(path) if size < 0 else remote.read(path, start, start + size)

    def write(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        remote.write(path, b"".join(chunks))

    def begin(self, path: str, size: int) -> Upload:
        return Upload.begin(path)


def remove_parts(folder: str, keep: str = "") -> None:
    """Remove the parts of every build in `folder`, a URL, but those of the build `keep`."""
    names = remote.listing(folder, deep=True)
    old = [n for n in names if re.match(r"parts-\w+/", n) and not n.startswith(f"{keep}/")]
    side_by_side(remote.remove, [f"{folder}/{name}" for name in old], _REMOVALS)


Storage = SharedDisk | ObjectStore
Target = DiskFile | Upload
