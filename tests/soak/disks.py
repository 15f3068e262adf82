"""A disk that can really fill up: a small tmpfs, mounted where only this soak sees it."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_INSIDE = "TOKENMILL_SOAK_NAMESPACE"
_FILLER = "filler"


def enter_namespace() -> bool:
    """Start this program again in a mount namespace of its own. False where that is not allowed."""
    if os.environ.get(_INSIDE):
        return True
    for flags in ([], ["--map-root-user"]) if shutil.which("unshare") else ():
        unshare = ["unshare", "--mount", *flags]
        with tempfile.TemporaryDirectory() as folder:
            probe = [*unshare, "mount", "-t", "tmpfs", "soak", folder]
            allowed = subprocess.run(probe, capture_output=True).returncode == 0
        if allowed:
            os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _INSIDE: "1"})
    return False


@contextmanager
def small_disk(folder: Path, size_bytes: int):
    options = f"size={size_bytes},nr_inodes=1000"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "soak", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)  # A check may still map a file.


def fill(disk: Path, *, free_bytes: int = 0, inodes: bool = False) -> None:
    """Take all space but `free_bytes`, and with `inodes` all room for new files too."""
    if not os.path.ismount(disk):
        raise ValueError(f"{disk} is not a disk of its own")
    (filler := disk / _FILLER).mkdir()
    try:
        with open(filler / "bytes", "wb", buffering=0) as file:
            while (surplus := shutil.disk_usage(disk).free - free_bytes) > 0:
                file.write(bytes(min(surplus, 1 << 20)))
    except OSError as error:  # The command's other threads go on writing.
        if error.errno != errno.ENOSPC:
            raise
    try:
        for number in itertools.count() if inodes else ():
            (filler / str(number)).touch()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def free(disk: Path) -> None:
    shutil.rmtree(disk / _FILLER, ignore_errors=True)
