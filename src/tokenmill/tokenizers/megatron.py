"""The tokenizers that Megatron's `--tokenizer-type` names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.tokenizers.vocab_files import byte_level_bpe, wordpiece


@dataclass(frozen=True, kw_only=True)
class MegatronFlags:
    """Each field is the flag of that name."""

    tokenizer_type: str
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None

    def needed(self, name: str) -> str:
        value = getattr(self, name)
        if value is None:
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"--tokenizer-type {self.tokenizer_type} needs {flag}. Add it.")
        return value


_TYPES: dict[str, Callable[[MegatronFlags], Tokenizer]] = {
    "GPT2BPETokenizer": lambda f: byte_level_bpe(f.needed("vocab_file"), f.needed("merge_file")),
    "BertWordPieceLowerCase": lambda f: wordpiece(f.needed("vocab_file"), lowercase=True),
    "BertWordPieceCase": lambda f: wordpiece(f.needed("vocab_file"), lowercase=False),
    "HuggingFaceTokenizer": lambda f: load_tokenizer(f.needed("tokenizer_model")),
}


def megatron_tokenizer(flags: MegatronFlags) -> Tokenizer:
    if flags.tokenizer_type not in _TYPES:
        advice = did_you_mean(flags.tokenizer_type, _TYPES)
        raise ConfigError(f"There is no --tokenizer-type {flags.tokenizer_type}. {advice}")
    return _TYPES[flags.tokenizer_type](flags)
