"""JSON Lines: an object on each line. Blank lines are passed over."""

from __future__ import annotations

import codecs
import functools
import json
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec

from tokenmill.core.errors import DataError
from tokenmill.readers.lines import Lines
from tokenmill.readers.records import BadRecord, Position, Records, lone_surrogate, missing_key

_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@functools.cache
def _decoder(keys: tuple[str, ...]) -> msgspec.json.Decoder[Any] | None:
    """Decodes the wanted keys alone, as the fields `_0`, `_1`...; None if msgspec cannot."""
    names = {f"_{number}": key for number, key in enumerate(keys)}
    try:
        return msgspec.json.Decoder(msgspec.defstruct("Row", list(names), rename=names, gc=False))
    except ValueError:  # A key with a quote, a backslash or a control character.
        return None


@dataclass(frozen=True)
class JsonLinesBlock:
    lines: Lines
    keys: tuple[str, ...]
    bytes_read: int

    @property
    def stop(self) -> Position:
        return self.lines.stop

    @property
    def num_bytes(self) -> int:
        return len(self.lines.content)

    def decode(self) -> Records:
        if decoder := _decoder(self.keys):
            try:
                rows = list(map(decoder.decode, self.lines.each()))
            except _REFUSALS:
                pass
            else:
                columns = (list(map(attrgetter(f"_{n}"), rows)) for n in range(len(self.keys)))
                named = dict(zip(self.keys, columns, strict=True))
                return Records(list(self.lines.numbers()), named)
        return self._decode_one_by_one()

    def _decode_one_by_one(self) -> Records:
        records = Records([], {key: [] for key in self.keys})
        for number, line in zip(self.lines.numbers(), self.lines.each(), strict=True):
            try:
                values = _values(line, self.keys)
            except DataError as error:
                records.bad.append(BadRecord(number, str(error)))
                continue
            if values is not None:
                records.lines.append(number)
                for key, value in zip(self.keys, values, strict=True):
                    records.columns[key].append(value)
        return records


def _values(line: memoryview, keys: tuple[str, ...]) -> tuple[Any, ...] | None:
    if decoder := _decoder(keys):
        try:
            return msgspec.structs.astuple(decoder.decode(line))
        except _REFUSALS:
            pass
    # Megatron reads with `json`, which also takes NaN, and lone surrogates in keys nobody wants.
    content = line.tobytes().removeprefix(codecs.BOM_UTF8).rstrip()
    if not content:
        return None
    try:
        record = json.loads(content.decode())
    except UnicodeDecodeError as error:
        raise DataError(f"the text is not UTF-8 at byte {error.start + 1} of the line") from None
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at")
        raise DataError(f"this is not valid JSON ({what} at column {error.pos + 1})") from None
    except RecursionError:
        raise DataError("the JSON is nested too deeply") from None
    except ValueError:
        raise DataError("the JSON holds a number of thousands of digits") from None
    if not isinstance(record, dict):
        raise DataError('this is JSON, but not an object such as {"text": "..."}')
    for key in keys:
        if cause := lone_surrogate(key, record[key]) if key in record else missing_key(key, record):
            raise DataError(cause)
    return tuple(record[key] for key in keys)
