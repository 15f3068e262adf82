"""The decorator of numba kernels. Importing this module imports numba."""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from tokenmill.core.numba_extensions import without_extensions

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use, release the GIL, and keep the code on disk where that is possible."""
    return cast(_Function, cached(numba.njit(nogil=True)(function)))


def cached(dispatcher: Any) -> Any:
    """`dispatcher`, as with numba's `cache=True`, but sooner loaded and never failed by a disk."""
    if not numba.config.DISABLE_JIT:
        with suppress(RuntimeError):  # No folder can hold the cache.
            dispatcher._cache = _Cache(dispatcher.py_func)
    return without_extensions(dispatcher)


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import its whole compiler, which takes 0.6 s."""
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except AttributeError:  # Another numba, with other private names.
            return super().load_overload(signature, context)
        except (OSError, EOFError, UnpicklingError):  # Such as a file cut short by a power loss.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:  # With a full disk, the next process compiles again.
            with suppress(OSError):
                self.flush()  # The index is written first, and may name an older source's code.
