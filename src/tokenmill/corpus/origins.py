"""Where a document came from."""

from typing import NamedTuple


class Origin(NamedTuple):
    """An input file, and the line (or row) in it, counted from 1."""

    path: str
    line: int
