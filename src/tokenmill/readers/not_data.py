"""Which files of a folder or an archive are plainly not the data, judged by their names."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.text import printable
from tokenmill.readers.suffixes import COMPRESSED, FOREIGN, PROSE, SIDE, format_of, suffix_of
from tokenmill.readers.tally import Tally

_log = logging.getLogger(__name__)
NOT_DATA = "hidden or not data"
SIDE_FILE = "code, settings or logs; --document-per reads them"
_HIDDEN = re.compile(r"[._].*|~\$.*", re.DOTALL)
_ABOUT_DATA = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notices?|citation|changelog|authors|contributing)"
    r"(\.(md|txt|rst|cff|bib|html))?"
    r"|(md5|sha\d+|check)sums?(\.txt)?|requirements\.txt|thumbs\.db|desktop\.ini"
    r"|licen[cs]es\.json|(.*[-_])?urls([-_]\w+)?\.txt)"
    r"|(README|LICEN[CS]E)[-_.][\w.-]*(?<!\.jsonl)"
    r"|Makefile|Dockerfile|VERSION|MANIFEST\.in"
    r"|.*\.(partial|incomplete|crdownload|lock|crc|md5|sha\d+)"
    r"|.+\.\w+(~|\.bak|\.tmp|\.aria2)",
    re.DOTALL,
)
_OF_DATASETS = re.compile(
    r"(dataset_infos?|dataset_dict|state|croissant)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"
)
_URL_LIST = re.compile(r"(^|/)urls/[^/]*\.txt$")  # Where Dolma and RedPajama say what to fetch.
_SHARD_NUMBER = re.compile(r"(?<![^-_./])\d+(-of-\d+(-[0-9a-f]+)?)?(?=\.[^/]*$|$)")
_SAMPLE = re.compile(r"(?i)(^|/)samples?([-_][^/]*)?/")
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(test)|(valid(?:ation)?|val|dev))(?![a-z])")


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.fullmatch(name))


def is_bookkeeping(name: str) -> bool:
    """Whether Hugging Face's `datasets` keeps such a file beside its data."""
    return bool(_OF_DATASETS.fullmatch(name))


def is_not_data(name: str) -> bool:
    """For one part of a path."""
    about = _ABOUT_DATA.fullmatch(name) or suffix_of(name) in FOREIGN
    return bool(about) or is_hidden(name) or is_bookkeeping(name)


def without_side_files(paths: list[str], tally: Tally) -> list[str]:
    """Code and logs are the data only where nothing likelier is. So is Markdown beside records."""
    suffixes = {path: suffix_of(path) for path in paths}
    likely = {suffix for suffix in suffixes.values() if format_of(suffix)}
    if not likely:
        return paths
    side = SIDE | PROSE if {format_of(each) for each in likely} - {"text", "html"} else SIDE
    kept = []
    for path in paths:
        if suffixes[path] in side:
            tally.leave_out(SIDE_FILE, path)
        elif side != SIDE and _URL_LIST.search(path):
            tally.leave_out(NOT_DATA, path)
        else:
            kept.append(path)
    return kept


def _json_object(path: str) -> dict[str, object]:
    with storage_errors(path), remote.open_file(path) as file:
        content = file.read(16 << 20)
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        raise DataError(f"{path} is not valid JSON. Restore it, or save the data again.") from None
    return found if isinstance(found, dict) else {}


def without_unlisted(paths: list[str], tally: Tally) -> list[str]:
    """Of a `save_to_disk` folder, only the Arrow files that its state.json lists hold the rows."""
    unlisted: set[str] = set()
    arrows: dict[str, list[str]] = {}
    for path in paths:
        if path.endswith(".arrow"):
            arrows.setdefault(os.path.dirname(path), []).append(path)
    for folder, held in arrows.items():
        if not remote.is_file(state := os.path.join(folder, "state.json")):
            continue
        files = _json_object(state).get("_data_files")
        if not isinstance(files, list) or not all(isinstance(each, dict) for each in files):
            continue
        listed = {os.path.join(folder, str(each.get("filename"))) for each in files}
        for path in sorted(listed.difference(held)):
            if not remote.is_file(path):
                raise DataError(f"{path} is missing, and {state} lists it. Restore it.")
        unlisted.update(set(held) - listed)
    for path in sorted(unlisted):
        tally.leave_out("not listed in state.json", path)
    return [path for path in paths if path not in unlisted]


def require_one_split(folder: str) -> None:
    """`folder` has a dataset_dict.json."""
    splits = _json_object(os.path.join(folder, "dataset_dict.json")).get("splits")
    if isinstance(splits, list) and len(splits) > 1:
        raise ConfigError(
            f"{folder} is a saved DatasetDict with the splits {', '.join(map(str, splits))}, "
            "which would be mixed. Name each split that you want, such as "
            f"{os.path.join(folder, str(splits[0]))}."
        )


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """The first of `names` that is called after each of the splits train, test and validation."""
    found: dict[str, str] = {}
    for name in names:
        if matches := list(_SPLIT.finditer(name.lower())):
            split = ("train", "test", "validation")[(matches[-1].lastindex or 1) - 1]
            found.setdefault(split, name)
    return found


def mixed_splits(name: str, splits: dict[str, str], pattern: str) -> str:
    files = ", ".join(f"{split} ({path})" for split, path in splits.items())
    return f"{name} mixes the splits {files}. To read one, name it, as in '{pattern}'."


def warn_of_mixed_splits(name: str, paths: list[str]) -> None:
    shared = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071 - URLs too.
    splits = splits_of(path[len(shared) :].lstrip("/") for path in paths)
    if len(splits) > 1:
        example = splits.get("train") or splits["test"]
        pattern = _SHARD_NUMBER.sub("*", example, count=1)
        _log.warning("%s", mixed_splits(name, splits, os.path.join(shared, pattern)))


def _likely_repeat(paths: list[str]) -> tuple[str, str] | None:
    """Two paths whose names say that one holds the other's documents again."""
    shared = len(os.path.dirname(os.path.commonprefix(paths)))  # noqa: RUF071 - URLs too.
    by_sample = {bool(_SAMPLE.search(path[shared:])): path for path in reversed(paths)}
    if len(by_sample) == 2:
        return by_sample[True], by_sample[False]
    folders = {os.path.dirname(path) for path in paths}
    while above := {os.path.dirname(folder) for folder in folders} - folders:
        folders |= above
    unpacked: dict[str, str] = {}
    stems: dict[str, tuple[str, str]] = {}
    for path in paths:
        plain = COMPRESSED.sub("", path)
        if (first := unpacked.setdefault(plain, path)) != path:
            return path, first
        suffix = suffix_of(path)
        stem = plain.rpartition(".")[0].removesuffix(".warc")
        if format_of(suffix) in ("tar", "zip"):
            if stem in folders:
                return path, stem
        elif format_of(suffix) not in (None, "text", "html"):
            other, first = stems.setdefault(os.path.basename(stem), (suffix, path))
            if other != suffix:
                return path, first
    return None


def warn_of_repeats(paths: list[str]) -> None:
    """Data is often published in several formats, or with a sample, or unpacked where it lies."""
    if pair := _likely_repeat(paths):
        _log.warning(
            "%s may repeat the documents of %s, and both are read. If so, name one of them.",
            *map(printable, pair),
        )
