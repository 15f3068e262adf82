"""Files, folders, globs and Lingvo's patterns to the files that they name, in a fixed order."""

from __future__ import annotations

import errno
import fnmatch
import glob
import logging
import os
import re
from collections.abc import Iterator

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, StorageError, did_you_mean
from tokenmill.core.files import storage_errors
from tokenmill.core.text import excerpt

_log = logging.getLogger(__name__)
_LINGVO_TYPES = {"text": "text", "tfrecord": "tfrecord", "tfrecord_gzip": "tfrecord"}
_SHARDS = re.compile(r"(.+)@(\d+|\*)([^/@]*)", re.DOTALL)
_NOT_DATA = re.compile(
    r"[._].*|(README|LICEN[CS]E)(\.(md|txt|rst))?|(dataset_info|dataset_dict|state)\.json"
    r"|Thumbs\.db|desktop\.ini|.*\.partial",
    re.DOTALL,
)


def files_named(name: str) -> list[tuple[str, str | None]]:
    """Each file, and the format if `name` states it. A path that exists is never a pattern."""
    kind, colon, patterns = name.partition(":")
    if colon and kind in _LINGVO_TYPES and not os.path.lexists(name):
        listed = [patterns] if os.path.lexists(patterns) else patterns.split(",")
        return [(path, _LINGVO_TYPES[kind]) for each in listed for path in _expanded(each)]
    return [(path, None) for path in _expanded(name)]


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
    return [(path, _LINGVO_TYPES[kind]) for path, _ in files_named(name)]


def shard_names(name: str) -> list[str]:
    """The files to write for `name@N`, or else `name` alone."""
    if not (shards := _SHARDS.fullmatch(name)):
        return [name]
    if shards[2] == "*" or not 0 < (count := int(shards[2])) < 100_000:
        raise ConfigError(f"{name} cannot be written. Give 1 to 99999 shards after the @.")
    return [f"{shards[1]}-{number:05d}-of-{count:05d}{shards[3]}" for number in range(count)]


def _expanded(name: str) -> list[str]:
    left_out: list[str] = []
    paths: list[str] = []
    if remote.is_url(name):
        paths = _objects(name, left_out)
    else:
        for match in _matches(name):
            paths += _walk(match, left_out, set()) if os.path.isdir(match) else [match]
    if left_out:
        more = f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else ""
        _log.warning(
            "Left out of %s as hidden or not data: %s%s. Name a file itself to have it read.",
            name,
            ", ".join(left_out[:5]),
            more,
        )
    if not paths:
        raise ConfigError(f"There are no files to read in {name}. Check the path.")
    return list(dict.fromkeys(paths))  # `data/**` matches folders and also what is in them.


def _matches(name: str) -> list[str]:
    if os.path.lexists(name):
        return [name]
    found: list[str] = []
    if len(name) < 4096 and "\0" not in name:
        if os.path.lexists(pattern := os.path.expanduser(name)):
            return [pattern]
        matches = glob.glob(_as_glob(pattern), recursive=True)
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


def _objects(url: str, left_out: list[str]) -> list[str]:
    """What the same name would mean on a disk, in the same order, from one listing."""
    if remote.is_file(url):
        return [url]
    parts = _as_glob(url.rstrip("/")).split("/")
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    if fixed < 3:
        raise ConfigError(f"{url} has a pattern in the name of its bucket. Name one bucket.")
    folder = "/".join(parts[:fixed])
    found: list[str] = []
    for names in sorted(name.split("/") for name in remote.listing(folder, deep=True)):
        if (below := _below_match(parts[fixed:], names)) is not None:
            skipped = any(map(_NOT_DATA.fullmatch, below))
            (left_out if skipped else found).append("/".join([folder, *names]))
    if not found and not left_out:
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


def _walk(folder: str, left_out: list[str], above: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        raise ConfigError(f"{folder} links back to a folder above it. Remove the link.")
    with storage_errors(folder), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        special = not (entry.is_file() or entry.is_dir() or entry.is_symlink())
        if special or _NOT_DATA.fullmatch(entry.name):
            left_out.append(entry.path)
        elif entry.is_dir():
            yield from _walk(entry.path, left_out, above | {real})
        else:
            yield entry.path
