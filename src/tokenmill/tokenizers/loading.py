"""Finds a tokenizer by hub name, folder or file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, read_json, storage_errors
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.vocab_files import byte_level_bpe, configured, read_text, wordpiece

_MAIN_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_SIDE_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(name_or_path: StrPath | Tokenizer) -> Tokenizer:
    """A tokenizer from a Hugging Face hub name, a folder, or a file such as `tokenizer.json`."""
    if isinstance(name_or_path, Tokenizer):
        return name_or_path
    path = Path(name_or_path).expanduser()
    if name_or_path == "" or not path.exists():
        path = _download(os.fspath(name_or_path))
    if path.is_dir():
        found = _main_file(path)
        if found is None:
            raise DataError(
                f"{name_or_path} holds none of {', '.join(_MAIN_FILES)}. "
                "Name a tokenizer's folder or file."
            )
        path = found
    return _from_file(path)


def _main_file(folder: Path) -> Path | None:
    return next((folder / name for name in _MAIN_FILES if (folder / name).is_file()), None)


def _from_file(path: Path) -> Tokenizer:
    config = _config(path.parent) if path.name in _MAIN_FILES else {}
    if path.suffix == ".txt":
        return configured(wordpiece(path, lowercase=config.get("do_lower_case")), config)
    if path.name.endswith("vocab.json"):
        merges = path.with_name(path.name.removesuffix("vocab.json") + "merges.txt")
        return configured(byte_level_bpe(path, merges), config)
    with storage_errors(path):
        return HuggingFaceTokenizer(path.read_bytes(), config, str(path))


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
    return config


def _download(name: str) -> Path:
    """The folder of a hub tokenizer. A cached one is used as it is, so that ids never drift."""
    looks_local = name.endswith((".json", ".txt", ".model")) or name.startswith(".")
    if looks_local or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        raise ConfigError(f"There is no tokenizer at {name}. Check the path.")
    if cached := _cached(name):
        return cached
    import huggingface_hub

    try:
        files = [*_MAIN_FILES, *_SIDE_FILES]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The library lets its HTTP client's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name} is no file or folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the name and the connection, or name a local tokenizer."
        ) from None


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
