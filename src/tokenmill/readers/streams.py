"""The one place that opens an input, and the bytes that readers take from it."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError
from tokenmill.readers import records
from tokenmill.readers.compression import compression_of, decompressed
from tokenmill.readers.records import Damage

STDIN = "<stdin>"
HEAD_BYTES = 64 << 10  # What guesses are made from, wherever reading starts.
_READ_BYTES = 8 << 20
_COUNTED_BYTES = 256 << 10
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def open_bytes(path: str, found: remote.Stat | None = None) -> AbstractContextManager[IO[bytes]]:
    if path != STDIN:
        return remote.open_file(path, found)
    if sys.stdin is None or sys.stdin.isatty():
        raise ConfigError(
            "The input - is stdin, but nothing is piped in. Pipe data or name a file."
        )
    return nullcontext(sys.stdin.buffer)


class Stream:
    """Bytes that can be looked at before they are read: a file's, or chunks made from them.

    Damage is raised only when all bytes before it have been read.
    """

    def __init__(self, name: str, file: IO[bytes], chunks: Iterator[bytes] | None = None) -> None:
        self.name, self._file, self._chunks = name, file, chunks
        self.damage: Damage | None = None
        self._ahead = memoryview(b"")
        self._spare = b""  # The rest of a chunk, which follows `_ahead`.
        self._seekable = name != STDIN and file.seekable()
        self._taken = 0  # From the file itself.
        self._ended = False
        self._below: Stream | None = None
        # After each of the last members of a compressed file: the bytes made, and those used.
        self._member_ends: deque[tuple[int, int]] | None = None
        self._first_byte = 0  # Of the file.

    def through(self, chunks: Iterator[bytes], name: str | None = None) -> Stream:
        """The stream of `chunks`, which are made from this one."""
        stream = Stream(name or self.name, self._file, chunks)
        stream._below = self
        return stream

    def unpacked(self) -> Stream:
        """This stream, or if it is compressed what it holds."""
        stream = self
        for _ in range(3):  # A download is often compressed once more on the way.
            if not (compression := compression_of(stream.peek(4096))):
                break
            ends: deque[tuple[int, int]] = deque(maxlen=4096)
            stream = stream.through(decompressed(stream.read, compression, ends.append))
            stream._member_ends = ends
        return stream

    def restart_offset(self, at: int) -> int:
        """What `restarted` takes to go on after `at` bytes, which have been read. Else 0."""
        stored = self._below or self
        if stored._below is not None or not self._seekable:
            return 0
        if stored is self:
            return self._first_byte + at
        ends = self._member_ends
        while ends and ends[0][0] < at:
            ends.popleft()
        return stored._first_byte + ends[0][1] if ends and ends[0][0] == at else 0

    def restarted(self, offset: int) -> Stream:
        """The rest of the file, unpacked. Nothing before `offset` is read."""
        stream = Stream(self.name, self._file)
        stream._first_byte = stream._taken = self._file.seek(offset)
        return stream.unpacked()

    @contextmanager
    def second_reading(self) -> Iterator[Stream | None]:
        """The whole file again, unpacked, while this stream waits. None for a pipe."""
        if not self._seekable:
            yield None
            return
        position = self._file.tell()
        try:
            yield self.restarted(0)
        finally:
            self._file.seek(position)

    def stored_position(self) -> int:
        """Like `bytes_read`, but true also while a library reads the `seekable` file."""
        return self._file.tell() if self._seekable else self.bytes_read

    @property
    def bytes_read(self) -> int:
        """Of the file as it is stored."""
        return self._below.bytes_read if self._below else self._taken - len(self._ahead)

    def _more(self, size: int) -> bytes:
        if spare := self._spare:
            self._spare = b""
            return spare
        if self._chunks is None:
            size = min(size, _READ_BYTES)
            chunk = b"" if self._ended else self._file.read(size)
            self._ended = len(chunk) < size  # Asking again would allocate `size` bytes for nothing.
            self._taken += len(chunk)
            return chunk
        try:
            return next(filter(None, self._chunks), b"")
        except Damage as damage:
            self.damage = damage
            return b""

    def _fill(self, size: int) -> None:
        held = len(self._ahead)
        if held >= size or not (chunk := self._more(size - held)):
            return
        if not held and len(chunk) >= size:
            self._ahead = memoryview(chunk)
            return
        content = io.BytesIO()  # Grows in place and gives its bytes without a copy.
        content.write(self._ahead)
        self._ahead = memoryview(b"")
        while chunk:
            room = size - content.tell()
            content.write(chunk[:room])
            self._spare = chunk[room:]
            chunk = self._more(room - len(chunk)) if len(chunk) < room else b""
        self._ahead = memoryview(content.getvalue())

    def peek(self, size: int) -> bytes:
        """The next `size` bytes; fewer only at the end or before damage."""
        self._fill(size)
        held = self._ahead.obj
        if isinstance(held, bytes) and len(held) == len(self._ahead) <= size:
            return held
        return self._ahead[:size].tobytes()

    def read(self, size: int) -> bytes:
        content = self.peek(size)
        if not content and size and self.damage:
            raise self.damage
        self._ahead = self._ahead[size:]
        return content

    def readinto(self, buffer: memoryview) -> int:
        count = 0
        while count < len(buffer):
            if not self._ahead and self._chunks is None:
                direct = self._file.readinto(buffer[count:])  # type: ignore[attr-defined]
                self._taken += direct
                return count + direct
            self._fill(1)
            if not (part := self._ahead[: len(buffer) - count]):
                break
            buffer[count : count + len(part)] = part
            self._ahead, count = self._ahead[len(part) :], count + len(part)
        if not count and self.damage:
            raise self.damage
        return count

    def skip(self, size: int) -> None:
        if self._below is None and self._seekable and size > len(self._ahead):
            self._taken = self._file.seek(size - len(self._ahead), os.SEEK_CUR)
            self._ahead = memoryview(b"")
            return
        while size > 0:
            self._fill(1)
            if not (count := min(size, len(self._ahead))):
                count = len(self.read(1)) or size  # Raises, if damage is why it ended.
            self._ahead, size = self._ahead[count:], size - count

    def piece(self, whole: Callable[[bytes], int], marks: bytes = b"\n\r") -> tuple[bytes, int]:
        """The coming bytes, and how many are `whole` records. Nothing is consumed.

        It looks further until there is a record. With none, the bytes are all that is left, or
        else more than a record may have. Each record has one of the bytes `marks`, and fewer
        bytes are taken where those are dense.
        """
        size, most = records.BLOCK_BYTES, records.BLOCK_RECORDS
        while True:
            size = self._sparse_bytes(size, marks, most)
            content = self.peek(size)
            if (end := whole(content)) or len(content) > records.MAX_RECORD_BYTES:
                return content, end
            if len(content) < size:
                if self.damage:
                    raise self.damage
                return content, 0
            del content
            limit = records.MAX_RECORD_BYTES
            size, most = 3 * size if 6 * size < limit else limit + 1, 3 * most

    def _sparse_bytes(self, size: int, marks: bytes, most: int) -> int:
        """`size`, or less if the coming bytes would then have more than `most` of `marks`."""
        self._fill(size)
        ahead = np.frombuffer(self._ahead[:size], np.uint8)
        for at in range(0, len(ahead), _COUNTED_BYTES) if marks and len(ahead) > most else ():
            part = ahead[at : at + _COUNTED_BYTES]
            found = np.logical_or.reduce([part == mark for mark in marks])
            if (count := int(np.count_nonzero(found))) > most:
                return at + int(np.flatnonzero(found)[most])
            most -= count
        return size

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """All bytes, for a format that is read from its end. A temporary copy if need be."""
        if self._below is None and self._seekable:
            self._file.seek(0)
            yield self._file
            return
        import tempfile

        with tempfile.TemporaryFile() as copy:
            while chunk := self.read(1 << 20):
                copy.write(chunk)
            copy.seek(0)
            yield copy


def as_utf8(stream: Stream, encoding: str | None) -> Stream:
    """Without a byte order mark, which outranks `encoding`."""
    head = stream.peek(4096)
    for mark, name in _MARKS:
        if head.startswith(mark):
            stream.skip(len(mark))
            encoding = name
            break
    name = codecs.lookup(encoding or "utf-8").name
    if name in ("utf-8", "utf-16"):
        name = _unmarked_utf16(head) or ("utf-16-le" if name == "utf-16" else name)
    return stream if name.startswith("utf-8") else stream.through(_recoded(stream, name))


def _unmarked_utf16(head: bytes) -> str | None:
    """Latin letters, spaces and line ends leave a zero in every other byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _recoded(stream: Stream, encoding: str) -> Iterator[bytes]:
    # What cannot be decoded becomes bytes that are not UTF-8: a bad record, on its own line.
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    try:
        while chunk := stream.read(1 << 20):
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError:
        raise Damage(f"the text is cut, or is not {encoding} (--encoding names another)") from None
