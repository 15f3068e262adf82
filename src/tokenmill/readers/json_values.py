"""JSON that is not a record a line: an array, an array under a key, or objects in a row.

Broken syntax stops the reading: after it, nobody can tell where the next record starts.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.text import excerpt
from tokenmill.readers import records
from tokenmill.readers.json_outline import COMMA, Member, Outline, members, outline
from tokenmill.readers.jsonl import BrokenJson, json_records, json_row, read_jsonl
from tokenmill.readers.lines import line_ends
from tokenmill.readers.nested_keys import outer_keys, splits
from tokenmill.readers.records import Damage, InputBlock, InputPosition, Records, Wanted, too_long
from tokenmill.readers.streams import HEAD_BYTES, Stream

_SPACE = re.compile(rb"\s*")
_TWO_LINES = re.compile(rb"\s*\{[^\r\n]*[^\s\[,][ \t]*[\r\n]\s*?(?<=[\r\n])\{")
_ARRAY_VALUE = re.compile(rb'"\s*:\s*\[')
_LOOK_BYTES = 4 << 20  # An array that outlasts this, with no wanted key before it, holds records.


class _Layout(NamedTuple):
    kind: str  # lines, objects or array.
    key: str | None = None  # That the array is under.


def read_json(
    stream: Stream,
    wanted: Wanted,
    start: InputPosition,
    records_key: str | None,
    *,
    named_lines: bool,
) -> Iterator[InputBlock]:
    """`named_lines` says that the file's name promises JSON Lines."""
    layout = _layout(stream, wanted, records_key, named_lines)
    if layout.kind == "lines":
        return read_jsonl(stream, wanted, start)
    return _Values(stream, wanted, layout, guessed=records_key is None).blocks(start)


def _after_space(content: bytes, at: int = 0) -> int:
    match = _SPACE.match(content, at)
    return match.end() if match else at


def _layout(stream: Stream, wanted: Wanted, key: str | None, named_lines: bool) -> _Layout:
    size = HEAD_BYTES
    head = stream.peek(size)
    if head.lstrip().startswith(b"["):
        stray = named_lines and re.match(rb"\s*\[[^\n]*\]\s*\n\S", head)
        return _Layout("lines" if stray else "array")
    if _TWO_LINES.match(head) or not head.lstrip().startswith(b"{"):
        return _Layout("lines")
    while True:
        ended, body = len(head) < size, head.strip()
        one_line = b"\n" not in body and b"\r" not in body
        if ended and one_line and not _ARRAY_VALUE.search(head) and b"}{" not in head:
            return _Layout("lines")
        found = outline(head)
        closed = found.places[found.depths == 0]
        end = int(closed[0]) + 1 if len(closed) else len(head)
        first = [each for each in members(head, found) if each.value_at < end]
        spread = re.search(rb"[\r\n]", head[:end].strip())
        lines = not spread or (named_lines and not re.match(rb"\s*\{[ \t]*[\r\n]", head))
        plain = _Layout("lines" if lines else "objects")
        if head[end:].strip():
            return plain if spread or re.match(rb"[ \t]*[\r\n]", head[end:]) else _Layout("objects")
        names = [each.key for each in first]
        if key and set(outer_keys(key)) & set(names):
            return _Layout("array", key)
        if key is None and named_lines:  # One record of JSON Lines is read as two would be.
            return plain
        if key is None and set(names) & set(wanted.top_level):
            if not (inner := _repeating(head, first, wanted)):
                return plain
            if ended or size >= _LOOK_BYTES:
                raise ConfigError(
                    f"{stream.name}: both the outer object and those under {excerpt(inner)} have "
                    f"the key {wanted.names[0]!r}. Name that array with --records-key, or give "
                    "--records-key '' if the outer object is the record."
                )
        arrays = [each.key for each in first if each.holds_objects]
        if ended or size > records.MAX_RECORD_BYTES or (arrays and size >= _LOOK_BYTES):
            if key and arrays and not set(names) & set(wanted.top_level):
                return _Layout("array", key)
            if key is not None or not arrays or (named_lines and not ended and not spread):
                return plain
            if len(arrays) > 1:
                raise _which_array(stream.name, arrays)
            return _Layout("array", arrays[0])
        if size >= _LOOK_BYTES and named_lines and not spread:
            return plain
        size = min(8 * size, records.MAX_RECORD_BYTES + 1)
        head = stream.peek(size)


