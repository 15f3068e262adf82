"""CSV and TSV with a header. A cell is the text as typed.

Python's `csv` holds the GIL and has one size limit for the whole process, and pyarrow's reader
does not tell on which line a row starts. So cells are located here, and only wanted ones decoded.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.text import excerpt
from tokenmill.readers import records
from tokenmill.readers.lines import NEWLINE, RETURN, line_ends, positions_of
from tokenmill.readers.nested_keys import outer_keys
from tokenmill.readers.records import (
    InputBlock,
    InputPosition,
    KeyPlace,
    Records,
    Wanted,
    fold,
    too_long,
    utf8,
)
from tokenmill.readers.streams import HEAD_BYTES, Stream

_log = logging.getLogger(__name__)
_QUOTE, _SPACE = 34, 32
_DELIMITERS = ",\t;|"
TITLE_ROWS = 30
_HEAD_SIZES = (HEAD_BYTES, 1 << 20, 8 << 20)  # The last is the limit for a header.
_MAX_SPACES = 64  # Between a delimiter and an opening quote.


def _before_spaces(codes: Bytes, places: Ints) -> Ints:
    """Each place, moved back over the spaces before it. People type `a, "b"`."""
    places, moving = places.copy(), np.arange(len(places))
    for _ in range(_MAX_SPACES):
        moving = moving[(codes[places[moving] - 1] == _SPACE) & (places[moving] > 0)]
        if not len(moving):
            break
        places[moving] -= 1
    return places


class _Rows:
    """The rows of `content`, which starts at one. The last may be unfinished."""

    def __init__(self, content: bytes, delimiter: str, quoting: str | None = None) -> None:
        self.content, self.delimiter, self.quoting = content, delimiter.encode(), quoting
        self._codes = codes = np.frombuffer(content, np.uint8)
        separates = np.zeros(256, bool)
        separates[[ord(delimiter), NEWLINE, RETURN]] = True
        quotes = positions_of(_QUOTE, codes[:0] if quoting == "none" else codes)
        self._runs = runs = quotes[np.diff(quotes, prepend=-2) > 1]
        after = quotes[np.diff(quotes, append=len(codes) + 1) > 1] + 1
        # An even run of quotes changes nothing. An odd one flips the state where a cell could
        # start. Anywhere else it closes a cell or is mere text: either way we are then outside.
        starts = runs if delimiter in "\t " else _before_spaces(codes, runs)
        odd, leading = (after - runs) & 1 == 1, separates[codes[starts - 1]] | (starts == 0)
        flips = np.cumsum(odd & leading)
        inside = (flips - np.maximum.accumulate(np.where(odd & ~leading, flips, 0))) & 1 == 1
        self._inside = np.concatenate([[False], inside])
        followed = ~separates[codes[np.minimum(after, len(codes) - 1)]] & (after < len(codes))
        self._strays = runs[(self._inside[:-1] | leading) & ~inside & followed]
        self.breaks = line_ends(codes)
        parts = np.array_split(self.breaks, 1 + (len(self.breaks) >> 20))  # For bounded memory.
        self.ends = np.concatenate([self._outside(part - 1) + 1 for part in parts])

    def _outside(self, places: Ints) -> Ints:
        return places[~self._inside[np.searchsorted(self._runs, places)]]

    def each(self, size: int) -> Iterator[tuple[int, _Row]]:
        """The rows in the first `size` bytes, each after the number of lines before it."""
        ends = np.append(self.ends[self.ends < size], size)
        starts = np.append(0, ends[:-1])
        marks = self._outside(positions_of(self.delimiter[0], self._codes[:size]))
        cuts, places = np.searchsorted(marks, ends).tolist(), marks.tolist()
        faulty = set(np.searchsorted(ends, self._strays, "right").tolist())
        if size == len(self.content) and self._inside[-1]:
            faulty.add(len(ends) - 1)
        lines = np.searchsorted(self.breaks, starts, "right").tolist()
        spans = zip(lines, starts.tolist(), ends.tolist(), [0, *cuts], cuts, strict=False)
        for number, (line, start, end, first, last) in enumerate(spans):
            stop = end - self.content.endswith(b"\n", start, end)
            stop -= self.content.endswith(b"\r", start, stop)
            yield line, _Row([start - 1, *places[first:last], stop], end, number in faulty)

    def cells(self, row: _Row) -> list[bytes]:
        """Still in their quotes."""
        return [self.content[a + 1 : b] for a, b in pairwise(row.edges)]

    def unquoted(self, cell: bytes) -> bytes:
        if cell.startswith(b" ") and self.delimiter not in b"\t ":
            spaces = len(start := cell[:_MAX_SPACES]) - len(start.lstrip(b" "))
            cell = cell[spaces:] if cell.startswith(b'"', spaces) else cell
        return cell[1:-1].replace(b'""', b'"') if cell.startswith(b'"') else cell


class _Row(NamedTuple):
    edges: list[int]  # Of the cells: the place before the first, the delimiters, the line's end.
    end: int
    faulty: bool  # A quoted cell goes on behind its closing quote, or has none.


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    stop: InputPosition
    spaced: bool = False  # A space follows each delimiter, and is then no part of a cell.


def _first_rows(head: bytes, delimiter: str) -> Iterator[Header]:
    """The rows that could be the header."""
    rows, count = _Rows(head, delimiter), 0
    for _, row in rows.each(len(head)):
        names = [rows.unquoted(cell).decode(errors="replace") for cell in rows.cells(row)]
        if any(map(str.strip, names)) and (row.end < len(head) or len(head) not in _HEAD_SIZES):
            lines = int(np.searchsorted(rows.breaks, row.end, "right"))
            names = [re.sub(r'^\s+"(.*)"\s*$', r"\1", name).lstrip("\ufeff") for name in names]
            spaces = [cell.startswith(b" ") for cell in rows.cells(row)]
            spaced = delimiter != "\t" and not spaces[0] and all(spaces[1:])
            yield Header(delimiter, names, InputPosition(row.end, lines), spaced)
            if (count := count + 1) > TITLE_ROWS:
                return


def lacking(keys: Iterable[str], names: list[str]) -> list[str]:
    """The keys for which a header of these names has no column."""
    folded = set(map(fold, names))
    return [key for key in keys if folded.isdisjoint(map(fold, outer_keys(key)))]


def warn_if_data(
    file: str, line: int, names: list[str], above: list[list[str]], wanted: Wanted
) -> None:
    """Warns if the header, or a title `above` it, may be data: many tables have no header."""
    names = [name.strip() for name in names]
    numbers = [key for key in wanted.keys or () if key.isdecimal() and int(key) <= len(names)]
    widths = [sum(bool(cell.strip()) for cell in row) for row in (names, *above)]
    if numbers and not all(name.isdigit() for name in names if name):
        _log.warning(
            "%s: %r is taken for a column's name in line %d, not for its number. If the table "
            "has no header, add a row of names.",
            *(file, numbers[0], line),
        )
    elif above and (wanted.keys is None or max(widths[1:]) >= widths[0]):
        advice = (
            f"If {excerpt(above[0][0], 30)} is the one column, ask for it by name"
            if wanted.keys is None
            else "If the table has no header, add a row of names"
        )
        _log.warning(
            "%s: line %d is taken for the header, and what is above it for a title. %s.",
            *(file, line, advice),
        )


def _stated_delimiter(head: bytes) -> str | None:
    """That of Excel's note in the first line."""
    stated = re.match(rb'"?sep=([ -~\t])"?[\r\n]', head)
    return stated[1].decode() if stated else None


