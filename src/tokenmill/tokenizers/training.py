"""Learning a new tokenizer from text, with the trainers of `tokenizers` and `sentencepiece`."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer as Reference
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

_EOD = "<|endoftext|>"
_SOURCE = "the trained tokenizer"
_SENTENCE_CHARS = 1000  # SentencePiece drops a sentence of over 4192 bytes.


@dataclass(frozen=True, kw_only=True)
class Training:
    kind: str = "bpe"
    vocab_size: int
    special_tokens: Sequence[str] = ()  # After those that the kind needs.
    lowercase: bool = False

    def __post_init__(self) -> None:
        if self.kind not in _TRAINERS:
            raise ConfigError(f"There is no kind {self.kind}. {did_you_mean(self.kind, _TRAINERS)}")
        if not all(isinstance(token, str) and token for token in self.special_tokens):
            raise ConfigError("One of the special tokens is empty or not text. Leave it out.")
        least = len(self.specials(_EOD)) + 256 if self.kind == "bpe" else 8
        require_whole(least, vocab_size=self.vocab_size)

    def specials(self, *needed: str) -> list[str]:
        return list(dict.fromkeys([*needed, *self.special_tokens]))

    def run(self, texts: Iterable[str]) -> Tokenizer:
        """It has fewer than `vocab_size` tokens if `texts` run out of pieces."""
        failures: list[BaseException] = []

        def guarded() -> Iterator[str]:  # The libraries would wrap an error, or train on after it.
            try:
                yield from texts
            except GeneratorExit:
                raise
            except BaseException as error:
                failures.append(error)
                raise

        try:
            tokenizer = _TRAINERS[self.kind](self, guarded())
        except Exception as error:
            cause = str(error).rpartition("] ")[2].strip()
            advice = "Try a larger --vocab-size, or more text."
            if needed := re.search(r"required_chars\. \d+ vs (\d+)", cause):
                cause = f"the text's characters and the special tokens alone take {needed[1]} ids"
                advice = f"Raise --vocab-size from {self.vocab_size}, or use the kind bpe."
            failures.append(ConfigError(f"The {self.kind} trainer failed ({cause}). {advice}"))
        if failures:
            raise failures[0] from None
        if tokenizer.vocab_size > self.vocab_size:
            raise ConfigError(
                f"The text's characters and the special tokens alone take {tokenizer.vocab_size} "
                f"ids. Raise --vocab-size from {self.vocab_size}, or use the kind bpe."
            )
        return tokenizer


def train_byte_level_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A tokenizer of GPT-2's kind, which encodes any text. Id 0 ends a document."""
    return Training(vocab_size=vocab_size).run(texts)


def _learn(
    reference: Any,
    trainer: Any,
    how: Training,
    texts: Iterator[str],
    roles: dict[str, str],
    **more: Any,
) -> Tokenizer:
    options = {"vocab_size": how.vocab_size, "special_tokens": how.specials(*roles.values())}
    reference.train_from_iterator(texts, trainer(show_progress=False, **options, **more))
    config = {f"{role}_token": token for role, token in roles.items()}
    return HuggingFaceTokenizer(reference.to_str().encode(), config, _SOURCE)


def _bpe(how: Training, texts: Iterator[str]) -> Tokenizer:
    reference = Reference(models.BPE())
    if how.lowercase:
        reference.normalizer = normalizers.Lowercase()
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    reference.decoder = decoders.ByteLevel()
    roles, alphabet = {"bos": _EOD, "eos": _EOD}, pre_tokenizers.ByteLevel.alphabet()
    return _learn(reference, trainers.BpeTrainer, how, texts, roles, initial_alphabet=alphabet)


def _wordpiece(how: Training, texts: Iterator[str]) -> Tokenizer:
    roles = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    reference = Reference(models.WordPiece(unk_token="[UNK]"))
    reference.normalizer = normalizers.BertNormalizer(lowercase=how.lowercase)
    reference.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    reference.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    reference.decoder = decoders.WordPiece()
    return _learn(reference, trainers.WordPieceTrainer, how, texts, roles)


def _unigram(how: Training, texts: Iterator[str]) -> Tokenizer:
    reference = Reference(models.Unigram())
    steps = [normalizers.Nmt(), normalizers.NFKC(), *[normalizers.Lowercase()] * how.lowercase]
    reference.normalizer = normalizers.Sequence(steps)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    reference.pre_tokenizer = pre_tokenizers.Sequence(words)
    reference.decoder = decoders.Metaspace()
    roles = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}
    return _learn(reference, trainers.UnigramTrainer, how, texts, roles, unk_token="<unk>")


def _sentencepiece(how: Training, texts: Iterator[str]) -> Tokenizer:
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(
            line[start : start + _SENTENCE_CHARS]
            for text in texts
            for line in text.splitlines()
            for start in range(0, len(line), _SENTENCE_CHARS)
        ),
        model_writer=model,
        model_type="bpe" if how.kind == "sentencepiece-bpe" else "unigram",
        vocab_size=how.vocab_size,
        hard_vocab_limit=False,
        user_defined_symbols=how.specials("<unk>", "<s>", "</s>")[3:],
        normalization_rule_name="nmt_nfkc_cf" if how.lowercase else "nmt_nfkc",
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue(), {}, _SOURCE)


_TRAINERS: dict[str, Callable[[Training, Iterator[str]], Tokenizer]] = {
    "bpe": _bpe,
    "wordpiece": _wordpiece,
    "unigram": _unigram,
    "sentencepiece": _sentencepiece,
    "sentencepiece-bpe": _sentencepiece,
}
