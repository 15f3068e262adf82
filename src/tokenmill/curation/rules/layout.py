"""The arrays that Python and the kernels hand to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]

ODD = 0x9E3779B97F4A7C15
SPELLING_BYTES = 32  # Room for the longest exception.
SLOT_BITS = 14
SHORTEST_GRAM, LONGEST_TOP_GRAM, LONGEST_GRAM = 2, 4, 10
STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")

# Each kernel writes one group of columns, in this order.
WORD_COLUMNS = (
    "words",
    "content_words",
    "content_word_length",
    "letter_words",
    "stop_words",
    "letters",
    "non_latin_letters",
)
REPETITION_COLUMNS = (
    "length",
    "paragraphs",
    "repeated_paragraphs",
    "repeated_paragraph_length",
    "lines",
    "repeated_lines",
    "repeated_line_length",
    *(f"top_{n}_gram" for n in range(SHORTEST_GRAM, LONGEST_TOP_GRAM + 1)),
    *(f"duplicated_{n}_n_grams" for n in range(LONGEST_TOP_GRAM + 1, LONGEST_GRAM + 1)),
)
GOPHER_LINE_COLUMNS = ("hashes", "ellipses", "lines", "bullet_lines", "ellipsis_lines")
C4_COLUMNS = ("lorem_ipsum_line", "curly_bracket_line", "sentences")  # The first such line, or 0.
FINEWEB_COLUMNS = (
    "words",
    "length",
    "line_feeds",
    "lines",
    "terminal_lines",
    "short_lines",
    "repeated_line_length",
)


class MarkedTexts(NamedTuple):
    """Text `n` is `data[starts[n] : stops[n]]`, with a mark for each byte from `places[n]` on."""

    data: Array
    starts: Array
    stops: Array
    marks: Array
    places: Array


class StringTable(NamedTuple):
    slots: Array  # By the hash of a string's size and first eight bytes: its number, or -1.
    spellings: Array  # `SPELLING_BYTES` for each string.
    sizes: Array


class Lexicon(NamedTuple):
    exceptions: StringTable
    cuts: Array  # By exception: a bit for the last byte of each of its words.
    plain_cuts: Array  # The same, if there were no exceptions.
    reach: Array  # By first two bytes: the size of the longest exception that plain rules cut up.
    units: StringTable


class Repeats(NamedTuple):
    """Room to find what one text repeats."""

    slots: Array
    entries: Array  # Two numbers for each distinct line or n-gram.


class JoinedWords(NamedTuple):
    """One text's words, end to end."""

    data: Array
    offsets: Array
    firsts: Array  # The words at which the n-grams start that are still of interest.
    bounds: Array  # For each of those: its count is no higher, unless this is 255.
    counters: Array


class Phrases(NamedTuple):
    """Phrases laid end to end over the bits of two words, for the shift-and search."""

    bits: Array  # Two words for each ASCII character: where it stands, in either case.
    firsts: Array  # By word: where phrases begin.
    lasts: Array  # [group, word]: where a group's phrases end.


LOREM_IPSUM, JAVASCRIPT, POLICY = range(3)  # Groups of phrases.


class LineRules(NamedTuple):
    max_word_length: int
    min_words_per_line: int
    remove_citations: bool
    filter_no_terminal_punct: bool
    filter_javascript: bool
    filter_policy: bool
