"""Turns what a user names into inputs, in a fixed order."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import IO, Any

import xxhash

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, StorageError
from tokenmill.core.files import storage_errors
from tokenmill.core.retries import ObjectChanged, side_by_side
from tokenmill.core.text import excerpt
from tokenmill.readers.formats import open_stream, read_opened
from tokenmill.readers.names import NamedFile, files_named
from tokenmill.readers.not_data import is_bookkeeping
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.python_data import IterableInput, TableInput, is_table
from tokenmill.readers.records import Damage, Input, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import STDIN, Stream, open_bytes
from tokenmill.readers.suffixes import suffix_of
from tokenmill.readers.tally import Tally
from tokenmill.readers.walking import absolute_path

_log = logging.getLogger(__name__)
_PROBE_BYTES = 4096
_READ_FROM_THE_END = ("parquet", "zip")  # Much of such a file may be of no use.
_LOOKUPS = 16  # Of objects, at a time.
_BY_CONTENT = ReadOptions()


class FileInput:
    def __init__(
        self, name: str, options: ReadOptions = _BY_CONTENT, members: str | None = None
    ) -> None:
        self.name = self.path = STDIN
        self.size: int | None = None
        self._options, self._members = options, members
        self._first_stamp: str | None = None
        self._object: remote.Stat | None = None
        self._early: Future[IO[bytes]] | None = None
        if remote.is_url(name):
            self.name = self.path = name
            self._object = remote.require_object(name)
            self.size = self._object.size  # Without one it is read as a pipe is: once, to its end.
        elif name != "-":
            if os.path.islink(name) and not os.path.exists(name):
                raise StorageError(
                    f"{name} is a link to {os.readlink(name)}, which leads to no file. Restore "
                    "the file, or remove the link."
                )
            self.name, self.path = name, absolute_path(name)
            with storage_errors(name):
                status = os.stat(name)
            self.size = status.st_size if stat.S_ISREG(status.st_mode) else None

    @property
    def is_local(self) -> bool:
        """Whether it is a regular file on a disk."""
        return self.size is not None and self._object is None

    def stamp(self) -> str | None:
        """Size and time, and a hash of three pages, for tools that set the time back.

        For an object, its size and ETag. All later reading is held to the first stamp given.
        """
        if self.size is None:
            return None
        if self._object:
            stamp = self._stamp_of(
                remote.require_object(self.path) if self._first_stamp else self._object
            )
        else:
            with storage_errors(self.name), open_bytes(self.path) as file:
                stamp = self._stamp_of(file)
        self._first_stamp = self._first_stamp or stamp
        return stamp

    def _stamp_of(self, file: IO[bytes] | remote.Stat) -> str:
        chosen = "" if self._members is None else f"-{self._members}"
        if isinstance(file, remote.Stat):
            return f"{file.size}-{file.version}{chosen}"
        status = os.fstat(file.fileno())
        last = max(status.st_size - _PROBE_BYTES, 0)
        pages = [os.pread(file.fileno(), _PROBE_BYTES, at) for at in {0, last // 2, last}]
        probe = xxhash.xxh3_64_hexdigest(b"".join(sorted(pages)))
        return f"{status.st_size}-{status.st_mtime_ns}-{probe}{chosen}"

    def open_early(self) -> None:
        """For an object that will soon be read from its start. A web server's may come whole."""
        if self._object and not self._early and not self.path.startswith("http"):
            only_ends = suffix_of(self.name) in _READ_FROM_THE_END
            self._early = remote.open_early(self.path, self._object, only_ends=only_ends)

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        early, self._early = self._early, None
        return early.result() if early else open_bytes(self.path, self._object)

    def read_checked(
        self, read: Callable[[IO[bytes]], Iterator[InputBlock]]
    ) -> Iterator[InputBlock]:
        """The blocks that `read` makes of the open file, none of them from another file.

        A check at the end is too late: the blocks before it are in the journal by then.
        """

        def check(file: IO[bytes]) -> None:
            if self._first_stamp and not self._object and self._stamp_of(file) != self._first_stamp:
                raise _changed(self)

        try:  # An open object notices a change by itself.
            with storage_errors(self.name), self._open() as file:
                check(file)
                for block in read(file):
                    check(file)
                    yield block
        except ObjectChanged:
            raise _changed(self) from None

    def blocks(
        self,
        keys: Sequence[str] | None,
        start: InputPosition,
        optional: Sequence[str] = (),
        last_row: int | None = None,
    ) -> Iterator[InputBlock]:
        """`last_row` is as in `Wanted`."""
        wanted = dataclasses.replace(Wanted.of(keys, optional), last_row=last_row)
        return self.read_checked(lambda file: self._blocks(file, wanted, start))

    def _blocks(
        self, file: IO[bytes], wanted: Wanted, start: InputPosition
    ) -> Iterator[InputBlock]:
        good, last = start.lines, None
        try:
            opened = open_stream(Stream(self.name, file))
            if opened.is_container:
                from tokenmill.readers.members import MemberReader

                last = ""
                reader = MemberReader(opened, wanted, self._options, self._members, self.size)
                yield from reader.blocks(start)
            elif self._members is not None:
                raise ConfigError(
                    f"{self.name} is no archive or workbook. Leave out ::{self._members}."
                )
            else:
                for block in read_opened(opened, wanted, start, self._options):
                    good = block.stop.lines
                    yield block
        except Damage as damage:
            if last is None:
                last = f"The last good line is {good}. " if good else "No line could be read. "
            raise DataError(
                f"{self.name}: {damage}. {last}Restore the file, or fetch it again."
            ) from None


