"""One `.bin` and `.idx` pair, with the origins and the loss mask that lie beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.errors import DataError
from tokenmill.corpus.documents import Documents, run_edges
from tokenmill.corpus.index import damaged, parse_index
from tokenmill.corpus.manifest import ShardEntry
from tokenmill.corpus.mapping import map_file, read_file, release

_RUN_DOCUMENTS = 1 << 16
_RUN_TOKENS = 1 << 23
_RUN_SEQUENCES = 1 << 18


class Shard:
    """Opening checks every size, so a file that was cut short never opens."""

    def __init__(
        self, prefix: str, entry: ShardEntry | None, files: dict[str, Bytes], mapped: bool = False
    ) -> None:
        self.prefix, self.entry, self.files, self._mapped = prefix, entry, files, mapped
        for extension, sums in entry.files.items() if entry else ():
            self._sized(extension, sums.size, "the manifest")
        self.index = parse_index(self.files["idx"], f"{prefix}.idx")
        self.num_documents = len(self.index.boundaries) - 1
        self.num_tokens = self.index.num_tokens
        counts = self.num_documents, len(self.index.lengths), self.num_tokens
        if entry and (entry.documents, entry.sequences, entry.tokens) != counts:
            raise damaged(f"{prefix}.idx", "its counts are not those of the manifest")
        dtype = self.index.dtype
        self.tokens: Tokens = self._sized("bin", self.num_tokens * dtype.itemsize).view(dtype)
        self.mask: Bytes | None = None
        if "mask" in self.files:
            self.mask = self._sized("mask", self.num_tokens).view(np.uint8)
        self.lines: Ints | None = None
        if "origins" in self.files:
            self.lines = self._sized("origins", 8 * self.num_documents).view("<i8")

    @classmethod
    def open(cls, prefix: str, entry: ShardEntry | None, in_memory: bool) -> Shard:
        if entry and not os.path.exists(f"{prefix}.idx"):
            raise DataError(
                f"{prefix}.idx is missing. If the command that builds this corpus was "
                "interrupted, run it again; otherwise copy the file again."
            )
        extensions = dict.fromkeys(["idx", "bin", *(entry.files if entry else ())])
        load = read_file if in_memory else map_file
        files = {end: load(f"{prefix}.{end}") for end in extensions}
        return cls(prefix, entry, files, mapped=not in_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.prefix, self.entry, self.files)

    def _sized(self, extension: str, size: int, witness: str = "the index") -> Bytes:
        content = self.files[extension]
        if len(content) != size:
            cause = f"it has {len(content):,} bytes, and {witness} says {size:,}"
            raise damaged(f"{self.prefix}.{extension}", cause)
        return content

    def token_offsets(self, documents: Ints) -> Ints:
        return self.index.sequence_offsets(self.index.boundaries[documents])

    def runs(self, *, tokens: bool = True) -> Iterator[Documents]:
        """All documents in order, in runs of bounded size. Checks the index on the way.

        Without `tokens` the runs hold only their sizes, and no token is fetched.
        """
        index = self.index
        for first in range(0, self.num_documents, _RUN_DOCUMENTS):
            bounds = np.array(index.boundaries[first : first + _RUN_DOCUMENTS + 1])
            if (bounds[1:] < bounds[:-1]).any() or bounds[-1] > len(index.lengths):
                cause = f"documents {first:,} to {first + len(bounds) - 2:,} are out of order"
                raise damaged(f"{self.prefix}.idx", cause)
            if tokens:
                edges = run_edges(index.sequence_offsets(bounds), _RUN_TOKENS)
            else:  # Bounded in sequences, however many tokens those have.
                edges = run_edges(bounds, _RUN_SEQUENCES)
            for start, stop in edges:
                run = self._run(first + start, bounds[start : stop + 1], tokens)
                yield run
                self._release(run.tokens, run.mask)
            self._release(*self.files.values())

    def _release(self, *views: Tokens | None) -> None:
        for view in views:
            if view is not None and self._mapped:
                release(view)

    def document(self, number: int) -> Documents:
        return self._run(number, np.array(self.index.boundaries[number : number + 2]))

    def _run(self, first: int, bounds: Ints, with_tokens: bool = True) -> Documents:
        index = self.index
        sequences = slice(bounds[0], bounds[-1])
        lengths = index.lengths[sequences].astype(np.int64)
        offsets = index.sequence_offsets(np.arange(bounds[0], bounds[-1] + 1))
        if (
            (np.diff(offsets) != lengths).any()
            or (lengths < 0).any()
            or (offsets < 0).any()
            or (index.starts[sequences] % index.units_per_token).any()
            or offsets[-1] > self.num_tokens
        ):
            last = first + len(bounds) - 2
            cause = f"the sequences of documents {first:,} to {last:,} do not lie end to end"
            raise damaged(f"{self.prefix}.idx", cause)
        tokens = slice(offsets[0], offsets[-1]) if with_tokens else slice(0)
        count = len(bounds) - 1
        return Documents(
            self.tokens[tokens],
            lengths,
            np.diff(bounds),
            np.zeros(count, np.int64) if self.lines is None else self.lines[first : first + count],
            None if self.mask is None else self.mask[tokens],
            None if index.modes is None else index.modes[sequences],
        )
