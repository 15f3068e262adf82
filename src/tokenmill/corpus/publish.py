"""Moves a staged corpus into place, so that whatever opens at any moment is whole."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tokenmill.core import remote
from tokenmill.core.files import sync_folder
from tokenmill.corpus.manifest import parse_manifest
from tokenmill.corpus.names import own_shard_suffixes
from tokenmill.corpus.upload import upload
from tokenmill.corpus.writer import STAGED_MANIFEST, STAGED_TOKENIZER, staged_file

_CLEARED = "cleared"  # In the stage, once all that lies at the path belongs to the new corpus.


def publish(stage: Path, path: str) -> None:
    """Replace the corpus at `path`. After a kill at any step, calling this again completes it.

    Megatron knows no manifest, so a single pair's commit is its `.idx`. That of shards is the
    manifest. Shards that the manifest lists and the stage lacks are an earlier build's, and stay.
    """
    if remote.is_url(path):
        return upload(stage, path)
    manifest, folder = stage / STAGED_MANIFEST, os.path.dirname(path) or "."
    if manifest.exists():
        shards = list(enumerate(parse_manifest(manifest.read_bytes(), str(manifest)).shards))
        single = shards[0][1].suffix == ""
        if not (stage / _CLEARED).exists():
            kept = {s.suffix for n, s in shards if not staged_file(stage, n, "idx").exists()}
            _clear(path, kept, single=single)
            sync_folder(folder)
            (stage / _CLEARED).touch()
            sync_folder(stage)
        for number, shard in shards:
            for extension in shard.files.keys() - {"idx"}:
                _move(staged_file(stage, number, extension), f"{path}{shard.suffix}.{extension}")
        _move(stage / STAGED_TOKENIZER, f"{path}.tokenizer")
        sync_folder(folder)
        for number, shard in () if single else shards:
            _move(staged_file(stage, number, "idx"), f"{path}{shard.suffix}.idx")
        sync_folder(folder)
        os.replace(manifest, f"{path}.json")
        sync_folder(folder)
    _move(staged_file(stage, 0, "idx"), f"{path}.idx")
    sync_folder(folder)


def _move(staged: Path, path: str) -> None:
    if staged.exists():
        os.replace(staged, path)


def _clear(path: str, kept: set[str], *, single: bool) -> None:
    """Remove the old corpus, indexes first, so that Megatron cannot read a part of it either."""
    old = [] if kept else [path]
    old += [path + suffix for suffix in own_shard_suffixes(path) if suffix not in kept]
    for pair in old:
        Path(f"{pair}.idx").unlink(missing_ok=True)
    if not kept and not single:  # New shards of the same sizes would open under the old manifest.
        Path(f"{path}.json").unlink(missing_ok=True)
    sync_folder(os.path.dirname(path) or ".")
    for pair in old:
        for extension in ("bin", "mask", "origins"):  # Shards are found by the last.
            Path(f"{pair}.{extension}").unlink(missing_ok=True)
    if os.path.islink(tokenizer := f"{path}.tokenizer") and not kept:
        os.unlink(tokenizer)
    elif os.path.exists(tokenizer) and not kept:
        shutil.rmtree(tokenizer)
