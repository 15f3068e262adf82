"""Samples of consecutive sentences of one document. A stored sequence counts as a sentence."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.jit import kernel
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.boundaries import cut_at_documents, sequence_lengths
from tokenmill.order.documents import DocumentOrder, Window
from tokenmill.order.draws import below, uniform
from tokenmill.order.permutation import Keys
from tokenmill.order.pieces import Pieces, RowOrder
from tokenmill.order.windows import Rows

SWAPPED = 1  # The flag of a pair whose second piece comes first in its document.
_MIN_TAIL = 4  # A shorter end of a cut sentence might hold nothing but [SEP] and eod.
_SEARCH_DOCUMENTS = 1 << 16


def sentence_order(
    corpus: Corpus, seed: int, *, room: int, short_seq_prob: float, pairs: bool
) -> RowOrder:
    """Samples of at most `room` tokens; with `pairs`, each in two pieces."""
    if pairs:
        _require_pairs(corpus)
    plan = {"objective": "sentences", "room": room, "short": short_seq_prob, "pairs": pairs}
    return DocumentOrder(corpus, seed, partial(_plan, corpus, room, short_seq_prob, pairs), plan)


def _has_pair(corpus: Corpus, documents: Ints) -> NDArray[np.bool_]:
    lengths, counts = sequence_lengths(corpus, documents)
    return np.diff(offsets_of(lengths > 0)[offsets_of(counts)]) > 1


def _require_pairs(corpus: Corpus) -> None:
    for first in range(0, len(corpus), _SEARCH_DOCUMENTS):
        documents = np.arange(first, min(first + _SEARCH_DOCUMENTS, len(corpus)))
        if _has_pair(corpus, documents).any():
            return
    raise DataError(
        f"{corpus.name} has 0 usable documents of {len(corpus):,}: a sentence pair needs a "
        "document of two sentences or more. Build the corpus with --split-sentences, or set "
        "sentence_pairs=False."
    )


def _sentences(corpus: Corpus, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The lengths of the sentences in the ranges, end to end, and how many each range has."""
    zeros = np.zeros_like(starts)
    ranges = Pieces(starts, stops, np.arange(len(starts) + 1), zeros.astype(np.uint64), zeros)
    cut, _ = cut_at_documents(corpus, ranges, sequences=True)
    return cut.stops - cut.starts, np.diff(cut.row_offsets)


def _plan(corpus: Corpus, room: int, short: float, pairs: bool, window: Window, key: int) -> Rows:
    if pairs:
        usable = _has_pair(corpus, window.documents)
        window = Window(*(column[usable] for column in window))
    lengths, counts = _sentences(corpus, window.starts, window.stops)
    state = np.array([key], np.uint64)
    samples = cut_samples(window.starts, lengths, counts, room, short, pairs, state)
    start, middle, stop, flags = samples.reshape(-1, 4).T
    edges = np.where(flags == SWAPPED, [middle, start, stop, middle], [start, middle, middle, stop])
    starts, stops = edges[:2].T, edges[2:].T
    kept = starts < stops
    sizes = kept.sum(axis=1)
    return Rows(starts[kept], stops[kept], offsets_of(sizes), np.repeat(flags, sizes))


@kernel
def cut_samples(
    starts: Ints, lengths: Ints, counts: Ints, room: int, short: float, pairs: bool, state: Keys
) -> Ints:
    """Each sample's start, the place between its two pieces (or its stop), its stop and its flag.

    A sample takes the whole sentences that fit its target. Only one longer than `room` is cut.
    """
    samples = [0 for _ in range(0)]
    first = 0
    for document, count in enumerate(counts):
        ends = starts[document] + np.cumsum(lengths[first : first + count])
        first += count
        at, sentence = starts[document], 0
        while sentence < count:
            target = 2 + below(state, room - 1) if uniform(state) < short else room
            after = sentence + 1
            if pairs and after < count and ends[after] - at <= room:
                after += 1
            while after < count and ends[after] - at <= target:
                after += 1
            if after == count - 1 and ends[after] - at <= room:  # A lone last sentence joins.
                after += 1
            stop = ends[after - 1]
            if stop - at > room:
                stop, after = max(min(at + target, stop - _MIN_TAIL), at + 2), sentence
            middle, flag = stop, 0
            if pairs and stop - at > 1:
                if after - sentence > 1:
                    middle = ends[sentence + below(state, after - sentence - 1)]
                else:
                    middle = at + 1 + below(state, stop - at - 1)
                flag = SWAPPED * below(state, 2)
            for value in (at, middle, stop, flag):
                samples.append(value)
            at, sentence = stop, after
    return np.array(samples)
