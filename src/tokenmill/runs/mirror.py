"""A run folder at a URL: training works in a local folder, which is mirrored to it.

`RunFolder(fetch_run(run_dir))` opens a run wherever it is, and `mirror_run(folder.path)` follows
each checkpoint, on one rank. For a local run, neither does anything.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import StrPath, atomic_write, storage_errors
from tokenmill.core.formats import upgrade
from tokenmill.core.locks import exclusive
from tokenmill.runs.checksums import CHECKSUMS, MIRRORED_URL, file_hash, how_to_go_back

_COMMIT = "mirror.json"  # At the URL. It goes up last, and only what it lists counts.
_SEEN = ".mirror.json"  # In the working folder: the commit that it last sent or fetched.
_FORMAT, _VERSION = "tokenmill run mirror", 1
_CHECKPOINT = re.compile(r"(checkpoints/step-\d+)/.*")
# No part starts with a dot, so a commit cannot point outside its folder.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^./][^/]*(/(?!\.\.?(/|\Z))[^/]+)*\Z")]


class _Commit(msgspec.Struct, frozen=True):
    files: dict[_Name, str]  # With the XXH3-128 of each.
    best: Annotated[str, msgspec.Meta(pattern=r"\Acheckpoints/step-\d+\Z")] | None = None
    format: str = _FORMAT
    version: int = _VERSION


def fetch_run(run_dir: StrPath, *, existing: bool = False) -> StrPath:
    """The local folder of a run, brought up to date if another machine has trained since."""
    if not remote.is_url(run_dir):
        return run_dir
    url = os.fspath(run_dir).rstrip("/")
    folder = remote.working_path(url)
    with _locked(folder):
        content = remote.read_if_present(f"{url}/{_COMMIT}")
        if content is None and (found := remote.listing(url, deep=True)):
            raise ConfigError(
                f"{url} holds {min(found)} but no {_COMMIT}, so it is not a run that tokenmill "
                "mirrored. Use another URL, or copy it to a local folder and name that."
            )
        if content is None and existing:
            raise DataError(f"{url} is not a run folder. Give the --run-dir of a training run.")
        if content != _seen_commit(folder):
            _fetch(url, folder, _parse_commit(content, url))
            _note_commit(folder, content)
        (folder / MIRRORED_URL).write_text(url)
    return folder


def _fetch(url: str, folder: Path, commit: _Commit) -> None:
    (folder / "best").unlink(missing_ok=True)
    present = remote.listing(url, deep=True)
    # A checkpoint that was removed as a whole is left out: that is how a user goes back.
    kept = {_checkpoint_in(name) for name in present}
    files = {name: x for name, x in commit.files.items() if _checkpoint_in(name) in {None, *kept}}
    for name in set(_run_files(folder)) - files.keys():
        (folder / name).unlink()
        with suppress(OSError):
            os.removedirs((folder / name).parent)  # Only those that are now empty.
    for name, expected in files.items():
        if (path := folder / name).exists() and file_hash(path) == expected:
            continue
        if _checkpoint_in(name) and name not in present:
            raise _damaged(url, name, "is missing", files)
        path.parent.mkdir(parents=True, exist_ok=True)
        with remote.open_file(f"{url}/{name}") as source, atomic_write(path) as file:
            shutil.copyfileobj(source, file, 16 << 20)
        # Logs and settings may be newer than the commit, as they are after any kill.
        if _checkpoint_in(name) and file_hash(path) != expected:
            raise _damaged(url, name, "fails its checksum", files)
    if commit.best:
        with suppress(OSError):  # Some file systems have no links.
            (folder / "best").symlink_to(commit.best)


def _checkpoint_in(name: str) -> str | None:
    """The checkpoint's folder, if the file `name` lies in one."""
    found = _CHECKPOINT.fullmatch(name)
    return found[1] if found else None


def _damaged(url: str, name: str, problem: str, files: Iterable[str]) -> DataError:
    own = str(_checkpoint_in(name))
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
        data = upgrade(data, f"{url}/{_COMMIT}", format=_FORMAT, version=_VERSION)
        return msgspec.convert(data, _Commit)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{url}/{_COMMIT} is damaged ({error}). Restore it.") from None


def _seen_commit(folder: Path) -> bytes | None:
    return (folder / _SEEN).read_bytes() if (folder / _SEEN).exists() else None


def _note_commit(folder: Path, content: bytes | None) -> None:
    if content is None:
        (folder / _SEEN).unlink()
    else:
        with atomic_write(folder / _SEEN) as file:
            file.write(content)


def mirror_run(folder: Path) -> None:
    """Send what is new in a folder that `fetch_run` gave, then drop the checkpoints it dropped."""
    if not (folder / MIRRORED_URL).exists():
        return
    with _locked(folder):
        url = (folder / MIRRORED_URL).read_text()
        if remote.working_path(url).resolve() != folder.resolve():  # A copy is a local run.
            return
        content = remote.read_if_present(f"{url}/{_COMMIT}")
        if content != _seen_commit(folder):
            raise TokenmillError(
                f"{url} was changed by another machine while this one trained. Stop one of them, "
                "then run this again: it goes on from what the URL holds."
            )
        if content is None:
            _commit(url, folder, _Commit({}))  # Marks the folder as a run's, whatever follows.
        old, files = _parse_commit(content, url).files, {}
        names = _run_files(folder)
        # A checkpoint never changes, unless its step was trained again: then its list does.
        lists = (name for name in names if name.endswith(f"/{CHECKSUMS}"))
        renewed = {_checkpoint_in(x) for x in lists if file_hash(folder / x) != old.get(x)}
        for name in names:
            fixed = name in old and _checkpoint_in(name) not in {None, *renewed}
            files[name] = old[name] if fixed else file_hash(folder / name)
            if files[name] != old.get(name):
                remote.upload(folder / name, f"{url}/{name}")
        link = folder / "best"
        _commit(url, folder, _Commit(files, os.readlink(link) if link.is_symlink() else None))
        for name in remote.listing(url, deep=True).keys() - files.keys():
            if name in old or _checkpoint_in(name):
                remote.remove(f"{url}/{name}")


def _commit(url: str, folder: Path, commit: _Commit) -> None:
    content = msgspec.json.format(msgspec.json.encode(commit), indent=1) + b"\n"
    remote.write(f"{url}/{_COMMIT}", content)
    _note_commit(folder, content)
