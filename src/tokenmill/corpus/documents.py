"""A run of tokenized documents in memory, on its way into or out of a corpus."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.core import utf8
from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.core.native import NativeKernel

_BASE = 0x9E3779B97F4A7C15  # Odd, so that its powers never vanish modulo 2**64.
_hash_pieces = NativeKernel("tokenmill.corpus.kernels", "hash_pieces")


@dataclass(frozen=True)
class Documents:
    tokens: Tokens  # All sequences end to end, in the corpus's dtype.
    lengths: Ints  # Tokens in each sequence.
    sequence_counts: Ints  # Sequences in each document; an empty document has none.
    lines: Ints  # The input line of each document, from 1; 0 where unknown.
    mask: Bytes | None = None  # 1 for each token that has loss.
    modes: NDArray[np.int8] | None = None  # Megatron's mode of each sequence.

    def __len__(self) -> int:
        return len(self.sequence_counts)

    @cached_property
    def _sequence_offsets(self) -> Ints:
        return offsets_of(self.sequence_counts)

    @cached_property
    def token_offsets(self) -> Ints:
        return offsets_of(self.lengths)[self._sequence_offsets]

    @property
    def is_text(self) -> NDArray[np.bool_] | slice:
        """Which of `tokens` are ids. A sequence of a mode other than 0 holds an image's bytes."""
        return slice(None) if self.modes is None else np.repeat(self.modes == 0, self.lengths)

    @cached_property
    def content_hash(self) -> int:
        """A polynomial in the documents' hashes, so it does not depend on where runs are cut."""
        hashes = self._hash_each(self.tokens)
        if self.mask is not None:
            hashes += self._hash_each(self.mask) * np.uint64(3)
        powers = np.full(len(self), _BASE, np.uint64).cumprod()
        return int((hashes * powers).sum())

    def _hash_each(self, values: NDArray[Any]) -> NDArray[np.uint64]:
        if values.nbytes + 16 * len(self) >= utf8.KERNEL_BYTES:
            assert self.lengths.min(initial=0) >= 0 and self.token_offsets[-1] <= len(values)
            hashes, lanes = np.empty(len(self), np.uint64), np.empty(8, np.uint64)
            _hash_pieces(values.view(np.uint8), self.token_offsets * values.itemsize, hashes, lanes)
            return hashes
        offsets = self.token_offsets.tolist()
        pieces = map(values.data.__getitem__, map(slice, offsets, offsets[1:]))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(self))

    def part(self, start: int, stop: int) -> Documents:
        if (start, stop) == (0, len(self)):
            return self
        sequences = slice(*self._sequence_offsets[[start, stop]])
        tokens = slice(*self.token_offsets[[start, stop]])
        return Documents(
            self.tokens[tokens],
            self.lengths[sequences],
            self.sequence_counts[start:stop],
            self.lines[start:stop],
            None if self.mask is None else self.mask[tokens],
            None if self.modes is None else self.modes[sequences],
        )


def run_edges(offsets: Ints, size: int) -> list[tuple[int, int]]:
    """Ranges of the documents that start at `offsets`, each of about `size` or of one document."""
    cuts = np.flatnonzero(np.diff(offsets // size)) + 1
    return list(pairwise(sorted({0, *cuts.tolist(), len(offsets) - 1})))


def shard_edges(offsets: Ints, room: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of documents: for a shard with `room` tokens left, then for new ones of `size`.

    A shard starts at the first document that finds the last one full and has tokens itself.
    """
    start, room = 0, max(room, 0)
    while (goal := int(offsets[start]) + room) < int(offsets[-1]):
        full = offsets[np.searchsorted(offsets, goal)]
        if full == offsets[-1]:
            break
        cut = int(np.searchsorted(offsets, full, side="right")) - 1
        yield start, cut
        start, room = cut, size
    yield start, len(offsets) - 1


def join_hashes(first: int, first_documents: int, second: int) -> int:
    """The `content_hash` of two runs, one after the other."""
    return (first + pow(_BASE, first_documents, 2**64) * second) % 2**64
