"""gigatoken, for the byte-level BPE that it accepts."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

import numpy as np

from tokenmill.tokenizers.base import Encoded
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import added_tokens_allow_cuts, encode_in_pieces

_FIRST_PROCESS = os.getpid()
_PIECE_CHARS = 2 << 20
_STRETCH_CHARS = 16 << 20
_CACHE_BYTES_PER_CORE = 100 << 20


class GigatokenEngine:
    name = "gigatoken"

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._content = tokenizer.content
        self._dtype = np.min_scalar_type(tokenizer.vocab_size)
        # Every split pattern that gigatoken accepts ends a word before a space.
        self._cuts = added_tokens_allow_cuts(tokenizer.added)
        self._core = self._load()
        self._growth = _Growth()

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> GigatokenEngine | None:
        model = tokenizer.spec["model"]
        if "merges" not in model or model.get("byte_fallback"):
            return None
        try:
            return cls(tokenizer)
        except (RuntimeError, ValueError):
            return None

    def _load(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        return load_hf_json(self._content)

    def encode(self, texts: list[str]) -> Encoded:
        if not self._cuts:
            return self._encode(texts)
        return encode_in_pieces(self._encode, texts, _PIECE_CHARS, self._dtype)

    def _encode(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.from_lists([])
        if self._growth.too_large(sum(map(len, texts))):
            self._core = self._load()
        # Its pool of threads does not survive a fork.
        rows = self._core.encode_batch(texts, parallel=os.getpid() == _FIRST_PROCESS)
        if not isinstance(rows, list):
            return Encoded(rows.layout.content.data, np.diff(rows.layout.offsets.data))
        # Where `awkward` cannot be imported, it gives views of one array.
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        whole = rows[0].base
        if not isinstance(whole, np.ndarray) or len(whole) != lengths.sum():
            whole = np.concatenate(rows)
        return Encoded(whole, lengths)


class _Growth:
    """gigatoken caches every word that it meets, for ever, and only the process's size shows it.

    The least size over a stretch of text counts, so that one huge document is not taken for growth.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chars = self._stretches = 0
        self._least = self._start = math.inf

    def too_large(self, chars: int) -> bool:
        with self._lock:
            self._chars += chars
            if chars < _STRETCH_CHARS // 256 and self._chars < _STRETCH_CHARS:
                return False
            self._least = min(self._least, _resident_bytes() or self._stretches * _STRETCH_CHARS)
            if self._chars < _STRETCH_CHARS:
                return False
            self._start = min(self._start, self._least)
            grown = self._least - self._start > _CACHE_BYTES_PER_CORE * (os.cpu_count() or 1)
            self._chars, self._stretches, self._least = 0, self._stretches + 1, math.inf
            if grown:
                self._start = math.inf
            return grown


def _resident_bytes() -> int | None:
    """None where the system does not say: then the text itself stands for the growth."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None
