"""Columns from and to files, pandas and Hugging Face data sets."""

from __future__ import annotations

import csv
import dataclasses
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, import_extra
from tokenmill.core.files import StrPath, atomic_write
from tokenmill.readers.options import FORMATS, ReadOptions
from tokenmill.readers.records import InputPosition, place_of
from tokenmill.readers.tally import Tally
from tokenmill.tables.cells import Columns, copies, require_known, transposed

_OPTIONS = [each.name for each in dataclasses.fields(ReadOptions)]
_FLAG = re.compile(
    rf"(?<![\w/-])--(json-keys|{'|'.join(_OPTIONS).replace('_', '-')})\b"
    rf"(?: (none|{'|'.join(FORMATS)})\b)?"
)
# What a spreadsheet would compute. A signed number is only a number.
_FORMULA = re.compile(r"(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)[=+\-@\t\r]")


def require_rows(data: object) -> None:
    """Refuse what is not an iterable of rows, and name the constructor that takes it."""
    if isinstance(data, str | os.PathLike):
        raise ConfigError(f"To read {os.fspath(data)!r}, call DataSet.from_file or DataSet.load.")
    if hasattr(data, "iloc"):
        raise ConfigError("To copy a DataFrame, call DataSet.from_pandas.")
    if not isinstance(data, Iterable):
        raise ConfigError(
            f"The data is of type {type(data).__name__}. Give {{field: values}} or a list of rows."
        )


def read_files(paths: Any, fields: Sequence[str] | None, options: dict[str, Any]) -> Columns:
    try:
        return _read_files(paths, fields, options)
    except (ConfigError, DataError) as error:  # The readers name the command's flags.
        error.args = (_FLAG.sub(_as_keyword, str(error)),)
        raise


def _as_keyword(flag: re.Match[str]) -> str:
    name = "fields" if flag[1] == "json-keys" else flag[1].replace("-", "_")
    return f'{name}="{flag[2]}"' if flag[2] else f"{name}="


def _read_files(paths: Any, fields: Sequence[str] | None, options: dict[str, Any]) -> Columns:
    from tokenmill.readers.inputs import find_inputs

    for option in options:
        require_known(option, _OPTIONS, "option")
    keys = [fields] if isinstance(fields, str) else fields
    columns: Columns = {key: [] for key in keys or ()}
    size, tally = 0, Tally()
    for source in find_inputs(paths, ReadOptions(**options)):
        for block in source.blocks(keys, InputPosition()):
            records = block.decode()
            tally.add(block.tally)
            if records.bad:
                line, cause = records.bad[0]
                place = place_of(source.name, line, block.members)
                raise DataError(f"{place}: {cause}. Correct or remove it.")
            for name in records.columns:
                if name not in columns:
                    columns[name] = [None] * size
            for name, cells in columns.items():
                cells += records.columns.get(name) or [None] * len(records.lines)
            size += len(records.lines)
    tally.log()
    if not size:
        raise DataError(f"{paths} holds no records. Check the path, or export the data again.")
    if "" in columns and all(cell in ("", None) for cell in columns[""]):
        del columns[""]  # A delimiter at the end of each line.
    return columns


def read_pandas(frame: Any) -> Columns:
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        raise ConfigError(f"df is of type {type(frame).__name__}. Give a pandas DataFrame.")
    names = list(map(str, frame.columns))  # Without a header, pandas numbers its columns.
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{count} columns are named {name!r}. Rename all but one.")
    return {name: frame.iloc[:, place].tolist() for place, name in enumerate(names)}


def to_pandas(columns: Columns) -> Any:
    pandas = import_extra("pandas", "tables")

    def series(cells: list[Any]) -> Any:
        # pandas would turn ints beside None or floats into floats, and round the large ones.
        mixed = len(set(map(type, cells))) != 1
        return pandas.Series(copies(cells), dtype=object if mixed else None)

    return pandas.DataFrame({name: series(cells) for name, cells in columns.items()})


def read_huggingface(dataset: Any) -> Columns:
    if isinstance(dataset, Mapping) or not hasattr(dataset, "with_format"):
        raise ConfigError(
            f"The data set is of type {type(dataset).__name__}. Give one split of a Hugging Face "
            'data set, such as data["train"], or call DataBundle.from_datasets for all.'
        )
    if not hasattr(dataset, "__len__"):  # It is streamed.
        return transposed(dataset.with_format(None))
    transformed = dataset.format["type"] == "custom"
    columns = (dataset if transformed else dataset.with_format(None))[:]
    return {name: list(cells) for name, cells in columns.items()}


def to_huggingface(columns: Columns) -> Any:
    datasets = import_extra("datasets", "tables")

    def converted(part: Columns) -> Any:
        try:
            return datasets.Dataset.from_dict(part)
        except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
            if len(part) > 1:
                for name, cells in part.items():
                    converted({name: cells})
            raise DataError(
                f"Arrow cannot hold the field {', '.join(map(repr, part))}: {error}. Give all its "
                "values one plain type, or delete it."
            ) from None

    return converted({name: copies(cells) for name, cells in columns.items()})


def write_csv(path: StrPath, columns: Columns, escape_formulas: bool) -> None:
    def shown(cell: Any) -> Any:
        if isinstance(cell, str):
            return f"'{cell}" if escape_formulas and _FORMULA.match(cell) else cell
        return cell.tolist() if getattr(cell, "ndim", 0) else cell  # A long array prints cut.

    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if os.fspath(path).endswith(".tsv") else ",")
    with atomic_write(path) as file:
        for row, cells in enumerate([columns, *zip(*columns.values(), strict=True)], -1):
            try:
                writer.writerow(map(shown, cells))
                file.write(text.getvalue().encode())
            except (UnicodeError, csv.Error) as error:
                raise DataError(
                    f"Row {row} cannot be written as CSV: {error}. Correct its text, or call save."
                ) from None
            text.seek(0)
            text.truncate()
