"""The sheets of Excel's and LibreOffice's workbooks. A cell is text, as it is in CSV."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from tokenmill.core.errors import DataError, TokenmillError, import_extra
from tokenmill.readers import records
from tokenmill.readers.archives import opened_zip, zip_chunks
from tokenmill.readers.delimited import TITLE_ROWS, lacking, warn_if_data
from tokenmill.readers.records import Damage, InputBlock, InputPosition, KeyPlace, Wanted
from tokenmill.readers.streams import Stream

MAX_CELLS = 50_000_000  # calamine holds a sheet's whole rectangle, at 32 bytes a cell.
MAX_UNPACKED_BYTES = 2 << 30
_CELL_NAME = re.compile(rb"""[<:]c\s(?:[^<>]{0,200}\s)?r=["']([A-Za-z]+)(\d+)["'][^<>/]*>""")

# A result of "" is stored as an empty value too, but with the type `str`.
_UNCALCULATED = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f[^<>]*>[^<>]*</f>(<v ?/>|<v></v>)?</c>')


class Sheet(NamedTuple):
    name: str
    hidden: bool
    is_alone: bool
    rows: list[list[Any]]  # From the sheet's row 1.
    header: int  # Its row, from 1.
    places: dict[str, KeyPlace]
    refusal: str | None  # Why it cannot give the wanted keys.


@contextmanager
def _damage(name: str, calamine: Any) -> Iterator[None]:
    try:
        yield
    except calamine.PasswordError:
        raise DataError(f"{name} needs a password. Save it without one.") from None
    except (TokenmillError, Damage, KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # A panic in Rust code is no Exception.
        cause = str(error)[:200]
        raise Damage(f"the workbook is cut or corrupt, or is no workbook ({cause})") from None


def sheets(stream: Stream, wanted: Wanted, warn: Callable[[str], None]) -> Iterator[Sheet]:
    """Those that hold anything."""
    calamine = import_extra("python_calamine", "workbooks")
    zipped = stream.peek(2) == b"PK"
    with stream.seekable() as file, _damage(stream.name, calamine):
        if zipped:
            _check_cells(stream.name, file, warn)
        file.seek(0)
        book = calamine.CalamineWorkbook.from_filelike(file)
    listed = [x for x in book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
    for about in listed:
        with _damage(stream.name, calamine):
            rows = book.get_sheet_by_name(about.name).to_python(skip_empty_area=False)
        if any(cell != "" for row in rows for cell in row):
            hidden = about.visible != calamine.SheetVisibleEnum.Visible
            header = _header(records.member_path(stream.name, about.name), rows, wanted)
            yield Sheet(about.name, hidden, len(listed) == 1, rows, *header)


def _check_cells(name: str, file: IO[bytes], warn: Callable[[str], None]) -> None:
    """One value in a far corner would make calamine ask for 500 GB, and abort the process."""
    archive = opened_zip(name, file)
    if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise DataError(
            f"{name} unpacks to more than a workbook's limit of {MAX_UNPACKED_BYTES >> 30} GiB. "
            "Save it as CSV."
        )
    for info in archive.infolist():
        width = height = 0
        before = b""
        for chunk in zip_chunks(name, archive, info):  # This also checks what calamine does not.
            if info.filename.endswith(".xml") and (cells := _CELL_NAME.findall(before + chunk)):
                width = max(width, *map(_column_number, {column for column, _ in cells}))
                height = max(height, *(int(row[:18]) for _, row in cells))
            if b"</f>" in chunk and _UNCALCULATED.search(before + chunk):
                warn(
                    f"{name} has formulas without a stored result, which are read as empty. "
                    "Open it in Excel or LibreOffice, and save it."
                )
            before = chunk[-512:]
        if width * height > MAX_CELLS:
            raise DataError(
                f"{name} has a sheet of {height:,} rows and {width:,} columns, and the limit is "
                f"{MAX_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
            )


def _column_number(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: 26 * number + letter - 64, letters.upper(), 0)


def _header(
    sheet: str, rows: list[list[Any]], wanted: Wanted
) -> tuple[int, dict[str, KeyPlace], str | None]:
    """The first row that names the wanted keys; for all keys, the first of several cells."""
    filled = []
    for number, row in enumerate(rows, 1):
        if any(names := [_text(cell).strip() for cell in row]):
            filled.append((number, names))
            if len(filled) > TITLE_ROWS:
                break
    wide = [(number, names) for number, names in filled if sum(map(bool, names)) > 1]
    fitting = [(number, names) for number, names in filled if not lacking(wanted.keys or (), names)]
    number, names = ((fitting if wanted.keys else []) or wide or filled)[0]
    if fitting:
        warn_if_data(sheet, number, names, [row for at, row in filled if at < number], wanted)
    try:
        return number, wanted.places(names), None
    except DataError as error:
        if fitting:
            raise DataError(f"Row {number} of a sheet: {error}.") from None
        return number, {}, str(error)


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):  # Excel keeps 15 digits, and has no integers.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ")
    return str(cell)


def read_sheet(sheet: Sheet, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    def read(row: list[Any]) -> dict[str, Any] | None:
        if not any(_text(cell).strip() for cell in row):
            return None
        places = sheet.places.items()
        return {key: wanted.in_cell(key, inner, _text(row[at])) for key, (at, inner) in places}

    held, size = [], 0
    for number in range(max(start.lines, sheet.header) + 1, len(sheet.rows) + 1):
        row = sheet.rows[number - 1]
        held.append((number, row))
        size += 16 + sum(len(_text(row[at])) for at, _ in sheet.places.values())
        if records.fills_block(size, len(held)) or number == len(sheet.rows):
            decode = functools.partial(wanted.gather, held, read)
            yield InputBlock(InputPosition(number, number), 0, size, decode)
            held, size = [], 0
