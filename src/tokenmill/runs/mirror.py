"""A run folder at a URL: training works in a local folder, which is mirrored to it.

`RunFolder(fetch_run(run_dir))` opens a run wherever it is, and `mirror_run(folder.path)` follows
each checkpoint, on one rank. For a local run, neither does anything.

Only what is read is fetched. Each checkpoint at the URL has its folder here, perhaps empty, and
stays at the URL for as long as that folder does.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import StrPath, atomic_write, discard_folder, storage_errors
from tokenmill.core.formats import upgrade
from tokenmill.core.locks import exclusive
from tokenmill.core.read_ahead import RANGE_BYTES
from tokenmill.core.retries import ObjectChanged, side_by_side
from tokenmill.runs.checksums import CHECKSUMS, MIRRORED_URL, file_hash, how_to_go_back, steps_in

_COMMIT = "mirror.json"  # At the URL. It goes up last, and only what it lists counts.
_SEEN = ".mirror.json"  # In the working folder: the commit that it last sent or fetched.
_WRITER = ".writer"  # In the working folder: its random name.
_FORMAT, _VERSION = "tokenmill run mirror", 2
_FILES_AT_ONCE = 4
_TRIES = 3  # A run that is training replaces its logs, and removes old checkpoints.
_INTO_RUN = re.compile(r"(.+://.+)/(best|checkpoints/step-\d+)")
_CHECKPOINT = re.compile(r"(checkpoints/step-\d+)/.*")
# No part starts with a dot, so a commit cannot point outside its folder.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^./][^/]*(/(?!\.\.?(/|\Z))[^/]+)*\Z")]


class _Commit(msgspec.Struct, frozen=True):
    files: dict[_Name, str]  # With the XXH3-128 of each.
    best: Annotated[str, msgspec.Meta(pattern=r"\Acheckpoints/step-\d+\Z")] | None = None
    writer: str | None = None  # The working folder that may send files.
    format: str = _FORMAT
    version: int = _VERSION


def fetch_run(
    run_dir: StrPath,
    *,
    existing: bool = False,
    files: Sequence[str] = ("*",),
    checkpoint_files: Sequence[str] = ("*",),
) -> StrPath:
    """The local folder of a run, brought up to date if another machine has trained since.

    The globs say what to fetch: `files` outside checkpoints, `checkpoint_files` in the newest one.
    With `existing`, the URL may name a checkpoint of a run, or its `best`, and that is returned.
    """
    if not remote.is_url(run_dir):
        return run_dir
    url, chosen = os.fspath(run_dir).rstrip("/"), None
    if existing and (inside := _INTO_RUN.fullmatch(url)) and not remote.stat(f"{url}/{_COMMIT}"):
        url, chosen = inside[1], inside[2]
    folder = remote.working_path(url)
    with _locked(folder):
        for tries_left in reversed(range(_TRIES)):
            commit = _follow(url, folder, existing)
            try:
                present = remote.listing(url, deep=True)
                checkpoint = _checkpoint_to_read(url, folder, commit, present, chosen)
                # Without a checkpoint the run is small, and its logs tell whether one was lost.
                own = files if checkpoint or not checkpoint_files else ("*",)
                wanted = [x for x in commit.files if not _checkpoint_in(x) and _fits(x, own)]
                globs = [f"{checkpoint}/{each}" for each in checkpoint_files]
                wanted += [name for name in commit.files if _fits(name, globs)]
                _fetch(url, folder, commit, wanted, present)
                break
            except (ObjectChanged, DataError) as error:
                moved_on = remote.read_if_present(f"{url}/{_COMMIT}") != _seen_commit(folder)
                if not tries_left or not (moved_on or isinstance(error, ObjectChanged)):
                    raise
    return folder / checkpoint if chosen and checkpoint else folder


def fetch_more(run: Path | None, *paths: Path) -> None:
    """Fetch files of a folder that `fetch_run` gave. Their names may be globs."""
    if run is None or (url := _url_of(run)) is None:
        return
    with _locked(run):
        commit = _parse_commit(_seen_commit(run), url)
        globs = [path.relative_to(run).as_posix() for path in paths]
        if wanted := [x for x in commit.files if _fits(x, globs) and not (run / x).exists()]:
            _fetch(url, run, commit, wanted, remote.listing(url, deep=True))


def _fits(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in globs)


def _follow(url: str, folder: Path, existing: bool) -> _Commit:
    """The commit at `url`. If it is new to `folder`, whatever differs from it is removed."""
    content = remote.read_if_present(f"{url}/{_COMMIT}")
    if content is None and (found := remote.listing(url, deep=True)):
        raise ConfigError(
            f"{url} holds {min(found)} but no {_COMMIT}, so it is not a run that tokenmill "
            "mirrored. Use another URL, or copy it to a local folder and name that."
        )
    if content is None and existing:
        raise DataError(f"{url} is not a run folder. Give the --run-dir of a training run.")
    commit, seen = _parse_commit(content, url), _seen_commit(folder)
    if content != seen:
        if content is None or seen is None or commit.files != _parse_commit(seen, url).files:
            _reset(folder, commit)
        _note_commit(folder, content)
    if not (folder / MIRRORED_URL).exists():
        with atomic_write(folder / MIRRORED_URL) as file:
            file.write(url.encode())
    return commit


def _reset(folder: Path, commit: _Commit) -> None:
    (folder / _SEEN).unlink(missing_ok=True)  # After a kill, all of this is done again.
    (folder / "best").unlink(missing_ok=True)
    for name in _run_files(folder):
        if name not in commit.files or file_hash(folder / name) != commit.files[name]:
            (folder / name).unlink()
    for name in ("checkpoints", "tokenizer"):
        for at, _, _ in os.walk(folder / name, topdown=False):
            with suppress(OSError):
                os.rmdir(at)  # Only those that are now empty.
    for checkpoint in filter(None, map(_checkpoint_in, commit.files)):
        (folder / checkpoint).mkdir(parents=True, exist_ok=True)
    if commit.best:
        with suppress(OSError):  # Some file systems have no links.
            (folder / "best").symlink_to(commit.best)


def _checkpoint_to_read(
    url: str, folder: Path, commit: _Commit, present: Iterable[str], chosen: str | None
) -> str | None:
    """The `chosen` one, or else the newest."""
    # A checkpoint that was removed as a whole is left out: that is how a user goes back.
    removed = set(map(_checkpoint_in, commit.files)) - set(map(_checkpoint_in, present))
    for checkpoint in filter(None, removed):
        if not _is_renewed(folder, checkpoint, commit):
            discard_folder(folder / checkpoint)
    held = [f"checkpoints/step-{step:08d}" for step in steps_in(folder / "checkpoints")]
    if chosen is None:
        return held[-1] if held else None
    named = commit.best if chosen == "best" else chosen
    if named is None or named not in held:
        raise DataError(f"{url} has no {chosen}. It has: {', '.join(held) or 'no checkpoint'}.")
    return named


def _is_renewed(folder: Path, checkpoint: str, commit: _Commit) -> bool:
    """A checkpoint never changes, unless its step was trained again: then its list does."""
    name = f"{checkpoint}/{CHECKSUMS}"
    return (folder / name).exists() and file_hash(folder / name) != commit.files.get(name)


def _fetch(
    url: str, folder: Path, commit: _Commit, wanted: list[str], present: dict[str, remote.Stat]
) -> None:
    def fetch(name: str) -> None:
        checkpoint, path = _checkpoint_in(name), folder / name
        if checkpoint and _is_renewed(folder, checkpoint, commit):
            return
        if name not in present:
            raise _damaged(url, name, "is missing", present)
        path.parent.mkdir(parents=True, exist_ok=True)
        hasher = xxhash.xxh3_128()
        with remote.open_file(f"{url}/{name}") as source, atomic_write(path) as file:
            while chunk := source.read(RANGE_BYTES):
                file.write(chunk)
                hasher.update(chunk)
            # Logs and settings may be newer than the commit, as they are after any kill.
            if checkpoint and hasher.hexdigest() != commit.files[name]:
                raise _damaged(url, name, "fails its checksum", present)

    side_by_side(fetch, [name for name in wanted if not (folder / name).exists()], _FILES_AT_ONCE)


def _checkpoint_in(name: str) -> str | None:
    """The checkpoint's folder, if the file `name` lies in one."""
    found = _CHECKPOINT.fullmatch(name)
    return found[1] if found else None


