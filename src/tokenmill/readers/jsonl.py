"""JSON Lines: an object on each line. Blank lines are passed over."""

from __future__ import annotations

import codecs
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.errors import DataError
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.readers.key_tree import USUAL, key_tree
from tokenmill.readers.lines import Lines, line_blocks, slices
from tokenmill.readers.nested_keys import ABSENT, look_up, splits
from tokenmill.readers.records import InputBlock, InputPosition, Records, TextRecords, Wanted, utf8
from tokenmill.readers.streams import HEAD_BYTES, Stream

_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_json_lines = NativeKernel("tokenmill.readers.kernels", "json_lines")


class BrokenJson(DataError):
    """Not JSON at all, as opposed to JSON that is no good record."""


def read_jsonl(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    lone_returns = b"\n" not in stream.peek(HEAD_BYTES).rstrip()
    stream.skip(start.offset)
    for lines in line_blocks(stream, start, lone_returns=lone_returns):
        decode = functools.partial(_decode, lines, wanted)
        texts = functools.partial(_decode_texts, lines, wanted)
        yield InputBlock(
            lines.stop, stream.bytes_read, lines.size, decode, "jsonl", decode_texts=texts
        )


def _decode_texts(lines: Lines, wanted: Wanted, keys: tuple[str, ...]) -> TextRecords | None:
    if not lines.worth_a_kernel or not (found := key_tree(wanted.names, keys)):
        return None
    tree, nodes = found
    out, states = np.empty_like(lines.data), np.empty(len(lines.ends), np.uint8)
    spans = np.empty((len(states), len(tree.kinds), 2), np.int64)
    _json_lines(lines.data, lines.ends, tree, out, spans, states)
    if (bad := lines.bad(states, wanted, functools.partial(json_row, wanted=wanted))) is None:
        return None
    rows = np.flatnonzero(states == USUAL)
    result = TextRecords(rows + (lines.start.lines + 1), {}, {}, bad)
    for key, node in nodes.items():
        starts, stops = spans[rows, node, 0], spans[rows, node, 1]
        if key in keys:
            result.texts[key] = Utf8Texts(out, starts, stops)
            continue
        values = slices(lines.data, starts.tolist(), stops.tolist())
        try:
            result.columns[key] = list(map(msgspec.json.decode, values))
        except msgspec.DecodeError:  # A number out of range.
            return None
    return result


def _decode(lines: Lines, wanted: Wanted) -> Records:
    read = functools.partial(json_row, wanted=wanted)
    return json_records(lines.numbers(), lines.each, wanted, read)


@functools.cache
def _decoder(wanted: Wanted) -> msgspec.json.Decoder[Any] | None:
    """Decodes `wanted.top_level` alone, as the fields `_0`, `_1`...; None if msgspec cannot."""
    if wanted.keys is None:
        return None
    names = {f"_{number}": key for number, key in enumerate(wanted.top_level)}
    fields: list[Any] = []
    for field, key in names.items():
        if "." in key or key not in wanted.names:
            fields.append((field, Any, ABSENT))
        else:
            fields.append((field, Any, None) if key in wanted.optional else field)
    try:
        row = msgspec.defstruct("Row", fields, rename=names, gc=False, kw_only=True)
        return msgspec.json.Decoder(row)
    except ValueError:  # A key with a quote, a backslash or a control character.
        return None


def _columns(rows: list[Any], wanted: Wanted) -> dict[str, list[Any]] | None:
    """The wanted values of rows from `_decoder`. None if a row lacks a required nested key."""
    getters = {key: attrgetter(f"_{number}") for number, key in enumerate(wanted.top_level)}
    columns = {}
    for key in wanted.names:
        values = list(map(getters[key], rows))
        for outer, inner in splits(key):
            pairs = zip(values, map(getters[outer], rows), strict=True)
            values = [look_up(held, inner) if own is ABSENT else own for own, held in pairs]
        if "." in key and ABSENT in values:
            if key not in wanted.optional:
                return None
            values = [None if value is ABSENT else value for value in values]
        columns[key] = values
    return columns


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
            if (columns := _columns(rows, wanted)) is not None:
                return Records(list(numbers), columns)
    return wanted.gather(zip(numbers, each(), strict=True), read)


def json_row(value: memoryview, wanted: Wanted, *, texts: bool = False) -> Mapping[str, Any] | None:
    """None for white space. With `texts`, a string is a record too."""
    if decoder := _decoder(wanted):
        try:
            row = decoder.decode(value)
            if not any("." in key for key in wanted.names):
                return dict(zip(wanted.names, msgspec.structs.astuple(row), strict=True))
            if columns := _columns([row], wanted):
                return {key: values[0] for key, values in columns.items()}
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
