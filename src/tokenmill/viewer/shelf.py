"""What the viewer was given. A request can only name what is found here."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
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
_RUN_FILES = {"metrics.jsonl", "saved.json", "parameters.txt"}
_RUN_FOLDERS = ("checkpoints", "eval", "tokenizer")
# What the viewer opens of each kind, after its path.
_OPENED = {
    "run": ("/config.json", "/metrics.jsonl", "/data*.json", "/eval"),
    "curation": (f"/{MANIFEST}", "/*.bin"),
    "corpus": (".*", "-[0-9]*.*"),
}


def name_of(path: StrPath) -> str:
    """From the current folder, if it lies there."""
    whole = Path(os.path.abspath(path))
    return str(whole.relative_to(Path.cwd()) if Path.cwd() in whole.parents else whole)


class Shelf:
    """`runs`, `corpora` and `curations` hold paths by name. The corpora include those that a run
    has trained on, if they still have the content that it recorded. `refused` names what is left
    out, and why.
    """

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._given = [_meant(os.path.expanduser(path)) for path in paths]
        self._histories: dict[Path, tuple[int, list[SourceSpec]]] = {}
        self._matched: dict[tuple[str, str], str] = {}
        self.look()

    def look(self) -> None:
        """Again, since runs may have begun."""
        found: dict[str, dict[str, str]] = {"run": {}, "corpus": {}, "curation": {}}
        refused = []
        for path in self._given:
            for kind, place in _items(path, _DEPTH):
                files = (x for end in _OPENED[kind] for x in glob.glob(glob.escape(place) + end))
                links = [place, *filter(os.path.islink, files)]
                if _is_corpus(path) or not (outside := [x for x in links if not self.holds(x)]):
                    found[kind][name_of(place)] = os.path.abspath(place)
                else:
                    refused.append(
                        f"{name_of(place)} is left out: {name_of(outside[0])} is a link to "
                        "something that the viewer was not given. Give that too."
                    )
        self.refused = refused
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
        for history in run.data_histories():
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
    folder, name = os.path.split(path)
    return not os.path.isdir(path) and name in corpora_in(folder)


def _is_run(names: Collection[str]) -> bool:
    return not _RUN_FILES.isdisjoint(names) and ("config.json" in names or "checkpoints" in names)


def _meant(path: str) -> str:
    """A corpus for any of its files, and a run for its own files and checkpoints."""
    if is_url(path):
        raise ConfigError(f"the viewer reads from disks, and {path} is a URL. Copy it to one.")
    stem = re.sub(r"\.(bin|idx|json|index|origins|mask)$", "", path)
    for each in path, stem, re.sub(r"-\d{5,}$", "", stem):
        if _is_corpus(each):
            return each
    if not os.path.exists(path):
        raise ConfigError(f"there is no {path}. Give a run, a corpus, a curation or a folder.")
    whole = Path(os.path.abspath(path))
    for folder in whole.parents[:3]:
        first = whole.relative_to(folder).parts[0]
        is_part = first in (*_RUN_FOLDERS, *_RUN_FILES, "config.json", "best")
        if is_part and _is_run(os.listdir(folder)):
            return str(folder)
    return path


def _items(path: str, depth: int) -> Iterator[tuple[str, str]]:
    """Each one's kind and path."""
    if not os.path.isdir(path):
        yield from [("corpus", path)] if _is_corpus(path) else ()
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(path)}
    except OSError:
        return
    if is_run := _is_run(entries):
        yield "run", path
    elif entries.keys() & {MANIFEST, "scan.partial"}:
        yield "curation", path
    yield from (("corpus", os.path.join(path, name)) for name in corpora_in(path))
    for name, entry in sorted(entries.items()) if depth else ():
        if entry.is_dir() and not name.startswith(".") and not (is_run and name in _RUN_FOLDERS):
            yield from _items(entry.path, 0 if entry.is_symlink() else depth - 1)
