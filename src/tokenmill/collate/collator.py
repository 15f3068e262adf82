"""A list of samples as one batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tokenmill.collate.backends import FRAMEWORKS, converter, require_backend, with_dtype
from tokenmill.collate.dtypes import NAMES, Misfit, dtype_name
from tokenmill.collate.fields import (
    SINGLE,
    Field,
    PadSetting,
    Path,
    field_of,
    is_below,
    path_of,
    require_one_style,
)
from tokenmill.collate.flat import Flat
from tokenmill.collate.padding import Padding, Unpaddable
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError, did_you_mean

Column = Flat | list[Any]
Rows = Sequence[int] | Ints

_DEFAULT = PadSetting()


@dataclass
class Staged:
    """A padded batch that no framework has touched, so it is cheap to send between processes."""

    rows: Rows  # What errors call each sample.
    kind: str = "mapping"  # Or "sequence" or "single".
    fields: dict[Any, Any] = field(default_factory=dict)
    # Each array to convert: the dict that holds it, its path, its backend and its exact dtype.
    arrays: list[tuple[dict[Any, Any], Path, str, str | None]] = field(default_factory=list)

    def finish(self) -> Any:
        """The batch, with each array as its backend's tensor."""
        while self.arrays:
            holder, path, backend, dtype = self.arrays.pop()
            try:
                tensor = converter(backend)(holder[path[-1]])
                holder[path[-1]] = with_dtype(tensor, backend, dtype) if dtype else tensor
            except (Misfit, ConfigError) as error:
                raise self.located(error, path) from None
        if self.kind == "single":
            return self.fields[SINGLE]
        return self.fields if self.kind == "mapping" else list(self.fields.values())

    def located(self, error: Misfit | ConfigError, path: Path) -> Exception:
        place = f"Field {field_of(path)!r}"
        if isinstance(error, ConfigError):
            return ConfigError(f"{place}: {error}")
        place += f", row {self.rows[error.position]}"
        if isinstance(error, Unpaddable):
            fix = "Mend the row, or give set_pad a pad_fn or pad_val=None."
            return DataError(f"{place} cannot be padded: {error}. {fix}")
        return DataError(f"{place}: {error}")


