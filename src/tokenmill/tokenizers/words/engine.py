"""Runs a family's kernel on texts, and fills in from the reference what it leaves out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.long_texts import FindCut, reference_in_pieces
from tokenmill.tokenizers.words import tables
from tokenmill.tokenizers.words.tables import (
    Cache,
    Family,
    KernelCall,
    Prepared,
    Scratch,
    Unverified,
    require,
)

_WORTH_LOADING_BYTES = 1 << 19
_WORK_SYMBOLS = 1 << 12
_CACHE_ROWS = 1 << 20  # Of 32 bytes. Later caches have twice as many.
_FULL = 0.7


class WordsEngine:
    """Uses the reference until there has been enough text to repay making the model's tables.

    `name` is that of the reference for as long as nothing else has run.
    """

    def __init__(
        self, tokenizer: Tokenizer, model: Callable[[], Family], find_cut: FindCut
    ) -> None:
        self.name = "reference"
        self._make_model: Callable[[], Family] | None = model
        self._model: Family | None = None
        self._reference = reference_in_pieces(tokenizer, find_cut)
        self._dtype: Any = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
        self._bytes = self._rows_used = 0
        self._lock = threading.RLock()  # Loading encodes the probes.

    def load(self) -> None:
        make, self._make_model = self._make_model, None
        try:
            if make:
                model = make()
                self._cache = _empty_cache(_CACHE_ROWS)
                for text in model.probes:
                    found, _ = self._attempt(model, Utf8Texts.of([text]))
                    require(np.array_equal(found.ids, self._reference([text]).ids))
                self._model, self.name = model, "words"
        except Unverified:
            pass

    def encode(self, texts: Sequence[str]) -> Encoded:
        utf8 = Utf8Texts.of(texts)
        with self._lock:
            if self._make_model:
                self._bytes += int(utf8.sizes.sum())
                if self._bytes >= _WORTH_LOADING_BYTES:
                    self.load()
        if model := self._model:
            try:
                return self._routed(model, utf8)
            except Unverified:  # These characters make the pattern's automaton too large.
                pass
        return self._reference(texts)

    def _routed(self, model: Family, texts: Utf8Texts) -> Encoded:
        encoded, doubtful = self._attempt(model, texts)
        if not doubtful:
            return encoded
        assert model.short_pieces
        cut = [model.short_pieces(texts[n]) for n in doubtful]
        pieces = [piece for each in cut for piece in each]
        again, numbers = self._attempt(model, Utf8Texts.of(pieces))
        again = again.replacing(numbers, self._reference([pieces[n] for n in numbers]))
        lengths = np.add.reduceat(again.lengths, offsets_of(np.array(list(map(len, cut))))[:-1])
        return encoded.replacing(doubtful, Encoded(again.ids, lengths))

    def _attempt(self, model: Family, texts: Utf8Texts) -> tuple[Encoded, list[int]]:
        """The ids, and the numbers of the texts for which they may be wrong."""
        prepared = model.prepare(texts)
        encoded, deferred = self._run(model, prepared)
        if len(deferred) and not model.short_pieces:
            return self._completed(encoded, deferred, prepared.texts), list(prepared.doubtful)
        return encoded, sorted({*prepared.doubtful, *deferred[:, 0].tolist()})

    def _run(self, model: Family, prepared: Prepared) -> tuple[Encoded, Ints]:
        texts, cache, work = prepared.texts, self._cache, Scratch.of(_WORK_SYMBOLS)
        progress = np.array([0, -1, 0, 0, 0, 0], np.int64)
        ids = np.empty(int(texts.sizes.sum()) + 64, self._dtype)
        ends, deferred = np.zeros(len(texts) + 1, np.int64), np.empty((64, 4), np.int64)
        fixed, carried = (prepared.tables, prepared.cuts, model.added, cache), np.zeros(2)
        given = texts.data, texts.starts, texts.stops
        while need := model.kernel(
            *fixed, work, KernelCall(*given, ids, ends[1:], deferred, progress, carried)
        ):
            _, _, count, rows, _, room = progress.tolist()
            if need == tables.NEEDS_WORK:
                work = Scratch.of(room + room // 4)
            elif need == tables.NEEDS_IDS:
                ids = _grown(ids, count, room + 2 * len(ids))
            else:
                deferred = _grown(deferred, rows, 4 * rows)
        self._note_use(cache, int(progress[4]))
        return Encoded(ids[: progress[2]], ends[1:] - ends[:-1]), deferred[: progress[3]]

    def _note_use(self, cache: Cache, rows: int) -> None:
        """A full cache makes way for an empty one, which the common words soon fill again."""
        with self._lock:
            if cache is self._cache:
                self._rows_used += rows
                crowded = 4 * self._rows_used > _FULL * len(cache.rows)
                if crowded or cache.stored[0] > len(cache.store):
                    self._cache, self._rows_used = _empty_cache(2 * _CACHE_ROWS), 0

    def _completed(self, encoded: Encoded, deferred: Ints, texts: Utf8Texts) -> Encoded:
        owners, starts, stops, places = deferred.T
        numbers: dict[str, int] = {}
        pieces = Utf8Texts(texts.data, starts, stops)
        which = [numbers.setdefault(piece, len(numbers)) for piece in pieces]
        rows = self._reference(list(numbers)).rows()
        parts: list[Any] = [None] * (2 * len(which) + 1)
        parts[::2] = Encoded(encoded.ids, np.diff([0, *places, len(encoded.ids)])).rows()
        parts[1::2] = found = [rows[number] for number in which]
        np.add.at(encoded.lengths, owners, list(map(len, found)))
        return Encoded(np.concatenate(parts), encoded.lengths)


def _empty_cache(rows: int) -> Cache:
    """No row crosses a line of the CPU's cache. Until used, they take no memory."""
    words = 4 * rows
    memory = np.zeros(words + 8, np.uint64)
    start = -memory.ctypes.data % 64 // 8
    store = np.empty(2 * rows, np.uint64)
    return Cache(memory[start : start + words], store, np.zeros(1, np.uint64))


def _grown(array: Any, used: int, size: int) -> Any:
    larger = np.empty((size, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger
