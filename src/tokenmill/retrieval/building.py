"""Makes the index of a corpus, or brings it up to date, a piece at a time."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, atomic_write, storage_errors
from tokenmill.core.locks import exclusive
from tokenmill.core.native import NativeKernel
from tokenmill.core.progress import StatusLine
from tokenmill.corpus.index import damaged
from tokenmill.corpus.store import Store
from tokenmill.corpus.suffix_file import (
    HEADER_BYTES,
    PieceHeader,
    SuffixFile,
    corpus_key,
    header_bytes,
    index_paths,
    piece_header_bytes,
    piece_text,
)
from tokenmill.jobs.threads import ItemSource, in_order, thread_count

_log = logging.getLogger(__name__)
_classify, _name_valleys, _sort_from_valleys = (
    NativeKernel(f"{__package__}.sort_kernels", name)
    for name in ("classify", "name_valleys", "sort_from_valleys")
)

# Small pieces sort within the processor's cache, but a query visits every piece. So far into a
# large corpus, a piece has this share of the tokens before it.
PIECE_TOKENS, _MOST_PIECE_TOKENS, _GROWTH = 1 << 22, 1 << 26, 256
_MOST_DOCUMENT_TOKENS = 1 << 29
_DENSE_IDS = 1 << 19  # Ids that lie further apart are sorted by their ranks.
_TOKENS_PER_BUCKET = 32
_COMMIT_SECONDS = 1.0


def current_index(
    store: Store, folder: StrPath | None, workers: int | None, check: bool
) -> SuffixFile:
    """The index of the tokens as they are now. With `check`, damaged pieces are made again."""
    if store.remote:
        raise ConfigError(
            f"{store.path} is in an object store, and a search reads all over a corpus. Copy its "
            "files to a disk, and give that path."
        )
    if not store.has_files:
        with tempfile.TemporaryDirectory() as scratch:  # The mapping outlives the file.
            return _updated(Path(scratch, "index"), store, workers, check)
    paths = index_paths(store.path, folder)
    for path in filter(Path.exists, paths):
        file = SuffixFile.open(path)
        if _complete(file, _reusable(file, store, check), store) and (
            file.key == corpus_key(store) or not _writable(path)
        ):
            return file
    path = next(filter(_writable, paths), paths[-1])
    if path != paths[0]:
        _log.info("The folder of %s is read-only, so its index goes to %s.", store.path, path)
    with storage_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(f"{path}.lock", None):
        return _updated(path, store, workers, check)


def has_index(store: Store) -> bool:
    """Whether `current_index` would write nothing."""
    for path in filter(Path.exists, index_paths(store.path)):
        file = SuffixFile.open(path)
        if file.key == corpus_key(store) and _complete(file, _reusable(file, store, False), store):
            return True
    return False


def _writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


def _reusable(file: SuffixFile, store: Store, check: bool) -> int:
    """How many pieces, from the first on, are right for the corpus."""
    if file.key == corpus_key(store) and not check:
        return len(file.pieces)
    right = takewhile(lambda n: file.fits(n, store) and file.intact(n), range(len(file.pieces)))
    return len(list(right))


def _complete(file: SuffixFile, reusable: int, store: Store) -> bool:
    tokens = sum(piece.tokens for piece in file.pieces)
    return reusable == len(file.pieces) and tokens == store.num_tokens and not file.damage


def _updated(path: Path, store: Store, workers: int | None, check: bool) -> SuffixFile:
    old = SuffixFile.open(path) if path.exists() else None
    count = _reusable(old, store, check) if old else 0
    kept, size = (old.pieces[:count], old.size_of(count)) if old else ([], HEADER_BYTES)
    if old and (old.damage or count < len(old.pieces)):
        is_damaged = old.damage or not old.intact(count)
        cause = "is damaged" if is_damaged else "does not fit the corpus"
        _log.warning("%s %s. What is wrong in it is made again.", path, cause)
    if not old or old.damage or count < len(old.pieces):
        with atomic_write(path) as new:  # Another process may have mapped the old one.
            new.write(header_bytes(size))
            new.write(old.content[HEADER_BYTES:size].data if old else b"")
    first = kept[-1].first_document + kept[-1].documents if kept else 0
    progress = _IndexProgress(store, sum(piece.tokens for piece in kept))
    source = ItemSource(_cuts(store, first), shared=False)
    pieces = in_order(
        partial(_sorted_piece, store), [source], thread_count(workers), lambda _: 1, path.parent
    )
    with storage_errors(path), open(path, "r+b") as file, closing(pieces):
        file.truncate(size)
        file.seek(size)
        committed = time.monotonic()
        for header, *arrays in pieces:
            file.writelines([piece_header_bytes(header), *(array.data for array in arrays)])
            progress.add(header.tokens)
            if time.monotonic() - committed > _COMMIT_SECONDS:
                _commit(file, header_bytes(file.tell()))
                committed = time.monotonic()
        _commit(file, header_bytes(file.tell(), corpus_key(store)))
    return SuffixFile.open(path)


def _commit(file: BinaryIO, header: bytes) -> None:
    """The pieces reach the disk before the header that counts them."""
    file.flush()
    os.fsync(file.fileno())
    os.pwrite(file.fileno(), header, 0)


class _IndexProgress:
    def __init__(self, store: Store, done: int) -> None:
        self._total, self._done, self._first = store.num_tokens, done, done
        self._began, self._line = time.monotonic(), StatusLine(_log)
        if done < self._total:
            rest = f", after the {done:,} that are done" if done else ""
            name = os.path.basename(store.path)
            _log.info("Indexing %s tokens of %s%s.", f"{self._total - done:,}", name, rest)

    def add(self, tokens: int) -> None:
        self._done, now = self._done + tokens, time.monotonic()
        left = (self._total - self._done) * (now - self._began) / (self._done - self._first)
        status = f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} M tokens, {left:,.0f} s left"
        self._line.show(status, self._done / self._total)


def _cuts(store: Store, first: int) -> Generator[range, None, None]:
    """The documents of each piece. Empty ones go with the next that has tokens."""
    while (start := _offset(store, first)) < store.num_tokens:
        shard_stop = int(store.first_tokens[np.searchsorted(store.first_tokens, start, "right")])
        size = min(max(PIECE_TOKENS, start // _GROWTH), _MOST_PIECE_TOKENS)
        stop = shard_stop if shard_stop - start < size + size // 4 else start + size
        last = int(store.documents_at(np.array([stop - 1]))[0])
        if (length := _offset(store, last + 1) - _offset(store, last)) > _MOST_DOCUMENT_TOKENS:
            raise DataError(
                f"Document {last} of {store.path} has {length:,} tokens, and an index takes "
                f"{_MOST_DOCUMENT_TOKENS:,} in one. Build the corpus from shorter documents."
            )
        if last < first or _offset(store, last + 1) < stop:
            raise damaged(f"{store.path}.idx", "its sequences are out of order")
        yield range(first, last + 1)
        first = last + 1


def _offset(store: Store, document: int) -> int:
    return int(store.token_offsets(np.array([document]))[0])


def _sorted_piece(store: Store, documents: range) -> tuple[PieceHeader, Any, Any, Any]:
    if (text := piece_text(store, documents.start, len(documents))) is None:
        raise damaged(f"{store.path}.idx", "its sequences are out of order")
    tokens = text.tokens
    least, most = int(tokens.min()), int(tokens.max())
    if most - least >= 1 << 62:
        raise damaged(f"{store.path}.bin", f"it has ids from {least} to {most}")
    if most - least < _DENSE_IDS:
        ids, symbols = np.arange(least, most + 1), tokens.astype(np.int32)
        symbols -= np.array(least).astype(np.int32)
    else:
        ids, ranks = np.unique(tokens, return_inverse=True)
        symbols = ranks.astype(np.int32)
    # A document's last token sorts before the same id with more after it, so the suffixes that
    # hold a query inside one document lie together.
    symbols *= 2
    symbols += 1
    symbols[text.last_tokens] -= 1
    suffixes = np.empty(len(tokens) + 1, np.int32)
    id_starts = sort_suffixes(symbols, suffixes, 2 * len(ids))[::4]
    shift = ((most - least) // (len(tokens) // _TOKENS_PER_BUCKET + 1)).bit_length()
    buckets = ((most - least) >> shift) + 1
    firsts = np.searchsorted((ids.astype(np.int64) - least) >> shift, np.arange(buckets + 1))
    arrays = suffixes[:-1], id_starts[firsts], text.ends
    checksum = xxhash.xxh3_64()
    for array in arrays:
        checksum.update(array.data)
    counts = documents.start, len(documents), len(tokens), least, shift, buckets
    return PieceHeader(*counts, text.content, checksum.intdigest()), *arrays


def sort_suffixes(text: Any, suffixes: Any, alphabet: int) -> Any:
    """Fills all but the last of `suffixes`, and spoils `text`. Both are `int32`.

    Every second entry of the result is the rank of the first suffix that begins with a symbol.
    """
    bounds = np.zeros(2 * alphabet + 1, np.int32)
    valleys = _classify(text, bounds)
    names = _name_valleys(text, suffixes, bounds, np.empty(2 * alphabet, np.int32), valleys)
    shorter = suffixes[len(text) - valleys : len(text)]
    if names < valleys:
        sort_suffixes(shorter, suffixes[: valleys + 1], names)
    else:
        suffixes[shorter] = np.arange(valleys, dtype=np.int32)
    _sort_from_valleys(text, suffixes, bounds, np.empty(2 * alphabet, np.int32), valleys)
    return bounds
