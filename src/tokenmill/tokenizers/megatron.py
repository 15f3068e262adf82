"""The tokenizers that Megatron's `--tokenizer-type` names."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.files import read_json
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.tokenizers.vocab_files import byte_level_bpe, with_special_tokens, wordpiece

_log = logging.getLogger(__name__)
_TIKTOKEN_ROLES = {
    "unk": "<unk>",
    "bos": "<s>",
    "eos": "</s>",
    **{role: f"<{role}>" for role in ("mask", "pad", "cls", "sep")},
}


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class MegatronFlags:
    """Each field is the flag of that name."""

    tokenizer_type: str
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None
    vocab_size: int | None = None
    tokenizer_special_tokens: Sequence[str] = ()
    tokenizer_metadata: str | None = None
    trust_remote_code: bool = False
    tiktoken_pattern: str = "v2"
    tiktoken_num_special_tokens: int = 1000
    tokenizer_sentencepiece_legacy: bool = False
    no_tokenizer_sentencepiece_ignore_extra_whitespaces: bool = False
    null_tokenizer_eod_id: int | None = None

    def needed(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise ConfigError(
                f"--tokenizer-type {self.tokenizer_type} needs {flag_of(name)}. Add it."
            )
        return value


def _gpt2(flags: MegatronFlags) -> Tokenizer:
    files = byte_level_bpe(flags.needed("vocab_file"), flags.needed("merge_file"))
    return with_special_tokens(files, flags.tokenizer_special_tokens)


def _bert(flags: MegatronFlags) -> Tokenizer:
    lowercase = flags.tokenizer_type == "BertWordPieceLowerCase"
    files = wordpiece(flags.needed("vocab_file"), lowercase=lowercase)
    return with_special_tokens(files, flags.tokenizer_special_tokens)


def _hugging_face(flags: MegatronFlags) -> Tokenizer:
    name = flags.needed("tokenizer_model")
    tokenizer = load_tokenizer(name)
    if flags.trust_remote_code and "auto_map" in tokenizer.config:
        raise ConfigError(
            f"--trust-remote-code asks to run the code of {name}, and tokenmill runs none. "
            "Leave the flag out to use its data files alone."
        )
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise ConfigError(
            f"{name} has no tokenizer.json, so the ids that Transformers gives depend on its code. "
            f"Save one with Transformers, or pass --tokenizer {name} for the file's own ids."
        )
    return with_special_tokens(tokenizer, flags.tokenizer_special_tokens)


def _sentencepiece(flags: MegatronFlags) -> Tokenizer:
    from tokenmill.tokenizers.extended import numbered
    from tokenmill.tokenizers.megatron_sentencepiece import (
        KeptSpaces,
        LegacySpecials,
        collapses_spaces,
    )
    from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

    model = SentencePieceTokenizer.from_file(flags.needed("tokenizer_model"), {})
    specials = list(flags.tokenizer_special_tokens)
    if specials and not flags.tokenizer_sentencepiece_legacy:
        raise ConfigError(
            "A SentencePiece model takes --tokenizer-special-tokens only with "
            "--tokenizer-sentencepiece-legacy. Add that flag."
        )
    if flags.no_tokenizer_sentencepiece_ignore_extra_whitespaces and collapses_spaces(model):
        if specials:
            raise ConfigError(
                "With --tokenizer-special-tokens, Megatron's way to keep extra spaces writes its "
                "own mark into the ids. Leave out one of the two flags."
            )
        return KeptSpaces(model, tokens=[])
    return LegacySpecials(model, tokens=numbered(model, specials)) if specials else model


def _tiktoken(flags: MegatronFlags) -> Tokenizer:
    """The special tokens come first, and the ranks follow them, cut to the vocabulary's size."""
    from tokenmill.tokenizers.tiktoken_files import from_ranks, read_ranks

    path, reserved = flags.needed("tokenizer_model"), flags.tiktoken_num_special_tokens
    named = list(flags.tokenizer_special_tokens or _TIKTOKEN_ROLES.values())
    ranks, size = read_ranks(path), flags.vocab_size or 1 << 17
    kept = {token: rank + reserved for token, rank in ranks.items() if rank + reserved < size}
    if reserved < 0 or len(kept) != size - reserved or len(kept) < 256:
        raise ConfigError(
            f"--vocab-size is {size}, but {path} has {len(ranks)} tokens beside the {reserved} of "
            f"--tiktoken-num-special-tokens. Give {reserved + 256} to {reserved + len(ranks)}."
        )
    tokens = named + [f"<SPECIAL_{number}>" for number in range(len(named), reserved)]
    specials = {token: number for number, token in enumerate(tokens)}
    if (
        len(specials) != reserved
        or len(tokens) != reserved
        or {*_TIKTOKEN_ROLES.values()} - {*named}
    ):
        raise ConfigError(
            f"--tokenizer-special-tokens must name at most {reserved} tokens, each once, among "
            f"them {' '.join(_TIKTOKEN_ROLES.values())}. Change the list."
        )
    config = {f"{role}_token": token for role, token in _TIKTOKEN_ROLES.items()}
    return from_ranks(kept, flags.tiktoken_pattern, specials, config, path)


