"""Cuts an input into spans that workers read on their own."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import IO, Literal, NamedTuple, cast

from tokenmill.core import remote
from tokenmill.core.errors import TokenmillError
from tokenmill.core.files import storage_errors
from tokenmill.readers import jsonl, plain
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.records import Input, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import HEAD_BYTES, Stream, as_utf8, open_bytes
from tokenmill.readers.tally import Tally

SPAN_BYTES = 16 << 20
LEAST_SPAN_BYTES = 2 * HEAD_BYTES  # Every span's reader must see the same head of the file.


class Span(NamedTuple):
    """The lines that start in a range of bytes, a range of Parquet rows, or a whole input."""

    kind: Literal["jsonl", "text", "rows", "whole"]
    start: int
    stop: int
    bytes_read: int  # Of the input, once this span is done.

    @property
    def is_lines(self) -> bool:
        """Whether its reader must be told how many lines lie before it."""
        return self.kind in ("jsonl", "text")


def whole(source: Input) -> list[Span]:
    return [Span("whole", 0, 0, source.size or 0)]


def spans_of(source: Input, wanted: Wanted, encoding: str | None, step: int) -> list[Span]:
    """Spans of about `step` bytes. What is wrong with an input is left for its reader to say."""
    size = source.size or 0
    with suppress(TokenmillError), storage_errors(source.name), open_bytes(source.path) as file:
        stream = Stream(source.name, file)
        if stream.unpacked() is not stream or as_utf8(stream, encoding) is not stream:
            return whole(source)
        first = next(source.blocks(wanted.keys, InputPosition(), wanted.optional), None)
        if first and (kind := first.line_format):
            edges = [*range(0, size, step), size]
            return [Span(kind, start, stop, stop) for start, stop in pairwise(edges)]
        if first and not first.members and stream.peek(4) == b"PAR1":
            return _row_spans(file, size, step) or whole(source)
    return whole(source)


def _row_spans(file: IO[bytes], size: int, step: int) -> list[Span]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        footer = pq.read_metadata(file)
    except pa.ArrowException:  # A text that starts like Parquet.
        return []
    edges, rows, held = [0], 0, 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        if held >= step and edges[-1] < rows < footer.num_rows:
            edges.append(rows)
            held = 0
        rows, held = rows + group.num_rows, held + group.total_byte_size
    return [Span("rows", a, b, size * b // rows) for a, b in pairwise([*edges, rows])]


def blocks_of(source: Input, span: Span, wanted: Wanted, lines: int) -> Iterator[InputBlock]:
    """`lines` precede the span, if it is one of lines. Other readers count for themselves."""
    if span.is_lines:
        assert isinstance(source, FileInput)
        yield from source.read_checked(partial(_line_blocks, source, span, wanted, lines))
        return
    start = InputPosition(span.start, span.start)
    if isinstance(source, FileInput) and span.bytes_read != source.size:
        yield from source.blocks(wanted.keys, start, wanted.optional, last_row=span.stop)
    else:
        yield from source.blocks(wanted.keys, start, wanted.optional)


def _line_blocks(
    source: Input, span: Span, wanted: Wanted, lines: int, file: IO[bytes]
) -> Iterator[InputBlock]:
    start = _line_start(file, span.start, span.stop)
    if start >= span.stop:
        return
    stop = _line_start(file, span.stop, source.size or 0)
    remote.will_read(file, [(start, stop)])
    window = _Prefix(file, stop)
    stream = as_utf8(Stream(source.name, cast(IO[bytes], window)), None)
    position = InputPosition(max(start - stream.bytes_read, 0), lines)  # Less a byte order mark.
    tally = Tally()
    if start == 0:  # Only the input's own first block says how it is read.
        tally.add(next(source.blocks(wanted.keys, InputPosition(), wanted.optional)).tally)
    if span.kind == "jsonl":
        blocks = jsonl.read_jsonl(stream, wanted, position)
    else:
        blocks = plain.read_plain(stream, wanted, position, "line")
    for block in blocks:
        yield replace(block, tally=tally)
        tally = Tally()


def _line_start(file: IO[bytes], at: int, limit: int) -> int:
    """The first place from `at` on that follows a newline; `limit` if there is none before it."""
    if at == 0:
        return 0
    at = file.seek(at - 1)
    while at < limit and (chunk := file.read(HEAD_BYTES)):
        if (found := chunk.find(b"\n")) >= 0:
            return at + found + 1
        at += len(chunk)
    return limit


class _Prefix:
    """A file that ends early."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        file.seek(0)

    def _room(self) -> int:
        return max(self._size - self._file.tell(), 0)

    def read(self, size: int) -> bytes:
        return self._file.read(min(size, self._room()))

    def readinto(self, buffer: memoryview) -> int:
        return cast(io.BufferedIOBase, self._file).readinto(buffer[: self._room()])

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)
