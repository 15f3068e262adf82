"""Files as read-only arrays."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes
from tokenmill.core.files import storage_errors


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def map_file(path: str) -> Bytes:
    """The bytes of `path`, mapped until the last view of them is dropped.

    Python's `mmap` keeps a descriptor open for each file, and a mixture of a few hundred corpora
    would pass the usual limit of 1,024. The C call needs none.
    """
    with storage_errors(path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.frombuffer(b"", np.uint8)
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def read_file(path: str) -> Bytes:
    """The bytes of `path` in this process's own memory."""
    with storage_errors(path), open(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8)


def release(view: NDArray[Any]) -> None:
    """Take the pages under a view of `map_file`'s bytes out of this process's resident memory.

    They come back from the file when read again. On any other array this would destroy the data.
    """
    if view.size:
        start = view.ctypes.data - view.ctypes.data % mmap.PAGESIZE
        _libc().madvise(start, view.ctypes.data + view.nbytes - start, mmap.MADV_DONTNEED)
