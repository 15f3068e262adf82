"""From a step's pieces to their text, and back to their origin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.arrays import Tokens, offsets_of
from tokenmill.corpus.corpus import Corpus
from tokenmill.data.plan import Draw, Part
from tokenmill.objectives.base import Text
from tokenmill.order.windows import joined, pieces_of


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


def read(parts: Sequence[Part]) -> Text:
    """The parts' rows, each in its place."""
    if not parts:
        starts, _, row_offsets, keys, flags = joined([])
        return Text(starts.astype(np.int32), None, starts, row_offsets, keys, flags)
    tokens = [part.corpus.read(*part.pieces[:2]) for part in parts]
    masks = [part.corpus.read_mask(*part.pieces[:2]) for part in parts]
    places = [place for part in parts for place in part.places]
    if len(parts) == 1 and places == list(range(len(places))):
        starts, stops, row_offsets, keys, flags = parts[0].pieces
        return Text(tokens[0], masks[0], stops - starts, row_offsets, keys, flags)

    rows = np.array(places).argsort()
    lengths = np.concatenate([part.pieces.stops - part.pieces.starts for part in parts])
    keys = np.concatenate([part.pieces.keys for part in parts])
    flags = np.concatenate([part.pieces.flags for part in parts])
    if all(len(part.pieces.starts) == len(part.places) for part in parts):
        own, row_offsets = rows, np.arange(len(rows) + 1)
        bounds = [0, *lengths.cumsum().tolist()]
    else:
        offsets = offsets_of(np.concatenate([np.diff(part.pieces.row_offsets) for part in parts]))
        own, row_offsets = pieces_of(offsets, rows)
        bounds = offsets_of(lengths)[offsets].tolist()
    spans = [slice(bounds[row], bounds[row + 1]) for row in rows.tolist()]

    def placed(columns: Sequence[Tokens]) -> Any:
        # A view of bytes is sliced and joined several times faster than an array.
        whole = np.concatenate(columns)
        return np.frombuffer(bytearray().join(map(whole.data.__getitem__, spans)), whole.dtype)

    mask = None
    if any(each is not None for each in masks):
        pairs = zip(tokens, masks, strict=True)
        mask = placed([np.ones(len(ids), np.uint8) if m is None else m for ids, m in pairs])
    return Text(placed(tokens), mask, lengths[own], row_offsets, keys[rows], flags[own])


def trace(draw: Draw) -> list[list[Piece]]:
    rows: list[list[Piece]] = [[] for _ in range(draw.num_rows)]
    for corpus, (starts, stops, row_offsets, *_), places in draw.parts:
        firsts, lasts = corpus.documents_at(starts), corpus.documents_at(stops - 1)
        ranges = np.stack([starts, stops, firsts, lasts], axis=1).tolist()
        for place, (begin, end) in zip(places, pairwise(row_offsets.tolist()), strict=True):
            rows[place] = [p for each in ranges[begin:end] for p in _by_document(corpus, *each)]
    return rows


def _by_document(corpus: Corpus, start: int, stop: int, first: int, last: int) -> list[Piece]:
    """A range of the token stream, cut where its documents, `first` to `last`, end."""
    offsets = corpus.token_offsets(np.arange(first, last + 2, dtype=np.int64)).tolist()
    pieces = []
    for document, (begin, end) in enumerate(pairwise(offsets), first):
        if max(start, begin) < min(stop, end):
            origin = corpus.origin(document)
            path, line = (origin.path, origin.line) if origin else (None, None)
            span = max(start, begin) - begin, min(stop, end) - begin
            pieces.append(Piece(corpus, document, *span, path, line))
    return pieces
