"""One writer at a time, on file systems with `flock` and on those without."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.files import StrPath, storage_errors

_log = logging.getLogger(__name__)
# From Lustre mounted without flock, NFS without its lock service, and others.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_LEASE_SECONDS = 60.0  # NFS may show a file's old attributes for so long.
_RENEWAL_SECONDS = 1.0


@contextmanager
def exclusive(lock_file: StrPath, busy: str | None) -> Iterator[None]:
    """Hold `lock_file`. If another does, fail with the message `busy`, or wait if that is None.

    A kill releases it. Without `flock`, other machines learn that only when the lease runs out.
    """
    with ExitStack() as held:
        with storage_errors(lock_file):
            try:
                taken = _take_flock(Path(lock_file), held, wait=busy is None)
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                _remove(Path(lock_file))
                taken = _take_lease(Path(f"{lock_file}.lease"), held, wait=busy is None)
        if not taken:
            raise TokenmillError(busy)
        yield


def _take_flock(path: Path, held: ExitStack, *, wait: bool) -> bool:
    import fcntl

    while True:
        with ExitStack() as attempt:
            file = attempt.enter_context(open(path, "ab"))  # Closing it unlocks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            # The last holder removes the file, so what we locked may no longer have this name.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    attempt.callback(_remove, path)
                    held.push(attempt.pop_all())
                    return True


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _take_lease(path: Path, held: ExitStack, *, wait: bool) -> bool:
    """A lease is a file that its holder keeps touching. One that nobody touches is taken over."""
    import filelock

    lease = filelock.SoftFileLease(
        path,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_RENEWAL_SECONDS,
        on_compromise=_end_process,
        thread_local=False,  # Another thread may release it.
    )
    first_seen, tries = _renewed_at(path), 0
    while True:
        with suppress(filelock.Timeout):
            lease.acquire(timeout=_RENEWAL_SECONDS / 2)
            held.callback(lease.release)
            return True
        if wait:
            continue
        if _renewed_at(path) not in (first_seen, None):
            return False
        if (tries := tries + 1) == 6:
            _log.warning(
                "%s is held by a process that seems to have ended. Waiting %g s to be sure.",
                path,
                _LEASE_SECONDS,
            )


def _renewed_at(path: Path) -> int | None:
    try:
        with open(path, "rb") as file:  # Opening makes NFS ask its server.
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _end_process(loss: Any) -> None:
    """Another process may be writing by now. All our files survive a kill, but not two writers."""
    _log.critical(
        "%s: this process has lost its lock, which was removed or not renewed for %g s. If no "
        "other process has taken over, run this again.",
        loss.lock_file,
        _LEASE_SECONDS,
    )
    os._exit(1)
