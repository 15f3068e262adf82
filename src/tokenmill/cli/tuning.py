"""Settings of the whole process, which a command may change and a library function may not."""

from __future__ import annotations

import atexit
import gc
import os
import sys

from tokenmill.core.allocator import keep_freed_memory


def tune_for_building(workers: int | None, *, runs_user_code: bool = False) -> None:
    if "numpy" in sys.modules:  # Another program called the command, and owns the process.
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin while NumPy loads.
    if workers is not None and 0 < workers < (os.cpu_count() or 1):
        os.environ.setdefault("RAYON_NUM_THREADS", str(workers))  # The tokenizers' own threads.
    if not runs_user_code:
        # Spares Python its last search for cycles, and so skips their finalizers. A user's module
        # may need them to flush a file, and triton, which torch loads, reports leaks without them.
        atexit.register(gc.freeze)
    gc.set_threshold(200_000)  # Imports and vocabularies make many objects and no cycles.
    keep_freed_memory(largest_bytes=32 << 20, total_bytes=256 << 20)


def tune_for_scoring() -> None:
    if "torch" not in sys.modules:
        tune_for_training()
        keep_freed_memory(largest_bytes=32 << 20, total_bytes=256 << 20)


def tune_for_training() -> None:
    # Read when torch loads. With one of two cores busy, threads that spin took 2.8 times as long.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
