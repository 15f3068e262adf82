"""One corpus as an objective sees it: from sample numbers to text, and back to its origin."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Objective, Text

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """A part of a row: the tokens `corpus[document][start:stop]`, and the line they came from.

    `path` and `line` are None for a bare Megatron pair, which records no origins.
    """

    corpus: Corpus
    document: int
    start: int
    stop: int
    path: str | None
    line: int | None


class Source:
    """Any samples of a corpus can be read in any order: the cursor is the caller's."""

    def __init__(self, corpus: Corpus, objective: Objective, seed: int) -> None:
        self.corpus = corpus
        self.order = objective.order(corpus, seed)
        _log.info(
            "%s: an epoch has %d samples and leaves out %d tokens",
            corpus.name,
            self.order.samples_per_epoch,
            self.order.tokens_left_out,
        )

    def read(self, samples: range) -> Text:
        starts, stops, *rest = self.order.pieces(samples)
        tokens, mask = self.corpus.read(starts, stops), self.corpus.read_mask(starts, stops)
        return Text(tokens, mask, stops - starts, *rest)

    def trace(self, samples: range) -> list[list[Piece]]:
        starts, stops, row_offsets, *_ = self.order.pieces(samples)
        firsts, lasts = self.corpus.documents_at(starts), self.corpus.documents_at(stops - 1)
        ranges = np.stack([starts, stops, firsts, lasts], axis=1).tolist()
        return [
            [piece for each in ranges[begin:end] for piece in self._by_document(*each)]
            for begin, end in pairwise(row_offsets.tolist())
        ]

    def _by_document(self, start: int, stop: int, first: int, last: int) -> list[Piece]:
        """A range of the token stream, cut where its documents, `first` to `last`, end."""
        offsets = self.corpus.token_offsets(np.arange(first, last + 2, dtype=np.int64)).tolist()
        pieces = []
        for document, (begin, end) in enumerate(pairwise(offsets), first):
            if begin < end:
                origin = self.corpus.origin(document)
                path, line = (origin.path, origin.line) if origin else (None, None)
                span = max(start, begin) - begin, min(stop, end) - begin
                pieces.append(Piece(self.corpus, document, *span, path, line))
        return pieces