class Collator:
    """Groups samples by field, and pads the fields that hold numbers.

    Mappings give a dict, lists and tuples a list, and other samples one value. A batch depends on
    its samples and the settings alone.
    """

    def __init__(self, backend: str | None = "numpy") -> None:
        self._pads: dict[Path, PadSetting] = {}
        self._ignored: set[Path] = set()
        self.set_backend(backend)

    def __call__(self, samples: Iterable[Any]) -> Any:
        return self.stage(samples).finish()

    def __repr__(self) -> str:
        padded, ignored = list(self.input_fields), sorted(self.ignore_fields, key=str)
        return f"Collator(backend={self.backend!r}, set_pad={padded}, set_ignore={ignored})"

    def __copy__(self) -> Collator:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pads=dict(self._pads), _ignored=set(self._ignored))
        return twin

    def copy(self) -> Collator:
        """A collator with these settings, which then change apart."""
        return copy.copy(self)

    @property
    def input_fields(self) -> dict[Field, dict[str, Any]]:
        """The arguments of each field's `set_pad`."""
        return {field_of(path): dict(vars(setting)) for path, setting in self._pads.items()}

    @property
    def ignore_fields(self) -> set[Field]:
        """The fields that `set_ignore` left out."""
        return set(map(field_of, self._ignored))

    @property
    def padders(self) -> dict[Field, Callable[[list[Any]], Any]]:
        """For each field of a `set_pad`, the function from its values to its part of a batch."""
        return {field_of(path): partial(self._pad_alone, path) for path in self._pads}

    def set_backend(self, backend: str | None) -> Collator:
        """Choose what arrays become. None groups by field and pads nothing."""
        if backend is not None:
            require_backend(backend)
        self.backend = "numpy" if backend == "auto" else backend
        return self

    def set_pad(
        self,
        field_name: Field,
        pad_val: float | None = 0,
        dtype: Any = None,
        backend: str | None = "auto",
        pad_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Collator:
        """Pad a field with `pad_val`; None leaves it a list. `backend="auto"` is the collator's.

        `pad_fn` replaces the other settings: it gets copies of the values, and its result is used.
        """
        path = path_of(field_name)
        place = f"set_pad({field_name!r})"
        if isinstance(pad_val, np.generic):
            pad_val = pad_val.item()
        if pad_fn is None and not isinstance(pad_val, int | float | None):
            raise ConfigError(f"{place}: pad_val is {pad_val!r}. Give a number, None or a pad_fn.")
        if pad_fn is not None and not callable(pad_fn):
            raise ConfigError(f"{place}: pad_fn is {pad_fn!r}. Give a function of a list.")
        name = None if dtype is None else dtype_name(dtype)
        if name is not None and name not in NAMES:
            raise ConfigError(f"{place}: dtype is {dtype!r}. {did_you_mean(name, NAMES)}")
        if backend is not None:
            require_backend(backend)
        others = [*self._pads, *self._ignored]
        require_one_style(path, others)
        self._refuse_overlap(path, [o for o in others if is_below(path, o) or is_below(o, path)])
        self._ignored.discard(path)
        self._pads[path] = PadSetting(pad_val, name, backend, pad_fn)
        return self

    def set_ignore(self, *field_names: Field) -> Collator:
        """Leave these fields, and all below them, out of batches."""
        paths = list(map(path_of, field_names))
        for path in paths:
            if path[0] == SINGLE:
                raise ConfigError(f"{SINGLE} is the whole sample. Ignore a field of it instead.")
            require_one_style(path, [*self._pads, *self._ignored, *paths])
            self._refuse_overlap(path, [other for other in self._pads if is_below(path, other)])
        for path in paths:
            self._pads = {p: pad for p, pad in self._pads.items() if p[: len(path)] != path}
            self._ignored = {other for other in self._ignored if not is_below(other, path)} | {path}
        return self

    def stage_columns(self, columns: Mapping[str, Column], indices: Ints) -> Staged:
        """`stage` for a table's rows. A `Flat` is a whole column, a list these rows' cells."""
        staged = _begin(np.asarray(indices, np.int64))
        self._fill(staged, staged.fields, (), columns)
        return staged

    def stage(self, samples: Iterable[Any], rows: Rows | None = None) -> Staged:
        """A call, short of `finish()`. Errors name `rows`, or else positions in the batch."""
        if isinstance(samples, Mapping | str):
            raise DataError(f"A collator takes a list of samples, not a {type(samples).__name__}.")
        cells = list(samples)
        staged = _begin(range(len(cells)) if rows is None else rows)
        columns: Mapping[Any, Column]
        if (SINGLE,) in self._pads or not isinstance(cells[0], Mapping | list | tuple):
            staged.kind, columns = "single", {SINGLE: cells}
        elif isinstance(cells[0], Mapping):
            _require_all(cells, Mapping, staged.rows)
            columns = self._by_key(cells, (), staged.rows)
        else:
            _require_all(cells, list | tuple, staged.rows)
            named = [{f"_{i}": value for i, value in enumerate(cell)} for cell in cells]
            staged.kind, columns = "sequence", self._by_key(named, (), staged.rows)
        self._fill(staged, staged.fields, (), columns)
        return staged

    def _refuse_overlap(self, path: Path, overlapping: list[Path]) -> None:
        for other in overlapping:
            call = "set_pad" if other in self._pads else "set_ignore"
            raise ConfigError(
                f"Field {field_of(path)!r} overlaps {field_of(other)!r}, which was given to "
                f"{call}. Set a mapping as a whole or its fields, not both."
            )

    def _by_key(self, cells: list[Any], parent: Path, rows: Rows) -> dict[Any, list[Any]]:
        keys = cells[0].keys()
        for position, cell in enumerate(cells):
            if cell.keys() == keys:
                continue
            for key in (*keys, *cell):
                if (key in cell) != (key in keys) and (*parent, key) not in self._ignored:
                    has, lacks = (position, 0) if key in cell else (0, position)
                    raise DataError(
                        f"Field {field_of((*parent, key))!r} is missing from row {rows[lacks]}, "
                        f"and row {rows[has]} has it. Give it to every row, or to set_ignore."
                    )
        kept = (key for key in keys if (*parent, key) not in self._ignored)
        return {key: [cell[key] for cell in cells] for key in kept}

    def _fill(
        self, staged: Staged, holder: dict[Any, Any], parent: Path, columns: Mapping[Any, Column]
    ) -> None:
        inner = set()
        for key, column in columns.items():
            path = (*parent, key)
            if path in self._ignored:
                continue
            if isinstance(column, list) and self._descends(path, column, staged.kind):
                inner.add(key)
                holder[key] = {}
                self._fill(staged, holder[key], path, self._by_key(column, path, staged.rows))
            else:
                self._pad(staged, holder, path, column)
        for path in self._pads:
            if is_below(path, parent):
                key, is_leaf = path[len(parent)], len(path) == len(parent) + 1
                if key not in (holder if is_leaf else inner):
                    hint = did_you_mean(str(key), map(str, holder))
                    raise ConfigError(
                        f"set_pad names the field {field_of(path)!r}, which the samples lack. "
                        + (f"{key!r} is not a mapping in every row." if key in holder else hint)
                    )

    def _descends(self, path: Path, cells: list[Any], kind: str) -> bool:
        if path in self._pads or not all(isinstance(cell, Mapping) for cell in cells):
            return False
        return kind == "mapping" or any(is_below(o, path) for o in (*self._pads, *self._ignored))

    def _pad(self, staged: Staged, holder: dict[Any, Any], path: Path, column: Column) -> None:
        setting = self._pads.get(path, _DEFAULT)
        backend = self.backend if setting.backend == "auto" else setting.backend
        rows: Any = staged.rows
        if setting.pad_fn is not None or setting.pad_val is None or backend is None:
            cells = column.cells(rows) if isinstance(column, Flat) else column
            if setting.pad_fn is not None:
                cells = setting.pad_fn(copy.deepcopy(cells) if cells is column else cells)
            holder[path[-1]] = cells
            return
        padding = Padding(setting.pad_val, setting.dtype, backend in FRAMEWORKS)
        try:
            if isinstance(column, Flat):
                holder[path[-1]], dtype = padding.of_flat(column, rows)
            else:
                holder[path[-1]], dtype = padding.of_cells(column)
        except (Misfit, ConfigError) as error:
            if setting is not _DEFAULT or not isinstance(error, Unpaddable):
                raise staged.located(error, path) from None
            holder[path[-1]] = column
        else:
            staged.arrays.append((holder, path, backend, dtype))

    def _pad_alone(self, path: Path, cells: list[Any]) -> Any:
        staged = _begin(range(len(cells)))
        self._pad(staged, staged.fields, path, list(cells))
        return staged.finish()[path[-1]]


def _begin(rows: Rows) -> Staged:
    if not len(rows):
        raise DataError("The batch is empty. Give the collator at least one sample.")
    return Staged(rows)


def _require_all(samples: list[Any], kind: Any, rows: Rows) -> None:
    first = type(samples[0])
    for position, sample in enumerate(samples):
        if type(sample) is not first and not isinstance(sample, kind):
            raise DataError(
                f"Row {rows[position]} is a {type(sample).__name__}, and row {rows[0]} a "
                f"{first.__name__}. Give every sample the same form."
            )
