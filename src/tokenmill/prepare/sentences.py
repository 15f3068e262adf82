"""Cuts texts into sentences, as Megatron does."""

from __future__ import annotations

from collections.abc import Callable

from tokenmill.core.errors import ConfigError, TokenmillError, import_extra
from tokenmill.prepare.recipe import Recipe

_PIECE_CHARS = 1_000_000  # Megatron cuts a text here first, so its sentences end here too.
# White space after a sentence's end belongs to the match, and so stays with that sentence.
_KEEPING_SPACE = r"\S*%(SentEndChars)s\s*(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"


def sentence_splitter(recipe: Recipe) -> Callable[[str], list[str]] | None:
    if recipe.presplit_sentences:
        return _lines
    return _punkt(recipe.lang, recipe.keep_newlines) if recipe.split_sentences else None


def _lines(text: str) -> list[str]:
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]


def _punkt(lang: str, keep_newlines: bool) -> Callable[[str], list[str]]:
    punkt = import_extra("nltk.tokenize.punkt", "sentences")
    try:
        splitter = punkt.PunktTokenizer(lang)
    except ValueError as error:
        raise ConfigError(f"--lang {lang}: {error}. Name a language, such as english.") from None
    except (LookupError, OSError):
        raise TokenmillError(
            f"NLTK's Punkt model for --lang {lang} is not installed. Get it with "
            "`python -m nltk.downloader punkt_tab`, or set NLTK_DATA to a folder that holds "
            f"tokenizers/punkt_tab/{lang}. Languages have their English names, in lower case."
        ) from None
    if keep_newlines:
        marks = type(
            "KeepingSpace", (punkt.PunktLanguageVars,), {"_period_context_fmt": _KEEPING_SPACE}
        )
        splitter = punkt.PunktSentenceTokenizer(splitter._params, lang_vars=marks())

    def split(text: str) -> list[str]:
        pieces = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
        return [sentence for piece in pieces for sentence in splitter.tokenize(piece)]

    return split
