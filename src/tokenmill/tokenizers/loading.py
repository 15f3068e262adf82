"""Finds a tokenizer by hub name, folder or file."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, hub_refusal
from tokenmill.core.files import StrPath, read_json, storage_errors
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import DESCRIPTION_FILE, MAIN_FILES, Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.vocab_files import (
    byte_level_bpe,
    configured,
    read_text,
    with_tokens_of_config,
    wordpiece,
)

_OTHER_FILES = ("*.model", "*.tiktoken", "tekken.json")
_SIDE_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


# Other kinds are imported where they are met, so that the common one starts quickly.
def load_tokenizer(name_or_path: StrPath | Tokenizer) -> Tokenizer:
    """A tokenizer from a Hugging Face hub name, a folder, a file, or `KIND:PATH,option=value`."""
    if isinstance(name_or_path, Tokenizer):
        return name_or_path
    name = os.fspath(name_or_path)
    path = Path(os.path.expanduser(name))
    if not name or not os.path.exists(path):
        if re.match(r"[\w-]{2,}:", name):
            from tokenmill.tokenizers.kinds import from_spelling

            return from_spelling(name, load_tokenizer)
        path = _download(name)
    if not path.is_dir():
        return _completed(_from_file(path, with_config=path.name in MAIN_FILES[:-1]))
    tokenizer = load_stored_tokenizer(path)
    return tokenizer if path.suffix == ".tokenizer" else _completed(tokenizer)  # A corpus's own.


def load_stored_tokenizer(folder: StrPath) -> Tokenizer:
    """One that was saved with a corpus or a model: it has no token that they never met."""
    return _with_added_tokens(_from_file(_main_file(Path(folder), MAIN_FILES), with_config=True))


def _completed(tokenizer: Tokenizer) -> Tokenizer:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return with_tokens_of_config(tokenizer)
    return tokenizer


def _main_file(folder: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    others = sorted(file for pattern in _OTHER_FILES for file in folder.glob(pattern))
    if len(others) > 1:
        raise ConfigError(f"{folder} holds both {others[0].name} and {others[1].name}. Name one.")
    if not others:
        raise DataError(
            f"{folder} holds none of {', '.join(MAIN_FILES[1:] + _OTHER_FILES)}. "
            "Name a tokenizer's folder or file."
        )
    return others[0]


def _from_file(path: Path, *, with_config: bool) -> Tokenizer:
    """Goes by the content, and by the name only to say what is wrong with a damaged file."""
    if path.name == DESCRIPTION_FILE:
        from tokenmill.tokenizers.kinds import from_description

        return from_description(
            path, lambda: _from_file(_main_file(path.parent, MAIN_FILES[1:]), with_config=True)
        )
    config = _config(path.parent) if with_config else {}
    with storage_errors(path):
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if re.match(rb"\s*\{\s*\"", content):
        if b'"default_num_special_tokens"' in content and b'"token_bytes"' in content:
            from tokenmill.tokenizers.tiktoken_files import tekken_file

            return tekken_file(path, config)
        if path.name == "tokenizer.json" or re.search(rb'"model"\s*:\s*\{', content):
            return HuggingFaceTokenizer(content, config, str(path))
        return configured(byte_level_bpe(path, _merges_beside(path)), config)
    if re.match(rb"(?s)\n.{1,2}\n.{2,200}?\x15", content):  # A piece, its text and its score.
        return _sentencepiece(path, config)
    if re.match(rb'([\w+/]{2,}=* \d+\r?\n){2}|\s*\[\s*\{[^}]*"token_bytes"', content):
        from tokenmill.tokenizers.tiktoken_files import tiktoken_file

        return tiktoken_file(path)
    if re.search(rb"(?m)^\[UNK\]\r?$", content) or path.name == "vocab.txt":
        return configured(wordpiece(path, lowercase=config.get("do_lower_case")), config)
    if path.name.endswith("vocab.json"):
        return byte_level_bpe(path, _merges_beside(path))
    if path.suffix == ".json":
        return HuggingFaceTokenizer(content, config, str(path))
    if path.suffix == ".model":
        return _sentencepiece(path, config)
    raise DataError(
        f"{path} is no tokenizer.json, vocab.json, WordPiece vocabulary, SentencePiece model or "
        "tiktoken file. Name one of those, or put lingvo-vocab:, lingvo-bpe: or lingvo-wpm: "
        "before a file of Lingvo's."
    )


def _merges_beside(vocab: Path) -> Path:
    if vocab.name == "encoder.json":  # As OpenAI published GPT-2.
        return vocab.with_name("vocab.bpe")
    prefix = vocab.name.removesuffix("vocab.json") if vocab.name.endswith("vocab.json") else ""
    return vocab.with_name(prefix + "merges.txt")


def _sentencepiece(path: Path, config: dict[str, Any]) -> Tokenizer:
    from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

    return SentencePieceTokenizer.from_file(path, config)


def _with_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """A SentencePiece model with the tokens that its folder's config adds."""
    listed = tokenizer.config.get("added_tokens_decoder")
    if not listed or isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    from tokenmill.tokenizers.extended import Extended
    from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

    if not isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer
    place = f"The config beside {tokenizer.source}"
    try:
        tokens = [(str(entry["content"]), int(key)) for key, entry in listed.items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{place} has a malformed added token ({error!r}). Restore it.") from None
    for token, number in tokens:
        if not token or (number < tokenizer.vocab_size and tokenizer.token_to_id(token) != number):
            raise DataError(
                f"{place} gives {excerpt(token)} the id {number}, and the model does not. Name a "
                "tokenizer.json, or the model's file for its own ids."
            )
    return Extended(tokenizer, tokens=tokens)


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in ("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            content = read_json(folder / name)
            if not isinstance(content, dict):
                raise DataError(f"{folder / name} is not a JSON object. Restore the file.")
            if name == "added_tokens.json":  # The older form of one key of the config.
                tokens = {str(number): {"content": token} for token, number in content.items()}
                content = {"added_tokens_decoder": tokens}
            config |= content
    if (folder / "chat_template.jinja").is_file():
        config["chat_template"] = read_text(folder / "chat_template.jinja")
    if others := sorted(folder.glob("additional_chat_templates/*.jinja")):
        named = {path.stem: read_text(path) for path in others}
        if isinstance(default := config.get("chat_template"), str):
            named["default"] = default
        config["chat_template"] = [{"name": name, "template": x} for name, x in named.items()]
    return config


def _download(name: str) -> Path:
    """The folder of a hub tokenizer. A cached one is used as it is, so that ids never drift."""
    looks_local = name.endswith((".json", ".txt", ".model", ".tiktoken")) or name.startswith(".")
    if looks_local or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        raise ConfigError(f"There is no tokenizer at {name}. Check the path.")
    if cached := _cached(name):
        return cached
    import huggingface_hub

    try:
        files = [*MAIN_FILES[:-1], *_SIDE_FILES]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
        if (folder / "tokenizer.json").is_file():
            return folder
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_OTHER_FILES)))
    except Exception as error:  # The library lets its HTTP client's errors through.
        raise hub_refusal(name, "is no file or folder", error) from None


def _cached(name: str) -> Path | None:
    """Looks into the hub's documented cache layout: importing its client takes 0.2 s."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    if not (repository / "refs/main").is_file():
        return None
    folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    # A cached `vocab.json` will not do: another program may have fetched that file alone.
    whole = all((folder / file).is_file() for file in ("tokenizer.json", "tokenizer_config.json"))
    return folder if whole else None
