"""Files that appear whole or not at all, and operating system errors in plain words."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.core.errors import DataError, StorageError, TokenmillError

StrPath = str | os.PathLike[str]

_REMEDIES = {
    errno.ENOSPC: "the disk is full. Free some space or use another disk, then run this again.",
    errno.EDQUOT: "the disk quota is used up. Free some space, then run this again.",
    errno.EFBIG: "the file size limit is reached. Raise it (ulimit -f) or use another disk.",
    errno.ENOENT: "no such file or folder. Check the path.",
    errno.EACCES: "permission denied. Change its permissions or use another path.",
    errno.EROFS: "the file system is read-only. Use another path.",
    errno.EISDIR: "it is a folder. Name a file.",
    errno.ENOTDIR: "a part of the path is a file, not a folder. Use another path.",
    errno.EEXIST: "a file of that name is in the way. Use another path.",
}
# From file systems that flush no folders, and folders that may be written but not read.
_CANNOT_SYNC = (
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.EBADF, errno.EACCES, errno.EPERM),
)


def explain(error: OSError, path: StrPath | None = None) -> str:
    """The place, the cause and the fix of an operating system error."""
    place = error.filename or path
    cause = _REMEDIES.get(error.errno or 0, f"{error.strerror or error}.")
    return f"{place}: {cause}" if place else cause


@contextmanager
def storage_errors(path: StrPath) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError`; `path` is the place if the error names none."""
    try:
        yield
    except (TokenmillError, BrokenPipeError):
        raise
    except OSError as error:
        raise StorageError(explain(error, path)) from error


def sync_folder(folder: StrPath) -> None:
    """Make the renames and removals in `folder` survive a power cut, where the system can."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A file that replaces `path`, flushed to disk, once the block ends without an error.

    The temporary name is fixed, so a rerun writes over what a kill left: one writer per path.
    """
    target = Path(path)
    partial = partial_path(target)
    with storage_errors(target):
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        sync_folder(target.parent)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target`, flushed to disk, if the block ends without error."""
    partial = partial_path(target)
    with storage_errors(target):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync_folder(path)
            partial.rename(target)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        sync_folder(target.parent)


def discard_folder(folder: Path) -> None:
    """Remove `folder` if it exists. A kill leaves no part of it under that name."""
    if folder.exists():
        with storage_errors(folder):
            shutil.rmtree(partial_path(folder), ignore_errors=True)
            shutil.rmtree(folder.rename(partial_path(folder)))


def partial_path(path: Path) -> Path:
    """The name that a file or a folder has while it is not whole."""
    return path.with_name(f".{path.name}.partial")


def write_json(path: StrPath, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: StrPath) -> Any:
    with storage_errors(path):
        content = Path(path).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Restore or remake the file.") from None
