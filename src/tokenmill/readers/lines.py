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
    rest = np.empty(0, np.uint8)
    while True:
        if len(rest) > MAX_LINE_BYTES:
            raise DataError(
                f"{name}, line {start.lines + 1}: the line is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Check the file's format, or split the document."
            )
        room = min(max(records.BLOCK_BYTES, len(rest)), MAX_LINE_BYTES + 1 - len(rest))
        content = np.empty(len(rest) + room, np.uint8)
        content[: len(rest)] = rest
        count = stream.readinto(content[len(rest) :].data)
        if count == 0:
            if len(rest):
                yield Lines(rest, np.array([len(rest)]), start)
            return
        content = content[: len(rest) + count]
        ends = np.flatnonzero(content[len(rest) :] == _NEWLINE) + (len(rest) + 1)
        if len(ends):
            lines = Lines(content[: ends[-1]], ends, start)
            yield lines
            start, content = lines.stop, content[ends[-1] :]
        rest = content
