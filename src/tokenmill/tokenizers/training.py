"""Learning a new tokenizer from text, with the `tokenizers` library's trainers."""

from __future__ import annotations

from collections.abc import Iterable

from tokenizers import Tokenizer as Reference
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenmill.core.errors import require_whole
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

_EOD = "<|endoftext|>"


def train_byte_level_bpe(texts: Iterable[str], vocab_size: int) -> HuggingFaceTokenizer:
    """A tokenizer of GPT-2's kind, which encodes any text. Id 0 ends a document.

    It has fewer than `vocab_size` tokens if `texts` run out of pairs to merge.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    require_whole(len(alphabet) + 1, vocab_size=vocab_size)
    reference = Reference(models.BPE())
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    reference.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_EOD], initial_alphabet=alphabet, show_progress=False
    )
    reference.train_from_iterator(texts, trainer)
    config = {"bos_token": _EOD, "eos_token": _EOD}
    return HuggingFaceTokenizer(reference.to_str().encode(), config, "the trained tokenizer")
