"""What a loader needs of an objective."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenmill.core.arrays import Bytes, Tokens
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.pieces import RowOrder


class Text(NamedTuple):
    """The pieces of some rows as read from a corpus, end to end."""

    tokens: Tokens
    loss_mask: Bytes | None  # One entry per token; None if every token has loss.
    special_ids: Mapping[str, int]


@runtime_checkable
class Objective(Protocol):
    """A frozen config that says how a corpus is cut into rows, and what a row looks like."""

    def settings(self) -> dict[str, Any]:
        """Whatever changes the rows, as JSON. A loader's state keeps and compares it."""

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        """The rows of `corpus`. Refuses a corpus that gives none."""

    def build(self, text: Text, num_rows: int) -> NestedMap:
        """New NumPy arrays of `num_rows` rows: those of `text`, then padding without loss."""
