"""Mixtures as text, in the forms of Megatron's `--data-path`."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence

from tokenmill.core.errors import ConfigError


def parse_mixture(text: str) -> list[tuple[str, float | None]]:
    """The paths and weights of `3 web 1 code`. Those of `web code` are None: by size.

    A path with spaces goes in quotes, unless it is the whole text.
    """
    if any(os.path.exists(text + end) for end in ("", ".idx", ".json")):
        return [(text, None)]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        words = list(lexer)
    except ValueError:
        raise ConfigError(f"The mixture {text!r} has an open quote. Close it.") from None
    return parse_words(words)


def parse_words(words: Sequence[str]) -> list[tuple[str, float | None]]:
    if not words:
        raise ConfigError("data names 0 corpora. Give a path, or a mixture such as '3 web 1 code'.")
    numbers = [_number(word) for word in words]
    if len(words) % 2 == 0 and None not in numbers[::2]:
        return list(zip(words[1::2], numbers[::2], strict=True))
    stray = (w for w, n in zip(words, numbers, strict=True) if n is not None)
    if len(words) > 1 and not all(os.path.exists(f"{word}.idx") for word in stray):
        raise ConfigError(
            f"The mixture {' '.join(words)!r} does not have one weight before each path. "
            "Write it as '3 web 1 code', or as 'web code' to weigh them by size."
        )
    return [(word, None) for word in words]


def _number(word: str) -> float | None:
    try:
        return number if math.isfinite(number := float(word)) else None
    except ValueError:
        return None
