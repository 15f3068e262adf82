"""TFRecord's framing: a length, its checksum, the data, its checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tokenmill.readers import records
from tokenmill.readers.records import Damage, InputPosition
from tokenmill.readers.streams import Stream
from tokenmill.readers.tfrecord_header import HEADER, masked_crc

FOOTER = struct.Struct("<I")


def framed(stream: Stream, start: InputPosition) -> Iterator[tuple[bytes, InputPosition]]:
    """Each record's checked data, and the place after it. `stream` stands at `start`."""
    offset, count = start
    while header := stream.read(HEADER.size):
        place = f"record {count + 1}, at byte {offset},"
        if len(header) < HEADER.size:
            raise stream.damage or Damage(f"{place} is cut short")
        size, checksum = HEADER.unpack(header)
        if checksum != masked_crc(header[:8]):
            raise Damage(f"the length of {place} fails its checksum")
        if size > records.MAX_RECORD_BYTES:
            raise records.too_long(stream.name, count + 1, "record")
        content, footer = stream.read(size), stream.read(FOOTER.size)
        if len(footer) < FOOTER.size:
            raise stream.damage or Damage(f"{place} is cut short")
        if FOOTER.unpack(footer)[0] != masked_crc(content):
            raise Damage(f"the data of {place} fails its checksum")
        offset, count = offset + HEADER.size + size + FOOTER.size, count + 1
        yield content, InputPosition(offset, count)


def frame(content: bytes) -> bytes:
    """One record, as a file holds it."""
    size = len(content)
    header = HEADER.pack(size, masked_crc(size.to_bytes(8, "little")))
    return b"".join((header, content, FOOTER.pack(masked_crc(content))))
