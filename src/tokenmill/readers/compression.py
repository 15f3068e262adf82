"""gzip, zstd, bzip2, xz and TFRecord's zlib, of any number of members.

The libraries' file classes pass over what follows a member if they do not recognise it, and some
take a cut file for a whole one. Here every byte belongs to a whole member, or is zero padding.
"""

from __future__ import annotations

import importlib
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.readers.records import Damage
from tokenmill.readers.tfrecord_header import is_tfrecord

_CHUNK_BYTES = 1 << 20
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)


def compression_of(head: bytes) -> str | None:
    """`head` should be 4 KiB, since zlib is told only by what it holds."""
    if is_tfrecord(head):  # Its first length can be any bytes.
        return None
    if match := _MAGIC.match(head):
        return match.lastgroup
    return "zlib" if _is_zlib_of_tfrecords(head) else None


def _is_zlib_of_tfrecords(head: bytes) -> bool:
    """zlib's own two bytes could as well start a text."""
    if len(head) < 8 or head[0] & 0x8F != 8 or int.from_bytes(head[:2], "big") % 31:
        return False
    reader = zlib.decompressobj()
    try:
        start = reader.decompress(head, 16)
    except zlib.error:
        return False
    return is_tfrecord(start) or (reader.eof and not start)


def _gzip_header_size(content: bytes, at: int) -> int | None:
    """None if the header does not end in `content`."""
    if len(content) < at + 12:
        return None
    if not content.startswith(b"\x1f\x8b\x08", at):
        return 0
    flags, end = content[at + 3], at + 10
    if flags & 4:
        end += 2 + int.from_bytes(content[end : end + 2], "little")
    for name_or_comment in (8, 16):
        if flags & name_or_comment and not (end := content.find(b"\0", end) + 1):
            return None
    end += flags & 2
    return end - at if end <= len(content) else None


def _library(kind: str) -> tuple[Callable[[], Any], Any]:
    """What makes a decompressor for one member, and what that raises."""
    if kind in ("gzip", "zlib"):
        from isal import igzip_lib

        form = igzip_lib.DECOMP_GZIP if kind == "gzip" else igzip_lib.DECOMP_ZLIB
        return lambda: igzip_lib.IgzipDecompressor(form), igzip_lib.IsalError
    if kind == "zstd":
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = importlib.import_module(f"{package}.zstd")
        long = {zstd.DecompressionParameter.window_log_max: 31}  # As `zstd --long=31` writes.
        return lambda: zstd.ZstdDecompressor(options=long), zstd.ZstdError
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    import lzma

    return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError


def decompressed(
    source: Callable[[int], bytes], kind: str, ended: Callable[[tuple[int, int]], None]
) -> Iterator[bytes]:
    """After each member, `ended` gets the bytes made so far and the bytes used for them."""
    new_member, failure = _library(kind)
    content, at = b"", 0
    made = taken = 0

    def read(size: int) -> bytes:
        nonlocal taken
        taken += len(more := source(size))
        return more

    while True:
        while at == len(content) or content[at] == 0:
            content, at = content[at:].lstrip(b"\0"), 0
            if not content and not (content := read(_CHUNK_BYTES)):
                return
        # What a member leaves unused is copied, so a small member must be fed little.
        member, step = new_member(), 4096
        if kind == "gzip":  # ISA-L misreads a header that it gets in two parts.
            while (header := _gzip_header_size(content, at)) is None:
                if len(content) - at > _CHUNK_BYTES or not (more := read(_CHUNK_BYTES)):
                    break
                content, at = content[at:] + more, 0
            step += header or 0
        while not member.eof:
            piece, starved = b"", False
            if member.needs_input:
                if at == len(content):
                    content, at = read(_CHUNK_BYTES), 0
                piece = content[at : at + step]
                at, step, starved = at + len(piece), min(4 * step, _CHUNK_BYTES), not piece
            try:
                chunk = member.decompress(piece, _CHUNK_BYTES)
            except failure as error:
                raise Damage(f"the {kind} data is corrupt ({error})") from None
            if chunk:
                made += len(chunk)
                yield chunk
            elif starved and not member.eof:
                raise Damage(f"the {kind} data is cut short")
        unused = member.unused_data
        if len(unused) <= at:
            at -= len(unused)
        else:
            content, at = unused + content[at:], 0
        ended((made, taken - len(content) + at))
