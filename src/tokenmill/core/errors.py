"""The exceptions that users see. Each message names the place, the cause and the fix."""

from __future__ import annotations

import difflib
import importlib
import operator
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class TokenmillError(Exception):
    """Root of every error that a user's input can cause. A command exits with `exit_code`."""

    exit_code = 1


class DataError(TokenmillError, ValueError):
    """A file or a record is damaged, or is not what it was said to be."""


class ConfigError(TokenmillError, ValueError):
    """The call itself is wrong: an argument, a flag or a setting."""

    exit_code = 2


class StorageError(TokenmillError, OSError):
    """The operating system refused a read or a write."""


class MissingExtraError(TokenmillError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or error.name.partition(".")[0] != module.partition(".")[0]:
            raise
        # Only this Python's pip is sure to find tokenmill installed, and so to add just the extra.
        install = f'{shlex.quote(sys.executable)} -m pip install "tokenmill[{extra}]"'
        raise MissingExtraError(f"{error.name} is not installed. Run: {install}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the closest of `known`, or listing them if none is close."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=3):
        return f"Did you mean {' or '.join(close)}?"
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"Choose from: {', '.join(names[:40]) or '(none)'}{more}."


def require_whole(minimum: int, /, **values: object) -> None:
    """Refuse any of `values` that is not an integer of at least `minimum`."""
    for name, value in values.items():
        try:
            valid = not isinstance(value, bool) and operator.index(value) >= minimum  # type: ignore[arg-type]
        except TypeError:
            valid = False
        if not valid:
            raise ConfigError(f"{name} is {value!r}. Give a whole number of {minimum} or more.")


def hub_refusal(name: str, not_local: str, error: BaseException) -> ConfigError:
    """Why the Hugging Face hub did not give the tokenizer or model `name`."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return ConfigError(
            f"{name} is a gated model. Accept its licence at https://huggingface.co/{name}, and "
            "log in with `hf auth login` or set HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0]
    return ConfigError(
        f"{name} {not_local}, and the Hugging Face hub did not give it ({cause}). "
        "Check the name and the connection, and log in if it is private."
    )
