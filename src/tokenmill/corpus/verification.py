"""Reads a whole corpus, and names what is damaged."""

from __future__ import annotations

import bisect
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np
import xxhash

from tokenmill.core import remote
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import DataError
from tokenmill.core.files import storage_errors
from tokenmill.corpus.documents import Documents, join_hashes
from tokenmill.corpus.manifest import CHUNK_BYTES, FileSums, InputEntry
from tokenmill.corpus.view import CorpusView

_MAX_LISTED = 20


def verify(corpus: CorpusView) -> list[str]:
    """What was checked, a line each. `corpus` is a whole one, not a split."""
    files = list(_summed_files(corpus))
    _refuse(corpus, (problem for file in files for problem in _file_problems(corpus, *file)))
    _refuse(corpus, _content_problems(corpus))
    checked = [f"Index: {len(corpus):,} documents and {corpus.num_tokens:,} tokens lie end to end."]
    if files:
        size = sum(sums.size for _, sums, _ in files)
        checked.append(f"Checksums: all {size:,} bytes of {len(files)} files match.")
    elif not corpus.store.has_files:
        checked.append("Checksums: there are no files. The documents match their content hash.")
    else:
        checked.append(
            "Checksums: not checked. A bare Megatron pair has none, so a changed token goes unseen."
        )
    if corpus.tokenizer is None:
        checked.append("Ids: none is negative. The vocabulary is unknown, so it was not checked.")
    else:
        checked.append(f"Ids: all are within the stored tokenizer's {corpus.vocab_size:,}.")
    return checked


def checked_runs(corpus: CorpusView) -> Iterator[tuple[Documents, str | None]]:
    """The documents in order, each run with its input's path. No damaged chunk is given out."""
    manifest, own = corpus.store.manifest, corpus.documents
    inputs = [InputEntry(None, 0), *(manifest.inputs if manifest else ())]
    edges = [*(entry.first_document for entry in inputs), corpus.store.num_documents]
    first = 0
    if not isinstance(own, range):
        deque(_checked_runs(_whole(corpus)), maxlen=0)  # Checks every chunk.
        for number in map(int, own):
            shard, local = corpus.store.locate(number)
            yield shard.document(local), inputs[bisect.bisect_right(edges, number) - 1].path
        return
    for run in _checked_runs(_whole(corpus)):
        at, stop = max(first, own.start), min(first + len(run), own.stop)
        while at < stop:
            place = bisect.bisect_right(edges, at)
            end = min(edges[place], stop)
            yield run.part(at - first, end - first), inputs[place - 1].path
            at = end
        first += len(run)
        if first >= own.stop:
            return


def _whole(corpus: CorpusView) -> CorpusView:
    return corpus if corpus.parent is None else _whole(corpus.parent)


def _checked_runs(corpus: CorpusView) -> Iterator[Documents]:
    for number, shard in enumerate(corpus.store.shards):
        unchecked = corpus.store.has_files and not corpus.store.remote  # Fetching checks a chunk.
        files = shard.entry.files if shard.entry and unchecked else {}
        widths = {"bin": corpus.dtype.itemsize, "mask": 1}
        for end in files.keys() - widths:
            _refuse(corpus, _file_problems(corpus, f"{shard.prefix}.{end}", files[end], number))
        done = 0
        for run in shard.runs():
            for end in files.keys() & widths:
                chunks = range(
                    *(_chunks(at * widths[end]) for at in (done, done + run.tokens.size))
                )
                path = f"{shard.prefix}.{end}"
                _refuse(corpus, _file_problems(corpus, path, files[end], number, chunks))
            done += run.tokens.size
            yield run


