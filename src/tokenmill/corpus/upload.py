"""Sends a staged corpus to a URL. The manifest goes last, and nothing opens without it."""

from __future__ import annotations

import glob
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.core import remote
from tokenmill.core.errors import TokenmillError
from tokenmill.core.keys import digest
from tokenmill.core.retries import ObjectChanged, side_by_side
from tokenmill.corpus.manifest import manifest_stamp, parse_manifest
from tokenmill.corpus.multipart import staged_uploads
from tokenmill.corpus.names import own_shard_suffixes
from tokenmill.corpus.writer import STAGED_MANIFEST, STAGED_TOKENIZER, staged_file

_CLEARED = "cleared"  # In the stage, once the old corpus is gone from the URL.
_UPLOADS = 4  # Files at a time. The parts of each go side by side too.


@contextmanager
def sole_publisher(stage: Path, url: str, stamp: str | None) -> Iterator[None]:
    """Keep other builds from sending files to `url`, while the manifest with `stamp` goes there.

    The claim is an object, and outlives a failure or a kill, since the corpus is then half sent.
    """
    claim, ours = f"{url}.publishing", digest(socket.gethostname(), str(stage))
    content = json.dumps({"stage": ours, "manifest": stamp}).encode()
    if not remote.replace(claim, None, content):
        held = remote.read_if_present(claim)
        theirs = {}
        with suppress(ValueError, TypeError):
            theirs = dict(json.loads(held or b"{}"))
        same = theirs.get("stage") == ours or theirs.get("manifest") == stamp
        free = held is None or same or theirs.get("manifest", "") == manifest_stamp(f"{url}.json")
        if not (free and remote.replace(claim, held, content)):
            raise TokenmillError(
                f"Another machine is sending another corpus to {url}. Wait for it, or use another "
                f"prefix. If that build has been given up, remove {claim} and run this again."
            )
    try:
        yield
    except ObjectChanged:
        remote.remove(claim)
        raise
    remote.remove(claim)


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
    old = remote.read_if_present(f"{url}.json")  # That of a corpus which is appended to.
    for each in pending.values():
        each.complete()
    for file in (stage / STAGED_TOKENIZER).glob("*"):
        staged[f"{url}.tokenizer/{file.name}"] = file

    def send(target: str) -> None:
        receipt = stage / f"sent{target.removeprefix(url).replace('/', '-')}"
        if not receipt.exists() or receipt.read_text() != str(remote.stat(target)):
            remote.upload(staged[target], target, receipt.with_name(f"parts-{receipt.name}"))
            receipt.write_text(str(remote.stat(target)))

    # Megatron knows no manifest: to it, an index means that the pair is whole.
    for indexes in (False, True):
        side_by_side(send, [each for each in staged if each.endswith(".idx") == indexes], _UPLOADS)
    if not remote.replace(f"{url}.json", old, content):
        raise ObjectChanged(
            f"Another program wrote {url}.json while this corpus went up, and their files may be "
            "mixed. Stop it, then run this again with --overwrite."
        )


def _clear(url: str, kept: set[str]) -> None:
    """Indexes and the manifest go first. Origins go last, since shards are found by them."""
    folder, stem = os.path.split(url)
    names = remote.listing(folder, matching=f"{glob.escape(stem)}*")
    present = {f"{folder}/{name}" for name in names} - kept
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
