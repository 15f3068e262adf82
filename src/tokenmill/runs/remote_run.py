"""A run folder at a URL: training works in a local folder, which is mirrored to it.

`RunFolder(fetch_run(run_dir))` opens a run wherever it is, and `mirror_run(folder.path)` follows
each checkpoint, on one rank. For a local run, neither does anything.
"""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import TokenmillError
from tokenmill.runs.mirror import (
    CHECKPOINT,
    COMMIT,
    SOURCE,
    Commit,
    file_hash,
    locked,
    note_commit,
    parse_commit,
    run_files,
    seen_commit,
)


def mirror_run(folder: Path) -> None:
    """Send what is new in a folder that `fetch_run` gave, then drop the checkpoints it dropped."""
    if not (folder / SOURCE).exists():
        return
    with locked(folder):
        url = (folder / SOURCE).read_text()
        if remote.working_path(url).resolve() != folder.resolve():  # A copy is a local run.
            return
        content = remote.read_if_present(f"{url}/{COMMIT}")
        if content != seen_commit(folder):
            raise TokenmillError(
                f"{url} was changed by another machine while this one trained. Stop one of them, "
                "then run this again: it goes on from what the URL holds."
            )
        if content is None:
            _commit(url, folder, Commit({}))  # Marks the folder as a run's, whatever follows.
        old, files = parse_commit(content, url).files, {}
        for name in run_files(folder):
            fixed = CHECKPOINT.fullmatch(name) and name in old
            files[name] = old[name] if fixed else file_hash(folder / name)
            if files[name] != old.get(name):
                remote.upload(folder / name, f"{url}/{name}")
        link = folder / "best"
        _commit(url, folder, Commit(files, os.readlink(link) if link.is_symlink() else None))
        for name in remote.listing(url, deep=True).keys() - files.keys():
            if name in old or CHECKPOINT.fullmatch(name):
                remote.remove(f"{url}/{name}")


def _commit(url: str, folder: Path, commit: Commit) -> None:
    content = msgspec.json.format(msgspec.json.encode(commit), indent=1) + b"\n"
    remote.write(f"{url}/{COMMIT}", content)
    note_commit(folder, content)
