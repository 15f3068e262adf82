"""Cuts a stream of bytes into blocks of whole lines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.readers import records
from tokenmill.readers.records import InputPosition, too_long
from tokenmill.readers.streams import Stream

NEWLINE, RETURN = 10, 13
_SCAN_BYTES = 4 << 20


@dataclass(frozen=True)
class Lines:
    content: Bytes
    ends: Ints  # One past each line's last byte, its newline included.
    start: InputPosition

    @property
    def stop(self) -> InputPosition:
        return InputPosition(
            self.start.offset + len(self.content), self.start.lines + len(self.ends)
        )

    def numbers(self) -> range:
        return range(self.start.lines + 1, self.stop.lines + 1)

    def each(self) -> Iterator[memoryview]:
        ends = self.ends.tolist()
        return map(self.content.data.__getitem__, map(slice, [0, *ends], ends))


def positions_of(byte: int, content: Bytes) -> Ints:
    """Looks at a part at a time, to bound the memory for a huge record."""
    if len(content) <= _SCAN_BYTES:
        return np.flatnonzero(content == byte)
    starts = range(0, len(content), _SCAN_BYTES)
    return np.concatenate(
        [at + positions_of(byte, content[at : at + _SCAN_BYTES]) for at in starts]
    )


def line_ends(content: Bytes) -> Ints:
    """One past each LF, CRLF or lone CR. A CR at the very end may be half of a CRLF: not it."""
    ends = positions_of(NEWLINE, content) + 1
    returns = positions_of(RETURN, content[:-1]) + 1
    lone = returns[content[returns] != NEWLINE]
    return np.sort(np.concatenate([ends, lone])) if len(lone) else ends


def line_blocks(stream: Stream, start: InputPosition, *, lone_returns: bool) -> Iterator[Lines]:
    """The lines of `stream`, which stands at `start`. A block grows to hold a long line."""
    step, limit = records.BLOCK_BYTES, records.MAX_RECORD_BYTES
    buffer: Bytes = np.empty(step, np.uint8)
    used = 0
    while count := stream.readinto(buffer[used : used + step].data):
        if lone_returns:
            back = max(used - 1, 0)
            ends = line_ends(buffer[back : used + count]) + back
        else:
            ends = np.flatnonzero(buffer[used : used + count] == NEWLINE) + (used + 1)
        used += count
        if (ends[0] if len(ends) else used) > limit:
            raise too_long(stream.name, start.lines + 1, "line")
        if len(ends):
            content = buffer[: ends[-1]]
            # An archive's reader holds the blocks of thousands of small files at once.
            lines = Lines(content.copy() if used < step // 8 else content, ends, start)
            start, rest = lines.stop, buffer[ends[-1] : used]
            buffer, used = _starting_with(rest, len(rest) + step), len(rest)
            yield lines
            del lines, rest, content
        elif used == len(buffer):  # Pages that stay untouched cost nothing, and copies do.
            buffer = _starting_with(buffer, min(8 * used, limit + step))
    if used:
        yield Lines(
            buffer[:used].copy() if used < step // 8 else buffer[:used], np.array([used]), start
        )


def _starting_with(content: Bytes, size: int) -> Bytes:
    buffer = np.empty(size, np.uint8)
    buffer[: len(content)] = content
    return buffer
