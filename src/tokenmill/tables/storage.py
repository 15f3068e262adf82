"""The saved form of data sets and vocabularies: JSON lines, which can hold no code.

The first line names the format, its version, the fields, the number of rows and the settings.
Each other line is a row's list of cells. Every JSON object in a cell is `{tag: content}`, for one
of the closed set of types in `_DECODERS`.
"""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import numpy as np

from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath, atomic_write, storage_errors
from tokenmill.core.formats import upgrade
from tokenmill.core.text import printable
from tokenmill.tables.cells import Columns

_VERSION = 1
_PLAIN = frozenset({int, bool, str, type(None)})
_ARRAY_KINDS = "biufcSUMm"  # Not objects: their bytes are addresses.
_TIMES = (datetime.datetime, datetime.date, datetime.time)


def _array(content: list[Any]) -> Any:
    dtype, shape, data = content
    if np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(f"an array has the type {dtype!r}")
    return np.frombuffer(base64.b64decode(data, validate=True), dtype).reshape(shape).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, tuple, set, frozenset, float)},
    **{kind.__name__: kind.fromisoformat for kind in _TIMES},
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "decimal": Decimal,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "array": _array,
    "scalar": lambda content: _array(content)[()],
}


def _encoded(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else list(map(_encoded, value))
    if kind in (tuple, set, frozenset):
        return {kind.__name__: list(map(_encoded, value))}
    if isinstance(value, Mapping):
        return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    if kind is np.str_:
        return str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        content = [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        return {"array" if kind is np.ndarray else "scalar": content}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in _TIMES:
        return {kind.__name__: value.isoformat()}
    if isinstance(value, datetime.datetime) and getattr(value, "nanosecond", None) == 0:
        return {"datetime": value.isoformat()}  # A Timestamp of pandas.
    if kind is datetime.timedelta:
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if kind is Decimal:
        return {"decimal": str(value)}
    raise TypeError(f"a value of type {kind.__name__} cannot be saved")


def _decoded(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _DECODERS[tag](content)


def _line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"  # JSON's own escape for a surrogate.


def save(path: StrPath, kind: str, columns: Columns, settings: dict[str, Any]) -> None:
    def encoded(value: Any, name: str, row: int | None = None) -> Any:
        try:
            return _encoded(value)
        except (TypeError, RecursionError) as error:
            place = f"The setting {name}" if row is None else f"Field {name!r}, row {row}"
            raise DataError(
                f"{place}: {error}. Convert it to text, numbers, lists, dicts or NumPy arrays."
            ) from None

    header = {
        "format": f"tokenmill {kind}",
        "version": _VERSION,
        "fields": list(columns),
        "rows": len(next(iter(columns.values()), ())),
        "settings": {name: encoded(value, name) for name, value in settings.items()},
    }
    with atomic_write(path) as file:
        file.write(_line(header))
        for row, cells in enumerate(zip(*columns.values(), strict=True)):
            file.write(_line([encoded(c, n, row) for n, c in zip(columns, cells, strict=True)]))


@contextmanager
def damage_at(place: StrPath) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise DataError(
            f"{place} is damaged ({printable(str(error))[:200]}). Restore it, or save it again."
        ) from None


def load(path: StrPath, kind: str) -> tuple[Columns, dict[str, Any]]:
    decode = json.JSONDecoder(object_hook=_decoded).decode
    with storage_errors(path), open(path, "rb") as file:
        header = _header(path, kind, file.readline())
        with damage_at(f"{path}, line 1"):
            columns: Columns = {name: [] for name in header["fields"]}
            settings = {name: decode(json.dumps(v)) for name, v in header["settings"].items()}
            promised = int(header["rows"])
        rows = 0
        for rows, line in enumerate(file, 1):
            with damage_at(f"{path}, line {rows + 1}"):
                cells = decode(line.decode())
                if not isinstance(cells, list) or len(cells) != len(columns):
                    raise ValueError(f"a row is a list of {len(columns)} cells")
                for column, cell in zip(columns.values(), cells, strict=True):
                    column.append(cell)
    if rows != promised:
        raise DataError(f"{path} has {rows:,} rows of {promised:,}. Restore it, or save it again.")
    return columns, settings


def _header(path: StrPath, kind: str, line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != f"tokenmill {kind}":
        raise DataError(
            f"{path} is not a {kind} that tokenmill saved. DataSet.from_file reads JSONL, CSV and "
            "other data; pickles are never loaded, since they can run code."
        )
    return upgrade(header, path, version=_VERSION)
