"""Cuts a stream of bytes into blocks of whole lines."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core import utf8
from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.native import NativeKernel
from tokenmill.readers import records
from tokenmill.readers.key_tree import ODD
from tokenmill.readers.records import BadRecord, InputPosition, Wanted, too_long
from tokenmill.readers.streams import Stream

NEWLINE, RETURN = 10, 13
MARGIN = 256  # Bytes after a block's last line, which kernels may read.
# Each block holds the GIL for a while, so in a large file they grow by so much after so many.
_GROWTH, _GROWTH_AFTER = 3, 15
_SCAN_BYTES = 4 << 20
_find_ends = NativeKernel("tokenmill.readers.kernels", "find_ends")


@dataclass(frozen=True)
class Lines:
    data: Bytes  # The lines, and a `MARGIN`.
    ends: Ints  # One past each line's last byte, its newline included.
    start: InputPosition

    @property
    def size(self) -> int:
        return int(self.ends[-1])

    @property
    def stop(self) -> InputPosition:
        return InputPosition(self.start.offset + self.size, self.start.lines + len(self.ends))

    @property
    def worth_a_kernel(self) -> bool:
        return self.size >= utf8.KERNEL_BYTES or len(self.ends) == records.BLOCK_RECORDS

    @property
    def starts(self) -> Ints:
        return np.concatenate([[0], self.ends[:-1]])

    def numbers(self) -> range:
        return range(self.start.lines + 1, self.stop.lines + 1)

    def each(self) -> Iterator[memoryview]:
        ends = self.ends.tolist()
        return slices(self.data, [0, *ends], ends)

    def bad(
        self, states: Bytes, wanted: Wanted, read: Callable[[memoryview], Mapping[str, Any] | None]
    ) -> list[BadRecord] | None:
        """What `read` has against the lines that a kernel found odd. None if it takes one.

        None too if many are odd: it is then quicker to decode all lines in one go.
        """
        odd = np.flatnonzero(states == ODD)
        if not len(odd):
            return []
        if len(odd) > len(states) // 8 + 1:
            return None
        contents = slices(self.data, self.starts[odd].tolist(), self.ends[odd].tolist())
        numbers = (odd + self.start.lines + 1).tolist()
        found = wanted.gather(zip(numbers, contents, strict=True), read)
        return None if found.lines else found.bad


def slices(data: Bytes, starts: list[int], stops: list[int]) -> Iterator[memoryview]:
    return map(data.data.__getitem__, map(slice, starts, stops))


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


def _first_ends(buffer: Bytes, start: int, stop: int, lone_returns: bool) -> Ints:
    """The line ends in a part of `buffer`, as many as a block may have."""
    if stop - start >= utf8.KERNEL_BYTES:
        ends = np.empty(records.BLOCK_RECORDS, np.int64)
        return ends[: _find_ends(buffer, start, stop, lone_returns, ends)].copy()
    content = buffer[start:stop]
    ends = line_ends(content) if lone_returns else positions_of(NEWLINE, content) + 1
    return ends[: records.BLOCK_RECORDS] + start


def line_blocks(
    stream: Stream, start: InputPosition, *, lone_returns: bool, fix: str = ""
) -> Iterator[Lines]:
    """The lines of `stream`, which stands at `start`. A block grows to hold a long line.

    `fix` is the advice for one that is too long.
    """
    step, limit = records.BLOCK_BYTES, records.MAX_RECORD_BYTES
    buffer: Bytes = np.empty(step + MARGIN, np.uint8)
    used = 0
    spare: list[Bytes] = []

    def taken(first: int, ends: Ints) -> Lines:
        data = buffer[first : ends[-1] + MARGIN]
        # The blocks of thousands of small files are held at once.
        return Lines(data.copy() if used < step // 8 else data, ends - first, start)

    while True:
        if start.offset >= _GROWTH_AFTER * step and step == records.BLOCK_BYTES:
            step, spare = _GROWTH * step, []
        room = buffer[:-MARGIN][used : max(step, used + step // 2 + 1)]
        if not (count := stream.readinto(room.data)):
            break
        ends = _first_ends(buffer, max(used - 1, 0), used + count, lone_returns)
        first, used = 0, used + count
        if (ends[0] if len(ends) else used) > limit:
            raise too_long(stream.name, start.lines + 1, "line", fix)
        while len(ends):
            lines = taken(first, ends)
            first, start = int(ends[-1]), lines.stop
            yield lines
            del lines
            if len(ends) < records.BLOCK_RECORDS:
                break
            ends = _first_ends(buffer, first, used, lone_returns)
        if first and count < len(room):  # Most likely the end, and there is room left.
            buffer, used = buffer[first:], used - first
        elif first or used + MARGIN == len(buffer):
            buffer, used = _starting_with(buffer[first:used], step, spare), used - first
    if used:
        yield taken(0, np.array([used]))


def _starting_with(content: Bytes, step: int, spare: list[Bytes]) -> Bytes:
    """Memory goes back to `spare` when no block needs it: fresh pages double the time to read."""
    if len(content) > step:  # Pages that stay untouched cost nothing, and copies do.
        most = records.MAX_RECORD_BYTES + step
        buffer = np.empty(min(8 * len(content), most) + MARGIN, np.uint8)
    else:
        memory = spare.pop() if spare else np.empty(2 * step + MARGIN, np.uint8)
        buffer = np.frombuffer(memory.data, np.uint8)  # Its slices keep it alive.
        weakref.finalize(buffer, spare.append, memory)
    buffer[: len(content)] = content
    return buffer
