"""A table in memory: named, equally long columns of any Python values."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, overload

import numpy as np

from tokenmill.collate.collator import Collator
from tokenmill.collate.flat import Flat
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath
from tokenmill.tables import exchange, storage
from tokenmill.tables.applying import Work, run
from tokenmill.tables.cells import (
    Columns,
    UnknownIndex,
    UnknownName,
    column_of,
    copied,
    copies,
    flattened,
    read_only,
    require_fields,
    require_known,
    require_name,
    transposed,
)
from tokenmill.tables.display import Grid, Tabular, counted
from tokenmill.tables.progress import Style
from tokenmill.tables.settings import collator_of, column_name, following, settings_of
from tokenmill.tables.splitting import split_rows

Function = Callable[[Any], Any]
_log = logging.getLogger(__name__)


class DataSet(Tabular):
    """A table in memory, built from `{field: values}` or from rows.

    Values are copied on the way in and out. No stored cell ever changes, so data sets share cells;
    they never share a column's list.
    """

    def __init__(self, data: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None) -> None:
        self._columns: Columns = {}
        self._flats: dict[str, Flat | None] = {}
        self.collator = Collator()
        if isinstance(data, Mapping):
            for name, values in data.items():
                self.add_field(name, values)
        elif data is not None:
            exchange.require_rows(data)
            self._columns = transposed(data)

    @classmethod
    def _of(cls, columns: Columns) -> DataSet:
        made = cls()
        made._columns = columns
        return made

    @classmethod
    def from_file(cls, paths: Any, fields: Sequence[str] | None = None, **options: Any) -> DataSet:
        """The records of any files that `preprocess` reads, with its options for reading."""
        return cls._of(exchange.read_files(paths, fields, options))

    @classmethod
    def from_pandas(cls, df: Any) -> DataSet:
        """A copy of a DataFrame, without its index."""
        return cls(exchange.read_pandas(df))

    @classmethod
    def from_datasets(cls, dataset: Any) -> DataSet:
        """A copy of one split of a Hugging Face data set."""
        return cls._of(exchange.read_huggingface(dataset))

    @classmethod
    def load(cls, path: StrPath) -> DataSet:
        """What `save` wrote."""
        columns, settings = storage.load(path, "data set")
        made = cls._of(columns)
        with storage.damage_at(path):
            made.collator = collator_of(**settings)
        return made

    def save(self, path: StrPath) -> None:
        """Write the rows and the collator's settings, as data only."""
        storage.save(path, "data set", self._columns, settings_of(self.collator))

    def to_pandas(self) -> Any:
        """A copy as a DataFrame."""
        return exchange.to_pandas(self._columns)

    def to_datasets(self) -> Any:
        """A copy as a Hugging Face data set."""
        return exchange.to_huggingface(self._columns)

    def to_csv(self, path: StrPath, *, escape_formulas: bool = True) -> None:
        """Write CSV, or TSV if the name says so. Text that a spreadsheet would run gets a `'`."""
        exchange.write_csv(path, self._columns, escape_formulas)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._columns

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """A row for an integer, a column for a name, and a data set for a slice or row numbers."""
        if isinstance(key, str):
            return self.get_field(key)
        if isinstance(key, slice):
            return self._taken(range(len(self))[key])
        if is_selection(key):
            return self._taken([self._row(index) for index in key])
        row = self._row(key)
        return {name: copied(cells[row]) for name, cells in self._columns.items()}

    def __setitem__(self, key: int | str, value: Any) -> None:
        if isinstance(key, str):
            self.add_field(key, value)
            return
        row = self._row(key)
        require_fields(value, row, self._columns)
        for name in self._columns:
            self._set_cell(name, row, value[name])

    def __copy__(self) -> DataSet:
        return self[:]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_flats": {}}

    def has_field(self, field_name: str) -> bool:
        return field_name in self

    def get_field_names(self) -> list[str]:
        return list(self._columns)

    def get_field(self, field_name: str) -> Column:
        """A view of a column, as `data[field_name]`."""
        require_known(field_name, self._columns)
        return Column(self, field_name)

    @property
    def field_arrays(self) -> Mapping[str, Column]:
        """Every column's view, by name. To add or remove one, use `add_field` or `delete_field`."""
        return MappingProxyType({name: Column(self, name) for name in self._columns})

    def get_all_fields(self) -> Mapping[str, Column]:
        return self.field_arrays

    def get_length(self) -> int:
        return len(self)

    def flat_column(self, name: str) -> Flat | None:
        """For loaders: a read-only flat form of a column of numbers, or of lists of them."""
        if name not in self._flats:
            self._flats[name] = flattened(self._cells(name))
        return self._flats[name]

    def column_values(self, name: str, indices: Sequence[int] | Ints) -> list[Any]:
        """For loaders: copies of a column's cells at `indices`."""
        rows = indices.tolist() if isinstance(indices, np.ndarray) else indices
        return copies(map(self._cells(name).__getitem__, rows))

    def append(self, instance: Mapping[str, Any]) -> None:
        """Add a row, which has every field."""
        require_fields(instance, len(self), self._columns or None)
        for name, cell in transposed([instance]).items():
            self._columns.setdefault(name, []).extend(cell)
        self._flats.clear()

    def delete_instance(self, index: int) -> DataSet:
        """Remove a row."""
        row = self._row(index)
        for cells in self._columns.values():
            del cells[row]
        self._flats.clear()
        return self

    def add_field(self, field_name: str, fields: Iterable[Any]) -> DataSet:
        """Add a column, or replace the one of that name."""
        cells = column_of(field_name, fields)
        if self._columns and len(cells) != len(self):
            raise DataError(
                f"The field {field_name!r} has {counted(len(cells), 'value')} and the data set "
                f"has {counted(len(self), 'row')}. Give one value for each row."
            )
        return self._store({field_name: cells})

    def copy_field(self, field_name: str, new_field_name: str) -> DataSet:
        require_name(new_field_name)
        return self._store({new_field_name: list(self._cells(field_name))})

    def delete_field(self, field_name: str) -> DataSet:
        require_known(field_name, self._columns)
        return self._move(field_name, None)

    def rename_field(self, field_name: str, new_field_name: str) -> DataSet:
        """Rename a field, which keeps its place and its collator settings."""
        require_known(field_name, self._columns)
        require_name(new_field_name)
        if new_field_name != field_name and new_field_name in self:
            raise ConfigError(f"The field {new_field_name!r} exists. Delete or rename it first.")
        return self._move(field_name, new_field_name)

    def add_seq_len(self, field_name: str, new_field_name: str = "seq_len") -> DataSet:
        """Add a field with the length of each value of another."""
        self.apply_field(len, field_name, new_field_name, progress_bar=None)
        return self

    def concat(
        self, dataset: DataSet, inplace: bool = True, field_mapping: Mapping[str, str] | None = None
    ) -> DataSet:
        """Add the rows of `dataset`. `field_mapping` renames its fields to ours."""
        require_dataset(dataset)
        renames = field_mapping or {}
        theirs = {name: cells for name, cells in dataset._columns.items() if name not in renames}
        theirs |= {ours: dataset._cells(name) for name, ours in renames.items()}
        for name in self._columns:
            require_known(name, theirs, where=" in the other data set")
        joined = {n: self._columns.get(n, []) + theirs[n] for n in self._columns or theirs}
        return (self if inplace else self[:0])._store(joined)

    def drop(self, func: Function, inplace: bool = True) -> DataSet:
        """Remove the rows for which `func` is true."""
        keep = self._run(lambda row: not func(row), None, False)
        kept = self._taken([row for row, wanted in enumerate(keep) if wanted])
        return self._store(kept._columns) if inplace else kept

    @overload
    def split(
        self, ratio: float, shuffle: bool = ..., *, seed: int = ...
    ) -> tuple[DataSet, ...]: ...
    @overload
    def split(
        self, ratio: Mapping[str, float], shuffle: bool = ..., *, seed: int = ...
    ) -> dict[str, DataSet]: ...
    def split(self, ratio: Any, shuffle: bool = True, *, seed: int = 0) -> Any:
        """Disjoint parts: two for a ratio, or one for each of `{name: share}`.

        Each has floor(share * rows) rows, but the last, which has the rest.
        """
        parts = list(map(self._taken, split_rows(len(self), ratio, shuffle, seed)))
        return dict(zip(ratio, parts, strict=True)) if isinstance(ratio, Mapping) else tuple(parts)

    def apply(
        self,
        func: Function,
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_bar: Style = "auto",
        progress_desc: str | None = None,
    ) -> list[Any]:
        """The results of `func` on each row, which are also stored if a name is given."""
        return self._apply(func, None, new_field_name, num_proc, progress_bar, progress_desc)

    def apply_field(
        self,
        func: Function,
        field_name: str,
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: Style = "auto",
    ) -> list[Any]:
        """As `apply`, on each value of one field."""
        require_known(field_name, self._columns)
        return self._apply(func, field_name, new_field_name, num_proc, progress_bar, progress_desc)

    def apply_more(
        self,
        func: Function,
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: Style = "auto",
    ) -> Columns:
        """`func` gives a mapping for each row, and each of its keys becomes a field."""
        return self._apply_more(func, None, modify_fields, num_proc, progress_bar, progress_desc)

    def apply_field_more(
        self,
        func: Function,
        field_name: str,
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: Style = "auto",
    ) -> Columns:
        """As `apply_more`, on each value of one field."""
        require_known(field_name, self._columns)
        how = (num_proc, progress_bar, progress_desc)
        return self._apply_more(func, field_name, modify_fields, *how)

    def set_pad(self, field_name: str | tuple[str, ...], *args: Any, **settings: Any) -> Collator:
        """`Collator.set_pad`, for a field that exists."""
        require_known(column_name(field_name), self._columns)
        self.collator.set_pad(field_name, *args, **settings)
        return self.collator

    def set_ignore(self, *field_names: str | tuple[str, ...]) -> Collator:
        """Leave fields out of batches. One that does not exist yet draws a warning."""
        for field in field_names:
            try:
                require_known(column_name(field), self._columns)
            except UnknownName as error:
                _log.warning("set_ignore: %s", error)
        self.collator.set_ignore(*field_names)
        return self.collator

    def _apply(self, func: Function, field: str | None, new: str | None, *how: Any) -> list[Any]:
        if new is not None:
            require_name(new)
        results = self._run(func, field, False, *how)
        if new is not None:
            self._store({new: copies(results)})
        return results

    def _apply_more(self, func: Function, field: str | None, store: bool, *how: Any) -> Columns:
        results = self._run(func, field, True, *how)
        columns = transposed(results)
        if store:
            self._store(columns)
        return {name: [result[name] for result in results] for name in columns}

    def _run(self, func: Function, field: str | None, mappings: bool, *how: Any) -> list[Any]:
        size = len(self)
        columns = {name: list(cells) for name, cells in self._columns.items()}
        results = run(Work(func, columns, range(size), field, mappings), *how)
        if len(self) != size:
            raise DataError(
                "The function added or removed rows of the data set that it was applied to, so its "
                "results fit no longer. Change the rows afterwards, with drop or concat."
            )
        return results

    def _cells(self, name: str) -> list[Any]:
        require_known(name, self._columns)
        return self._columns[name]

    def _row(self, index: Any) -> int:
        try:
            row = operator.index(index)
        except TypeError:
            row = None
        if row is None or isinstance(index, bool) or "bool" in str(getattr(index, "dtype", "")):
            raise ConfigError(f"A row's index is {index!r}. Give a whole number.")
        size = len(self)
        if not -size <= row < size:
            raise UnknownIndex(f"There is no row {row}: the data set has {counted(size, 'row')}.")
        return row % size

    def _taken(self, rows: Sequence[int]) -> DataSet:
        part = self._of({n: [cells[row] for row in rows] for n, cells in self._columns.items()})
        part.collator = self.collator.copy()
        return part

    def _store(self, columns: Columns) -> DataSet:
        self._columns.update(columns)
        self._flats.clear()
        return self

    def _set_cell(self, name: str, row: int, value: Any) -> None:
        self._cells(name)[row] = copied(value)
        self._flats.pop(name, None)

    def _move(self, old: str, new: str | None) -> DataSet:
        """Rename a field, or delete it, along with its collator settings."""
        self.collator = following(self.collator, old, new)
        renamed = ((new if name == old else name, cells) for name, cells in self._columns.items())
        self._columns = {name: cells for name, cells in renamed if name is not None}
        self._flats.clear()
        return self

    def _grid(self) -> Grid:
        caption = f"DataSet: {counted(len(self), 'row')}, {counted(len(self._columns), 'field')}"
        columns = self._columns.values()
        return Grid(
            caption, ["", *self._columns], len(self), lambda n: [n, *(c[n] for c in columns)]
        )


def require_dataset(dataset: object) -> None:
    if not isinstance(dataset, DataSet):
        raise ConfigError(
            f"A data set is of type {type(dataset).__name__}. Make it a DataSet first, with "
            "DataSet(rows), DataSet.from_pandas or DataSet.from_datasets."
        )


class Column(Sequence[Any]):
    """A view of one field. It gives copies; assigning to an item changes the data set."""

    def __init__(self, dataset: DataSet, name: str) -> None:
        self._dataset, self.name = dataset, name

    @property
    def content(self) -> list[Any]:
        """The values, as a list that refuses changes. Assigning a list replaces the column."""
        return read_only(self._dataset._cells(self.name))

    @content.setter
    def content(self, values: Iterable[Any]) -> None:
        self._dataset.add_field(self.name, values)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        return map(copied, self._dataset._cells(self.name))

    def __getitem__(self, key: Any) -> Any:
        cells = self._dataset._cells(self.name)
        if isinstance(key, slice):
            return copies(cells[key])
        if is_selection(key):
            return [self[index] for index in key]
        return copied(cells[self._dataset._row(key)])

    def __setitem__(self, index: int, value: Any) -> None:
        self._dataset._set_cell(self.name, self._dataset._row(index), value)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | Column) else NotImplemented

    def __repr__(self) -> str:
        return repr(self._dataset._of({self.name: self._dataset._cells(self.name)}))


def is_selection(key: object) -> bool:
    """Whether `key` lists several row numbers."""
    return isinstance(key, list | range) or getattr(key, "ndim", 0) == 1
