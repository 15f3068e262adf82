"""The members of tar and zip archives, as streams. No member is ever written to its name.

`tarfile` parses each header, but does not walk the archive: it takes a damaged or cut header for
the end, and holds every member and any size of extended header in memory.
"""

from __future__ import annotations

import io
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from lzma import LZMAError
from typing import IO, NamedTuple

import numpy as np

from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.readers.records import Damage
from tokenmill.readers.streams import Stream

MAX_MEMBERS = 1_000_000
_MAX_DIRECTORY_BYTES = 192 << 20  # Of a zip archive. Python holds it in four times as much.
_MAX_HEADER_BYTES = 1 << 20
_BLOCK = tarfile.BLOCKSIZE
_CHUNK_BYTES = 1 << 20
_EXTENDED = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_HEADERS = (*_EXTENDED, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_PAX_FIELD = re.compile(rb"([1-9]\d{0,8}) ([^=]+)=")
_ZIP_FAULTS = (zipfile.BadZipFile, EOFError, zlib.error, LZMAError, ValueError, struct.error)


class ArchiveMember(NamedTuple):
    name: str
    chunks: Iterator[bytes] | None = None  # Of a file, until the next member is asked for.
    is_folder: bool = False


def too_many_members(name: str) -> DataError:
    return DataError(
        f"{name} has more than the limit of {MAX_MEMBERS:,} members, counting those of archives "
        "inside it. Unpack it and name the folder, or of nested archives read a part at a time, "
        f"as in '{name}::folder/part0*'."
    )


def refuse_crowded_tar(top: Stream) -> None:
    """Counts headers while members are tiny: reading a million of those takes minutes.

    It gives up at the first part with members of over 4 KiB, where counting would cost much.
    """
    with top.second_reading() as stream:
        count = 0
        while stream and (chunk := stream.peek(_CHUNK_BYTES)):
            stream.skip(len(chunk))
            blocks = np.frombuffer(chunk, np.uint8, len(chunk) // _BLOCK * _BLOCK).reshape(
                -1, _BLOCK
            )
            kinds = blocks[(blocks[:, 257:262] == list(b"ustar")).all(axis=1), 156].tobytes()
            count += len(kinds.translate(None, b"".join(_HEADERS)))
            if count > MAX_MEMBERS:
                raise too_many_members(top.name)
            if len(kinds) < _CHUNK_BYTES // 4096:
                return


def tar_members(stream: Stream) -> Iterator[ArchiveMember]:
    stated: dict[bytes, bytes] = {}  # By extended headers, for the next member.
    left = headers = 0

    def chunks() -> Iterator[bytes]:
        nonlocal left
        while left:
            if not (chunk := stream.read(min(left, _CHUNK_BYTES))):
                raise Damage("the tar archive is cut short")
            left -= len(chunk)
            yield chunk

    while (info := _next_header(stream)) is not None:
        if info.type in _HEADERS:
            if info.size > _MAX_HEADER_BYTES or (headers := headers + 1) > 8:
                raise Damage("an extended header of the tar archive is too long")
            content = stream.read(info.size + -info.size % _BLOCK)[: info.size]
            if info.type == tarfile.GNUTYPE_LONGNAME:
                stated[b"path"] = content.rstrip(b"\0")
            elif info.type in _EXTENDED:
                stated |= _pax_fields(content)
            continue
        name = stated[b"path"].decode(errors="backslashreplace") if b"path" in stated else info.name
        if info.issparse() or any(key.startswith(b"GNU.sparse") for key in stated):
            raise DataError(f"{stream.name} holds {name} as a sparse file. Unpack the archive.")
        has_content = info.isreg() or info.type not in tarfile.SUPPORTED_TYPES
        size = left = int(stated.get(b"size", info.size)) if has_content else 0
        yield ArchiveMember(name, chunks() if info.isreg() else None, info.isdir())
        stream.skip(left + -size % _BLOCK)
        stated, headers = {}, 0


def _next_header(stream: Stream) -> tarfile.TarInfo | None:
    """Archives may be joined end to end, so only the end of the stream is the end."""
    block, padded = stream.read(_BLOCK), False
    while block and not block.strip(b"\0"):
        ahead = stream.peek(128 * _BLOCK)
        stream.skip((len(ahead) - len(ahead.lstrip(b"\0"))) // _BLOCK * _BLOCK)
        block, padded = stream.read(_BLOCK), True
    if not block and padded:
        return None
    if len(block) < _BLOCK:
        raise stream.damage or Damage("the tar archive is cut short")
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "backslashreplace")
    except tarfile.HeaderError as error:
        raise Damage(f"a header of the tar archive is corrupt ({error})") from None
    if info.size < 0:
        raise Damage("a header of the tar archive is corrupt (a negative size)")
    return info


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while match := _PAX_FIELD.match(content, at):
        at += int(match[1])
        fields[match[2]] = content[match.end() : at - 1]
    if content[at:].strip(b"\0") or not re.fullmatch(rb"\d{1,18}", fields.get(b"size", b"0")):
        raise Damage("an extended header of the tar archive is corrupt")
    return fields


def opened_zip(name: str, file: IO[bytes]) -> zipfile.ZipFile:
    """`zipfile` loads the whole list of members, so its size is checked first."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - (66 << 10), 0))
    tail = file.read()
    end = tail.rfind(b"PK\5\6")
    try:
        count, directory = struct.unpack_from("<HI", tail, end + 10)
        if end >= 76 and tail.startswith(b"PK\6\6", end - 76):
            count, directory = struct.unpack_from("<QQ", tail, end - 44)
        if end >= 0 and (count > MAX_MEMBERS or size >= directory > _MAX_DIRECTORY_BYTES):
            raise too_many_members(name)
        archive = zipfile.ZipFile(file)
    except TokenmillError:
        raise
    except (*_ZIP_FAULTS, NotImplementedError) as error:
        raise Damage(f"the zip archive is cut or corrupt ({error})") from None
    listed = archive.infolist()
    if len(listed) % 65536 != count % 65536 and count != 65535:
        raise Damage(f"the zip archive promises {count:,} members, and lists {len(listed):,}")
    if sum(each.compress_size for each in listed) > size:
        raise Damage("the members of the zip archive overlap")
    return archive


def zip_members(stream: Stream) -> Iterator[ArchiveMember]:
    with stream.seekable() as file, opened_zip(stream.name, file) as archive:
        for info in archive.infolist():
            name = info.filename.replace("\\", "/")  # As some tools for Windows write it.
            if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8, and do not say so.
                name = name.encode("cp437", "replace").decode(errors="backslashreplace")
            if name.endswith("/") or stat.S_ISLNK(info.external_attr >> 16):
                yield ArchiveMember(name, None, name.endswith("/"))
            else:
                yield ArchiveMember(name, zip_chunks(stream.name, archive, info))


def zip_chunks(name: str, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    if info.flag_bits & 1:
        raise DataError(f"{name} needs a password. Unpack it, and name the folder.")
    try:
        with archive.open(info) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    except NotImplementedError:
        raise DataError(
            f"{name} packs {info.filename} by a method that Python lacks, such as Deflate64. "
            "Unpack it, and name the folder."
        ) from None
    except (*_ZIP_FAULTS, OSError, OverflowError) as error:
        if isinstance(error, TokenmillError) or getattr(error, "errno", None) not in (None, 22):
            raise
        raise Damage(f"the zip archive is corrupt ({error})") from None
