"""The checked length that starts every TFRecord, and by which the format is known."""

import struct

HEADER = struct.Struct("<QI")


def masked_crc(content: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(head: bytes) -> bool:
    if len(head) < HEADER.size or head[5:8] != b"\0\0\0":
        return False
    return HEADER.unpack_from(head)[1] == masked_crc(head[:8])
