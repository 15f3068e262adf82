"""gzip, zstd, bzip2 and xz, of any number of members.

The libraries' file classes pass over what follows a member if they do not recognise it, and some
take a cut file for a whole one. Here every byte belongs to a whole member, or is zero padding.
"""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.readers.records import Damage

_CHUNK_BYTES = 1 << 20
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)


def compression_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def _library(kind: str) -> tuple[Callable[[], Any], Any]:
    """What makes a decompressor for one member, and what that raises."""
    if kind == "gzip":
        from isal import igzip_lib

        return lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP), igzip_lib.IsalError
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


def decompressed(read: Callable[[int], bytes], kind: str) -> Iterator[bytes]:
    new_member, failure = _library(kind)
    content, at = b"", 0
    while True:
        while at == len(content) or content[at] == 0:
            content, at = content[at:].lstrip(b"\0"), 0
            if not content and not (content := read(_CHUNK_BYTES)):
                return
        # What a member leaves unused is copied, so a small member must be fed little.
        member, step = new_member(), 4096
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
                yield chunk
            elif starved and not member.eof:
                raise Damage(f"the {kind} data is cut short")
        unused = member.unused_data
        if len(unused) <= at:
            at -= len(unused)
        else:
            content, at = unused + content[at:], 0
