"""tf.Example, the protobuf in most TFRecord files: named lists of bytes, floats or integers."""

from __future__ import annotations

import functools
import numbers
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.readers import records
from tokenmill.readers.records import (
    WHOLE,
    Damage,
    InputBlock,
    InputPosition,
    Wanted,
    text_if_possible,
)
from tokenmill.readers.streams import Stream
from tokenmill.readers.tfrecord import framed

_VARINT, _EIGHT, _SIZED, _FOUR = 0, 1, 2, 5  # Wire types.
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # Fields of a Feature.


def _broken(cause: str) -> DataError:
    return DataError(f"the record is not a tf.Example ({cause})")


def varint(content: memoryview, at: int) -> tuple[int, int]:
    if at < len(content) and (byte := content[at]) < 0x80:
        return byte, at + 1
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & (1 << 64) - 1, at + count + 1
    raise _broken("a number does not end")


def proto_fields(content: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, wire type and bytes."""
    at = 0
    while at < len(content):
        tag, at = varint(content, at)
        number, wire = tag >> 3, tag & 7
        if not number or wire not in (_VARINT, _EIGHT, _SIZED, _FOUR):
            raise _broken(f"a field has the tag {tag}")
        if wire == _SIZED:
            size, at = varint(content, at)
        elif wire == _VARINT:
            size = varint(content, at)[1] - at
        else:
            size = 8 if wire == _EIGHT else 4
        if at + size > len(content):
            raise _broken("a field is longer than what holds it")
        yield number, wire, content[at : at + size]
        at += size


def features(record: bytes) -> dict[str, memoryview]:
    """Each feature by name, still encoded, so that the unwanted ones cost little."""
    found = {}
    for number, wire, entries in proto_fields(memoryview(record)):
        for inner, inner_wire, entry in (
            proto_fields(entries) if (number, wire) == (1, _SIZED) else ()
        ):
            if (inner, inner_wire) == (1, _SIZED):
                parts = [(n, part) for n, w, part in proto_fields(entry) if w == _SIZED]
                names = [part for n, part in parts if n == 1] or [memoryview(b"")]
                try:
                    name = str(names[-1], "utf-8")
                except UnicodeDecodeError:
                    raise _broken("a feature's name is not UTF-8") from None
                found[name] = memoryview(b"".join(part for n, part in parts if n == 2))
    return found


def values(feature: memoryview) -> list[Any]:
    """Bytes, floats or integers. As in protobuf, a later list of another kind replaces them."""
    kind, found = 0, list[Any]()
    for number, wire, listed in proto_fields(feature):
        if wire != _SIZED or number not in (_BYTES, _FLOATS, _INTEGERS):
            continue
        if number != kind:
            kind, found = number, []
        for inner, inner_wire, part in proto_fields(listed):
            if inner != 1:
                continue
            if kind == _BYTES and inner_wire == _SIZED:
                found.append(part.tobytes())
            elif kind == _FLOATS and inner_wire in (_SIZED, _FOUR):
                if len(part) % 4:
                    raise _broken("a float is cut")
                found += struct.unpack(f"<{len(part) // 4}f", part)
            elif kind == _INTEGERS and inner_wire in (_SIZED, _VARINT):
                at = 0
                while at < len(part):
                    value, at = varint(part, at)
                    found.append(value - (value >> 63 << 64))
    return found


def decode_example(record: bytes) -> dict[str, list[Any]]:
    """A tf.Example's features, each a list of bytes, floats or integers."""
    if not isinstance(record, bytes | bytearray | memoryview):
        raise _broken(f"it is of type {type(record).__name__}, not bytes")
    return {name: values(feature) for name, feature in features(record).items()}


def encode_example(example: Mapping[str, Any]) -> bytes:
    """A tf.Example with these features, in this order.

    Each is one value, or a flat list or array: of integers, of floats (stored as float32), or of
    bytes and strings (stored as UTF-8).
    """
    entries = []
    for name, value in example.items():
        if not isinstance(name, str):
            raise DataError(f"the feature name {name!r} is not a string. Make it one.")
        try:
            entries.append(_sized(1, _sized(1, name.encode()) + _sized(2, _feature(value))))
        except UnicodeEncodeError:
            raise DataError(f"the feature {name!r} has a lone surrogate. Give bytes.") from None
        except OverflowError:
            raise DataError(
                f"the feature {name!r} has a number beyond int64 or float32. Store it as text."
            ) from None
        except TypeError as error:
            raise DataError(
                f"the feature {name!r} holds {error}. Give a flat list of numbers or of strings."
            ) from None
    return _sized(1, b"".join(entries))


def _feature(value: Any) -> bytes:
    dtype = getattr(getattr(value, "dtype", None), "kind", "")
    value = value.tolist() if hasattr(value, "tolist") else value
    items: Any = value if isinstance(value, list | tuple | range) else [value]
    types = set(map(type, items))
    if not items:  # Only an array knows what it would hold.
        kind = {"i": _INTEGERS, "u": _INTEGERS, "b": _INTEGERS, "f": _FLOATS}.get(dtype, _BYTES)
        return _sized(kind, b"") if dtype else b""
    if all(issubclass(each, str | bytes) for each in types):
        texts = (item.encode() if isinstance(item, str) else item for item in items)
        return _sized(_BYTES, b"".join(_sized(1, text) for text in texts))
    if all(issubclass(each, numbers.Integral) for each in types):
        if not -(1 << 63) <= min(items) <= max(items) < 1 << 63:
            raise OverflowError
        packed = b"".join(_as_varint(int(item) & (1 << 64) - 1) for item in items)
        return _sized(_INTEGERS, _sized(1, packed))
    if all(issubclass(each, numbers.Real) for each in types):
        return _sized(_FLOATS, _sized(1, struct.pack(f"<{len(items)}f", *map(float, items))))
    raise TypeError(f"values of type {' and '.join(sorted(each.__name__ for each in types))}")


def _as_varint(value: int) -> bytes:
    content = bytearray()
    while value >= 0x80:
        content.append(value & 0x7F | 0x80)
        value >>= 7
    content.append(value)
    return bytes(content)


def _sized(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | _SIZED]) + _as_varint(len(content)) + content


def read_examples(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    """A feature of one string is a text; every other is a list."""
    held: list[tuple[int, bytes]] = []

    def block(stop: InputPosition) -> InputBlock:
        decode = functools.partial(wanted.gather, held, functools.partial(_row, wanted=wanted))
        return InputBlock(stop, stream.bytes_read, stop.offset - start.offset, decode)

    stream.skip(start.offset)
    stop = start
    try:
        for record, stop in framed(stream, start):
            held.append((stop.lines, record))
            if records.fills_block(stop.offset - start.offset, len(held)):
                yield block(stop)
                held, start = [], stop
    except Damage:
        yield block(stop)
        raise
    if held:
        yield block(stop)


def _row(record: bytes, wanted: Wanted) -> dict[str, Any]:
    def value(feature: memoryview) -> Any:
        found = list(map(text_if_possible, values(feature)))
        return found[0] if len(found) == 1 and isinstance(found[0], str | bytes) else found

    picked = wanted.pick(features(record)).items()
    return {
        key: {name: value(each) for name, each in held.items()} if key == WHOLE else value(held)
        for key, held in picked
        if held is not None
    }
