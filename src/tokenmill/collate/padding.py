"""One field's values, nested to any depth, as one array padded at the end of every axis."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.collate.backends import is_tensor_type, to_numpy
from tokenmill.collate.dtypes import BFLOAT16, Misfit, cast, dtype_name, numpy_dtype
from tokenmill.collate.flat import Flat
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError

_MAX_DEPTH = 31  # NumPy 1 has 32 axes. This also stops at a list that contains itself.
_NUMBERS = (int, float, np.bool_, np.integer, np.floating)
_INT64, _FLOAT32, _FLOAT64 = np.dtype("int64"), np.dtype("float32"), np.dtype("float64")
_OTHER_DTYPE = "Give set_pad a dtype that can, or pad_val=None to leave the field as it is."


class Unpaddable(Misfit):
    """The values are not numbers of one depth. It is an error only if padding was asked for."""


class Padded(NamedTuple):
    array: NDArray[Any]
    dtype: str | None  # What the tensor must be, if a user or the samples' own tensors decided.


@dataclass(frozen=True)
class Padding:
    value: Any = 0
    dtype: str | None = None
    framework: bool = False  # Then float64 becomes float32, as a model's weights are.

    def of_cells(self, cells: list[Any]) -> Padded:
        """A `Misfit` has the position of its cell."""
        if (array := self._of_id_lists(cells)) is not None:
            return Padded(array, self.dtype)
        levels: list[Ints] = []
        try:
            array, dtype = self._descend(cells, levels)
        except Misfit as misfit:
            for lengths in reversed(levels):
                misfit.position = _holder(lengths, misfit.position)
            raise
        filler = self._filler(array)
        for lengths in reversed(levels):
            array = _spread(array, lengths, filler)
        return Padded(array, dtype)

    def of_flat(self, column: Flat, indices: Ints) -> Padded:
        """What `of_cells(column.cells(indices))` gives, without a Python object per value."""
        values, offsets = column
        dtype = self._target(values.dtype)
        if offsets is None:
            array = cast(values[indices], dtype, _OTHER_DTYPE)
            self._filler(array)
            return Padded(array, self.dtype)
        starts = offsets[indices]
        lengths = offsets[1:][indices] - starts
        if not (width := lengths.max()):
            return self.of_cells(column.cells(indices))
        steps = np.arange(width)
        # Read past each row's end, then overwrite: half the time of a gather and a scatter.
        array = values.take(starts[:, None] + steps, mode="clip")
        beyond = steps >= lengths[:, None]
        if array.dtype != dtype:
            array[beyond] = 0
            array = cast(array, dtype, _OTHER_DTYPE)
        np.putmask(array, beyond, self._filler(array))
        return Padded(array, self.dtype)

    def _of_id_lists(self, cells: list[Any]) -> Ints | None:
        """The common case in half the time: each list of ints is written as its finished row."""
        first = cells[0]
        if type(first) is not list or not first or type(first[0]) is not int:
            return None
        if self.dtype not in (None, "int64") or set(map(type, cells)) != {list}:
            return None
        width = max(map(len, cells))
        try:
            tail = _packer(1)(self.value) * width
            rows = [_packer(len(cell))(*cell) + tail[8 * len(cell) :] for cell in cells]
        except (struct.error, TypeError):
            return None
        return np.frombuffer(bytearray().join(rows), _INT64).reshape(len(cells), width)

    def _descend(self, items: list[Any], levels: list[Ints]) -> Padded:
        """The innermost items, stacked. `levels` gains the lengths of the lists around them."""
        while items:
            if type(items[0]) is int and (integers := _integers(items)) is not None:
                return Padded(cast(integers, self._target(_INT64), _OTHER_DTYPE), self.dtype)
            kinds = set(map(type, items))
            if not kinds <= {list, tuple}:
                if all(issubclass(kind, _NUMBERS) for kind in kinds):
                    return Padded(self._numbers(items, kinds), self.dtype)
                if all(map(_is_array_type, kinds)):
                    return self._arrays(items)
                items = _alike(items)
                if isinstance(items[0], _NUMBERS):
                    continue
            if len(levels) == _MAX_DEPTH:
                raise Unpaddable(f"its lists are over {_MAX_DEPTH} deep")
            levels.append(np.fromiter(map(len, items), np.int64, len(items)))
            items = reduce(iadd, items, [])
        return Padded(np.empty(0, self._target(_INT64)), self.dtype)

    def _numbers(self, items: list[Any], kinds: set[type]) -> NDArray[Any]:
        dtypes = set(map(_dtype_of, kinds))
        dtype = self._target(_promoted(dtypes))
        if len(dtypes) == 1 and _INT64 not in dtypes:
            return cast(np.array(items, *dtypes), dtype, _OTHER_DTYPE)
        exact = [item.item() if isinstance(item, np.generic) else item for item in items]
        return self._joined(np.array(exact, object), dtype)

    def _joined(self, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A row of `values` as the dtype of their field. Integers do not round unasked."""
        array = cast(values, dtype, _OTHER_DTYPE)
        if self.dtype is None and dtype.kind == "f" and values.dtype.kind != "f":
            pairs = zip(values.tolist(), array.tolist(), strict=True)
            for position, (before, after) in enumerate(pairs):
                if isinstance(before, int) and before != after:
                    cause = f"beside floats, {before} would be rounded to {after:.0f}."
                    raise Misfit(f"{cause} Give set_pad a dtype.", position)
        return array

    def _arrays(self, items: list[Any]) -> Padded:
        arrays = [_as_array(item, position) for position, item in enumerate(items)]
        for position, array in enumerate(arrays):
            if array.ndim != arrays[0].ndim:
                cause = f"an array of rank {array.ndim} follows one of rank {arrays[0].ndim}"
                raise Unpaddable(cause, position)
        # np.array([]) is float64, which must not turn the ids beside it into floats.
        dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
        natural, name = _promoted(dtypes), self.dtype
        dtype = self._target(natural)
        if name is None and self.framework and not isinstance(items[0], np.ndarray):
            own = {dtype_name(item.dtype) for item in items}
            if own in ({"float64"}, {BFLOAT16}):
                dtype, name = natural, own.pop()
        shape = map(max, zip(*(array.shape for array in arrays), strict=True))
        stacked = np.empty((len(arrays), *shape), dtype)
        stacked.fill(self._filler(stacked))
        for position, array in enumerate(arrays):
            try:
                if array.dtype != dtype:
                    array = self._joined(array.ravel(), dtype).reshape(array.shape)
            except Misfit as misfit:
                misfit.position = position
                raise
            corner: tuple[Any, ...] = (position, *map(slice, array.shape))
            stacked[corner] = array
        return Padded(stacked, name)

    def _target(self, natural: np.dtype[Any]) -> np.dtype[Any]:
        if self.dtype is not None:
            return numpy_dtype(self.dtype)
        return _FLOAT32 if self.framework and natural == _FLOAT64 else natural

    def _filler(self, array: NDArray[Any]) -> Any:
        if self.value == 0 or not array.size:
            return array.dtype.type(0)
        try:
            return cast(np.array([self.value]), array.dtype, "")[0]
        except Misfit:
            raise ConfigError(
                f"{array.dtype} cannot hold the pad value {self.value}. "
                "Give set_pad another pad_val, or a dtype."
            ) from None


