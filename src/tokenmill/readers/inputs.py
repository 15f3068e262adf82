"""Turns what a user names into inputs, in a fixed order."""

from __future__ import annotations

import dataclasses
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.text import excerpt
from tokenmill.readers.formats import read_blocks
from tokenmill.readers.names import files_named
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.python_data import IterableInput, TableInput, is_table
from tokenmill.readers.records import Damage, Input, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import STDIN, Stream, open_bytes

_PROBE_BYTES = 4096
_BY_CONTENT = ReadOptions()


class FileInput:
    def __init__(self, name: str, options: ReadOptions = _BY_CONTENT) -> None:
        self.name = self.path = STDIN
        self.size: int | None = None
        self._options = options
        if remote.is_url(name):
            self.name = self.path = name
            self.size = remote.require_object(name).size
        elif name != "-":
            self.name, self.path = name, os.path.abspath(name)
            with storage_errors(name):
                status = os.stat(name)
            self.size = status.st_size if stat.S_ISREG(status.st_mode) else None

    def stamp(self) -> str | None:
        """Size and time, and a hash of three pages, for tools that set the time back.

        For an object, its size and ETag.
        """
        if self.size is None:
            return None
        if remote.is_url(self.path):
            found = remote.require_object(self.path)
            return f"{found.size}-{found.version}"
        with storage_errors(self.name), open_bytes(self.path) as file:
            status = os.fstat(file.fileno())
            last = max(status.st_size - _PROBE_BYTES, 0)
            pages = [os.pread(file.fileno(), _PROBE_BYTES, at) for at in {0, last // 2, last}]
        probe = xxhash.xxh3_64_hexdigest(b"".join(sorted(pages)))
        return f"{status.st_size}-{status.st_mtime_ns}-{probe}"

    def blocks(
        self, keys: Sequence[str] | None, start: InputPosition, optional: Sequence[str] = ()
    ) -> Iterator[InputBlock]:
        wanted, good = Wanted.of(keys, optional), start.lines
        with storage_errors(self.name), open_bytes(self.path) as file:
            try:
                for block in read_blocks(Stream(self.name, file), wanted, start, self._options):
                    good = block.stop.lines
                    yield block
            except Damage as damage:
                last = f"The last good line is {good}" if good else "No line could be read"
                raise DataError(
                    f"{self.name}: {damage}. {last}. Restore the file, or fetch it again."
                ) from None


def require_unchanged(source: Input, stamp: str | None) -> None:
    if source.stamp() != stamp:
        raise DataError(
            f"{source.name} changed during the build. Run this again when it is complete."
        )


def find_inputs(names: Any, options: ReadOptions = _BY_CONTENT) -> list[Input]:
    """`names` is a path, a list or tuple of paths, or Python data.

    Strings in a list, tuple or set are always paths. From any other iterable they are texts.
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
        return _files(paths if isinstance(names, list | tuple) else sorted(paths), options)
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


def _files(names: list[str], options: ReadOptions) -> list[Input]:
    if names.count("-") > 1:
        raise ConfigError("The input - is given twice, but stdin can be read only once.")
    inputs: list[Input] = []
    for name in names:
        for path, kind in [(name, None)] if name == "-" else files_named(name):
            stated = dataclasses.replace(options, input_format=kind) if kind else options
            inputs.append(FileInput(path, stated))
    return inputs