def headers(head: bytes, wanted: Wanted, delimiter: str | None) -> list[Header]:
    """For each delimiter, the row that names the wanted keys; the likeliest first."""
    delimiter = delimiter or _stated_delimiter(head)
    keys, found = wanted.keys or (), []
    for mark in delimiter or _DELIMITERS:
        if delimiter or mark == "," or mark.encode() in head:
            rows = _first_rows(head, mark)
            # With all keys wanted, a row of one cell is more likely a title.
            fitting = (row for row in rows if not lacking(keys, row.names))
            if first := next(fitting, None):
                wide = (row for row in chain([first], fitting) if sum(map(bool, row.names)) > 1)
                found.append(first if keys else next(wide, first))
    return sorted(
        found, key=lambda row: (not keys and len(row.names) < 2, row.stop, -len(row.names))
    )


def header_bytes(stream: Stream, wanted: Wanted, delimiter: str | None) -> bytes:
    """The start of the stream, with the header in it and the beginning of the row below."""
    for size in _HEAD_SIZES:
        head = stream.peek(size)
        if len(head) < size or max(head.count(b"\n"), head.count(b"\r")) > TITLE_ROWS:
            break
        found = headers(head, wanted, delimiter)
        if found and 2 * found[0].stop.offset < size:
            break
    return head


def _header(stream: Stream, wanted: Wanted, delimiter: str | None, usual: str) -> Header | None:
    head = header_bytes(stream, wanted, delimiter)
    if not head.strip():
        return None
    found = headers(head, wanted, delimiter)
    if not found:
        rows = [row for mark in delimiter or _DELIMITERS for row in _first_rows(head, mark)]
        if not rows and len(head) == _HEAD_SIZES[-1]:
            raise DataError(
                f"{stream.name}: the header is longer than the limit of {len(head) >> 20} MiB. "
                "Check that the file is a table, or name its format with --input-format."
            )
        names = max(rows, key=lambda row: (-row.stop.offset, len(row.names))).names if rows else []
        key = next(iter(lacking(wanted.keys or (), names)), "text")
        raise DataError(
            f"{stream.name}: no header was found: {records.missing_key(key, names)}. If these "
            "are not its columns, give --delimiter or --encoding, add a header row, or read "
            "whole lines with --input-format text."
        )
    best = found[0]
    earlier = takewhile(lambda row: row.stop < best.stop, _first_rows(head, best.delimiter))
    above = [row.names for row in earlier if not row.names[0].startswith("sep=")]
    warn_if_data(stream.name, best.stop.lines, best.names, above, wanted)
    if len(best.names) == 1:  # One column: the other marks are text.
        return best._replace(delimiter=delimiter or _stated_delimiter(head) or usual)
    if len(found) > 1 and found[1].stop == best.stop and len(found[1].names) == len(best.names):
        raise ConfigError(
            f"{stream.name}: both {best.delimiter!r} and {found[1].delimiter!r} could separate "
            "the header's cells. Name one with --delimiter."
        )
    return best