@lru_cache(maxsize=4096)
def _packer(count: int) -> Callable[..., bytes]:
    """It checks and converts integers in one pass, several times as fast as `np.array`."""
    return struct.Struct(f"{count}q").pack


def _integers(items: list[Any]) -> Ints | None:
    try:
        return np.frombuffer(bytearray(_packer(len(items))(*items)), _INT64)
    except (struct.error, TypeError):
        return None


def _spread(items: NDArray[Any], lengths: Ints, filler: Any) -> NDArray[Any]:
    """`items` dealt into rows of these lengths: one axis more."""
    width = lengths.max()
    rows = np.full((len(lengths), width, *items.shape[1:]), filler, items.dtype)
    rows[np.arange(width) < lengths[:, None]] = items
    return rows


def _holder(lengths: Ints, position: int) -> int:
    """Which of the lists with these lengths holds the item at `position`."""
    return int(np.searchsorted(lengths.cumsum(), position, side="right"))


def _is_array_type(kind: Any) -> bool:
    return issubclass(kind, np.ndarray) or is_tensor_type(kind)


def _as_array(item: Any, position: int) -> NDArray[Any]:
    array = item if isinstance(item, np.ndarray) else to_numpy(item)
    if array.dtype.kind not in "biuf" or np.ma.is_masked(array):
        what = "masked values" if array.dtype.kind in "biuf" else array.dtype
        raise Unpaddable(f"it holds an array of {what}", position)
    return array


def _alike(items: list[Any]) -> list[Any]:
    """Items of several types, as all numbers or all lists."""
    alike: list[Any] = []
    for position, item in enumerate(items):
        if _is_array_type(type(item)):
            array = _as_array(item, position)
            item = list(array) if array.ndim else array[()]
        elif not isinstance(item, (list, tuple, *_NUMBERS)):
            raise Unpaddable(f"it holds a {type(item).__name__}, which is no number", position)
        alike.append(item)
        if isinstance(item, _NUMBERS) != isinstance(alike[0], _NUMBERS):
            raise Unpaddable("its numbers lie at different depths", position)
    return alike


def _dtype_of(kind: type) -> np.dtype[Any]:
    if kind is bool or issubclass(kind, np.generic):
        return np.dtype(kind)
    return _INT64 if issubclass(kind, int) else _FLOAT64


def _promoted(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """bool < int < float. Unlike in NumPy, uint64 beside a signed type stays whole."""
    dtype = np.result_type(*dtypes)
    return _INT64 if dtype.kind == "f" and all(each.kind != "f" for each in dtypes) else dtype
