"""Chooses the fastest way to a tokenizer's reference ids."""

from __future__ import annotations

from typing import Protocol

from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.byte_level import ByteLevel
from tokenmill.tokenizers.gigatoken_engine import GigatokenEngine
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import FindCut, no_cut, reference_in_pieces
from tokenmill.tokenizers.words.engine import WordsEngine
from tokenmill.tokenizers.words.rules import Rules

REFERENCE = "reference"


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str]) -> Encoded:
        """The ids of `encode_reference`. Several threads may call this at once."""


class ReferenceEngine:
    name = REFERENCE

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encode = reference_in_pieces(tokenizer, _cut_finder(tokenizer))


def fastest_engine(tokenizer: Tokenizer) -> Engine:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if fast := GigatokenEngine.of(tokenizer):
            return fast
        if rules := Rules.of(tokenizer):
            return WordsEngine(tokenizer, rules)
    return ReferenceEngine(tokenizer)


def _cut_finder(tokenizer: Tokenizer) -> FindCut:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return no_cut
    parts = ByteLevel.of(tokenizer) or Rules.of(tokenizer)
    return parts.find_cut if parts else no_cut
