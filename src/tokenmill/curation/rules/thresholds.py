"""Each rule set's checks in datatrove's order: the reason, the value, and the default threshold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.curation.rules.layout import STOP_WORDS


class Limit(NamedTuple):
    """Drops a document whose `column`, divided by `per` if there is one, passes a threshold."""

    reason: str
    key: str
    default: float
    side: str  # Of the threshold on which documents go: "above" or "below".
    subject: str  # Of the sentence that explains it.
    column: str
    per: str | None = None
    is_share: bool = False  # So a threshold above 1 is a mistake.


class Ban(NamedTuple):
    """Drops a document whose `column` names a line, unless the `rival` ban names an earlier one."""

    reason: str
    key: str
    phrase: str
    column: str
    rival: Ban | None = None


class Required(NamedTuple):
    """Drops a document whose `column` is zero. It has no setting."""

    reason: str
    sentence: str
    column: str


Check = Limit | Ban | Required


def _share(reason: str, key: str, default: float, side: str, of: str, *columns: str) -> Limit:
    column, per = columns
    return Limit(reason, key, default, side, f"The share of {of}", column, per, is_share=True)


def _repeated(name: str, default: float, of: str, *columns: str) -> Limit:
    return _share(name, name, default, "above", of, *columns)


def _top_gram(n: int, default: float) -> Limit:
    name = f"top_{n}_gram"  # Its copies may overlap, so this share can exceed 1.
    subject = f"The share of the text in its commonest {n}-gram"
    return Limit(name, name, default, "above", subject, name, "length")


def _repeated_grams(n: int, default: float) -> Limit:
    name = f"duplicated_{n}_n_grams"
    return _repeated(name, default, f"the text in repeated {n}-grams", name, "length")


_WORDS = ("The number of words", "content_words")
_MEAN = ("The mean length of a word", "content_word_length", "content_words")
_SYMBOLS = ("max_symbol_word_ratio", 0.1, "above")
_CURLY = Ban("curly_bracket", "filter_curly_bracket", "{", "curly_bracket_line")

# fmt: off
CHECKS: Mapping[str, tuple[Check, ...]] = {
    "gopher-repetition": (
        Required("empty", "The text is empty.", "length"),
        _repeated("dup_para_frac", 0.3, "paragraphs that repeat an earlier one",
                  "repeated_paragraphs", "paragraphs"),
        _repeated("dup_para_char_frac", 0.2, "the text in repeated paragraphs",
                  "repeated_paragraph_length", "length"),
        _repeated("dup_line_frac", 0.3, "lines that repeat an earlier one",
                  "repeated_lines", "lines"),
        _repeated("dup_line_char_frac", 0.2, "the text in repeated lines",
                  "repeated_line_length", "length"),
        *map(_top_gram, (2, 3, 4), (0.2, 0.18, 0.16)),
        *map(_repeated_grams, range(5, 11), (0.15, 0.14, 0.13, 0.12, 0.11, 0.1)),
    ),
    "gopher-quality": (
        Limit("gopher_short_doc", "min_doc_words", 50, "below", *_WORDS),
        Limit("gopher_long_doc", "max_doc_words", 100_000, "above", *_WORDS),
        Limit("gopher_below_avg_threshold", "min_avg_word_length", 3.0, "below", *_MEAN),
        Limit("gopher_above_avg_threshold", "max_avg_word_length", 10.0, "above", *_MEAN),
        Limit("gopher_too_many_hashes", *_SYMBOLS,
              "The ratio of # signs to words", "hashes", "words"),
        Limit("gopher_too_many_ellipsis", *_SYMBOLS,
              "The ratio of ellipses to words", "ellipses", "words"),
        _share("gopher_too_many_bullets", "max_bullet_lines_ratio", 0.9, "above",
               "lines that start with a bullet", "bullet_lines", "lines"),
        _share("gopher_too_many_end_ellipsis", "max_ellipsis_lines_ratio", 0.3, "above",
               "lines that end in an ellipsis", "ellipsis_lines", "lines"),
        _share("gopher_below_alpha_threshold", "max_non_alpha_words_ratio", 0.8, "below",
               "words that hold a letter", "letter_words", "words"),
        Limit("gopher_enough_stop_words", "min_stop_words", 2, "below",
              f"The number of different stop words ({', '.join(STOP_WORDS)})", "stop_words"),
    ),
    "c4": (
        Ban("lorem_ipsum", "filter_lorem_ipsum", "lorem ipsum", "lorem_ipsum_line", _CURLY),
        _CURLY,
        Limit("too_few_sentences", "min_num_sentences", 5, "below",
              "The number of sentences in the lines that C4 keeps", "sentences"),
    ),
    "fineweb-quality": (
        Required("empty", "The text has no line that is not blank.", "lines"),
        _share("line_punct_ratio", "line_punct_thr", 0.12, "below",
               "lines that end in a terminal mark", "terminal_lines", "lines"),
        _share("short_line_ratio", "short_line_thr", 0.67, "above",
               "lines that are short", "short_lines", "lines"),
        _share("char_dup_ratio", "char_duplicates_ratio", 0.01, "above",
               "the text in repeated lines", "repeated_line_length", "length"),
        Limit("list_ratio", "new_line_ratio", 0.3, "above",
              "The ratio of line breaks to words", "line_feeds", "words"),
    ),
}
# fmt: on

# These change the measures or the cleaned text.
SCAN_DEFAULTS: Mapping[str, Any] = {
    "c4.max_word_length": 1000,
    "c4.min_words_per_line": 3,
    "c4.remove_citations": True,
    "c4.filter_no_terminal_punct": False,
    "c4.filter_javascript": True,
    "c4.filter_policy": True,
    "fineweb-quality.short_line_length": 30,
}
