"""A setting of glibc's allocator, for processes that tokenmill owns."""

import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(*, largest_bytes: int, total_bytes: int) -> None:
    """Reuse freed buffers for the next blocks: getting fresh pages takes a tenth of a build."""
    import ctypes

    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, largest_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, total_bytes)
