"""A bucket's examples as one padded NumPy batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.collate.collator import Collator
from tokenmill.collate.dtypes import Misfit, cast
from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.nested import NestedMap

Path = tuple[Any, ...]


class Assembly:
    """Fields are named by their keys, joined with dots. `backend` decides only the dtypes."""

    def __init__(
        self,
        axes: Mapping[str, int | None],
        values: Mapping[str, float],
        length: int | None,
        backend: str,
    ) -> None:
        for name, axis in axes.items():
            if axis is not None:
                require_whole(0, **{f"padding_axis[{name!r}]": axis})
        for name, value in values.items():
            if not isinstance(value, int | float | np.number):
                raise ConfigError(f"padding_value[{name!r}] is {value!r}. Give a number.")
        self._axes, self._values, self._length, self._backend = axes, values, length, backend

    def batch(
        self, examples: Sequence[Mapping[str, Any]], places: list[str], rows: range
    ) -> NestedMap:
        """These `rows` of the batch, as wide as all its rows make it."""
        paths = {".".join(map(str, path)): path for path in _paths(examples[0])}
        for name in (*self._axes, *self._values):
            if name not in paths:
                raise ConfigError(
                    f"Padding is set for the field {name!r}, which {places[0]} does not have. "
                    f"{did_you_mean(name, paths)}"
                )
        collator = Collator(self._backend)
        for name, path in paths.items():
            if name in self._axes or name in self._values or self._value(name):
                collator.set_pad(path if len(path) > 1 else path[0], self._value(name))
        labels: Any = [f"{row} ({place})" for row, place in enumerate(places)]
        fields = collator.stage(examples, labels).fields
        batch = NestedMap()
        for name, path in paths.items():
            column = _at(fields, path)
            if isinstance(column, np.ndarray):
                column = self._shaped(name, column, [_at(each, path) for each in examples], places)
            holder = batch
            for key in path[:-1]:
                holder = holder.setdefault(key, NestedMap())
            holder[path[-1]] = column[rows.start : rows.stop]
        return batch

    def _value(self, name: str) -> float:
        # In `paddings`, 0 would mark the added places as real.
        return self._values.get(name, int(name.rpartition(".")[2] == "paddings"))

    def _shaped(self, name: str, array: Any, cells: list[Any], places: list[str]) -> Any:
        axis = self._axes.get(name, 0 if array.ndim > 1 else None)
        if axis is not None and axis >= array.ndim - 1:
            raise ConfigError(
                f"padding_axis[{name!r}] is {axis}, but the field has {array.ndim - 1} axes in "
                f"{places[0]}. Axes count from 0, without the batch's."
            )
        if name in self._axes:
            _require_one_shape(name, array.shape[1:], axis, cells, places)
        if self._length is None or axis is None:
            return array
        if (width := array.shape[axis + 1]) > self._length:
            sizes = [np.shape(cell)[axis] if axis else len(cell) for cell in cells]
            raise DataError(
                f"{places[sizes.index(width)]}: the field {name!r} is {width} long, and "
                f"pad_to_max_seq_length pads to {self._length}. Give that a larger number, or "
                "make the bucket key the longest field's length."
            )
        widths = [(0, self._length - width if n == axis + 1 else 0) for n in range(array.ndim)]
        try:
            [filler] = cast(np.array([self._value(name)]), array.dtype, "")
        except Misfit:
            raise ConfigError(f"padding_value[{name!r}] does not fit {array.dtype}.") from None
        return np.pad(array, widths, constant_values=filler)


def _require_one_shape(
    name: str, largest: tuple[int, ...], axis: int | None, cells: list[Any], places: list[str]
) -> None:
    for cell, place in zip(cells, places, strict=True):
        try:
            shape = tuple(np.shape(cell))
        except ValueError:
            raise DataError(f"{place}: the field {name!r} is ragged. Give an array.") from None
        sizes = enumerate(zip(shape, largest, strict=False))  # An empty list has one axis.
        if any(size != most for number, (size, most) in sizes if number != axis):
            raise DataError(
                f"{place}: the field {name!r} has the shape {list(shape)} in a batch of "
                f"{list(largest)}, and its padding_axis is {axis}. Give other axes one size."
            )


def _paths(example: Mapping[str, Any], parent: Path = ()) -> Iterator[Path]:
    for key, value in example.items():
        if isinstance(value, Mapping):
            yield from _paths(value, (*parent, key))
        else:
            yield (*parent, key)


def _at(tree: Any, path: Path) -> Any:
    for key in path:
        if not isinstance(tree, Mapping):
            raise DataError(f"The field above {key!r} is a dict in only some examples of a batch.")
        tree = tree[key]
    return tree
