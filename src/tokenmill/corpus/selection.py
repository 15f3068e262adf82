"""Any documents of a store, in any order, as one stream of tokens."""

from __future__ import annotations

import numpy as np
import xxhash

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.corpus.index import damaged
from tokenmill.corpus.store import Store


class Selection:
    """Takes 24 bytes for each document, where a stretch of a store takes none."""

    def __init__(self, store: Store, documents: Ints) -> None:
        self.key = xxhash.xxh3_128_hexdigest(documents.astype("<i8").tobytes())
        self._starts = store.token_offsets(documents)
        lengths = store.token_offsets(documents + 1) - self._starts
        if ((lengths < 0) | (self._starts < 0) | (self._starts + lengths > store.num_tokens)).any():
            raise damaged(f"{store.path}.idx", "its sequences are out of order")
        self.offsets = offsets_of(lengths)  # Where each document starts in the selection.

    def documents_at(self, positions: Ints) -> Ints:
        return np.searchsorted(self.offsets[1:-1], positions, side="right")

    def stored_ranges(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Ranges of the selection's stream as ranges of the store's: one for each document."""
        filled = starts < stops
        starts, stops = starts[filled], stops[filled]
        firsts = self.documents_at(starts)
        counts = self.documents_at(stops - 1) + 1 - firsts
        documents = ranges_of(firsts, counts)
        begins, ends = self.offsets[documents], self.offsets[documents + 1]
        shifts = self._starts[documents] - begins
        return (
            np.maximum(begins, starts.repeat(counts)) + shifts,
            np.minimum(ends, stops.repeat(counts)) + shifts,
        )


def places_among(view: range | Ints, stored: Ints, order: Ints | None = None) -> tuple[Ints, Ints]:
    """Which of the `stored` documents a view has, each as often as it has it, and its number there.

    `order` sorts the view, if that is at hand.
    """
    if isinstance(view, range):
        which = np.flatnonzero((stored >= view.start) & (stored < view.stop))
        return which, stored[which] - view.start
    order = np.argsort(view, kind="stable") if order is None else order
    firsts = np.searchsorted(view, stored, sorter=order)
    counts = np.searchsorted(view, stored, side="right", sorter=order) - firsts
    return np.arange(len(stored)).repeat(counts), order[ranges_of(firsts, counts)]
