"""What blank infilling needs to know of a tokenizer: its commands, and where sentences end."""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np

from tokenmill.core.arrays import Ints, Tokens
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import digest
from tokenmill.corpus.corpus import Corpus
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.commands import (
    CommandTokenizer,
    command_ids,
    glm_tokenizer,
    sentence_ends,
    with_commands,
)
from tokenmill.tokenizers.extended import numbered
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

WORD, SENTENCE_END, EOS, ENC = range(4)  # The kinds of token.
UNSEEN = 255  # An id is decoded when its kind is first needed, so that a start is quick.
_CHINESE_PIECES = 50000  # GLM numbers the commands of its own SentencePiece model differently.

# A mixture may have thousands of corpora, and they share one tokenizer.
_in_use: WeakValueDictionary[str, InfillingVocabulary] = WeakValueDictionary()


def vocabulary_of(
    corpus: Corpus, *, task_mask: bool, block_mask: bool, blocks: int
) -> InfillingVocabulary:
    """`blocks` is the number of sentinels, with plain MASK and sop as the first."""
    own = corpus.tokenizer_fingerprint, corpus.vocab_size, dict(corpus.special_ids)
    key = digest(own, task_mask, block_mask, blocks)
    if (vocabulary := _in_use.get(key)) is None:
        vocabulary = _in_use[key] = InfillingVocabulary(corpus, task_mask, block_mask, blocks)
    return vocabulary


class InfillingVocabulary:
    def __init__(self, corpus: Corpus, task_mask: bool, block_mask: bool, blocks: int) -> None:
        if corpus.tokenizer is None:
            raise DataError(
                f"{corpus.name} does not record its tokenizer, and BlankInfilling needs it to "
                "number GLM's commands and to find the ends of sentences. Record it with "
                "`tokenmill convert --tokenizer`, or build the corpus with `tokenmill preprocess`."
            )
        self._own = corpus.tokenizer
        tokenizer = _with_roles(corpus, self._own, task_mask, block_mask)
        self.tokenizer, self.sentinels = _with_sentinels(tokenizer, blocks)
        self.ids = ids = self.tokenizer.special_ids
        own = corpus.special_ids
        self.openers = [ids["cls"], *(own[role] for role in ("bos", "cls") if role in own)]
        self.closers = [ids["eos"], *(own[role] for role in ("eod", "eos", "sep") if role in own)]
        self.kinds = np.full(self.tokenizer.vocab_size, WORD, np.uint8)
        self.kinds[: self._own.vocab_size] = UNSEEN
        self.kinds[[ids["eos"], ids["cls"]]] = EOS, ENC

    def learn(self, tokens: Tokens) -> None:
        """Enter the kinds of these ids, which must be in the vocabulary."""
        for extreme in (tokens.min(initial=0), tokens.max(initial=0)):
            if not 0 <= extreme < len(self.kinds):
                raise DataError(
                    f"A corpus holds the id {extreme}, and its tokenizer has only "
                    f"{self._own.vocab_size:,}. Run `tokenmill verify` on it."
                )
        new = list(set(tokens[self.kinds.take(tokens) == UNSEEN].tolist()))
        self.kinds[new] = np.where(sentence_ends(self._own, new), SENTENCE_END, WORD)


def _with_roles(corpus: Corpus, own: Tokenizer, task_mask: bool, block_mask: bool) -> Tokenizer:
    if isinstance(own, SentencePieceTokenizer) and own.vocab_size == _CHINESE_PIECES:
        return glm_tokenizer(own, task_mask=task_mask, block_mask=block_mask)
    ids, _ = command_ids(
        corpus.special_ids, own.vocab_size, task_mask=task_mask, block_mask=block_mask
    )
    for role, needed, option in (
        ("gmask", task_mask, "task_mask"),
        ("dblock", block_mask, "block_mask_prob and context_mask_ratio"),
    ):
        if needed and role not in ids:
            raise ConfigError(
                f"The tokenizer of {corpus.name} has GLM's commands, but not {role}. Leave out "
                f"{option}, or build the corpus with a tokenizer that has all commands or none."
            )
    return with_commands(own, ids)


def _with_sentinels(tokenizer: Tokenizer, blocks: int) -> tuple[Tokenizer, Ints]:
    """The tokenizer with the sentinels that it lacks, and each sentinel's MASK and sop."""
    ids = tokenizer.special_ids
    names = [name for n in range(1, blocks) for name in (f"[MASK{n}]", f"<|startofpiece{n}|>")]
    tokens = numbered(tokenizer, names)
    sentinels = np.array([ids["mask"], ids["sop"], *(n for _, n in tokens)], np.int64)
    if sentinels.max() >= tokenizer.vocab_size:
        assert isinstance(tokenizer, CommandTokenizer)
        tokenizer = tokenizer.with_tokens(tokens)
    return tokenizer, sentinels.reshape(-1, 2)