def _damaged(url: str, name: str, problem: str, files: Iterable[str]) -> DataError:
    if (own := _checkpoint_in(name)) is None:
        return DataError(f"{url}/{name} {problem}. Restore it.")
    earlier = [each for each in map(_checkpoint_in, files) if each and each < own]
    advice = how_to_go_back(f"{url}/{own}", f"{url}/{max(earlier)}" if earlier else None)
    return DataError(f"{url}/{name} {problem}. {advice}")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The ranks of one machine take turns."""
    with storage_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive(folder / ".mirror.lock", busy=None):
            yield


def _run_files(folder: Path) -> list[str]:
    """The run's files, without locks and unfinished writes."""
    paths = (Path(at, name) for at, _, names in os.walk(folder) for name in names)
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_symlink())
    return sorted(name for name in names if not re.search(r"^\.|\.partial(/|$)", name))


def _parse_commit(content: bytes | None, url: str) -> _Commit:
    if content is None:
        return _Commit({})
    try:
        data = msgspec.json.decode(content)
        data = upgrade(
            data, f"{url}/{_COMMIT}", format=_FORMAT, version=_VERSION, migrations={1: dict}
        )
        return msgspec.convert(data, _Commit)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{url}/{_COMMIT} is damaged ({error}). Restore it.") from None


def _seen_commit(folder: Path) -> bytes | None:
    return (folder / _SEEN).read_bytes() if (folder / _SEEN).exists() else None


def _note_commit(folder: Path, content: bytes | None) -> None:
    if content is None:
        (folder / _SEEN).unlink(missing_ok=True)
    else:
        with atomic_write(folder / _SEEN) as file:
            file.write(content)


def _url_of(folder: Path) -> str | None:
    """None for a local run, which a copy of a working folder is too."""
    if not (folder / MIRRORED_URL).exists():
        return None
    url = (folder / MIRRORED_URL).read_text()
    return url if remote.working_path(url).resolve() == folder.resolve() else None


def mirror_run(folder: Path) -> None:
    """Send what is new in a folder that `fetch_run` gave, then drop the checkpoints it dropped.

    Logs may grow meanwhile. No checkpoint may be removed until this returns.
    """
    if (url := _url_of(folder)) is None:
        return
    with _locked(folder):
        if remote.read_if_present(f"{url}/{_COMMIT}") != (seen := _seen_commit(folder)):
            raise _taken_over(url)
        old, link = _parse_commit(seen, url), folder / "best"
        best = os.readlink(link) if link.is_symlink() else None
        checkpoints = {each for each in map(_checkpoint_in, old.files) if each}
        fixed = {
            x for x in checkpoints if (folder / x).is_dir() and not _is_renewed(folder, x, old)
        }
        files = {name: each for name, each in old.files.items() if _checkpoint_in(name) in fixed}
        files |= {x: file_hash(folder / x) for x in _run_files(folder) if x not in files}
        present = remote.listing(url, deep=True).keys()
        new = [name for name in files if files[name] != old.files.get(name) or name not in present]
        new = [name for name in new if (folder / name).exists()]
        if seen is None or new or (files.keys(), best) != (old.files.keys(), old.best):
            # First the claim: two machines that sent checkpoints of one step would mix their files.
            if old.writer != (writer := _writer_name(folder)):
                _commit(url, folder, _Commit(old.files, old.best, writer))
            side_by_side(lambda x: remote.upload(folder / x, f"{url}/{x}"), new, _FILES_AT_ONCE)
            _commit(url, folder, _Commit(dict(sorted(files.items())), best, writer))
        elif old.writer != _writer_name(folder):
            return  # What is not listed may be the writer's next checkpoint.
        unlisted = present - files.keys()
        dropped = [f"{url}/{x}" for x in unlisted if x in old.files or _checkpoint_in(x)]
        side_by_side(remote.remove, dropped, _FILES_AT_ONCE)


def _writer_name(folder: Path) -> str:
    if not (folder / _WRITER).exists():
        with atomic_write(folder / _WRITER) as file:
            file.write(os.urandom(8).hex().encode())
    return (folder / _WRITER).read_text()


def _commit(url: str, folder: Path, commit: _Commit) -> None:
    content = msgspec.json.format(msgspec.json.encode(commit), indent=1) + b"\n"
    if not remote.replace(f"{url}/{_COMMIT}", _seen_commit(folder), content):
        raise _taken_over(url)
    _note_commit(folder, content)


def _taken_over(url: str) -> TokenmillError:
    return TokenmillError(
        f"{url} was changed by another machine while this one trained. Stop one of them, then run "
        "this again: it goes on from what the URL holds."
    )
