"""Walks folders and globs on a disk. Links are followed, and none leads round in a circle."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator

from tokenmill.core.errors import ConfigError
from tokenmill.core.files import storage_errors
from tokenmill.readers.not_data import NOT_DATA, is_hidden, is_not_data, require_one_split
from tokenmill.readers.tally import Tally


def absolute_path(name: str) -> str:
    """Unlike `abspath`, it lets `link/..` mean the folder above the link's target."""
    parts = name.split(os.sep)
    if ".." not in parts:
        return os.path.abspath(name)
    after = len(parts) - parts[::-1].index("..")
    above = os.path.realpath(os.sep.join(parts[:after]))
    return os.path.normpath(os.path.join(above, *parts[after:]))


class _Entered:
    """The folders that one walk has been in. Links can lead to one by countless ways."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._seen: dict[str, str] = {}  # The first name of each.

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Sorted by name. A folder gives them only once."""
        real = os.path.realpath(folder)
        if self._seen and os.path.islink(folder):
            holder = os.path.realpath(os.path.dirname(folder))
            if os.path.commonpath([real, holder]) == real:
                raise ConfigError(f"{folder} links back to a folder above it. Remove the link.")
        if real in self._seen:
            if self._seen[real] != os.path.normpath(folder):  # `**/*` matches it at each level.
                self._tally.leave_out("a folder that is read under another name", folder)
            return []
        self._seen[real] = os.path.normpath(folder)
        with storage_errors(folder), os.scandir(folder or ".") as listing:
            return sorted(listing, key=lambda entry: entry.name)


def glob_matches(pattern: str, tally: Tally) -> list[str]:
    """`glob`'s own `**` follows a circle of links until the system refuses the path."""
    parts = pattern.split(os.sep)
    if "**" not in parts:
        return glob.glob(pattern)
    at = parts.index("**")
    before, rest = os.sep.join([*parts[:at], ""]), os.sep.join(parts[at + 1 :])
    tops = glob.glob(before) if before else [""]
    if not rest:  # Whoever walks these folders finds all that is below them.
        return [top or "." for top in tops]
    entered, found = _Entered(tally), []
    waiting = sorted(tops, reverse=True)
    while waiting:
        folder = waiting.pop()
        if entries := entered.entries(folder):
            found += glob_matches(os.path.join(glob.escape(folder), rest), tally)
        below = (os.path.join(folder, each.name) for each in entries[::-1] if each.name[0] != ".")
        waiting += filter(os.path.isdir, below)
    return found


def files_below(matches: list[str], tally: Tally) -> Iterator[str]:
    """Each of `matches` that is no folder, and the files that could be data below the others."""
    entered = _Entered(tally)
    waiting = matches[::-1]
    while waiting:
        path = waiting.pop()
        if os.path.isdir(path):
            entries = entered.entries(path)
            names = {entry.name for entry in entries}
            if "dataset_dict.json" in names:
                require_one_split(path)
            if {"blobs", "snapshots"} <= names:
                raise ConfigError(
                    f"{path} is a cache of the Hugging Face hub, which holds each file under "
                    f"several names. Name one folder in {os.path.join(path, 'snapshots')}."
                )
            kept = []
            for entry in entries:
                if not could_be_data(entry.path):
                    tally.leave_out(NOT_DATA, entry.path)
                else:
                    kept.append(entry.path)
            waiting += kept[::-1]
        elif os.path.isfile(path) or not os.path.exists(path):  # Opening a broken link names it.
            yield path
        else:
            tally.leave_out("a pipe, a socket or a device", path)


def could_be_data(path: str) -> bool:
    name = os.path.basename(path.rstrip(os.sep))
    return not is_hidden(name) if os.path.isdir(path) else not is_not_data(name)
