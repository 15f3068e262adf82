"""Chooses the fastest way to a tokenizer's reference ids."""

from __future__ import annotations

from typing import Protocol

from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.gigatoken_engine import GigatokenEngine
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

REFERENCE = "reference"


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str]) -> Encoded:
        """The ids of `encode_reference`. Several threads may call this at once."""


class ReferenceEngine:
    name = REFERENCE

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encode = tokenizer.encode_reference


def fastest_engine(tokenizer: Tokenizer) -> Engine:
    if isinstance(tokenizer, HuggingFaceTokenizer) and (fast := GigatokenEngine.of(tokenizer)):
        return fast
    return ReferenceEngine(tokenizer)
