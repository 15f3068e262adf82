"""Cuts a stream of bytes into blocks of whole lines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.errors import DataError
from tokenmill.readers import records
from tokenmill.readers.records import Position

MAX_LINE_BYTES = 256 << 20
_NEWLINE = 10


@dataclass(frozen=True)
class Lines:
    content: Bytes
    ends: Ints  # One past each line's last byte, its newline included.
    start: Position

    @property
    def stop(self) -> Position:
        return Position(self.start.offset + len(self.content), self.start.lines + len(self.ends))

    def numbers(self) -> range:
        return range(self.start.lines + 1, self.stop.lines + 1)

    def each(self) -> Iterator[memoryview]:
        ends = self.ends.tolist()
        return map(self.content.data.__getitem__, map(slice, [0, *ends], ends))


def line_blocks(stream: BufferedIOBase, name: str, start: Position) -> Iterator[Lines]:
    """The lines of `stream`, which stands at `start`. A block grows to hold a long line."""
    step = records.BLOCK_BYTES
    buffer, used = np.empty(step, np.uint8), 0
    while count := stream.readinto(buffer[used : used + step].data):
        ends = np.flatnonzero(buffer[used : used + count] == _NEWLINE) + (used + 1)
        used += count
        if (ends[0] if len(ends) else used) > MAX_LINE_BYTES:
            raise DataError(
                f"{name}, line {start.lines + 1}: the line is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Check the file's format, or split the document."
            )
        if len(ends):
            lines = Lines(buffer[: ends[-1]], ends, start)
            start, rest = lines.stop, buffer[ends[-1] : used]
            buffer, used = _starting_with(rest, len(rest) + step), len(rest)
            yield lines
            del lines, rest
        elif used == len(buffer):  # Pages that stay untouched cost nothing, and copies do.
            buffer = _starting_with(buffer, min(8 * used, MAX_LINE_BYTES + step))
    if used:
        yield Lines(buffer[:used], np.array([used]), start)


def _starting_with(content: Bytes, size: int) -> Bytes:
    buffer = np.empty(size, np.uint8)
    buffer[: len(content)] = content
    return buffer
