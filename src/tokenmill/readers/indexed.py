"""Record files as a data set: one pass checks them and notes where each record ends."""

from __future__ import annotations

import bisect
import io
import operator
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, Any

import xxhash

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.keys import digest
from tokenmill.readers.formats import refuse_pointer
from tokenmill.readers.lines import line_blocks
from tokenmill.readers.names import counted, typed_files
from tokenmill.readers.records import Damage, InputPosition
from tokenmill.readers.streams import Stream, as_utf8
from tokenmill.readers.tfrecord import framed

_RESTORE = "Restore the file, or correct the type in its pattern."


@dataclass(frozen=True, kw_only=True)
class _File:
    name: str
    path: str
    kind: str
    stamp: tuple[int, int] | None
    offsets: array[int]  # 0, then the end of each record.
    start: int  # Where offset 0 lies: in the file, or if `unpacked` in the temporary copy.
    unpacked: bool
    content_hash: str


class RecordFiles:
    """The records of `type:glob[,glob...]`, or of a list of such patterns, by number.
    A record of `text` or `iota` is a string, and one of `tfrecord` or `tfrecord_gzip` is bytes.
    With `decode`, an item is what that makes of its record.
    """

    def __init__(
        self, file_pattern: str | Sequence[str], *, decode: Callable[[Any], Any] | None = None
    ) -> None:
        patterns = file_pattern if isinstance(file_pattern, list | tuple) else [file_pattern]
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError(
                f"file_pattern is {file_pattern!r}. Give a string such as 'text:data/*.txt'."
            )
        self._patterns: list[Any] = list(patterns)
        self._decode = decode
        self._copy: IO[bytes] | None = None
        self._parts: list[_File | int] = []  # An integer is the N of iota:N.
        for pattern in self._patterns:
            if (count := counted(pattern)) is not None:
                self._parts.append(count)
            else:
                self._parts += [self._indexed(*named) for named in typed_files(pattern)]
        sizes = (part if isinstance(part, int) else len(part.offsets) - 1 for part in self._parts)
        self._firsts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __repr__(self) -> str:
        return f"RecordFiles({', '.join(self._patterns)}: {len(self):,} records)"

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        part, number = self._find(index)
        record = str(number) if isinstance(part, int) else self._read(part, number)
        try:
            return record if self._decode is None else self._decode(record)
        except Exception as error:
            raise DataError(
                f"{self.place(index)}: decode raised {type(error).__name__}: {error}"
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for part in self._parts:  # In the same order, the copies land where they lay.
            if isinstance(part, int) or not part.unpacked:
                continue
            if self._indexed(part.path, part.kind).content_hash != part.content_hash:
                raise _changed(part)

    @property
    def fingerprint(self) -> str:
        """Of the content: the files' names and compression do not count."""
        parts = (p if isinstance(p, int) else (p.kind, p.content_hash) for p in self._parts)
        return digest("record files/1", *parts)

    def place(self, index: int) -> str:
        """An item's file, and its line or record there, from 1."""
        part, number = self._find(index)
        if isinstance(part, int):
            return f"iota:{part}, record {number + 1}"
        return f"{part.name}, {'line' if part.kind == 'text' else 'record'} {number + 1}"

    def _find(self, index: int) -> tuple[_File | int, int]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there is no record {index:,} among {len(self):,}")
        index %= len(self)
        part = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[part], index - self._firsts[part]

    def _indexed(self, name: str, kind: str) -> _File:
        with storage_errors(name):
            if os.path.exists(name) and not os.path.isfile(name):
                raise ConfigError(f"{name} cannot be read in any order. Save it as a file first.")
            far = remote.is_url(name)
            with remote.open_file(name) as file:
                stamp = None if far else _stamp(file.fileno())
                stored = Stream(name, file)
                stream = stored.unpacked()
                refuse_pointer(stream)
                if kind == "text":
                    stream = as_utf8(stream, None)
                copy = None if stream is stored and not far else self._temporary()
                start = copy.tell() if copy else stream.bytes_read
                content = xxhash.xxh3_128()
                offsets = _offsets(stream.through(_tapped(stream, content, copy)), kind)
            if copy:
                copy.flush()
        return _File(
            name=name,
            path=remote.absolute(name),
            kind=kind,
            stamp=stamp,
            offsets=offsets,
            start=start,
            unpacked=copy is not None,
            content_hash=content.hexdigest(),
        )

    def _temporary(self) -> IO[bytes]:
        """Holds what is compressed or at a URL. It has no name, so a kill leaves nothing."""
        if self._copy is None:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as `self`.
            weakref.finalize(self, self._copy.close)
        return self._copy

    def _read(self, part: _File, number: int) -> str | bytes:
        offset = part.offsets[number]
        size, at = part.offsets[number + 1] - offset, part.start + offset
        with storage_errors(part.name):
            if part.unpacked:
                content = os.pread(self._temporary().fileno(), size, at)
            else:  # Opened for each read, so that there may be more shards than descriptors.
                with open(part.path, "rb", buffering=0) as file:
                    if _stamp(file.fileno()) != part.stamp:
                        raise _changed(part)
                    content = os.pread(file.fileno(), size, at)
        try:
            if part.kind == "text":
                return content.removesuffix(b"\n").removesuffix(b"\r").decode()
            stream = Stream(part.name, io.BytesIO(content))
            return next(framed(stream, InputPosition(offset, number)))[0]
        except Damage as damage:
            raise DataError(f"{part.name}: {damage}. {_RESTORE}") from None
        except UnicodeDecodeError as error:
            raise DataError(
                f"{part.name}, line {number + 1}: byte {error.start + 1} of it is not UTF-8. "
                "Convert the file, or correct the type in its pattern."
            ) from None


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _changed(part: _File) -> DataError:
    return DataError(f"{part.name} has changed since it was indexed. Open the records again.")


def _tapped(stream: Stream, content: xxhash.xxh3_128, copy: IO[bytes] | None) -> Iterator[bytes]:
    while chunk := stream.read(1 << 20):
        content.update(chunk)
        if copy:
            with storage_errors(tempfile.gettempdir()):
                copy.write(chunk)
        yield chunk


def _offsets(stream: Stream, kind: str) -> array[int]:
    offsets = array("q", [0])
    try:
        if kind == "text":
            for lines in line_blocks(stream, InputPosition(), lone_returns=False):
                offsets.frombytes((lines.ends + lines.start.offset).tobytes())
        else:
            offsets.extend(after.offset for _, after in framed(stream, InputPosition()))
        if stream.damage:
            raise stream.damage
    except Damage as damage:
        place = f" after record {len(offsets) - 1}, at unpacked byte {offsets[-1]}"
        raise DataError(
            f"{stream.name}: {damage}{place if damage is stream.damage else ''}. {_RESTORE}"
        ) from None
    return offsets
