"""Small inputs row by row, for callers that stop at the first bad one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Input, InputPosition, place_of

PlacedRows = Iterator[tuple[str, dict[str, Any]]]


def placed_rows(files: Any, options: ReadOptions) -> PlacedRows:
    """Each row's file and line, and its fields."""
    for source in find_inputs(files, options):
        yield from rows_in(source, None)


def rows_in(source: Input, keys: Sequence[str] | None) -> PlacedRows:
    for block in source.blocks(keys, InputPosition()):
        records = block.decode()
        if records.bad:
            line, cause = records.bad[0]
            raise DataError(f"{place_of(source.name, line, block.members)}: {cause}. Fix it.")
        for line, *values in zip(records.lines, *records.columns.values(), strict=True):
            fields = dict(zip(records.columns, values, strict=True))
            yield place_of(source.name, line, block.members), fields
