"""Writes TFRecord files: plain or gzipped, one or in shards."""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, atomic_write, storage_errors
from tokenmill.readers import records as limits
from tokenmill.readers.example import encode_example
from tokenmill.readers.names import shard_names
from tokenmill.readers.tfrecord import frame


def write_tfrecords(
    path: StrPath, records: Iterable[bytes | Mapping[str, Any]], *, compress: bool | None = None
) -> list[str]:
    """Write bytes as they are and mappings as tf.Examples. Returns the files' names.

    `name@N` deals the records in turn to N shards. Files are gzipped if `compress` is set, by
    default if `path` ends in `.gz`. They replace what is there once every record is written.
    """
    if isinstance(records, Mapping | bytes | str):
        raise ConfigError("records is a single record. Put it in a list.")
    paths = shard_names(os.fspath(path))
    if compress is None:
        compress = paths[0].endswith(".gz")
    with storage_errors(path):
        Path(paths[0]).parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stored = [stack.enter_context(atomic_write(each)) for each in paths]
        files: list[Any] = stored
        if compress:  # With no name and no time in the header, equal records give equal files.
            files = [stack.enter_context(gzip.GzipFile("", "wb", 6, f, mtime=0)) for f in files]
        for number, record in enumerate(records):
            try:
                content = _content(record)
            except DataError as error:
                raise DataError(f"{path}, record {number + 1}: {error}") from None
            files[number % len(files)].write(frame(content))
        for file, below in zip(files, stored, strict=True):  # A full disk must show before renames.
            if compress:
                file.close()
            below.flush()
        if len(paths) > 1:
            # The first shard is renamed last. While it is missing, `name@N` is refused, so a kill
            # cannot leave old and new shards that pass for one set.
            Path(paths[0]).unlink(missing_ok=True)
    return paths


def _content(record: object) -> bytes:
    if isinstance(record, Mapping):
        record = encode_example(record)
    if not isinstance(record, bytes | bytearray | memoryview):
        raise DataError(f"it is of type {type(record).__name__}. Give bytes or a dict of features.")
    if len(content := bytes(record)) > limits.MAX_RECORD_BYTES:
        raise DataError(f"it has {len(content):,} bytes, too many to read back. Split it.")
    return content
