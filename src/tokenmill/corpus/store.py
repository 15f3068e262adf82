"""The shards of a corpus as one stream of documents and tokens."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.core import remote
from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of, ranges_of
from tokenmill.core.errors import DataError, did_you_mean
from tokenmill.core.keys import digest
from tokenmill.corpus.documents import Documents, join_hashes
from tokenmill.corpus.index import damaged
from tokenmill.corpus.manifest import read_manifest
from tokenmill.corpus.names import corpora_in, own_shard_suffixes
from tokenmill.corpus.remote_arrays import RemoteFile
from tokenmill.corpus.remote_shards import open_shards
from tokenmill.corpus.shard import Shard
from tokenmill.corpus.watch import Watch

# A bare pair has no stored hash. Up to this size it is read whole; past it, it is sampled.
_HASH_WHOLE_TOKENS = 1 << 26
_PROBES = 512
_SHORT_TOKENS = 32  # Slicing out a range costs more than picking so many tokens one by one.


class Store:
    def __init__(self, path: str, in_memory: bool = False) -> None:
        self.path, self.in_memory = path, in_memory
        self.has_files = True  # False once the copy in memory is the only one.
        self.manifest = manifest = read_manifest(path)
        self.remote = remote.is_url(path) and not in_memory  # Whether reads may need the network.
        if remote.is_url(path) and (manifest or remote.exists(f"{path}.idx")):
            self.shards = open_shards(path, manifest, in_memory)
        elif manifest:
            self.shards = [
                Shard.open(path + each.suffix, each, in_memory) for each in manifest.shards
            ]
        elif os.path.exists(f"{path}.idx"):
            self.shards = [Shard.open(path, None, in_memory)]
        else:
            raise _not_found(path)
        self._watch = None if in_memory or remote.is_url(path) else Watch(self.shards)
        self.first_documents = offsets_of(np.array([s.num_documents for s in self.shards]))
        self.first_tokens = offsets_of(np.array([s.num_tokens for s in self.shards]))
        self.num_documents = int(self.first_documents[-1])
        self.num_tokens = int(self.first_tokens[-1])
        self.dtype = self.shards[0].index.dtype
        self.has_mask = self.shards[0].mask is not None
        self.has_modes = any(shard.index.modes is not None for shard in self.shards)
        self.sharded = self.shards[0].prefix != path
        kinds = {(shard.index.dtype.name, shard.mask is not None) for shard in self.shards}
        if manifest and (
            (manifest.documents, manifest.tokens) != (self.num_documents, self.num_tokens)
            or kinds != {(manifest.dtype, self.has_mask)}
        ):
            raise damaged(f"{path}.json", "its counts or its dtype are not those of its files")

    def locate(self, document: int) -> tuple[Shard, int]:
        """The shard that holds a document, and the document's number in it."""
        owner = int(np.searchsorted(self.first_documents[1:-1], document, side="right"))
        return self.shards[owner], document - int(self.first_documents[owner])

    def token_offsets(self, documents: Ints) -> Ints:
        if self._watch:
            self._watch.check()
        if len(self.shards) == 1:
            return self.shards[0].token_offsets(documents)
        owners = np.searchsorted(self.first_documents[1:-1], documents, side="right")
        offsets = self.first_tokens[owners]
        for owner in np.unique(owners):
            own = owners == owner
            local = documents[own] - self.first_documents[owner]
            offsets[own] += self.shards[owner].token_offsets(local)
        return offsets

    def documents_at(self, positions: Ints) -> Ints:
        if self._watch:
            self._watch.check()
        if len(self.shards) == 1:
            return self.shards[0].index.documents_at(positions)
        owners = np.searchsorted(self.first_tokens[1:-1], positions, side="right")
        found = self.first_documents[owners]
        for owner in np.unique(owners):
            own = owners == owner
            local = positions[own] - self.first_tokens[owner]
            found[own] += self.shards[owner].index.documents_at(local)
        return found

    def sequence_lengths(self, documents: range | Ints) -> Ints:
        """The tokens in each sequence of `documents`, in their order."""
        if isinstance(documents, range):
            parts = []
            for shard, first in zip(self.shards, self.first_documents.tolist(), strict=False):
                own = np.clip(
                    [documents.start - first, documents.stop - first], 0, shard.num_documents
                )
                parts.append(shard.index.lengths[slice(*shard.index.boundaries[own])])
            return np.concatenate(parts, dtype=np.int64)
        counts = np.concatenate([np.diff(shard.index.boundaries) for shard in self.shards])
        sequences = ranges_of(offsets_of(counts)[documents], counts[documents])
        return self.sequence_lengths(range(self.num_documents))[sequences]

    def remote_ranges(
        self, column: Callable[[Shard], Any], starts: Ints, stops: Ints
    ) -> Iterator[tuple[RemoteFile, Ints, Ints]]:
        """The ranges of a remote store's column, as ranges of bytes in each of its files."""
        edges = self.first_tokens
        firsts = np.searchsorted(edges[1:-1], starts, side="right")
        lasts = np.searchsorted(edges[1:-1], stops, side="right")
        for owner in set(ranges_of(firsts, lasts + 1 - firsts).tolist()):
            low, high = edges[owner : owner + 2]
            own = (np.minimum(np.maximum(at, low), high) - low for at in (starts, stops))
            yield column(self.shards[owner]).in_file(*own)

    def arrays(self) -> tuple[Tokens, Bytes | None] | None:
        """All tokens and their loss mask, uncopied and read-only, if each is one local array."""
        if self.remote or len(self.shards) > 1:
            return None
        if self._watch:
            self._watch.check()
        return self.shards[0].tokens, self.shards[0].mask

    def read(self, column: Callable[[Shard], Any], starts: Ints, stops: Ints) -> NDArray[Any]:
        """A copy of the ranges of a per-token column, end to end."""
        first: NDArray[Any] = column(self.shards[0])
        many = len(starts) > 64 and len(self.shards) == 1 and not self.remote
        if many and (sizes := stops - starts).sum() < _SHORT_TOKENS * len(starts):
            if self._watch:
                self._watch.check()
            return first[ranges_of(starts, sizes)]
        return np.concatenate(self.views(column, starts, stops) or [first[:0]])

    def views(self, column: Callable[[Shard], Any], starts: Ints, stops: Ints) -> list[Tokens]:
        """An array for each range, not to be written to: most are the files' own memory."""
        if self.remote:
            for file, *in_bytes in self.remote_ranges(column, starts, stops):
                file.request_ranges(*in_bytes)
        elif self._watch:
            self._watch.check()
        first = column(self.shards[0])
        ranges = zip(starts.tolist(), stops.tolist(), strict=True)
        if len(self.shards) == 1:
            return [first[start:stop] for start, stop in ranges]
        views = []
        owners = np.searchsorted(self.first_tokens[1:-1], starts, side="right")
        for owner, (start, stop) in zip(owners.tolist(), ranges, strict=True):
            pieces = []
            while start < stop:
                base = int(self.first_tokens[owner])
                pieces.append(column(self.shards[owner])[start - base : stop - base])
                start += len(pieces[-1])
                owner += 1
            views.append(pieces[0] if len(pieces) == 1 else np.concatenate([first[:0], *pieces]))
        return views

    def runs(self, *, tokens: bool = True) -> Iterator[Documents]:
        for shard in self.shards:
            yield from shard.runs(tokens=tokens)

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the documents alone: not on the path, nor on where shards are cut."""
        if self.manifest:
            parts = [(int(entry.content, 16), entry.documents) for entry in self.manifest.shards]
        elif self.num_tokens <= _HASH_WHOLE_TOKENS:
            parts = [(run.content_hash, len(run)) for run in self.runs()]
        else:
            parts = [(self._sampled_hash(), self.num_documents)]
        content = documents = 0
        for part, count in parts:
            content = join_hashes(content, documents, part)
            documents += count
        return digest("corpus/1", content, self.num_documents, self.num_tokens)

    def _sampled_hash(self) -> int:
        steps = np.arange(_PROBES)
        starts = steps * (self.num_tokens - 1024) // (_PROBES - 1)
        tokens = self.read(lambda shard: shard.tokens, starts, starts + 1024)
        offsets = self.token_offsets(steps * self.num_documents // _PROBES)
        return xxhash.xxh3_64_intdigest(tokens.tobytes() + offsets.tobytes())


def _not_found(path: str) -> DataError:
    if os.path.exists(os.path.join(path, "text.len.pkl")) or os.path.isdir(f"{path}/0.lazy"):
        output = shlex.quote(os.path.splitext(os.path.normpath(path))[0] + "_text_document")
        return DataError(
            f"{path} is in GLM's format. Convert it once, and open the result: tokenmill convert "
            f"{shlex.quote(path)} --output-prefix {output} (add --tokenizer to record the one "
            "that made it; a folder of raw text needs that)."
        )
    if own_shard_suffixes(path):
        return DataError(
            f"{path} has shards, and {path}.json is missing or damaged. If the command that builds "
            "this corpus was interrupted, run it again; otherwise copy the file again."
        )
    folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
    corpora = corpora_in(folder)
    if named := sorted(corpus for corpus in corpora if corpus.startswith(name))[:3]:
        advice = f"Did you mean {' or '.join(os.path.join(folder, each) for each in named)}?"
    elif corpora:
        advice = did_you_mean(name, corpora)
    else:
        advice = "Build one with `tokenmill preprocess`, and name it by its path without `.bin`."
    return DataError(f"There is no corpus at {path}: {path}.idx does not exist. {advice}")
