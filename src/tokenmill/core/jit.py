"""The decorator of numba kernels. Importing this module imports numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from tokenmill.core.numba_extensions import without_extensions

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use, release the GIL, and keep the code on disk where that is possible."""
    try:
        return cast(_Function, without_extensions(numba.njit(nogil=True, cache=True)(function)))
    except RuntimeError:  # No folder can hold the cache.
        return cast(_Function, numba.njit(nogil=True)(function))