def _null(flags: MegatronFlags) -> Tokenizer:
    from tokenmill.tokenizers.null import NullTokenizer

    return NullTokenizer(vocab_size=flags.needed("vocab_size"), eod=flags.null_tokenizer_eod_id)


class _Type(NamedTuple):
    make: Callable[[MegatronFlags], Tokenizer]
    library: str  # As Megatron's metadata files name it.
    takes: tuple[str, ...]  # The starts of the fields that it reads.


_SPECIALS, _MODEL = "tokenizer_special_tokens", "tokenizer_model"
_BERT = _Type(_bert, "megatron", ("vocab_file", _SPECIALS))
_SENTENCEPIECE = _Type(
    _sentencepiece, "sentencepiece", (_MODEL, _SPECIALS, "tokenizer_sentencepiece", "no_tokenizer")
)
_TYPES = {
    "GPT2BPETokenizer": _Type(_gpt2, "megatron", ("vocab_file", "merge_file", _SPECIALS)),
    "BertWordPieceLowerCase": _BERT,
    "BertWordPieceCase": _BERT,
    "HuggingFaceTokenizer": _Type(_hugging_face, "huggingface", (_MODEL, _SPECIALS)),
    "SentencePieceTokenizer": _SENTENCEPIECE,
    "GPTSentencePieceTokenizer": _SENTENCEPIECE,
    "Llama2Tokenizer": _SENTENCEPIECE,
    "TikTokenizer": _Type(_tiktoken, "tiktoken", (_MODEL, _SPECIALS, "vocab_size", "tiktoken")),
    "NullTokenizer": _Type(_null, "null-text", ("vocab_size", "null")),
}
_REFUSED = {
    "SFTTokenizer": "it renders conversations. Pass --tokenizer, with chat messages as input.",
    "MultimodalTokenizer": "it is for images. For text, use HuggingFaceTokenizer.",
    "NullMultimodalTokenizer": "it is for images. For ids, use NullTokenizer.",
}


def megatron_tokenizer(flags: MegatronFlags) -> Tokenizer:
    name = flags.tokenizer_type
    if name in _REFUSED:
        raise ConfigError(f"--tokenizer-type {name} is not supported: {_REFUSED[name]}")
    if name not in _TYPES:
        raise ConfigError(f"There is no --tokenizer-type {name}. {did_you_mean(name, _TYPES)}")
    if "" in flags.tokenizer_special_tokens:
        raise ConfigError("One of --tokenizer-special-tokens is empty. Leave it out.")
    if flags.tokenizer_metadata is not None:
        _check_metadata(flags.tokenizer_metadata, _TYPES[name].library)
    read = ("tokenizer_type", "tokenizer_metadata", "trust_remote_code", *_TYPES[name].takes)
    for field in fields(flags):
        if getattr(flags, field.name) != field.default and not field.name.startswith(read):
            _log.warning("%s has no effect on --tokenizer-type %s.", flag_of(field.name), name)
    return _TYPES[name].make(flags)


def _check_metadata(path: str, library: str) -> None:
    """Such a file can swap the library or load a class. Otherwise it changes no id."""
    metadata = read_json(path)
    if not isinstance(metadata, dict) or metadata.get("library") != library:
        raise ConfigError(
            f"--tokenizer-metadata {path} does not name the library {library}, which this "
            "--tokenizer-type uses. Pass the type that belongs to the file."
        )
    if not str(metadata.get("class_path") or "megatron.").startswith("megatron."):
        raise ConfigError(
            f"--tokenizer-metadata {path} names a class to import, and tokenmill runs no code "
            "that a data file names. Leave the flag out."
        )
