"""The decorator of numba kernels. Importing this module imports numba."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.extending import overload

from tokenmill.core import native_compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Kernels raise none of these. An index that names a class since renamed gives an AttributeError.
_CACHE_ERRORS = (OSError, EOFError, UnpicklingError, AttributeError)


def kernel(function: _Function, **options: Any) -> _Function:
    """Compile on first use, release the GIL, and keep the code on disk where that is possible.

    A full disk or a damaged cache file costs a compilation, and never fails the call.
    """
    if numba.config.DISABLE_JIT:
        return function
    try:
        compiled = numba.njit(nogil=True, cache=True, **options)(function)
    except RuntimeError:  # No folder can hold the cache.
        return cast(_Function, numba.njit(nogil=True, **options)(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        for _ in range(2):  # Loading may fail, and after that saving.
            try:
                return compiled(*args, **kwargs)
            except _CACHE_ERRORS:
                # numba writes its index first, which may now name the code of an older source.
                with suppress(OSError):
                    FunctionCache(function).flush()
        if not compiled.signatures:  # The cache can be neither read nor emptied.
            compiled = numba.njit(nogil=True, **options)(function)
        return compiled(*args, **kwargs)

    # Lets one kernel call another.
    overload(call, jit_options=options, strict=False)(lambda *args, **kwargs: function)
    return cast(_Function, call)


def leaf_kernel(function: _Function) -> _Function:
    """A kernel that allocates nothing, and so need not count the references to its arrays."""
    return kernel(function, _nrt=False)


def prefetch(array: Any, index: int) -> None:
    """In a kernel, ask for the memory at any index without waiting. In Python it does nothing."""


overload(prefetch)(lambda array, index: lambda array, index: native_compiler.prefetch(array, index))
