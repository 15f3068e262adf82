"""Number types by name, and casts that refuse to change a value."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import DataError

BFLOAT16 = "bfloat16"  # NumPy lacks it: such values travel as float32 until a framework has them.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NAMES = ("bool", *_INTEGERS, "float16", BFLOAT16, "float32", "float64")


class Misfit(DataError):
    """A value that cannot go into an array. Whoever catches it knows the field, and adds it."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position  # Along the first axis.


def dtype_name(dtype: Any) -> str:
    """The name of a Python type, or of NumPy's or a framework's dtype. It may not be in `NAMES`."""
    try:
        return np.dtype(dtype).name
    except (TypeError, ValueError):
        return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("float32" if name == BFLOAT16 else name)


def cast(values: NDArray[Any], dtype: np.dtype[Any], fix: str) -> NDArray[Any]:
    """`values` as `dtype`. Floats may round; an overflow or a lost fraction raises `Misfit`."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            sizes = np.abs(values if values.dtype == object else values.astype(np.float64))
            wrong = (sizes > float(np.finfo(dtype).max)) & (sizes != math.inf)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            wrong = (values < low) | (values >= high + 1)  # A float cannot hold `high` itself.
            if values.dtype.kind in "fO":
                wrong |= values % 1 != 0
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise Misfit(f"{dtype} cannot hold {values[place]}. {fix}", int(place[0]))
    return values.astype(dtype)
