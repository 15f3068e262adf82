"""Settings of the whole process, which a command may change and a library function may not."""

from __future__ import annotations

import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_building(workers: int | None) -> None:
    if "numpy" in sys.modules:  # Another program called the command, and owns the process.
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin while NumPy loads.
    if workers is not None and 0 < workers < (os.cpu_count() or 1):
        os.environ.setdefault("RAYON_NUM_THREADS", str(workers))  # The tokenizers' own threads.
    # gigatoken does without `awkward`, whose import takes as long as 40 MB of text.
    sys.modules.setdefault("awkward", None)  # type: ignore[arg-type]
    gc.set_threshold(200_000)  # Imports and vocabularies make many objects and no cycles.
    import ctypes

    # Keep freed blocks for the next ones: getting fresh pages takes a tenth of the time.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 12 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 48 << 20)


def tune_for_training() -> None:
    # Read when torch loads. With one of two cores busy, threads that spin took 2.8 times as long.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
