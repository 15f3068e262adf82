"""Keeps other packages' extensions of numba out of a loader's start."""

from typing import Any

from numba.core import entrypoints
from numba.core.compiler_lock import global_compiler_lock


def without_extensions(dispatcher: Any) -> Any:
    """`dispatcher`, which now loads or compiles its code without importing any extension.

    Our kernels need none, and `awkward`, which comes with gigatoken, takes 0.3 s. They are still
    loaded for whoever compiles next. Should numba rename what is used here, only the time is lost.
    """
    if (compile_for := getattr(dispatcher, "_compile_for_args", None)) is None:
        return dispatcher

    def compile_alone(*args: Any, **kwargs: Any) -> Any:
        with global_compiler_lock:
            loaded = getattr(entrypoints, "_already_initialized", False)
            entrypoints._already_initialized = True
            try:
                return compile_for(*args, **kwargs)
            finally:
                entrypoints._already_initialized = loaded

    dispatcher._compile_for_args = compile_alone
    return dispatcher
