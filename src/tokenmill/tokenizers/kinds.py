"""Tokenizers that need more than a file: the spelling `KIND:PATH,option=value`, and stored ones."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, TokenmillError, did_you_mean
from tokenmill.core.files import read_json
from tokenmill.core.formats import upgrade
from tokenmill.tokenizers import commands, lingvo
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.described import VERSION, Described
from tokenmill.tokenizers.extended import Extended
from tokenmill.tokenizers.megatron_sentencepiece import KeptSpaces, LegacySpecials
from tokenmill.tokenizers.null import NullTokenizer
from tokenmill.tokenizers.tiktoken_files import tiktoken_file

# A maker's keyword arguments are its options, and their defaults give their types.
_MAKERS: dict[str, Callable[..., Tokenizer]] = {
    "glm": commands.glm_tokenizer,
    "tiktoken": tiktoken_file,
    "lingvo-vocab": lingvo.vocab_file,
    "lingvo-bpe": lingvo.bpe,
    "lingvo-wpm": lingvo.wpm,
}
_STORED: tuple[type[Described], ...] = (
    *(commands.CommandTokenizer, commands.CorpusText, Extended, KeptSpaces, LegacySpecials),
    *(lingvo.Bpe, lingvo.VocabFile, lingvo.Wpm, NullTokenizer),
)
_VALUES = {bool: "true or false", int: "a whole number", float: "a number"}


def from_spelling(spelling: str, load: Callable[[str], Tokenizer]) -> Tokenizer:
    if remote.is_url(spelling):
        raise ConfigError(
            f"The tokenizer {spelling} is at a URL. Copy it to this machine, or give a hub name."
        )
    kind, _, rest = spelling.partition(":")
    if kind not in _MAKERS:
        raise ConfigError(
            f"There is no tokenizer at {spelling}, and {kind} is no kind of tokenizer. "
            + did_you_mean(kind, _MAKERS)
        )
    parameters = inspect.signature(_MAKERS[kind]).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    source, *settings = re.split(r",(\w+)=", rest)
    options: dict[str, Any] = {}
    for name, text in zip(settings[::2], settings[1::2], strict=True):
        if name not in defaults:
            raise ConfigError(f"{kind} has no option {name}. {did_you_mean(name, defaults)}")
        wanted = type(defaults[name])
        try:
            options[name] = (
                {"true": True, "false": False}[text.lower()] if wanted is bool else wanted(text)
            )
        except (KeyError, ValueError):
            raise ConfigError(
                f"{name} is {text!r} in {spelling}. Give {_VALUES[wanted]}."
            ) from None
    return _MAKERS[kind](load(source) if kind == "glm" else os.path.expanduser(source), **options)


def from_description(path: Path, beside: Callable[[], Tokenizer]) -> Tokenizer:
    """`beside` loads the library's file that the innermost description wraps."""
    classes: dict[str, Callable[..., Tokenizer]] = {each.kind: each for each in _STORED}

    def made(description: Any) -> Tokenizer:
        description = upgrade(description, path, version=VERSION)
        inner = [beside() if each is None else made(each) for each in description["inner"]]
        return classes[description["kind"]](*inner, **description["arguments"])

    try:
        return made(read_json(path))
    except TokenmillError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is not a valid tokenizer ({error!r}). Restore it.") from None
