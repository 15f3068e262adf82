"""JSON Lines: an object on each line. Blank lines are passed over."""

from __future__ import annotations

import codecs
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import msgspec

from tokenmill.core.errors import DataError
from tokenmill.readers.lines import Lines, line_blocks
from tokenmill.readers.records import InputBlock, InputPosition, Records, Wanted, utf8
from tokenmill.readers.streams import HEAD_BYTES, Stream

_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class BrokenJson(DataError):
    """Not JSON at all, as opposed to JSON that is no good record."""


def read_jsonl(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    lone_returns = b"\n" not in stream.peek(HEAD_BYTES).rstrip()
    stream.skip(start.offset)
    for lines in line_blocks(stream, start, lone_returns=lone_returns):
        decode = functools.partial(_decode, lines, wanted)
        yield InputBlock(lines.stop, stream.bytes_read, len(lines.content), decode, "jsonl")


def _decode(lines: Lines, wanted: Wanted) -> Records:
    read = functools.partial(json_row, wanted=wanted)
    return json_records(lines.numbers(), lines.each, wanted, read)


@functools.cache
def _decoder(wanted: Wanted) -> msgspec.json.Decoder[Any] | None:
    """Decodes the wanted keys alone, as the fields `_0`, `_1`...; None if msgspec cannot."""
    if wanted.keys is None:
        return None
    names = {f"_{number}": key for number, key in enumerate(wanted.names)}
    fields: list[Any] = [
        (f, Any, None) if key in wanted.optional else f for f, key in names.items()
    ]
    try:
        return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False))
    except ValueError:  # A key with a quote, a backslash or a control character.
        return None


def json_records(
    numbers: Iterable[int],
    each: Callable[[], Iterable[memoryview]],
    wanted: Wanted,
    read: Callable[[memoryview], Mapping[str, Any] | None],
) -> Records:
    """Decodes `each()` in one go, or with `read` one by one if any is out of the ordinary."""
    if decoder := _decoder(wanted):
        try:
            rows = list(map(decoder.decode, each()))
        except _REFUSALS:
            pass
        else:
            getters = {key: attrgetter(f"_{n}") for n, key in enumerate(wanted.names)}
            return Records(list(numbers), {k: list(map(get, rows)) for k, get in getters.items()})
    return wanted.gather(zip(numbers, each(), strict=True), read)


def json_row(value: memoryview, wanted: Wanted, *, texts: bool = False) -> Mapping[str, Any] | None:
    """None for white space. With `texts`, a string is a record too."""
    if decoder := _decoder(wanted):
        try:
            row = msgspec.structs.astuple(decoder.decode(value))
            return dict(zip(wanted.names, row, strict=True))
        except _REFUSALS:
            pass
    # Megatron reads with `json`, which also takes NaN, and lone surrogates in keys nobody wants.
    content = value.tobytes().removeprefix(codecs.BOM_UTF8).rstrip()
    if content in (b"", b"\x1a"):  # DOS ends a file with Ctrl-Z.
        return None
    text = utf8(content)
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at")
        where = f" of the record's line {error.lineno}" if error.lineno > 1 else ""
        raise BrokenJson(
            f"this is not valid JSON ({what} at column {error.colno}{where})"
        ) from None
    except RecursionError:
        raise DataError("the JSON is nested too deeply") from None
    except ValueError:
        raise DataError("the JSON holds a number of thousands of digits") from None
    if not isinstance(record, dict) and not (texts and isinstance(record, str)):
        raise DataError('this is JSON, but not an object such as {"text": "..."}')
    return wanted.pick(record)
