"""What every reader gives: blocks that any thread can decode, and a place to resume after each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tokenmill.core.text import excerpt

BLOCK_BYTES = 3 << 20


class Position(NamedTuple):
    """A place between two records of an input. Only its reader knows what `offset` counts."""

    offset: int = 0
    lines: int = 0  # Lines or rows before it.


class BadRecord(NamedTuple):
    line: int
    cause: str  # A clause, such as "the key 'text' is missing".


@dataclass
class Records:
    """Rows of the wanted keys. No text in them holds a lone surrogate: such a row is bad."""

    lines: list[int]  # Where each row starts in its input, from 1.
    columns: dict[str, list[Any]]
    bad: list[BadRecord] = field(default_factory=list)

    def without(self, bad: dict[int, str]) -> Records:
        """These records, with the rows at the keys of `bad` moved to the bad ones."""
        if not bad:
            return self
        kept = [row for row in range(len(self.lines)) if row not in bad]
        return Records(
            [self.lines[row] for row in kept],
            {key: [values[row] for row in kept] for key, values in self.columns.items()},
            sorted([*self.bad, *(BadRecord(self.lines[row], bad[row]) for row in bad)]),
        )


class Block(Protocol):
    """Whole records, read but not yet decoded."""

    @property
    def stop(self) -> Position:
        """Where the next block starts."""

    @property
    def bytes_read(self) -> int:
        """How much of the input's `size` lies before `stop`, for showing progress."""

    @property
    def num_bytes(self) -> int:
        """About how much text it holds, so that a few huge blocks are not decoded at once."""

    def decode(self) -> Records: ...


class Input(Protocol):
    name: str  # As the user wrote it, for messages.
    path: str  # As origins record it.
    size: int | None  # In bytes, if known.

    def stamp(self) -> str | None:
        """Changes when the content does. None for a stream, which can be read only once."""

    def blocks(
        self, keys: Sequence[str], start: Position, optional: Sequence[str] = ()
    ) -> Iterator[Block]:
        """A record without one of `keys` is bad; one of the `optional` keys is then None."""


def missing_key(key: str, present: Iterable[object]) -> str:
    names = [excerpt(str(name), 30) for name in present]
    if not names:
        return f"the key {key!r} is missing from an empty record"
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"the key {key!r} is missing (--json-keys can name those it has: {listed})"


def lone_surrogate(key: str, value: object) -> str | None:
    """The cause, if a text in `value` is not Unicode that UTF-8 can hold."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            try:
                item.encode()
            except UnicodeEncodeError as error:
                return f"{key!r} holds a lone surrogate, U+{ord(item[error.start]):04X}"
        elif isinstance(item, list | tuple):
            waiting += item
        elif isinstance(item, dict):
            waiting += item.values()
    return None