def _repeating(head: bytes, first: list[Member], wanted: Wanted) -> str | None:
    """The key of an unwanted array whose first object has the wanted keys as well."""
    for key, at, holds_objects in first:
        if holds_objects and key not in wanted.names:
            inner = head[at + 1 : at + HEAD_BYTES]
            names = {each.key for each in members(inner, outline(inner))}
            if all(names.intersection(outer_keys(name)) for name in wanted.keys or ()):
                return key
    return None


def _which_array(name: str, keys: list[str]) -> ConfigError:
    listed = ", ".join(excerpt(key, 30) for key in keys[:12])
    return ConfigError(f"{name} has arrays of records under {listed}. Name one with --records-key.")


class _Values:
    def __init__(self, stream: Stream, wanted: Wanted, layout: _Layout, *, guessed: bool) -> None:
        self._stream, self._wanted, self._layout, self._guessed = stream, wanted, layout, guessed
        self._array = layout.kind == "array"
        head = stream.peek(HEAD_BYTES).strip()
        # Where all is on line 1, a record's number tells more.
        self._count_records = b"\n" not in head and b"\r" not in head
        self._at = InputPosition()
        self._found = outline(b"")
        self._objects = 0  # Around the array.

    def blocks(self, start: InputPosition) -> Iterator[InputBlock]:
        stream = self._stream
        if self._array:
            self._enter()
        if start.offset:
            stream.skip(start.offset - self._at.offset)
            self._at = start
        closed = False
        while not closed:
            content, end = stream.piece(self._whole_values, b"," if self._array else b"}]")
            if not end:
                self._refuse_rest(content)
                return
            ends = self._ends
            closed = self._array and content[end - 1] != COMMA
            if closed and content[end - 1] != ord("]"):
                raise Damage("the JSON's brackets do not match")
            starts = [_after_space(content, at) for at in [0, *ends[:-1]]]
            stops = [at - self._array for at in ends]
            if closed and starts[-1] == stops[-1]:
                del starts[-1], stops[-1]
            if self._count_records:
                numbers = list(range(self._at.lines + 1, self._at.lines + 1 + len(starts)))
            else:
                breaks = line_ends(np.frombuffer(content, np.uint8, end))
                numbers = (np.searchsorted(breaks, starts, "right") + self._at.lines + 1).tolist()
            self._advance(content, end - closed, len(starts))  # A rerun finds the `]` again.
            decode = functools.partial(self._decode, content, starts, stops, numbers)
            yield InputBlock(self._at, stream.bytes_read, end, decode)
        stream.skip(1)
        self._leave()

    def _advance(self, content: bytes, size: int, count: int = 0) -> None:
        if not self._count_records:
            breaks = line_ends(np.frombuffer(content, np.uint8)[: size + 1])
            count = int((breaks <= size).sum())
        self._stream.skip(size)
        self._at = InputPosition(self._at.offset + size, self._at.lines + count)

    def _outline(self, content: bytes, depth: int) -> Outline:
        self._found = found = outline(content, depth)
        if found.depths.max(initial=0) > records.MAX_DEPTH:
            raise DataError(
                f"{self._stream.name}, after line {self._at.lines}: the JSON is nested deeper "
                f"than the limit of {records.MAX_DEPTH} levels. Check the file."
            )
        return found

    def _whole_values(self, content: bytes) -> int:
        places, marks, depths = self._outline(content, 0)
        if self._array:
            ends = places[(depths == 0) & (marks == COMMA)]
            if len(closing := places[depths < 0]):
                ends = np.append(ends[ends < closing[0]], closing[0])
        else:
            ends = places[depths <= 0]
        self._ends: list[int] = (ends + 1).tolist()
        return self._ends[-1] if self._ends else 0

    def _refuse_rest(self, content: bytes) -> None:
        if len(content) > records.MAX_RECORD_BYTES:
            space = np.frombuffer(content, np.uint8)[: _after_space(content) + 1]
            before = 0 if self._count_records else len(line_ends(space))
            raise too_long(self._stream.name, self._at.lines + before + 1, "record")
        if self._array or content.strip():
            raise Damage("the JSON is cut short, or a quote or a bracket is not closed")

    def _around(self, depth: int) -> Iterator[tuple[bytes, list[Member]]]:
        """Passes through the outer object, a piece and its members at a time."""

        def whole(content: bytes) -> int:
            places, marks, depths = self._outline(content, depth)
            cuts = places[(marks == COMMA) | (depths == 0)]
            return int(cuts[-1]) + 1 if len(cuts) else 0

        while True:
            content, end = self._stream.piece(whole)
            if not end:
                self._refuse_rest(content)
            places, _, depths = found = self._found
            if len(closing := places[depths == 0]):
                end = int(closing[0]) + 1
            listed = members(content, found, at_key=depth == 1)
            yield content, [each for each in listed if each.value_at < end]
            self._advance(content, end)
            if not (depth := int(depths[np.searchsorted(places, end - 1)])):
                return

    def _enter(self) -> None:
        """Goes to just behind the array's `[`."""
        if (key := self._layout.key) is None:
            head = self._stream.peek(HEAD_BYTES)
            return self._advance(head, head.index(b"[") + 1)
        self._enter_key(key, key)

    def _enter_key(self, key: str, rest: str) -> None:
        """`rest` is the part of `key` that lies inside the object at which the stream stands."""
        seen: list[str] = []
        self._objects += 1
        for content, listed in self._around(0):
            places = {(each.key, content[each.value_at]): each.value_at for each in listed[::-1]}
            if at := places.get((rest, ord("["))):
                return self._advance(content, at + 1)
            for outer, inner in splits(rest):
                if at := places.get((outer, ord("{"))):
                    self._advance(content, at)
                    return self._enter_key(key, inner)
            seen += [key.removesuffix(rest) + x.key for x in listed if x.holds_objects][:40]
        raise ConfigError(
            f"{self._stream.name} has no array under --records-key {key}. {did_you_mean(key, seen)}"
        )

    def _leave(self) -> None:
        key = self._layout.key
        for _ in range(self._objects):
            for _, listed in self._around(1):
                for other, _, holds_objects in listed:
                    if other == key or (self._guessed and holds_objects):
                        raise _which_array(self._stream.name, [str(key), other])
        while rest := self._stream.read(HEAD_BYTES):
            if rest.strip(b" \t\r\n\x1a"):
                raise DataError(
                    f"{self._stream.name}: more follows the JSON that ends after line "
                    f"{self._at.lines}. Keep one array in a file, or write JSON Lines."
                )

    def _decode(
        self, content: bytes, starts: list[int], stops: list[int], numbers: list[int]
    ) -> Records:
        values = list(map(memoryview(content).__getitem__, map(slice, starts, stops)))
        turns = iter(numbers)

        def read(value: memoryview) -> Mapping[str, Any] | None:
            number = next(turns)
            try:
                if (row := json_row(value, self._wanted, texts=True)) is None:
                    raise BrokenJson("this is not valid JSON (a comma too many)")
            except BrokenJson as error:
                broken.append(f"{self._stream.name}, line {number}: {error}. Fix the file.")
                return None
            return row

        broken: list[str] = []
        result = json_records(numbers, lambda: values, self._wanted, read)
        if broken:
            raise DataError(broken[0])
        return result
