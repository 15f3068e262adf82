"""Sends a staged corpus to a URL. The manifest goes last, and nothing opens without it."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill.core import remote
from tokenmill.corpus.manifest import parse_manifest
from tokenmill.corpus.multipart import staged_uploads
from tokenmill.corpus.names import own_shard_suffixes
from tokenmill.corpus.writer import STAGED_MANIFEST, STAGED_TOKENIZER, staged_file

_CLEARED = "cleared"  # In the stage, once the old corpus is gone from the URL.
_UPLOADS = 4  # Files at a time. The parts of each go side by side too.


def upload(stage: Path, url: str) -> None:
    """As `publish`. After a kill, files that had arrived whole are not sent again.

    A file that the manifest lists and the stage lacks must be at the URL already.
    """
    content = (stage / STAGED_MANIFEST).read_bytes()
    shards = parse_manifest(content, str(stage / STAGED_MANIFEST)).shards
    listed = {
        f"{url}{shard.suffix}.{end}": staged_file(stage, number, end)
        for number, shard in enumerate(shards)
        for end in shard.files
    }
    staged = {target: file for target, file in listed.items() if file.exists()}
    pending = staged_uploads(stage)
    if not (stage / _CLEARED).exists():
        _clear(url, listed.keys() - staged.keys() - pending.keys())
        (stage / _CLEARED).touch()
    for each in pending.values():
        each.complete()
    for file in (stage / STAGED_TOKENIZER).glob("*"):
        staged[f"{url}.tokenizer/{file.name}"] = file

    def send(target: str) -> None:
        receipt = stage / f"sent{target.removeprefix(url).replace('/', '-')}"
        if not receipt.exists() or receipt.read_text() != str(remote.stat(target)):
            remote.upload(staged[target], target)
            receipt.write_text(str(remote.stat(target)))

    with ThreadPoolExecutor(_UPLOADS) as pool:
        # Megatron knows no manifest: to it, an index means that the pair is whole.
        for indexes in (False, True):
            list(pool.map(send, [each for each in staged if each.endswith(".idx") == indexes]))
    remote.write(f"{url}.json", content)


def _clear(url: str, kept: set[str]) -> None:
    """Indexes and the manifest go first. Origins go last, since shards are found by them."""
    folder = os.path.dirname(url)
    present = {f"{folder}/{name}" for name in remote.listing(folder)} - kept
    pairs = [url + suffix for suffix in ("", *own_shard_suffixes(url))]
    old = [f"{pair}.idx" for pair in pairs]
    if not kept:
        old.append(f"{url}.json")
    old += [f"{pair}.{end}" for pair in pairs for end in ("bin", "mask", "origins")]
    for target in old:
        if target in present:
            remote.remove(target)
    for name in () if kept else remote.listing(f"{url}.tokenizer"):
        remote.remove(f"{url}.tokenizer/{name}")
