"""Parquet and Arrow. A record's line is its row, from 1."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core import remote, utf8
from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.core.native import NativeKernel
from tokenmill.readers import records
from tokenmill.readers.nested_keys import splits
from tokenmill.readers.records import (
    Damage,
    InputBlock,
    InputPosition,
    Records,
    TextRecords,
    Wanted,
    missing_key,
    text_if_possible,
)
from tokenmill.readers.streams import Stream

_MOST_ROWS = 1024  # In a batch of Parquet.
_FEW_ROWS = 128  # So many are read without a look at the values that they could repeat.
_count_invalid = NativeKernel("tokenmill.readers.kernels", "count_invalid")
# Without a buffer, a row group's whole column would be read at once.
_PAGE_BY_PAGE = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
_OFFSET_TYPES = {
    **dict.fromkeys((pa.string().id, pa.binary().id), np.int32),
    **dict.fromkeys((pa.large_string().id, pa.large_binary().id), np.int64),
}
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
        table = pq.ParquetFile(file, **_PAGE_BY_PAGE)
        names = column_names(stream.name, wanted, table.schema_arrow.names)
        size, total, before = file.seek(0, io.SEEK_END), table.metadata.num_rows, 0
        groups: list[int] = []
        first_row = 0
        for number in range(table.num_row_groups):
            if first_row == wanted.last_row:
                break
            count = table.metadata.row_group(number).num_rows
            if groups or before + count > start.lines:
                groups.append(number)
            else:
                before += count
            first_row += count
        remote.will_read(file, _column_ranges(table.metadata, size, groups, names))

        stop, batches = start, _parquet_batches(file, table, groups, names)
        for block in batch_blocks(stream.name, batches, wanted, start, before):
            stop = block.stop
            yield dataclasses.replace(block, bytes_read=size * stop.lines // max(total, 1))
        if stop.lines != (wanted.last_row or total):
            raise Damage(f"the Parquet footer promises {total:,} rows")


def _parquet_batches(file: Any, table: Any, groups: list[int], names: list[str]) -> Iterator[Any]:
    """Each of about a block when decoded, which the footer cannot tell: a value may be repeated.

    So the batch before says how many rows to take, and a dictionary how long they could be.
    """
    rows = 1
    for number in groups:
        group = table.metadata.row_group(number)
        # Of all columns: `group.column` aborts the process if the footer is damaged.
        row_bytes = max(group.total_byte_size // max(group.num_rows, 1), 1)
        most = min(records.BLOCK_BYTES // row_bytes + 1, _MOST_ROWS)
        if most > _FEW_ROWS and group.num_rows > 4 * _MOST_ROWS:
            longest = _longest_in_dictionaries(file, table, number, names)
            most = min(most, 32 * records.BLOCK_BYTES // longest + 1)
        else:  # The look would decode much of a small group twice.
            most = min(most, _FEW_ROWS)
        for batch in table.iter_batches(min(rows, most), [number], names, use_threads=False):
            fitting = records.BLOCK_BYTES * batch.num_rows // (batch.get_total_buffer_size() + 1)
            rows = min(fitting + 1, 16 * rows, _MOST_ROWS)
            table.reader.set_batch_size(min(rows, most))
            yield batch


def _longest_in_dictionaries(file: Any, table: Any, group: int, names: list[str]) -> int:
    """In bytes, summed over the columns. A first row that is left encoded brings them all."""
    import pyarrow.parquet as pq

    paths = [each.path for each in _leaves(table, names) if each.physical_type == "BYTE_ARRAY"]
    encoded = pq.ParquetFile(file, metadata=table.metadata, read_dictionary=paths, **_PAGE_BY_PAGE)
    waiting = next(encoded.iter_batches(1, [group], names, use_threads=False), None)
    waiting, longest = waiting.columns if waiting else [], 1
    while waiting:
        if pa.types.is_dictionary((array := waiting.pop()).type):
            longest += int(_text_sizes(array.dictionary).max(initial=0))
        waiting += _children(array)
    return longest


def _leaves(table: Any, names: list[str]) -> list[Any]:
    inner = tuple(f"{name}." for name in names)
    return [column for column in table.schema if f"{column.path}.".startswith(inner)]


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
    paths = [column.path for column in _leaves(table, names)]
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
            yield dataclasses.replace(block, bytes_read=read)


def batch_blocks(
    name: str, batches: Iterable[Any], wanted: Wanted, start: InputPosition, before: int = 0
) -> Iterator[InputBlock]:
    """Joins and cuts Arrow batches into blocks. `before` rows precede the first batch."""
    held: list[dict[str, _Cells]] = []
    first, size = start.lines, 0

    def block() -> InputBlock:
        given = held, range(first + 1, before + 1), wanted
        decode, texts = functools.partial(_decode, *given), functools.partial(_decode_texts, *given)
        stop = InputPosition(before, before)
        return InputBlock(stop, 0, size, decode, columnar=True, decode_texts=texts)

    for batch in batches:
        skipped = min(max(start.lines - before, 0), batch.num_rows)
        before += skipped
        if skipped == batch.num_rows:
            continue
        columns = columns_of(name, wanted, batch.schema.names)
        batch = batch.select(list(dict.fromkeys(column for column, _ in columns.values())))
        batch.validate(full=False)
        waiting = [batch.slice(skipped)]
        _check(waiting[0].columns)
        while waiting:
            part = waiting.pop()
            weight = sum(map(_decoded_bytes, part.columns)) + 16 * part.num_rows
            heavy = weight > 2 * records.BLOCK_BYTES or part.num_rows > records.BLOCK_RECORDS // 2
            if heavy and part.num_rows > 1:
                waiting += [part.slice(part.num_rows // 2), part.slice(0, part.num_rows // 2)]
                continue
            if part.num_rows == 1 and weight > records.MAX_RECORD_BYTES:
                raise records.too_long(name, before + 1, "row")
            held.append(
                {
                    key: _descended(name, wanted, key, _Cells(part.column(column), inner))
                    for key, (column, inner) in columns.items()
                }
            )
            before, size = before + part.num_rows, size + weight
            if records.fills_block(2 * size, 2 * (before - first)):
                yield block()
                held, first, size = [], before, 0
    if held:
        yield block()


def _children(array: Any) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return [array.storage]
    if pa.types.is_struct(kind):
        return array.flatten()
    if pa.types.is_map(kind):
        first, last = (array.offsets[at].as_py() for at in (0, -1))
        return [array.values[first:last]]
    return [array.flatten()] if hasattr(kind, "value_field") else []


def _offsets(array: Any) -> Ints | None:
    """Of texts or bytes that lie end to end. None for any other array."""
    width = _OFFSET_TYPES.get(array.type.id)
    if width is None or not len(array):
        return None
    stop = array.offset + len(array) + 1
    return np.frombuffer(array.buffers()[1], width, stop)[array.offset :].astype(np.int64)


def _text_sizes(array: Any) -> Ints:
    """In bytes, for each value. Zeros if they are neither texts nor bytes."""
    if (offsets := _offsets(array)) is not None:
        return np.diff(offsets)
    if len(array) and str(array.type) in ("string_view", "binary_view"):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * (array.offset + len(array)))
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        return views[4 * array.offset :: 4].astype(np.int64) * valid
    return np.zeros(len(array), np.int64)


def _decoded_bytes(array: Any) -> int:
    """Unlike `nbytes`, it counts a shared value each time that it is used, and no other."""
    if pa.types.is_dictionary(array.type):
        used, values = array.indices.drop_null().to_numpy(), array.dictionary
        return int(_text_sizes(values)[used].sum()) + 8 * len(array)
    if children := _children(array):
        return sum(map(_decoded_bytes, children)) + 4 * len(array)
    return int(_text_sizes(array).sum()) if "_view" in str(array.type) else array.nbytes


def _check(arrays: Iterable[Any]) -> None:
    """Arrow has no checksums, and a corrupt offset would be followed out of bounds."""
    for array in arrays:
        try:
            (array.view(pa.binary()) if pa.types.is_string(array.type) else array).validate(
                full=True
            )
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # That makes one bad record, when it is decoded.
                raise


def _decode_texts(
    parts: list[dict[str, _Cells]], numbers: range, wanted: Wanted, keys: tuple[str, ...]
) -> TextRecords | None:
    texts = {key: _as_bytes([part[key] for part in parts]) for key in keys}
    found = {key: each for key, each in texts.items() if each is not None}
    if len(found) < len(keys):
        return None
    lines = np.arange(numbers.start, numbers.stop)
    if not (others := tuple(key for key in wanted.names if key not in keys)):
        return TextRecords(lines, found, {}, [])
    rest = _decode([{key: part[key] for key in others} for part in parts], numbers, Wanted(others))
    return None if rest.bad else TextRecords(lines, found, rest.columns, [])


def _as_bytes(column: list[_Cells]) -> utf8.Utf8Texts | None:
    """None if they are few, or if one is not a valid text."""
    contents, sizes = [], []
    for array, inner in column:
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode() if _offsets(array.dictionary) is not None else array
        elif "_view" in str(array.type) and not pa.types.is_nested(array.type):
            array = array.cast(pa.large_binary())
        if inner is not None or array.null_count or (offsets := _offsets(array)) is None:
            return None
        contents.append(
            np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        )
        sizes.append(np.diff(offsets))
    offsets = offsets_of(np.concatenate(sizes))
    if offsets[-1] + 16 * len(offsets) < utf8.KERNEL_BYTES:
        return None
    data = np.concatenate([*contents, np.zeros(utf8.PADDING, np.uint8)])
    texts = utf8.Utf8Texts(data, offsets[:-1], offsets[1:])
    return None if _count_invalid(data, texts.starts, texts.stops) else texts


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