def _chunks(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def _refuse(corpus: CorpusView, problems: Iterator[str]) -> None:
    if lines := list(islice(problems, _MAX_LISTED)):
        if more := sum(1 for _ in problems):
            lines.append(f"and {more:,} more")
        listed = "".join(f"  {line}\n" for line in lines)
        raise DataError(f"{corpus.path} is damaged:\n{listed}Copy it again, or rebuild the corpus.")


def _summed_files(corpus: CorpusView) -> Iterator[tuple[str, FileSums, int | None]]:
    """Each file that has checksums, with the number of its shard if it belongs to one."""
    manifest = corpus.store.manifest
    if manifest is None or not corpus.store.has_files:
        return
    for shard, entry in enumerate(manifest.shards):
        for extension, sums in entry.files.items():
            yield f"{corpus.path}{entry.suffix}.{extension}", sums, shard
    for name, sums in manifest.tokenizer.files.items() if manifest.tokenizer else ():
        yield os.path.join(f"{corpus.path}.tokenizer", name), sums, None


def _file_problems(
    corpus: CorpusView, path: str, sums: FileSums, shard: int | None, chunks: range | None = None
) -> Iterator[str]:
    if not remote.is_file(path):
        yield f"{path} is missing"
        return
    # Read, not mapped: a bad sector is then an error with a message, and not a SIGBUS.
    with storage_errors(path), remote.open_file(path) as file:
        if (size := file.seek(0, os.SEEK_END)) != sums.size:
            yield f"{path} has {size:,} bytes, and the manifest says {sums.size:,}"
            return
        for chunk in range(_chunks(size)) if chunks is None else chunks:
            start = file.seek(chunk * CHUNK_BYTES)
            expected = sums.chunks[16 * chunk : 16 * chunk + 16]
            if xxhash.xxh3_64_hexdigest(file.read(CHUNK_BYTES)) != expected:
                last = min(start + CHUNK_BYTES, size) - 1
                problem = f"{path}: chunk {chunk} (bytes {start:,} to {last:,}) fails its checksum"
                if shard is not None:
                    problem += _affected(corpus, shard, path.rpartition(".")[2], start, last)
                yield problem


def _affected(corpus: CorpusView, shard: int, extension: str, start: int, last: int) -> str:
    """The documents in bytes `start` to `last` of a shard's file, as the end of a sentence."""
    store = corpus.store
    ends = np.array([start, last])
    if extension in ("bin", "mask"):
        width = corpus.dtype.itemsize if extension == "bin" else 1
        documents = corpus.documents_at(store.first_tokens[shard] + ends // width)
    elif extension == "origins":
        documents = store.first_documents[shard] + ends // 8
    elif extension == "idx" and store.shards[shard].num_documents and not store.remote:
        documents = _indexed_by(corpus, shard, start, last)
    else:
        return ""
    # Origins that are damaged themselves would point to the wrong lines.
    return f"; it holds {_named(corpus, *documents.tolist(), origins=extension != 'origins')}"


def _indexed_by(corpus: CorpusView, shard: int, start: int, last: int) -> Ints:
    """The first and last document that have an entry in these bytes of the index."""
    pair = corpus.store.shards[shard]
    index, base = pair.index, pair.files["idx"].ctypes.data
    found = []
    for column in (index.lengths, index.starts, index.boundaries, index.modes):
        if column is None:
            continue
        low, high = ((at + base - column.ctypes.data) // column.itemsize for at in (start, last))
        if high < 0 or low >= len(column):
            continue
        if column is index.boundaries:  # A boundary ends one document and starts the next.
            found += [low - 1, high]
        else:
            found += [bisect.bisect_right(index.boundaries, entry) - 1 for entry in (low, high)]
    ends = np.clip([min(found), max(found)], 0, pair.num_documents - 1)
    return corpus.store.first_documents[shard] + ends


def _named(corpus: CorpusView, first: int, last: int, *, origins: bool = True) -> str:
    ends = sorted({first, last})
    name = f"document{'s' * (len(ends) - 1)} {' to '.join(map(str, ends))}"
    places = [origin for end in ends if origins and (origin := corpus.origin(end))]
    source = " to ".join(f"{origin.path}:{origin.line}" for origin in places)
    return f"{name}, from {source}" if len(places) == len(ends) else name


def _content_problems(corpus: CorpusView) -> Iterator[str]:
    """What checksums cannot show: a corpus written wrongly, or a changed manifest."""
    limit, store = corpus.vocab_size, corpus.store
    for shard, base in zip(store.shards, store.first_documents[:-1].tolist(), strict=True):
        content = done = 0
        for run in shard.runs():
            if (ids := run.tokens[run.is_text]).size:
                low, high = int(ids.min()), int(ids.max())
                if low < 0 or (limit is not None and high >= limit):
                    value = low if low < 0 else high
                    position = np.arange(len(run.tokens))[run.is_text][np.argmax(ids == value)]
                    document = base + done + bisect.bisect_right(run.token_offsets, position) - 1
                    vocabulary = "any vocabulary" if limit is None else f"0 to {limit - 1}"
                    yield (
                        f"{shard.prefix}.bin: id {value} is outside {vocabulary}, "
                        f"in {_named(corpus, document, document)}"
                    )
            if shard.entry:
                content = join_hashes(content, done, run.content_hash)
            done += len(run)
        if shard.entry and content != int(shard.entry.content, 16):
            yield f"{corpus.path}.json: its content hash is not that of {shard.prefix}.bin"
