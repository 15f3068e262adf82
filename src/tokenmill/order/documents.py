"""Rows that are planned from documents' lengths, one window of documents at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.core.arrays import Ints


class Window(NamedTuple):
    """Documents in a shuffled order, as ranges of the corpus's stream. None is empty."""

    documents: Ints
    starts: Ints
    stops: Ints


class Rows(NamedTuple):
    """A window's rows, in any order: the fields of `Pieces`, less the keys."""

    starts: Ints
    stops: Ints
    row_offsets: Ints
    flags: Ints


# A pure function of a window and a random key. It may look up lengths, but reads no tokens.
Planner = Callable[[Window, int], Rows]
