"""Moves a staged corpus into place, so that whatever opens at any moment is whole."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tokenmill.core.files import sync_folder
from tokenmill.corpus.manifest import parse_manifest
from tokenmill.corpus.writer import STAGED_MANIFEST, STAGED_TOKENIZER, staged_file


def publish(stage: Path, path: str) -> None:
    """Replace the corpus at `path`. After a kill at any step, calling this again completes it.

    Megatron knows no manifest, so the `.idx` is the commit: the old one goes first, and the new
    one comes last.
    """
    index, manifest = staged_file(stage, 0, "idx"), stage / STAGED_MANIFEST
    if not index.exists():
        return
    folder = os.path.dirname(path) or "."
    Path(f"{path}.idx").unlink(missing_ok=True)
    sync_folder(folder)
    if manifest.exists():
        (shard,) = parse_manifest(manifest.read_bytes(), str(manifest)).shards
        for extension in ("bin", "origins", "mask"):
            if extension not in shard.files:
                Path(f"{path}.{extension}").unlink(missing_ok=True)
            elif (staged := staged_file(stage, 0, extension)).exists():
                os.replace(staged, f"{path}.{extension}")
        if (stage / STAGED_TOKENIZER).exists():
            if os.path.exists(f"{path}.tokenizer"):
                shutil.rmtree(f"{path}.tokenizer")
            os.replace(stage / STAGED_TOKENIZER, f"{path}.tokenizer")
        os.replace(manifest, f"{path}.json")
    sync_folder(folder)
    os.replace(index, f"{path}.idx")
    sync_folder(folder)
