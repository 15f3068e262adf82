"""Turns what a user names into inputs, in a fixed order."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.readers.jsonl import JsonLinesBlock
from tokenmill.readers.lines import line_blocks
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Block, Input, Position

_PROBE_BYTES = 4096


class FileInput:
    def __init__(self, name: StrPath) -> None:
        self.name = os.fspath(name)
        self.path = os.path.abspath(name)
        with storage_errors(name):
            status = os.stat(name)
        if stat.S_ISDIR(status.st_mode):
            raise ConfigError(f"{self.name} is a folder. Name the files in it.")
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None

    def stamp(self) -> str | None:
        """Size and time, and a hash of three pages, for tools that set the time back."""
        if self.size is None:
            return None
        with storage_errors(self.name), open(self.path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            last = max(status.st_size - _PROBE_BYTES, 0)
            pages = [os.pread(file.fileno(), _PROBE_BYTES, at) for at in {0, last // 2, last}]
        probe = xxhash.xxh3_64_hexdigest(b"".join(sorted(pages)))
        return f"{status.st_size}-{status.st_mtime_ns}-{probe}"

    def blocks(
        self, keys: Sequence[str], start: Position, optional: Sequence[str] = ()
    ) -> Iterator[Block]:
        with storage_errors(self.name), open(self.path, "rb") as file:
            if start.offset:
                file.seek(start.offset)
            for lines in line_blocks(file, self.name, start):
                yield JsonLinesBlock(lines, tuple(keys), lines.stop.offset)


def find_inputs(names: Any, options: ReadOptions = ReadOptions()) -> list[Input]:  # noqa: B008
    listed = [names] if isinstance(names, str | os.PathLike) else list(names)
    if not listed:
        raise ConfigError("No input was given. Name at least one file.")
    return [FileInput(name) for name in listed]
