"""A numeric column stored end to end."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tokenmill.core.arrays import Ints

_PYTHON_TYPES = ("bool", "int64", "float64")


class Flat(NamedTuple):
    """Row i is `values[offsets[i]:offsets[i + 1]]`, or `values[i]` if there are no offsets.

    Values of bool, int64 and float64 stand for Python's numbers and lists, others for NumPy's.
    """

    values: NDArray[Any]
    offsets: Ints | None

    @property
    def holds_python(self) -> bool:
        return self.values.dtype in _PYTHON_TYPES

    def cells(self, indices: Ints) -> list[Any]:
        """Copies of these rows."""
        if self.offsets is None:
            chosen = self.values[indices]
            return chosen.tolist() if self.holds_python else list(chosen)
        bounds = zip(self.offsets[indices], self.offsets[1:][indices], strict=True)
        rows = [self.values[start:stop] for start, stop in bounds]
        return [row.tolist() if self.holds_python else row.copy() for row in rows]
