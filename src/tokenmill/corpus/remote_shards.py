"""Opens the shards and the tokenizer of a corpus at a URL."""

from __future__ import annotations

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import DataError
from tokenmill.core.retries import side_by_side
from tokenmill.corpus.chunk_cache import DOWNLOADS
from tokenmill.corpus.index import damaged
from tokenmill.corpus.manifest import Manifest, ShardEntry, TokenizerEntry
from tokenmill.corpus.remote_arrays import RemoteBytes, RemoteFile
from tokenmill.corpus.shard import Shard
from tokenmill.corpus.summed import sums_of

# Up to this size in all, indexes are read at once and searched at the speed of local ones.
WHOLE_INDEX_BYTES = 16 << 20


def open_shards(url: str, manifest: Manifest | None, in_memory: bool) -> list[Shard]:
    """Checks every file's size. No token is read, unless `in_memory`."""
    folder, name = os.path.split(url)
    found = _objects(folder, name, manifest)
    if manifest is None and f"{name}.origins" in found:
        raise DataError(
            f"{url}.json is missing. If the command that builds this corpus was interrupted, run "
            "it again; otherwise copy the file again."
        )
    entries: list[ShardEntry | None] = [*manifest.shards] if manifest else [None]
    small = sum(entry.files["idx"].size for entry in entries if entry) <= WHOLE_INDEX_BYTES

    def opened(entry: ShardEntry | None) -> Shard:
        stem = name + (entry.suffix if entry else "")
        files: dict[str, Any] = {}
        for end in entry.files if entry else ("idx", "bin"):
            path, sums = f"{folder}/{stem}.{end}", entry.files[end] if entry else None
            if (stat := found.get(f"{stem}.{end}")) is None:
                raise DataError(f"{path} is missing. Copy it again, or rebuild the corpus.")
            if stat.size is None:
                raise DataError(
                    f"{path}: its server gives no length, so it cannot be read by ranges. Copy the "
                    "corpus to a disk or an object store."
                )
            if sums and sums.size != stat.size:
                cause = f"it has {stat.size:,} bytes, and the manifest says {sums.size:,}"
                raise damaged(path, cause)
            file = RemoteFile(path, stat.size, stat, sums)
            whole = in_memory or (end == "idx" and small and stat.size <= WHOLE_INDEX_BYTES)
            files[end] = np.array(file.read(0, stat.size)) if whole else RemoteBytes(file)
        return Shard(f"{folder}/{stem}", entry, files)

    return side_by_side(opened, entries, DOWNLOADS)


def _objects(folder: str, name: str, manifest: Manifest | None) -> dict[str, remote.Stat]:
    """Shards take one listing. A single pair takes none: thousands may share its folder."""
    if manifest and any(shard.suffix for shard in manifest.shards):
        return remote.listing(folder, matching=f"{glob.escape(name)}*")
    ends = manifest.shards[0].files if manifest else ("idx", "bin", "origins")
    files = [f"{name}.{end}" for end in ends]
    stats = side_by_side(remote.stat, [f"{folder}/{file}" for file in files], DOWNLOADS)
    return {file: stat for file, stat in zip(files, stats, strict=True) if stat}


@contextmanager
def fetched_tokenizer(url: str, entry: TokenizerEntry) -> Iterator[str]:
    """A temporary copy of the folder at `url`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, sums in entry.files.items():
            content = remote.read(f"{url}/{name}")
            if sums_of(content) != sums:
                raise damaged(f"{url}/{name}", "it fails its checksum")
            Path(folder, name).write_bytes(content)
        yield folder