def _changed(source: Input) -> DataError:
    return DataError(f"{source.name} changed during the build. Run this again when it is complete.")


def require_unchanged(source: Input, stamp: str | None) -> None:
    """After reading. An object needs no request: each of its ranges was held to the stamp."""
    if not remote.is_url(source.path) and source.stamp() != stamp:
        raise _changed(source)


def find_inputs(
    names: Any, options: ReadOptions = _BY_CONTENT, tally: Tally | None = None
) -> list[Input]:
    """`names` is a path, a list or tuple of paths, or Python data.

    Strings in a list, tuple or set are always paths. From any other iterable they are texts.
    The files that are left out of folders are added to `tally`.
    """
    if isinstance(names, str | os.PathLike):
        names = [names]
    if is_table(names):
        return [TableInput(names)]
    if isinstance(names, Mapping | bytes) or not isinstance(names, Iterable):
        split = ', such as data["train"]' if isinstance(names, Mapping) else ""
        raise ConfigError(
            f"The input is of type {type(names).__name__}. Give paths, an iterable of texts or "
            f"mappings, or one data set{split}."
        )
    items = iter(names)
    first = list(itertools.islice(items, 1))
    if not first:
        raise ConfigError("No input was given. Name at least one file.")
    listed = isinstance(names, list | tuple | set | frozenset)
    if isinstance(first[0], os.PathLike) or (listed and isinstance(first[0], str)):
        paths = [_path(name) for name in itertools.chain(first, items)]
        # Neither a set nor `Path.glob` has an order of its own.
        return _files(paths if isinstance(names, list | tuple) else sorted(paths), options, tally)
    if isinstance(first[0], str) and os.path.isfile(first[0]):
        raise ConfigError(
            f"The input's first item, {excerpt(first[0])}, could be a text or the file of that "
            'name. Pass paths in a list, or texts as {"text": ...}.'
        )
    if listed and is_table(first[0]):
        return [each for data in names for each in find_inputs(data, options)]
    return [IterableInput(names if listed else itertools.chain(first, items))]


def _path(name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise ConfigError(
            f"The inputs mix paths with an item of type {type(name).__name__}. Give paths alone, "
            "or pass data as iter(items)."
        )
    return os.fspath(name)


def _files(names: list[str], options: ReadOptions, tally: Tally | None) -> list[Input]:
    if names.count("-") > 1:
        raise ConfigError("The input - is given twice, but stdin can be read only once.")

    def opened(file: NamedFile) -> Input:
        stated = dataclasses.replace(options, input_format=file.kind) if file.kind else options
        return FileInput(file.path, stated, file.members)

    inputs: list[Input] = []
    any_text = options.document_per is not None
    for name in names:
        if name.endswith(".arrow") and is_bookkeeping(os.path.basename(name)) and len(names) > 1:
            _log.warning("%s is a cache of `datasets`, and may repeat rows. Name the folder.", name)
        found = [NamedFile(name)] if name == "-" else files_named(name, tally, any_text=any_text)
        far = len(found) > 1 and remote.is_url(found[0].path)
        inputs += side_by_side(opened, found, _LOOKUPS) if far else map(opened, found)
    return inputs
