"""gigatoken, for the byte-level BPE that it accepts."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from tokenmill.tokenizers.base import Encoded
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

_FIRST_PROCESS = os.getpid()


class GigatokenEngine:
    name = "gigatoken"

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._core = self._load()

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> GigatokenEngine | None:
        model = tokenizer.spec["model"]
        if "merges" not in model or model.get("byte_fallback"):
            return None
        try:
            return cls(tokenizer.content)
        except (RuntimeError, ValueError):
            return None

    def _load(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        return load_hf_json(self._content)

    def encode(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.from_lists([])
        # Its pool of threads does not survive a fork.
        rows = self._core.encode_batch(texts, parallel=os.getpid() == _FIRST_PROCESS)
        if isinstance(rows, list):  # What it gives where `awkward` cannot be imported.
            return Encoded(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))
        return Encoded(rows.layout.content.data, np.diff(rows.layout.offsets.data))
