"""The values in a table: copies of them, their flat form, and the names that they go by."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from tokenmill.collate.flat import Flat
from tokenmill.core.arrays import offsets_of
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.text import printable

Columns = dict[str, list[Any]]
_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


class UnknownName(ConfigError, KeyError):
    """No field, data set or vocabulary has that name."""

    def __str__(self) -> str:  # KeyError would put the message in quotes.
        return str(self.args[0])


class UnknownIndex(ConfigError, IndexError):
    """A row number or an id is out of range."""


def require_known(
    name: object, known: Collection[str], what: str = "field", where: str = ""
) -> None:
    if not isinstance(name, str) or name not in known:
        hint = did_you_mean(str(name), known)
        if spaced := [other for other in known if other.strip() == name]:
            hint = f"Did you mean {spaced[0]!r}, with its spaces?"
        if what in ("data set", "vocabulary") and not hint.startswith("Choose"):
            hint += f" The bundle has: {', '.join(known)}."
        raise UnknownName(printable(f"There is no {what} {name!r}{where}. {hint}"))


def require_name(name: object, what: str = "field") -> None:
    if not isinstance(name, str):
        raise ConfigError(f"A {what} is named {name!r}. Give it a string as its name.")


def copied(cell: Any) -> Any:
    """A value that shares nothing changeable with `cell`, unless it is a handle such as a file."""
    kind = type(cell)
    if kind in _IMMUTABLE:
        return cell
    if kind is list and _IMMUTABLE.issuperset(map(type, cell)):
        return cell.copy()
    if kind in (list, tuple):
        return kind(map(copied, cell))
    if kind is dict:
        return {key: copied(value) for key, value in cell.items()}
    if hasattr(kind, "detach") and hasattr(kind, "clone"):
        return cell.detach().clone()  # A deep copy of one row of a tensor copies all its rows.
    try:
        return copy.deepcopy(cell)
    except TypeError:
        return cell


def copies(cells: Iterable[Any]) -> list[Any]:
    return [cell if type(cell) in _IMMUTABLE else copied(cell) for cell in cells]


def _refuse_change(*args: Any, **options: Any) -> NoReturn:
    raise ConfigError(
        "content is a copy, so changing it would not change the data set. Assign to "
        "data[field][row] or data[field], or take list(data[field]) for a list of your own."
    )


class _FixedList(list[Any]):
    """A list that refuses changes. Its copies are plain lists."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _FixedDict(dict[Any, Any]):
    """A dict that refuses changes. Its copies are plain dicts."""

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only(cell: Any) -> Any:
    """A copy whose lists, dicts and arrays raise on a change, which would otherwise be lost."""
    kind = type(cell)
    if kind is list:
        flat = _IMMUTABLE.issuperset(map(type, cell))
        return _FixedList(cell if flat else map(read_only, cell))
    if kind is tuple:
        return tuple(map(read_only, cell))
    if kind is dict:
        return _FixedDict({key: read_only(value) for key, value in cell.items()})
    cell = copied(cell)
    if kind is np.ndarray:
        cell.flags.writeable = False
    return cell


def column_of(name: str, values: Any) -> list[Any]:
    """A user's values for one field, as cells."""
    require_name(name)
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise ConfigError(
            f"The field {name!r} is of type {type(values).__name__}. Give a list with one value "
            "for each row."
        )
    return copies(values)


def require_fields(row: object, number: int, fields: Collection[str] | None) -> None:
    """Refuse a row that is no mapping, or whose keys are not `fields`."""
    if not isinstance(row, Mapping):
        raise DataError(
            f"Row {number} is of type {type(row).__name__}. Give a mapping from fields to values."
        )
    if fields is None:
        for name in row:
            require_name(name)
    elif row.keys() != set(fields):
        faults = [f"lacks the field {name!r}" for name in fields if name not in row]
        faults += [f"has the extra field {name!r}" for name in row if name not in fields]
        raise DataError(f"Row {number} {' and '.join(faults)}. Give every row the same fields.")


def transposed(rows: Iterable[Any]) -> Columns:
    """The columns of `rows`, as copies."""
    columns: Columns = {}
    for number, row in enumerate(rows):
        require_fields(row, number, columns if number else None)
        for name, value in row.items():
            columns.setdefault(name, []).append(copied(value))
    return columns


def flattened(cells: list[Any]) -> Flat | None:
    """`cells` end to end, if all are ints, all floats, or all lists of one of the two.

    A batch's type depends on that batch alone. So a column has no flat form if some of its
    batches would be of another type: ints beside floats, or empty lists beside lists of floats.
    """
    kinds, offsets, values = set(map(type, cells)), None, cells
    if kinds and kinds <= {list, tuple}:
        offsets = offsets_of(np.fromiter(map(len, cells), np.int64, len(cells)))
        values = list(chain.from_iterable(cells))
        kinds = set(map(type, values))
        if float in kinds and not all(cells):
            return None
    if kinds not in ({int}, {float}):
        return None
    try:
        array = np.fromiter(values, np.int64 if int in kinds else np.float64, len(values))
    except OverflowError:
        return None
    array.flags.writeable = False
    return Flat(array, offsets)
