"""Uses the reference until there has been enough text to repay loading the kernels."""

from __future__ import annotations

import threading

from tokenmill.tokenizers.base import Encode, Encoded
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import encode_in_pieces, reference_in_pieces
from tokenmill.tokenizers.words.rules import Rules, Unverified

_WORTH_LOADING_CHARS = 1 << 19
_PIECE_CHARS = 1 << 19


class WordsEngine:
    """`name` is that of the reference for as long as nothing else has run."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, rules: Rules) -> None:
        self.name = "reference"
        self._tokenizer, self._rules = tokenizer, rules
        self._reference = reference_in_pieces(tokenizer, rules.find_cut)
        self._encode: Encode | None = None
        self._chars = 0
        self._lock = threading.Lock()

    def encode(self, texts: list[str]) -> Encoded:
        with self._lock:
            if self._encode is None:
                self._chars += sum(map(len, texts))
                if self._chars >= _WORTH_LOADING_CHARS:
                    self.load()
        encode, size = self._encode or self._reference, self._tokenizer.vocab_size
        return encode_in_pieces(encode, texts, self._rules.find_cut, _PIECE_CHARS, size)

    def load(self) -> None:
        from tokenmill.tokenizers.words.compiled import Compiled

        try:
            self._encode = Compiled(self._tokenizer, self._rules, self._reference).encode
            self.name = "words"
        except Unverified:
            self._encode = self._reference
