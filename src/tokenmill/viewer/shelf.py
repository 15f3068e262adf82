"""What the viewer was given. A request can only name what is found here."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.core.files import StrPath
from tokenmill.core.remote import is_url
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.names import corpora_in
from tokenmill.curation.store import MANIFEST
from tokenmill.runs.data_history import SourceSpec, read_phases
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.tracing import opened_corpus

_DEPTH = 4
_RUN_FILES = ("metrics.jsonl", "saved.json", "parameters.txt", "data.json")


def name_of(path: StrPath) -> str:
    """From the current folder, if it lies there."""
    whole = Path(os.path.abspath(path))
    return str(whole.relative_to(Path.cwd()) if Path.cwd() in whole.parents else whole)


class Shelf:
    """`runs`, `corpora` and `curations` hold paths by name. The corpora include those that a run
    has trained on, if they still have the content that it recorded.
    """

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._given = [os.path.expanduser(path) for path in paths]
        for path in self._given:
            if is_url(path):
                raise ConfigError(f"the viewer reads from disks, and {path} is a URL. Copy it.")
            if not os.path.exists(path) and not _is_corpus(path):
                raise ConfigError(
                    f"there is no {path}. Give a run, a corpus, a curation or a folder."
                )
        self._histories: dict[Path, tuple[int, list[SourceSpec]]] = {}
        self._matched: dict[tuple[str, str], str] = {}
        self.look()

    def look(self) -> None:
        """Again, since runs may have begun."""
        found: dict[str, dict[str, str]] = {"run": {}, "corpus": {}, "curation": {}}
        for path in self._given:
            for kind, place in _items(path, _DEPTH):
                own = f"{place}[.-]*" if kind == "corpus" else f"{place}/*.*"
                files = glob.glob(glob.escape(place) + own.removeprefix(place))
                if _is_corpus(path) or all(map(self.holds, filter(os.path.islink, files))):
                    found[kind][name_of(place)] = os.path.abspath(place)
        trained = {name: self._corpora_of(RunFolder(path)) for name, path in found["run"].items()}
        found["corpus"] |= {name_of(path): path for paths in trained.values() for path in paths}
        self.runs, self.corpora, self.curations = found.values()
        self.trained_on = {name: list(map(name_of, paths)) for name, paths in trained.items()}

    def holds(self, file: str) -> bool:
        """Whether this is a file in or among the given paths, wherever its links lead."""
        real = Path(os.path.realpath(file))
        return not is_url(file) and any(
            real.is_relative_to(os.path.realpath(path)) for path in self._given
        )

    def sources_of(self, run: RunFolder) -> list[SourceSpec]:
        sources = []
        for history in run.path.glob("data*.json"):
            stamp = history.stat().st_mtime_ns
            if self._histories.get(history, (None,))[0] != stamp:
                specs = [x for p in read_phases(history) for x in (p.feed, p.feed.pool) if x]
                self._histories[history] = stamp, [x for spec in specs for x in spec.sources]
            sources += self._histories[history][1]
        return sources

    def _corpora_of(self, run: RunFolder) -> list[str]:
        """A step's page says what is wrong with the others."""
        paths: dict[str, None] = {}
        with suppress(TokenmillError, OSError):
            for source in self.sources_of(run):
                if (key := (source.path, source.fingerprint)) not in self._matched:
                    with suppress(TokenmillError):
                        if not is_url(source.path):
                            source.require_same(corpus := opened_corpus(run, source.path))
                            self._matched[key] = os.path.abspath(corpus.path)
                if key in self._matched:
                    paths[self._matched[key]] = None
        return list(paths)

    def corpus(self, name: str) -> Corpus:
        """Opened anew, since an append may have replaced its files."""
        corpus = Corpus(named(self.corpora, name))
        recorded = {key[1] for key, path in self._matched.items() if path == corpus.path}
        is_given = any(self.holds(corpus.path + end) for end in ("", ".bin", ".idx"))
        if recorded and not is_given and corpus.fingerprint not in recorded:
            raise ConfigError(f"{name} is no longer what a run trained on. Give it to the viewer.")
        return corpus


def named(paths: dict[str, str], name: str) -> str:
    if name not in paths:
        raise ConfigError(f"{name} is not among what this viewer was given. Choose from the list.")
    return paths[name]


def _is_corpus(path: str) -> bool:
    folder, name = os.path.split(_stem(path))
    return not os.path.isdir(path) and name in corpora_in(folder)


def _stem(path: str) -> str:
    return path.removesuffix(".bin").removesuffix(".idx")


def _items(path: str, depth: int) -> Iterator[tuple[str, str]]:
    """Each one's kind and path. Links to folders are not followed."""
    if not os.path.isdir(path):
        yield from [("corpus", _stem(path))] if _is_corpus(path) else ()
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(path)}
    except OSError:
        return
    if entries.keys() & set(_RUN_FILES) and entries.keys() & {"config.json", "checkpoints"}:
        yield "run", path
    elif entries.keys() & {MANIFEST, "scan.partial"}:
        yield "curation", path
    else:
        yield from (("corpus", os.path.join(path, name)) for name in corpora_in(path))
        for name in sorted(entries) if depth else ():
            if entries[name].is_dir(follow_symlinks=False) and not name.startswith("."):
                yield from _items(entries[name].path, depth - 1)