def read_delimited(
    stream: Stream,
    wanted: Wanted,
    start: InputPosition,
    delimiter: str | None,
    usual: str,
    quoting: str | None,
) -> Iterator[InputBlock]:
    """`usual` is the delimiter for a header of one cell, which shows none."""
    header = _header(stream, wanted, delimiter, usual)
    if header is None:
        header = Header(usual, list(wanted.names), InputPosition())
    try:
        places = wanted.places(header.names)
    except DataError as error:
        raise DataError(f"{stream.name}, line {header.stop.lines}: {error}.") from None
    at = max(start, header.stop)
    stream.skip(at.offset)
    rows = _Rows(b"", header.delimiter)

    def whole(content: bytes) -> int:
        nonlocal rows
        del rows  # Frees the shorter look at a huge row.
        rows = _Rows(content, header.delimiter, quoting)
        return int(rows.ends[-1]) if len(rows.ends) else 0

    while True:
        content, end = stream.piece(whole)
        if not content:
            return
        if not end and len(content) > records.MAX_RECORD_BYTES:
            raise too_long(
                stream.name, at.lines + 1, "row", "Check for a quote that is not closed."
            )
        end = end or len(content)
        decode = functools.partial(
            _decode, stream.name, rows, end, at.lines, header, places, wanted
        )
        at = InputPosition(
            at.offset + end, at.lines + int(np.searchsorted(rows.breaks, end, "right"))
        )
        stream.skip(end)
        yield InputBlock(at, stream.bytes_read, end, decode)


def _decode(
    file: str,
    rows: _Rows,
    size: int,
    before: int,
    header: Header,
    places: dict[str, KeyPlace],
    wanted: Wanted,
) -> Records:
    content, width = rows.content, len(header.names)
    named = max((place + 1 for place, name in enumerate(header.names) if name.strip()), default=0)
    quotes = rows.quoting != "none"
    blank = re.compile(rb"(?:[ \t\x1a%s]%s)*" % (re.escape(rows.delimiter), b'|""(?!")' * quotes))
    # Many TSV files know no quoting, and a quote in one would swallow the rows up to the next.
    doubtful = rows.quoting is None and rows.delimiter == b"\t" and width > 1

    def text(cell: bytes, at: int, *, quoted: bool) -> str:
        cell = cell.removeprefix(b" ") if at and header.spaced else cell
        return utf8(rows.unquoted(cell) if quoted else cell)

    def read(row: _Row) -> dict[str, Any] | None:
        edges = row.edges
        if blank.fullmatch(content, edges[0] + 1, edges[-1]):
            return None
        if doubtful and content.find(b"\n", edges[0] + 1, edges[-1]) >= 0:
            lines = list(filter(None, content[edges[0] + 1 : edges[-1]].splitlines()))
            if len(lines) > 1 and all(line.count(b"\t") == width - 1 for line in lines):
                first = before + 1 + int(np.searchsorted(rows.breaks, edges[0] + 1, "right"))
                raise ConfigError(
                    f"{file}, line {first}: a quote joins {len(lines)} lines that could each be a "
                    "row. Give --quoting none if quotes are text here, or else --quoting csv."
                )
        if row.faulty:
            line = content[edges[0] + 1 : edges[-1]]
            typed = line.split(rows.delimiter)
            as_text = rows.delimiter == b"\t" or not any(each.startswith(b'"') for each in typed)
            if as_text and len(typed) == width and len(line.splitlines()) == 1:
                return {
                    key: wanted.in_cell(key, inner, text(typed[at], at, quoted=False))
                    for key, (at, inner) in places.items()
                }
            span = f" in these {n} lines" if (n := len(line.splitlines())) > 1 else ""
            raise DataError(f"a quoted cell{span} is not closed, or goes on behind its last quote")
        count = len(edges) - 1
        if count < named or (
            count > width and not blank.fullmatch(content, edges[width], edges[-1])
        ):
            raise DataError(
                f"the row has {count} cells between {header.delimiter!r} and the header has "
                f"{width} (a cell that holds the delimiter needs quotes; --delimiter names another)"
            )
        return {
            key: wanted.in_cell(
                key, inner, text(content[edges[at] + 1 : edges[at + 1]], at, quoted=quotes)
            )
            for key, (at, inner) in places.items()
            if at < count
        }

    return wanted.gather(((before + line + 1, row) for line, row in rows.each(size)), read)
