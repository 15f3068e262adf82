"""Parquet and Arrow. A record's line is its row, from 1."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.core import remote
from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.readers import records
from tokenmill.readers.nested_keys import splits
from tokenmill.readers.records import (
    Damage,
    InputBlock,
    InputPosition,
    Records,
    Wanted,
    missing_key,
    text_if_possible,
)
from tokenmill.readers.streams import Stream

_MOST_ROWS = 1024  # Sizes in a Parquet footer are averages, and understate repeated values.
_JSON = "extension<arrow.json>"


@contextmanager
def _damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, TokenmillError) or getattr(error, "errno", None):
            raise
        raise Damage(f"the {kind} data is cut or corrupt ({str(error).strip()[:200]!r})") from None


def columns_of(name: str, wanted: Wanted, header: list[str]) -> dict[str, tuple[str, str | None]]:
    """For each key that has a column: its name, and the rest of a nested key."""
    try:
        return {key: (header[at], inner) for key, (at, inner) in wanted.places(header).items()}
    except DataError as error:
        raise DataError(f"{name}: {error}.") from None


def column_names(name: str, wanted: Wanted, header: list[str]) -> list[str]:
    """The columns to read."""
    return list(dict.fromkeys(column for column, _ in columns_of(name, wanted, header).values()))


class _Cells(NamedTuple):
    array: Any
    inner: str | None  # What is left of a nested key, to look up in maps or in JSON text.


def _descended(name: str, wanted: Wanted, key: str, cells: _Cells) -> _Cells:
    """Follows a nested key through structs, so that their other fields are never decoded."""
    array, rest = cells
    while rest is not None and pa.types.is_struct(array.type):
        fields = [field.name for field in array.type]
        ways = [way for way in ((rest, None), *splits(rest)) if way[0] in fields]
        if not ways and key in wanted.optional:
            return _Cells(pa.nulls(len(array)), None)
        if not ways:
            near = [key.removesuffix(rest) + field for field in fields]
            raise DataError(f"{name}: {missing_key(key, near)}.")
        outer, rest = ways[0]
        array = array.flatten()[fields.index(outer)]  # Unlike `field`, it keeps a struct's nulls.
    return _Cells(array, rest)


def read_parquet(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    import pyarrow.parquet as pq

    with stream.seekable() as file, _damage("Parquet"):
        # With a buffer, pages are read one by one; without, a row group's whole column at once.
        table = pq.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = column_names(stream.name, wanted, table.schema_arrow.names)
        size, total, before = file.seek(0, io.SEEK_END), table.metadata.num_rows, 0
        groups: list[int] = []
        coming: list[int] = []
        first_row = 0
        for number in range(table.num_row_groups):
            count = table.metadata.row_group(number).num_rows
            if groups or before + count > start.lines:
                groups.append(number)
                if wanted.last_row is None or first_row < wanted.last_row:
                    coming.append(number)
            else:
                before += count
            first_row += count
        remote.will_read(file, _column_ranges(table.metadata, size, coming, names))

        def batches() -> Iterator[Any]:
            for number in groups:
                group = table.metadata.row_group(number)
                # Of all columns: `group.column` aborts the process if the footer is damaged.
                row_bytes = max(group.total_byte_size // max(group.num_rows, 1), 1)
                rows = min(records.BLOCK_BYTES // row_bytes + 1, _MOST_ROWS)
                yield from table.iter_batches(rows, [number], names, use_threads=False)

        stop = start
        for block in batch_blocks(stream.name, batches(), wanted, start, before):
            stop = block.stop
            yield InputBlock(
                stop, size * stop.lines // max(total, 1), block.num_bytes, block.decode
            )
        if stop.lines != total:
            raise Damage(f"the Parquet footer promises {total:,} rows")


def _column_ranges(
    footer: Any, size: int, groups: list[int], names: list[str]
) -> Iterator[tuple[int, int]]:
    """The bytes of the columns `names` in the row `groups`.

    `group.column` knows them, but aborts the process if the footer is damaged. So pyarrow is set
    to read each column, from a file that only notes what is asked of it.
    """
    import pyarrow.parquet as pq

    file = _NotingFile(size)
    table = pq.ParquetFile(file, metadata=footer, pre_buffer=False)
    inner = tuple(f"{name}." for name in names)
    paths = [column.path for column in table.schema if f"{column.path}.".startswith(inner)]
    for number in groups:
        for path in paths:
            with suppress(pa.ArrowException, OSError):
                table.read_row_group(number, [path], use_threads=False)
    yield from file.ranges


class _NotingFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0
        self.ranges: list[tuple[int, int]] = []

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        self.ranges.append((self._position, self._position + size))
        raise OSError("this file has no content")


class _Reader(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream, self.ran_out = stream, False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        parts = []  # In parts, so that a corrupt size allocates nothing.
        while size > 0 and (part := self._stream.read(min(size, 64 << 20))):
            parts.append(part)
            size -= len(part)
        self.ran_out |= size > 0
        return b"".join(parts)


def read_arrow(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    read = 0

    def batches() -> Iterator[Any]:
        nonlocal read
        if stream.peek(6) == b"ARROW1":
            with stream.seekable() as file:
                size, reader = file.seek(0, io.SEEK_END), pa.ipc.open_file(file)
                for number in range(reader.num_record_batches):
                    batch, read = reader.get_batch(number), size * (number + 1)
                    read //= reader.num_record_batches
                    yield batch
            return
        while stream.peek(1) or stream.damage:
            source = _Reader(stream)
            for batch in pa.ipc.open_stream(source):
                read = stream.bytes_read
                yield batch
            if source.ran_out:
                raise Damage("the Arrow stream is cut short: its end marker is missing")

    with _damage("Arrow"):
        for block in batch_blocks(stream.name, batches(), wanted, start):
            yield InputBlock(block.stop, read, block.num_bytes, block.decode)


def batch_blocks(
    name: str, batches: Iterable[Any], wanted: Wanted, start: InputPosition, before: int = 0
) -> Iterator[InputBlock]:
    """Joins and cuts Arrow batches into blocks. `before` rows precede the first batch."""
    held: list[dict[str, _Cells]] = []
    first, size = start.lines, 0

    def block() -> InputBlock:
        decode = functools.partial(_decode, held, range(first + 1, before + 1), wanted)
        return InputBlock(InputPosition(before, before), 0, size, decode)

    for batch in batches:
        skipped = min(max(start.lines - before, 0), batch.num_rows)
        before += skipped
        if skipped == batch.num_rows:
            continue
        columns = columns_of(name, wanted, batch.schema.names)
        batch = batch.select(list(dict.fromkeys(column for column, _ in columns.values())))
        batch.validate(full=False)
        waiting = [batch.slice(skipped)]
        while waiting:
            part = waiting.pop()
            weight = part.nbytes + 16 * part.num_rows
            if weight > 2 * records.BLOCK_BYTES and part.num_rows > 1 and not _shares(part):
                waiting += [part.slice(part.num_rows // 2), part.slice(0, part.num_rows // 2)]
                continue
            if part.num_rows == 1 and weight > records.MAX_RECORD_BYTES and not _shares(part):
                raise records.too_long(name, before + 1, "row")
            _check(part.columns)
            held.append(
                {
                    key: _descended(name, wanted, key, _Cells(part.column(column), inner))
                    for key, (column, inner) in columns.items()
                }
            )
            before, size = before + part.num_rows, size + weight
            if size >= records.BLOCK_BYTES // 2:
                yield block()
                held, first, size = [], before, 0
    if held:
        yield block()


def _shares(part: Any) -> bool:
    """Whether halving is in vain: a slice is charged with all that its rows could point into."""
    return part.num_rows <= _MOST_ROWS and any(
        "dictionary" in str(kind) or "_view" in str(kind) for kind in part.schema.types
    )


def _check(arrays: Iterable[Any]) -> None:
    """Arrow has no checksums, and a corrupt offset would be followed out of bounds."""
    for array in arrays:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # That makes one bad record, when it is decoded.
                raise


def _decode(parts: list[dict[str, _Cells]], numbers: range, wanted: Wanted) -> Records:
    found: dict[str, list[Any]] = {}
    bad: dict[int, str] = {}
    for key in dict.fromkeys([*parts[0], *wanted.names]):
        values = found[key] = []
        for part in parts:
            if key not in part:
                values += [None] * len(next((each.array for each in part.values()), numbers))
                continue
            array, inner = part[key]
            try:
                listed = array.to_pylist()
            except (ValueError, OverflowError):
                listed = []
                for cell in array:
                    try:
                        listed.append(cell.as_py())
                    except (ValueError, OverflowError) as error:
                        cause = "is not UTF-8" if isinstance(error, UnicodeError) else "is invalid"
                        bad[len(values) + len(listed)] = f"{key!r} {cause}"
                        listed.append(None)
            if pa.types.is_nested(array.type) and _JSON in str(array.type):
                for row, cell in enumerate(listed):
                    try:
                        listed[row] = _with_json(cell, array.type)
                    except (ValueError, RecursionError):
                        bad.setdefault(len(values) + row, f"{key!r} holds JSON that is not valid")
            if inner is not None:
                for row, cell in enumerate(listed):
                    cell = dict(cell or ()) if pa.types.is_map(array.type) else cell
                    try:
                        listed[row] = wanted.in_cell(key, inner, text_if_possible(cell))
                    except DataError as error:
                        bad.setdefault(len(values) + row, str(error))
            values += map(text_if_possible, listed) if "binary" in str(array.type) else listed
        del values[len(numbers) :]
    return Records(list(numbers), found, columnar=True).without(bad)


def _with_json(value: Any, kind: Any) -> Any:
    """Hugging Face's `datasets` keeps the parts of a value whose types differ by row as JSON."""
    if value is None or _JSON not in str(kind):
        return value
    if pa.types.is_struct(kind):
        return {field.name: _with_json(value[field.name], field.type) for field in kind}
    if isinstance(value, str):
        return json.loads(value)
    is_list = isinstance(value, list) and not pa.types.is_map(kind)
    return [_with_json(item, kind.value_type) for item in value] if is_list else value
