"""Where documents and their stored sequences begin, read from the index and never from tokens."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.inverse import Holders
from tokenmill.order.look_ahead import LookAhead
from tokenmill.order.pieces import Pieces, RowOrder
from tokenmill.order.stream import StreamOrder
from tokenmill.order.windows import Ranges, cut

_LOOKAHEAD_SAMPLES = 512  # Searching the index for this many costs little more than for one batch.


def sequence_lengths(corpus: Corpus, documents: Ints) -> tuple[Ints, Ints]:
    """The lengths of the documents' sequences, end to end, and how many each document has."""
    store = corpus.store
    stored = corpus.documents
    numbers = documents + stored.start if isinstance(stored, range) else stored[documents]
    owners = np.searchsorted(store.first_documents[1:-1], numbers, side="right")
    local = numbers - store.first_documents[owners]
    firsts, counts = np.empty((2, len(documents)), np.int64)
    shards = [(store.shards[owner].index, owners == owner) for owner in np.unique(owners)]
    for index, own in shards:
        firsts[own] = index.boundaries[local[own]]
        counts[own] = index.boundaries[local[own] + 1] - firsts[own]
    offsets = offsets_of(counts)
    lengths = np.empty(offsets[-1], np.int64)
    for index, own in shards:
        positions = ranges_of(offsets[:-1][own], counts[own])
        lengths[positions] = index.lengths[ranges_of(firsts[own], counts[own])]
    return lengths, counts


def cut_at_documents(
    corpus: Corpus, pieces: Pieces, *, sequences: bool = False
) -> tuple[Pieces, Ints]:
    """The same rows with one piece per document or stored sequence, and each piece's document."""
    firsts = corpus.documents_at(pieces.starts)
    counts = corpus.documents_at(pieces.stops - 1) - firsts + 1
    documents = ranges_of(firsts, counts)
    parents = np.repeat(np.arange(len(counts)), counts)
    starts, stops = corpus.token_offsets(documents), corpus.token_offsets(documents + 1)
    if sequences:
        lengths, counts = sequence_lengths(corpus, documents)
        stops = np.repeat(stops - np.cumsum(stops - starts), counts) + np.cumsum(lengths)
        starts = stops - lengths
        documents, parents = np.repeat(documents, counts), np.repeat(parents, counts)
    starts = np.maximum(starts, pieces.starts[parents])
    stops = np.minimum(stops, pieces.stops[parents])
    kept = starts < stops
    parents = parents[kept]
    row_offsets = np.searchsorted(parents, pieces.row_offsets)
    finer = Pieces(starts[kept], stops[kept], row_offsets, pieces.keys, pieces.flags[parents])
    return finer, documents[kept]


class CutOrder:
    """Another order's rows, with one piece for each document or stored sequence."""

    def __init__(self, order: StreamOrder, corpus: Corpus, *, sequences: bool) -> None:
        self.inner, self._corpus, self._sequences = order, corpus, sequences
        self.samples_per_epoch = order.samples_per_epoch
        self.tokens_left_out = order.tokens_left_out
        self._ahead = LookAhead(_LOOKAHEAD_SAMPLES)

    def refine(self, pieces: Pieces) -> Pieces:
        return cut_at_documents(self._corpus, pieces, sequences=self._sequences)[0]

    def pieces(self, samples: range) -> Pieces:
        rows, first = self._ahead.rows(samples, lambda at: self.refine(self.inner.pieces_at(at)))
        return cut(rows, first, first + len(samples), rows.keys)

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders:
        return self.inner.samples_holding(ranges, samples)


def uncut(order: RowOrder) -> RowOrder:
    """The order that decides the rows of `order`."""
    return order.inner if isinstance(order, CutOrder) else order
