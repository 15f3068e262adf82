"""A setting of glibc's allocator, for processes that tokenmill owns."""

import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(*, largest_bytes: int, total_bytes: int) -> None:
    """Reuse freed buffers for the next blocks: getting fresh pages takes a tenth of a build."""
    _set({_M_MMAP_THRESHOLD: largest_bytes, _M_TRIM_THRESHOLD: total_bytes})


def return_freed_memory(*, least_bytes: int) -> None:
    """Give each buffer of that size or more its own pages, which go back when it is freed."""
    _set({_M_MMAP_THRESHOLD: least_bytes})


def _set(settings: dict[int, int]) -> None:
    import ctypes

    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for key, value in settings.items():
            libc.mallopt(key, value)
