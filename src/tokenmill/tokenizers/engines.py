"""Chooses the fastest way to a tokenizer's reference ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Protocol

from tokenmill.tokenizers.base import Encode, Encoded, Tokenizer
from tokenmill.tokenizers.commands import CorpusText
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import FindCut, no_cut, reference_in_pieces
from tokenmill.tokenizers.sentencepiece_cuts import sentencepiece_cuts
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.words.byte_level import ByteLevel, ByteLevelModel
from tokenmill.tokenizers.words.characters import CharacterModel
from tokenmill.tokenizers.words.engine import WordsEngine
from tokenmill.tokenizers.words.rules import Rules
from tokenmill.tokenizers.words.sentencepiece import SentencePieceModel

REFERENCE = "reference"


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def encode(self, texts: Sequence[str]) -> Encoded:
        """The ids of `encode_reference`. Several threads may call this at once."""


class ReferenceEngine:
    name = REFERENCE

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encode: Encode
        if isinstance(tokenizer, CorpusText):
            self.encode = tokenizer.through(ReferenceEngine(tokenizer.inner).encode)
        else:
            self.encode = reference_in_pieces(tokenizer, cut_finder(tokenizer))


class _CorpusTextEngine:
    def __init__(self, tokenizer: CorpusText) -> None:
        self._inner = fastest_engine(tokenizer.inner)
        self.encode = tokenizer.through(self._inner.encode)

    @property
    def name(self) -> str:
        return self._inner.name


def fastest_engine(tokenizer: Tokenizer) -> Engine:
    if isinstance(tokenizer, CorpusText) and not tokenizer.inner.control_ids:
        return _CorpusTextEngine(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return WordsEngine(tokenizer, partial(SentencePieceModel, tokenizer), cut_finder(tokenizer))
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if parts := ByteLevel.of(tokenizer):
            return WordsEngine(tokenizer, partial(ByteLevelModel, tokenizer, parts), parts.find_cut)
        if rules := Rules.of(tokenizer):
            model = partial(CharacterModel, tokenizer.reference(), rules)
            return WordsEngine(tokenizer, model, rules.find_cut)
    return ReferenceEngine(tokenizer)


@contextmanager
def open_engine(tokenizer: Tokenizer, *, fast: bool) -> Iterator[Engine]:
    with ExitStack() as held:
        if fast and isinstance(tokenizer, HuggingFaceTokenizer) and ByteLevel.of(tokenizer):
            held.enter_context(tokenizer.reference_aside())  # The engine seldom needs it.
        yield fastest_engine(tokenizer) if fast else ReferenceEngine(tokenizer)


def cut_finder(tokenizer: Tokenizer) -> FindCut:
    """Looks at the tokenizer when the first cut is wanted: most inputs need none."""
    finder = cache(partial(_cuts_of, tokenizer))
    return lambda text, start: finder()(text, start)


def _cuts_of(tokenizer: Tokenizer) -> FindCut:
    if isinstance(tokenizer, SentencePieceTokenizer):
        return sentencepiece_cuts(tokenizer)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return no_cut
    parts = ByteLevel.of(tokenizer) or Rules.of(tokenizer)
    return parts.find_cut if parts else no_cut
