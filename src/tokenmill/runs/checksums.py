"""A checkpoint's list of its files, with a checksum of each. Whoever reads a file checks it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.core.files import read_json, storage_errors
from tokenmill.core.ranks import Ranks

CHECKSUMS, STATE = "checksums.json", "state.json"
# Version 2 has the fields of version 1, and promises the list of checksums beside it.
STATE_FORMAT, STATE_VERSION = "tokenmill checkpoint", 2
MIRRORED_URL = ".url"  # In the working folder of a run at a URL.
STEP_FOLDER = re.compile(r"step-([0-9]{8,})")
_FORMAT, _VERSION = "tokenmill checksums", 1


@dataclass(frozen=True, kw_only=True)
class _Checksums:
    files: dict[str, str]  # Each path within the checkpoint, with its XXH3-128.


def file_hash(path: Path) -> str:
    hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 18))
    with storage_errors(path), open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            hasher.update(buffer[:size])
    return hasher.hexdigest()


def write_checksums(folder: Path, ranks: Ranks) -> None:
    """Every rank calls this, and reads only the files that it wrote: those are in its cache."""
    own = {
        path.relative_to(folder).as_posix(): file_hash(path)
        for path in folder.rglob("*")
        if _writer_of(path) == ranks.rank and path.is_file()
    }
    files = dict(sorted(entry for each in ranks.gather(own) for entry in each.items()))
    if ranks.is_main:
        save_config(folder / CHECKSUMS, _Checksums(files=files), format=_FORMAT, version=_VERSION)


def _writer_of(path: Path) -> int:
    found = re.match(r"rank-([0-9]+)\.", path.name)
    return int(found[1]) if found else 0


def listed_files(folder: Path) -> dict[str, str] | None:
    """None for a checkpoint of version 1, which has no list, and for any other folder."""
    path = folder / CHECKSUMS
    if _version(path, _FORMAT) is not None:
        return load_config(path, _Checksums, format=_FORMAT, version=_VERSION).files
    if _version(folder / STATE, STATE_FORMAT) == STATE_VERSION:
        raise damaged_file(path, "it is not a list of checksums")
    return None


def _version(path: Path, format: str) -> object:
    """None unless the file is there, and is of that format."""
    with suppress(TokenmillError):
        if isinstance(content := read_json(path), dict) and content.get("format") == format:
            return content.get("version")
    return None


def is_saved(path: Path) -> bool:
    """Whether an optional file or folder is there, or should be."""
    if path.exists():
        return True
    folder = _checkpoint_of(path)
    return any((folder / name).is_relative_to(path) for name in listed_files(folder) or ())


def verify_file(path: Path) -> None:
    """Refuse a file of a checkpoint that is not as it was saved. Any other file passes."""
    folder = _checkpoint_of(path)
    if (files := listed_files(folder)) is None:
        if not path.exists() and _is_checkpoint(folder):
            raise damaged_file(path)
    elif (expected := files.get(path.relative_to(folder).as_posix())) is None:
        raise damaged_file(path, f"{CHECKSUMS} does not list it")
    elif not path.exists() or file_hash(path) != expected:
        raise damaged_file(path)


def _checkpoint_of(path: Path) -> Path:
    """The folder that would list `path`: a task's files and a tensor's pieces lie below it."""
    folder = path.parent
    if folder.suffix == ".pieces":
        folder = folder.parent
    return folder.parent if folder.name.startswith("task-") and _has_tasks(folder) else folder


def _has_tasks(task_folder: Path) -> bool:
    """A user may have given a copy of a checkpoint the name of a task's folder."""
    return not (task_folder / STATE).exists() and _is_checkpoint(task_folder.parent)


def _is_checkpoint(folder: Path) -> bool:
    if STEP_FOLDER.fullmatch(folder.name) and folder.parent.name == "checkpoints":
        return True
    return bool(_version(folder / CHECKSUMS, _FORMAT) or _version(folder / STATE, STATE_FORMAT))


def damaged_file(path: Path, cause: str = "it fails its checksum") -> DataError:
    """The error for a file that cannot be used. In a run, it names the checkpoint before."""
    problem = f"{path} is damaged: {cause}." if path.exists() else f"{path} is missing."
    folder = _checkpoint_of(path)
    folder = folder.resolve() if folder.is_symlink() and folder.exists() else folder
    if not (found := STEP_FOLDER.fullmatch(folder.name)):
        return DataError(f"{problem} Restore it.")
    run = folder.parent.parent
    if (run / MIRRORED_URL).exists():
        problem += f" {run} is a copy of a run at a URL: remove it to fetch that again."
    earlier = [step for step in steps_in(folder.parent) if step < int(found[1])]
    before = folder.with_name(f"step-{earlier[-1]:08d}") if earlier else None
    return DataError(f"{problem} {how_to_go_back(folder, before)}")


def how_to_go_back(folder: object, before: object | None) -> str:
    if before is None:
        return "Restore it from a copy: the run has no earlier checkpoint."
    return f"Restore it, or remove {folder} to fall back on the checkpoint before, {before}."


def steps_in(root: Path) -> list[int]:
    with storage_errors(root):
        names = os.listdir(root) if root.is_dir() else []
    return sorted(int(found[1]) for name in names if (found := STEP_FOLDER.fullmatch(name)))
