"""What a merge reads: corpora, bare Megatron pairs and GLM's folders."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.lazy import LazyFolder, lazy_folders
from tokenmill.corpus.manifest import read_manifest
from tokenmill.corpus.names import corpora_in
from tokenmill.corpus.verification import checked_runs
from tokenmill.prepare.calls import Call
from tokenmill.prepare.checking import EngineMismatch, encode_checked
from tokenmill.tokenizers.base import Encode, Encoded, Tokenizer
from tokenmill.tokenizers.engines import fastest_engine

Runs = Iterator[tuple[Documents, str | None]]  # Each with the input that it came from.


def _file_stamps(paths: list[str]) -> str:
    if remote.is_url(paths[0]):
        return digest(list(map(remote.stat, paths)))
    return digest([(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)])


class _CorpusSource:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.path, self.dtype = corpus, corpus.path, corpus.dtype
        self.manifest, self.whole = corpus.store.manifest, corpus.parent is None
        self.has_mask, self.has_modes = corpus.store.has_mask, corpus.store.has_modes

    def stamp(self) -> str:
        documents = self.corpus.documents
        if self.manifest:
            content = self.manifest.to_json().decode()
        else:
            content = _file_stamps([f"{self.path}.idx", f"{self.path}.bin"])
        if not isinstance(documents, range):
            return digest(content, self.corpus.fingerprint)
        return digest(content, documents.start, documents.stop)

    def runs(self, _: Tokenizer | None) -> Runs:
        return checked_runs(self.corpus)


class _LazySource:
    corpus = manifest = None
    dtype = np.dtype("<i4")
    whole, has_mask, has_modes = True, True, False

    def __init__(self, path: str) -> None:
        self.path = path

    def stamp(self) -> str:
        return _file_stamps(sorted(entry.path for entry in os.scandir(self.path)))

    def runs(self, tokenizer: Tokenizer | None) -> Runs:
        folder = LazyFolder(self.path)
        encode = _encoder(tokenizer.plain) if tokenizer and folder.is_text else None
        return ((run, os.path.abspath(self.path)) for run in folder.runs(encode))


def _encoder(tokenizer: Tokenizer) -> Encode:
    engine, calls = fastest_engine(tokenizer), itertools.count()

    def encode(texts: Sequence[str]) -> Encoded:
        try:
            return encode_checked(engine, tokenizer, texts, call=next(calls))
        except EngineMismatch as mismatch:
            raise ConfigError(
                f"{mismatch}. Build from the original text with `preprocess --engine reference`."
            ) from None

    return encode


Source = _CorpusSource | _LazySource


def find_sources(named: Sequence[StrPath | Corpus], output: str) -> list[Source]:
    if not named:
        raise ConfigError("No corpus was given. Name at least one.")
    sources: list[Source] = []
    for each in named:
        if isinstance(each, Corpus):
            sources.append(_CorpusSource(each))
        elif not _is_folder(path := os.fspath(each)) or remote.exists(f"{path}.idx"):
            sources.append(_CorpusSource(Corpus(path)))
        elif folders := lazy_folders(path):
            sources += map(_LazySource, folders)
        else:
            sources += (_CorpusSource(Corpus(found)) for found in _folder(path, output))
    return sources


def _is_folder(path: str) -> bool:
    return bool(remote.listing(path)) if remote.is_url(path) else os.path.isdir(path)


def _folder(folder: str, output: str) -> list[str]:
    """Its corpora, but no earlier result. Half a pair is listed too, so that opening it fails."""
    names = sorted({*corpora_in(folder), *corpora_in(folder, ".bin")})
    paths = [os.path.join(folder, name) for name in names]
    if _merged_from(output, folder):
        paths = [path for path in paths if os.path.realpath(path) != os.path.realpath(output)]
    if not paths and not remote.is_file(f"{folder}.json"):
        raise ConfigError(f"{folder} holds no corpus. Name corpora, or a folder of them.")
    return paths or [folder]


def _merged_from(output: str, folder: str) -> bool:
    """Whether `output` is a merge of other corpora in `folder`, and so adds nothing to them."""
    try:
        manifest = read_manifest(output)
        call = msgspec.convert(manifest.build if manifest else {}, Call)
    except (DataError, msgspec.ValidationError):
        return False
    paths = {os.path.realpath(each.path) for each in call.inputs}
    inside = os.path.realpath(folder) in map(os.path.dirname, paths)
    return call.command == "merge" and inside and os.path.realpath(output) not in paths
