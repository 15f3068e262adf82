"""A part: a run of documents in one file, as the columns in `COLUMNS` end to end."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenmill.core.arrays import offsets_of
from tokenmill.core.errors import StorageError
from tokenmill.corpus.documents import Documents, join_hashes, shard_edges
from tokenmill.jobs.storage import Storage

COLUMNS = ("lengths", "sequence_counts", "lines", "tokens", "mask")
_READ_BYTES = 16 << 20


class Run(msgspec.Struct, frozen=True):
    """Documents of a part, by where each column's values for them lie in its file."""

    path: str
    documents: int
    sequences: int
    tokens: int
    content: int
    columns: dict[str, tuple[int, int]]  # Start and size, in bytes.
    checksum: str = ""  # Of the file, if the run is all of it.


def write_part(storage: Storage, path: str, blocks: list[Documents]) -> Run:
    chunks, columns, size = [], {}, 0
    for column in COLUMNS:
        if getattr(blocks[0], column) is None:
            continue
        arrays = [getattr(block, column) for block in blocks]
        if column not in ("tokens", "mask"):
            arrays = [array.astype("<i8") for array in arrays]
        chunks += [array.view(np.uint8).data for array in arrays]
        columns[column] = size, sum(array.nbytes for array in arrays)
        size += columns[column][1]
    storage.write(path, chunks)
    hasher, documents, content = xxhash.xxh3_64(), 0, 0
    for chunk in chunks:
        hasher.update(chunk)
    for block in blocks:
        content = join_hashes(content, documents, block.content_hash)
        documents += len(block)
    sequences, tokens = columns["lengths"][1] // 8, sum(len(block.tokens) for block in blocks)
    return Run(path, documents, sequences, tokens, content, columns, hasher.hexdigest())


def is_intact(storage: Storage, part: Run) -> bool:
    """Parts are not flushed to disk, so a power cut may have left anything."""
    hasher, size = xxhash.xxh3_64(), sum(size for _, size in part.columns.values())
    try:
        for start in range(0, size, _READ_BYTES):
            hasher.update(storage.read(part.path, start, _READ_BYTES))
    except StorageError:
        return False
    return hasher.hexdigest() == part.checksum


def read_exactly(storage: Storage, path: str, start: int, size: int) -> bytes:
    content = storage.read(path, start, size) if size else b""
    if len(content) != size:
        raise StorageError(f"The part {path} is cut short. Run this again to remake it.")
    return content


def cut_part(storage: Storage, part: Run, dtype: np.dtype[Any], room: int, size: int) -> list[Run]:
    """The runs of `part` for a shard with `room` tokens left, and for shards of `size` after it."""
    kinds = {"tokens": dtype, "mask": np.dtype("u1")}
    arrays: dict[str, Any] = {
        column: np.frombuffer(read_exactly(storage, part.path, *place), kinds.get(column, "<i8"))
        for column, place in part.columns.items()
    }
    documents = Documents(**arrays)
    tokens, sequences = documents.token_offsets, offsets_of(documents.sequence_counts)
    runs = []
    for start, stop in shard_edges(tokens, room, size):
        run, columns = documents.part(start, stop), {}
        firsts = {"lengths": sequences[start], "tokens": tokens[start], "mask": tokens[start]}
        for column, (at, _) in part.columns.items():
            values = getattr(run, column)
            columns[column] = at + int(firsts.get(column, start)) * values.itemsize, values.nbytes
        counts = len(run), len(run.lengths), len(run.tokens)
        runs.append(Run(part.path, *counts, run.content_hash, columns))
    return runs
