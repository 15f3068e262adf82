"""The names of shards, and which corpora a folder holds."""

from __future__ import annotations

import glob
import os
import re

from tokenmill.core import remote

_SHARD = re.compile(r"(.*)(-\d{5,})", re.DOTALL)


def shard_suffix(number: int) -> str:
    return f"-{number:05}"


def _stems(files: list[str], extension: str) -> set[str]:
    return {file.removesuffix(extension) for file in files if file.endswith(extension)}


def _listed(folder: str, start: str = "") -> list[str]:
    """At least the names that begin with `start`."""
    if remote.is_url(folder):
        return list(remote.listing(folder, matching=f"{glob.escape(start)}*"))
    return os.listdir(folder or ".") if os.path.isdir(folder or ".") else []


def _shards(files: list[str]) -> set[str]:
    """A shard has origins, unlike a bare pair, and no manifest, unlike a corpus of that name."""
    return set(filter(_SHARD.fullmatch, _stems(files, ".origins") - _stems(files, ".json")))


def _suffixes(name: str, stems: set[str]) -> list[str]:
    return sorted(m[2] for stem in stems if (m := _SHARD.fullmatch(stem)) and m[1] == name)


def own_shard_suffixes(path: str) -> list[str]:
    """The shards of `path` that lie on disk, whatever has become of its manifest."""
    folder, name = os.path.split(path)
    return _suffixes(name, _shards(_listed(folder, name)))


def foreign_shard_suffixes(path: str) -> list[str]:
    """Other corpora that have the names which shards of `path` would take."""
    folder, name = os.path.split(path)
    files = _listed(folder, name)
    return _suffixes(name, (_stems(files, ".idx") | _stems(files, ".bin")) - _shards(files))


def corpora_in(folder: str, extension: str = ".idx") -> list[str]:
    """Names in Megatron's order, that of strings. A sharded corpus counts once."""
    files = _listed(folder)
    shards = _shards(files)
    owners = {shard.rpartition("-")[0] for shard in shards}
    return sorted(_stems(files, extension) - shards | owners)
