"""From a step's pieces to its batch, and back to their origin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.plan import Draw, Part
from tokenmill.objectives.base import Builder, BuildsInPlace, Text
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


def build(builder: Builder, draw: Draw) -> NestedMap:
    # Not isinstance: on a protocol that takes a fifth of a batch's time.
    if len(draw.parts) == 1 and hasattr(builder, "in_place"):
        corpus, pieces, places = draw.parts[0]
        if _in_order(places) and (arrays := corpus.arrays()):
            batch = cast(BuildsInPlace, builder).in_place(*arrays, pieces, draw.num_rows)
            if batch is not None:
                return batch
    return builder(_read(draw.parts), draw.num_rows)


def _in_order(places: Sequence[int]) -> bool:
    return places == range(len(places)) or places == list(range(len(places)))


def _read(parts: Sequence[Part]) -> Text:
    """The parts' rows, each in its place."""
    if not parts:
        starts, _, row_offsets, keys, flags = joined([])
        return Text(starts.astype(np.int32), None, starts, row_offsets, keys, flags)
    if len(parts) == 1 and _in_order(parts[0].places):
        corpus, (starts, stops, row_offsets, keys, flags), _ = parts[0]
        tokens, mask = corpus.read(starts, stops), corpus.read_mask(starts, stops)
        return Text(tokens, mask, stops - starts, row_offsets, keys, flags)

    rows = np.array([place for part in parts for place in part.places]).argsort()
    keys = np.concatenate([part.pieces.keys for part in parts])
    flags = np.concatenate([part.pieces.flags for part in parts])
    if all(len(part.pieces.starts) == len(part.places) for part in parts):
        own, row_offsets = rows, np.arange(len(rows) + 1)
    else:
        offsets = offsets_of(np.concatenate([np.diff(part.pieces.row_offsets) for part in parts]))
        own, row_offsets = pieces_of(offsets, rows)

    def placed(mask: bool) -> list[Any]:
        views = [v for part in parts for v in part.corpus.views(*part.pieces[:2], mask=mask)]
        return [views[number] for number in own.tolist()]

    pieces = placed(mask=False)
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    masked = any(part.corpus.store.has_mask for part in parts)
    tokens = np.concatenate(pieces) if pieces else np.empty(0, np.int32)
    mask = np.concatenate(placed(mask=True)) if masked and pieces else None
    return Text(tokens, mask, lengths, row_offsets, keys[rows], flags[own])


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
