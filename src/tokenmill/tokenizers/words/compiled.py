"""Runs the kernels on texts, and fills in from the reference what they leave out."""

from __future__ import annotations

import os
from queue import LifoQueue
from typing import Any

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.tokenizers.base import Encode, Encoded
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.words import kernels
from tokenmill.tokenizers.words.rules import Rules
from tokenmill.tokenizers.words.tables import tables_of

_WORK_CHARS = 1 << 12


class Compiled:
    def __init__(
        self,
        tokenizer: HuggingFaceTokenizer,
        rules: Rules,
        reference: Encode,
    ) -> None:
        self._rules, self._reference = rules, reference
        self._model, self._options = tables_of(tokenizer.reference(), rules)
        # A call has one to itself, so that nothing is locked. Until used, they take no memory.
        self._idle_caches: LifoQueue[Any] = LifoQueue()
        for _ in range(os.cpu_count() or 1):
            self._idle_caches.put(_empty_cache())

    def encode(self, texts: list[str]) -> Encoded:
        parts = [text.encode() for text in texts]
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        joined = b"".join([*parts, bytes(kernels.PADDING)])
        del parts
        data = np.frombuffer(joined, np.uint8)
        loads: Any = np.ndarray(len(data) - 7, np.uint64, joined, strides=(1,))
        if not joined.isascii():
            seen, new = np.zeros(0x110000, np.uint8), np.empty(0x110000, np.int32)
            count = kernels.mark_new(data, loads, self._rules.characters, seen, new)
            self._rules.learn(new[:count].tolist())
        cache = self._idle_caches.get()
        try:
            encoded, deferred = self._run(cache, data, loads, offsets)
        finally:
            self._idle_caches.put(cache)
        return self._completed(encoded, deferred, joined) if len(deferred) else encoded

    def _run(self, cache: Any, data: Bytes, loads: Any, offsets: Ints) -> tuple[Encoded, Ints]:
        work, ids = self._work(_WORK_CHARS), np.empty(len(data) // 2 + 64, np.uint32)
        ends, deferred = np.empty(len(offsets) - 1, np.int64), np.empty((64, 4), np.int64)
        progress = np.zeros(5, np.int64)
        fixed = cache, cache.view(np.uint32), data, loads, offsets
        while need := kernels.encode(
            self._model, self._options, work, *fixed, ids, ends, deferred, progress
        ):
            _, _, count, rows, room = progress.tolist()
            if need == kernels.NEEDS_WORK:
                work = self._work(room + room // 4)
            elif need == kernels.NEEDS_IDS:
                ids = _grown(ids, count, room + len(ids))
            else:
                deferred = _grown(deferred, rows, 4 * room)
        return Encoded(ids[: progress[2]], np.diff(ends, prepend=0)), deferred[: progress[3]]

    def _work(self, chars: int) -> kernels.Scratch:
        # BPE begins with up to four ids for a character, and offers three merges for each id.
        symbols = 4 * chars if self._options.falls_back else chars
        return kernels.Scratch(
            np.empty(chars, np.int32),
            np.empty(chars if self._options.kind == kernels.UNIGRAM else 0, np.float64),
            np.empty(symbols, np.int32),
            np.empty(symbols, np.int32),
            np.empty(3 * symbols if self._options.kind == kernels.BPE else 0, np.int64),
            np.empty((kernels.QUEUE_ROWS, 6), np.uint64),
        )

    def _completed(self, encoded: Encoded, deferred: Ints, joined: bytes) -> Encoded:
        owners, starts, stops, places = deferred.T
        numbers: dict[bytes, int] = {}
        which = [
            numbers.setdefault(joined[start:stop], len(numbers))
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        rows = self._reference([piece.decode() for piece in numbers]).rows()
        parts: list[Any] = [None] * (2 * len(which) + 1)
        parts[::2] = Encoded(encoded.ids, np.diff([0, *places, len(encoded.ids)])).rows()
        parts[1::2] = found = [rows[number] for number in which]
        np.add.at(encoded.lengths, owners, list(map(len, found)))
        return Encoded(np.concatenate(parts), encoded.lengths)


def _empty_cache() -> Any:
    """Each row lies in one line of the CPU's cache."""
    memory = np.zeros(8 * kernels.CACHE_ROWS + 8, np.uint64)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + 8 * kernels.CACHE_ROWS].reshape(-1, 8)


def _grown(array: Any, used: int, size: int) -> Any:
    larger = np.empty((size, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger
