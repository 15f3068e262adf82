"""Files, folders, globs and Lingvo's patterns to the files that they name, in a fixed order."""

from __future__ import annotations

import errno
import fnmatch
import glob
import logging
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, StorageError, did_you_mean
from tokenmill.core.text import excerpt
from tokenmill.readers.not_data import (
    NOT_DATA,
    is_bookkeeping,
    is_hidden,
    is_not_data,
    require_one_split,
    warn_of_mixed_splits,
    warn_of_repeats,
    without_side_files,
    without_unlisted,
)
from tokenmill.readers.tally import Tally
from tokenmill.readers.walking import could_be_data, files_below, glob_matches

_log = logging.getLogger(__name__)
_LINGVO_TYPES = {"text": "text", "tfrecord": "tfrecord", "tfrecord_gzip": "tfrecord"}
_MEMBERS = re.compile(r"(\w+://[^/]*/.*?|(?!\w+://).+?)::(.+)", re.DOTALL)
# In hf://datasets/user/repo@1a2b, what follows the @ is a revision.
_SHARDS = re.compile(r"(?!hf://(?:[^/]+/){1,2}[^/]+\Z)(.+)@(\d+|\*)([^/@]*)", re.DOTALL)


class NamedFile(NamedTuple):
    path: str
    kind: str | None = None  # The format, if the name states it.
    members: str | None = None  # A pattern for those of an archive, or for a workbook's sheets.


def files_named(
    name: str, tally: Tally | None = None, *, any_text: bool = False
) -> list[NamedFile]:
    """A path that exists is never a pattern. What is left out is logged and added to `tally`.

    With `any_text`, code and logs count as data.
    """
    kind, colon, patterns = name.partition(":")
    if colon and kind in _LINGVO_TYPES and not os.path.lexists(name):
        listed = [patterns] if os.path.lexists(patterns) else patterns.split(",")
        paths = [path for each in listed for path in _expanded(each, tally, any_text=True)]
        return [NamedFile(path, _LINGVO_TYPES[kind]) for path in paths]
    members = None
    if (marked := _MEMBERS.fullmatch(name)) and not os.path.lexists(name):
        name, members = marked.groups()
    return [NamedFile(path, None, members) for path in _expanded(name, tally, any_text=any_text)]


def counted(name: str) -> int | None:
    """The N of `iota:N`, whose records are the numbers below it. None for any other name."""
    if not name.startswith("iota:"):
        return None
    if not re.fullmatch(r"[0-9]{1,18}", name[5:]):
        raise ConfigError(f"{excerpt(name)} has no number of records. Write it as iota:100.")
    return int(name[5:])


def typed_files(name: str) -> list[tuple[str, str]]:
    """Each file and its format, which `name` must state."""
    kind, colon, _ = name.partition(":")
    if not colon or "/" in kind:
        raise ConfigError(
            f"The file pattern {name} has no type. Put text:, tfrecord: or tfrecord_gzip: in front."
        )
    if kind not in _LINGVO_TYPES:
        hint = did_you_mean(kind, [*_LINGVO_TYPES, "iota"])
        raise ConfigError(f"The file pattern {name} has the unknown type {kind!r}. {hint}")
    return [(path, _LINGVO_TYPES[kind]) for path, *_ in files_named(name)]


def shard_names(name: str) -> list[str]:
    """The files to write for `name@N`, or else `name` alone."""
    if not (shards := _SHARDS.fullmatch(name)):
        return [name]
    if shards[2] == "*" or not 0 < (count := int(shards[2])) < 100_000:
        raise ConfigError(f"{name} cannot be written. Give 1 to 99999 shards after the @.")
    return [f"{shards[1]}-{number:05d}-of-{count:05d}{shards[3]}" for number in range(count)]


def _expanded(name: str, total: Tally | None, *, any_text: bool) -> list[str]:
    tally = Tally()
    if remote.is_url(name):
        if remote.is_file(name):
            return [name]
        paths, whole_folder = _objects(name, tally), _takes_all(name, glob.has_magic(name))
    else:
        matches = _matches(name, tally)
        is_pattern = matches not in ([name], [os.path.expanduser(name)])
        if not is_pattern and not os.path.isdir(matches[0]):
            return matches
        kept = (
            _without(matches, lambda path: _is_chance_match(name, path), tally)
            if is_pattern
            else matches
        )
        paths = list(files_below(kept, tally))
        whole_folder = _takes_all(name, is_pattern) or any(map(os.path.isdir, kept))
    paths = without_unlisted(list(dict.fromkeys(paths)), tally)
    if whole_folder and not any_text:
        paths = without_side_files(paths, tally)
    left_out = " ".join(tally.left_out_lines())
    if not paths:
        raise ConfigError(f"There are no files to read in {name}. {left_out or 'Check the path.'}")
    if total is not None:
        total.add(tally)
    if left_out:
        _log.warning("%s Name a file itself to have it read.", left_out)
    warn_of_mixed_splits(name, paths)
    warn_of_repeats(paths)
    _warn_of_twins(paths)
    return paths


def _takes_all(name: str, is_pattern: bool) -> bool:
    """Whether `name` means all that is in a folder, as `data` and `data/*` do."""
    return not is_pattern or not name.rstrip("/").rpartition("/")[2].strip("*.")


def _is_chance_match(pattern: str, path: str) -> bool:
    if _takes_all(pattern, is_pattern=True) and path.rstrip("/") not in (".", pattern.rstrip("*/")):
        return not could_be_data(path)
    return is_bookkeeping(os.path.basename(path))


def _without(paths: list[str], unwanted: Callable[[str], bool], tally: Tally) -> list[str]:
    kept = []
    for path in paths:
        if unwanted(path):
            tally.leave_out(NOT_DATA, path)
        else:
            kept.append(path)
    return kept


def _warn_of_twins(paths: list[str]) -> None:
    """A link beside its target is read twice, as `cat` would. Some users weight a file so."""
    if remote.is_url(paths[0]) or not any(map(os.path.islink, paths)):
        return
    firsts: dict[str, str] = {}
    for path in paths:
        if (first := firsts.setdefault(os.path.realpath(path), path)) != path:
            _log.warning("%s and %s are links to one file, which is read twice.", first, path)
            return


def _matches(name: str, tally: Tally) -> list[str]:
    if os.path.lexists(name):
        return [name]
    found: list[str] = []
    if len(name) < 4096 and "\0" not in name:
        if os.path.lexists(pattern := os.path.expanduser(name)):
            return [pattern]
        matches = glob_matches(_as_glob(pattern), tally)
        found = sorted(matches, key=lambda path: path.split(os.sep))
        if _SHARDS.fullmatch(pattern):
            _require_every_shard(name, found)
    if not found:
        shown = name if len(name) < 300 and name.isprintable() and name else excerpt(name)
        cause = "no file matches" if glob.has_magic(name) else os.strerror(errno.ENOENT).lower()
        raise StorageError(
            f"{shown}: {cause.replace('directory', 'folder')}. Check the path. (In Python, "
            "strings in a list are paths: pass texts as iter(texts).)"
        )
    return found


def _as_glob(name: str) -> str:
    if not (shards := _SHARDS.fullmatch(name)):
        return name
    count = "?????" if shards[2] == "*" else f"{int(shards[2]):05d}"
    return f"{shards[1]}-?????-of-{count}{shards[3]}"


def _objects(url: str, tally: Tally) -> list[str]:
    """What the same name would mean on a disk, in the same order, from one listing."""
    parts = _as_glob(url.rstrip("/")).split("/")
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    if fixed < 3:
        raise ConfigError(f"{url} has a pattern in the name of its bucket. Name one bucket.")
    folder = "/".join(parts[:fixed])
    found: list[str] = []
    first = parts[fixed].replace("**", "*") if fixed < len(parts) else "*"
    listed = remote.listing(folder, deep=True, matching=first)
    for names in sorted(name.split("/") for name in listed):
        if (below := _below_match(parts[fixed:], names)) is not None:
            path = "/".join([folder, *names])
            if below and below[-1] == "dataset_dict.json":
                require_one_split(path.rpartition("/")[0])
            by_chance = bool(below) or _takes_all(url, is_pattern=True)
            unwanted = is_not_data if by_chance else is_bookkeeping
            if any(map(is_hidden, below)) or unwanted(names[-1]):
                tally.leave_out(NOT_DATA, path)
            else:
                found.append(path)
    if not found and not tally.left_out:
        raise StorageError(f"{url}: no object matches. Check the URL.")
    if _SHARDS.fullmatch(url):
        _require_every_shard(url, found)
    return found


def _below_match(pattern: list[str], names: list[str]) -> list[str] | None:
    """The names that follow the longest match of `pattern`; None if there is no match."""
    if not pattern:
        return names
    visible = bool(names) and (not names[0].startswith(".") or pattern[0].startswith("."))
    if pattern[0] == "**":
        deeper = _below_match(pattern, names[1:]) if visible else None
        return _below_match(pattern[1:], names) if deeper is None else deeper
    if visible and fnmatch.fnmatchcase(names[0], pattern[0]):
        return _below_match(pattern[1:], names[1:])
    return None


def _require_every_shard(name: str, paths: list[str]) -> None:
    present, checked = set(paths), set()
    for path in paths:
        match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})([^/]*)", path, re.DOTALL)
        if match and match.groups() not in checked:
            checked.add(match.groups())
            for number in range(int(match[2])):
                if (shard := f"{match[1]}-{number:05d}-of-{match[2]}{match[3]}") not in present:
                    raise StorageError(
                        f"{name}: the shard {shard} is missing. Restore it, or name the others "
                        "with a glob."
                    )
