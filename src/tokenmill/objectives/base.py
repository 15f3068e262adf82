"""What a loader needs of an objective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.permutation import Keys
from tokenmill.order.pieces import Pieces, RowOrder


class Text(NamedTuple):
    """The pieces of some rows, end to end. The rows may come from several corpora."""

    tokens: Tokens
    loss_mask: Bytes | None  # One entry per token; None if every token has loss.
    lengths: Ints  # Tokens in each piece.
    row_offsets: Ints  # These three are as in `Pieces`.
    keys: Keys
    flags: Ints


# New NumPy arrays of the given number of rows: those of the text, then padding without loss.
Builder = Callable[[Text, int], NestedMap]


class BuildsInPlace(Protocol):
    """A builder that can take rows from where they are stored, which saves a copy of their text."""

    def in_place(
        self, tokens: Tokens, loss_mask: Bytes | None, pieces: Pieces, num_rows: int
    ) -> NestedMap | None:
        """The batch of `pieces`, which are ranges of a corpus's `tokens` and not yet checked.

        None if it cannot be built so. The builder is then called with their text.
        """


@runtime_checkable
class Objective(Protocol):
    """A frozen dataclass that says how a corpus is cut into rows, and what a row looks like.

    `settings()["objective"]` is its public name, and the other settings are its arguments.
    One whose `max_tokens` is not None gets length buckets, and pads to `seq_length` at most.
    """

    def settings(self) -> dict[str, Any]:
        """Whatever changes the rows, as JSON. A loader's state keeps and compares it."""

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        """The rows of `corpus`. Refuses a corpus that gives none."""

    def builder(self, corpus: Corpus) -> Builder:
        """For corpora of this one's tokenizer. Refuses one that lacks a token it needs."""
