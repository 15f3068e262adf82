"""What every reader gives: blocks that any thread can decode, and a place to resume after each."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.text import excerpt, printable
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.readers.nested_keys import ABSENT, last_reached, look_up, outer_keys, splits
from tokenmill.readers.tally import Tally

_log = logging.getLogger(__name__)
BLOCK_BYTES = 3 << 20
BLOCK_RECORDS = 1 << 15  # As Python objects, short records take some 500 bytes each.
MAX_RECORD_BYTES = 256 << 20
MAX_DEPTH = 1000
SKIPS_SHOWN = 10
MEMBER_MARK = "::"
# An optional key that asks for the whole record beside the wanted keys, which still decide how a
# file is read. An object comes under it, and a table's column under `COLUMN` and its name.
WHOLE, COLUMN = "\0", "\0\0"
LINE_BITS = 40
# In an archive or a workbook, a line number is `member << LINE_BITS | line`, so that one integer
# still orders and names every record. This gives each member's name; an empty one is the file's.
MemberNames = dict[int, str]
Item = TypeVar("Item")
_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number"}


class InputPosition(NamedTuple):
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
    columnar: bool = False  # Then an object has, as null, the keys that only other rows have.

    def without(self, bad: dict[int, str]) -> Records:
        """These records, with the rows at the keys of `bad` moved to the bad ones."""
        if not bad:
            return self
        kept = [row for row in range(len(self.lines)) if row not in bad]
        return Records(
            [self.lines[row] for row in kept],
            {key: [values[row] for row in kept] for key, values in self.columns.items()},
            sorted([*self.bad, *(BadRecord(self.lines[row], bad[row]) for row in bad)]),
            self.columnar,
        )


@dataclass(frozen=True)
class TextRecords:
    """`Records` whose texts have stayed bytes."""

    lines: Ints
    texts: dict[str, Utf8Texts]
    columns: dict[str, list[Any]]  # Of the other wanted keys.
    bad: list[BadRecord]


DecodeTexts = Callable[[tuple[str, ...]], TextRecords | None]


@dataclass(frozen=True)
class InputBlock:
    """Whole records, read but not yet decoded."""

    stop: InputPosition  # Where the next block starts.
    bytes_read: int  # How much of the input's `size` lies before `stop`, for showing progress.
    num_bytes: int  # About how much text it holds, so that huge blocks are not decoded at once.
    decode: Callable[[], Records]
    line_format: Literal["jsonl", "text"] | None = None  # If reading can start at any line.
    members: MemberNames = field(default_factory=dict)
    tally: Tally | None = None  # What is new since the block before.
    columnar: bool = False  # As its `Records` will say.
    # A quicker `decode`, given the keys that should hold texts. None says to use `decode`.
    decode_texts: DecodeTexts = lambda keys: None


class Input(Protocol):
    name: str  # As the user wrote it, for messages.
    path: str  # As origins record it.
    size: int | None  # In bytes, if known.

    def stamp(self) -> str | None:
        """Changes when the content does. None for a stream, which can be read only once."""

    def blocks(
        self, keys: Sequence[str] | None, start: InputPosition, optional: Sequence[str] = ()
    ) -> Iterator[InputBlock]:
        """A record without one of `keys` is bad; one of the `optional` keys is then None.

        With `keys=None` every key is read, and is None in the records that lack it. A key may be
        nested, as `meta.url`.
        """


class Damage(Exception):
    """A clause on why reading cannot go on. The input adds its name and the last good line."""


class KeyPlace(NamedTuple):
    """Where a table has a key's value."""

    place: int
    inner: str | None = None  # The rest of a nested key, to look up in the cell.


@dataclass(frozen=True)
class Wanted:
    """Which keys to read."""

    keys: tuple[str, ...] | None  # None for all.
    optional: tuple[str, ...] = ()
    last_row: int | None = None  # Of a row group of Parquet, after which reading stops.

    @classmethod
    def of(cls, keys: Sequence[str] | None, optional: Sequence[str]) -> Wanted:
        if keys is None:
            return cls(None, tuple(optional))
        extra = dict.fromkeys(key for key in optional if key not in keys)
        return cls(tuple(dict.fromkeys(keys)), tuple(extra))

    @property
    def names(self) -> tuple[str, ...]:
        return (*(self.keys or ()), *self.optional)

    @property
    def _is_open(self) -> bool:
        """Whether rows have more keys than `names`."""
        return self.keys is None or WHOLE in self.optional

    @property
    def top_level(self) -> tuple[str, ...]:
        """The keys of a record that could hold a wanted value."""
        return tuple(dict.fromkeys(outer for key in self.names for outer in outer_keys(key)))

    @property
    def text_key(self) -> str | None:
        """The key that a bare text is given, if there is no doubt."""
        names = self.keys or self.optional or ("text",)
        return names[0] if len(names) == 1 else None

    def pick(self, record: object) -> Mapping[str, Any]:
        """The wanted part of a mapping or a bare text. A `DataError` says why it is bad."""
        if isinstance(record, str) and self.text_key is not None:
            record = {self.text_key: record}
        if not isinstance(record, Mapping):
            kind = "null" if record is None else f"of type {type(record).__name__}"
            raise DataError(f'the record is {kind}, not an object such as {{"text": "..."}}')
        row = dict(record) if self.keys is None else {}
        for key in self.names:
            row[key] = (
                dict(record) if key == WHOLE else self.value(key, look_up(record, key), record)
            )
        for key, value in row.items():
            if cause := lone_surrogate(key, value):
                raise DataError(cause)
        return row

    def value(self, key: str, found: Any, record: Mapping[str, Any]) -> Any:
        """`found`, unless `key` is absent from `record`: that is None or a `DataError`."""
        if found is not ABSENT:
            return found
        if key in self.optional:
            return None
        prefix, reached = last_reached(record, key)
        if isinstance(reached, Mapping):
            raise DataError(missing_key(key, [f"{prefix}{name}" for name in reached]))
        what = f"a list of {len(reached):,}, whose first item is {prefix + '0'!r}"
        what = what if reached else "an empty list"
        raise DataError(f"the key {key!r} is missing ({prefix[:-1]!r} is {what})")

    def in_cell(self, key: str, inner: str | None, cell: Any) -> Any:
        """The value of `key` in the cell of its `KeyPlace`."""
        if inner is None:
            return cell
        return self.value(key, look_up(cell, inner), {key.removesuffix(f".{inner}"): cell})

    def gather(
        self, items: Iterable[tuple[int, Item]], read: Callable[[Item], Mapping[str, Any] | None]
    ) -> Records:
        """Records of numbered items. `read` gives None for a blank, and raises for a bad one."""
        lines, rows, bad = [], [], []
        for number, item in items:
            try:
                row = read(item)
            except DataError as error:
                bad.append(BadRecord(number, str(error)))
                continue
            if row is not None:
                lines.append(number)
                rows.append(row)
        found = [key for row in rows for key in row] if self._is_open else []
        names = dict.fromkeys([*found, *self.names])
        return Records(lines, {key: [row.get(key) for row in rows] for key in names}, bad)

    def places(self, header: Sequence[str]) -> dict[str, KeyPlace]:
        """Each key's column: the one of that very name, or else of it in other case or spacing."""
        places = {}
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for place, name in enumerate(header):
            exact.setdefault(name, []).append(place)
            folded.setdefault(fold(name), []).append(place)
        for key in self.names if self.keys is not None else header:
            for outer, inner in ((key, None), *splits(key)):
                if found := exact.get(outer) or folded.get(fold(outer)):
                    if len(found) > 1 and key:
                        raise DataError(
                            f"{len(found)} columns are named {outer!r}. Rename all but one"
                        )
                    places[key] = KeyPlace(found[0], inner)
                    break
            if key not in places and key not in self.optional:
                raise DataError(missing_key(key, header))
        for place, name in enumerate(header if WHOLE in self.optional else ()):
            own = name if exact[name][0] == place else f"{name}_{place + 1}"
            places[COLUMN + own] = KeyPlace(place)
        return places


class BadRecords:
    """Fails at the first bad record, or logs the first few."""

    def __init__(self, on_bad_record: str) -> None:
        if on_bad_record not in ("fail", "skip"):
            raise ConfigError(f"on_bad_record is {on_bad_record!r}. Give fail or skip.")
        self._fails, self.count = on_bad_record == "fail", 0

    def report(self, bad: list[BadRecord], name: str, members: MemberNames) -> None:
        if bad and self._fails:
            raise DataError(
                f"{place_of(name, bad[0].line, members)}: {bad[0].cause}. Fix it, or pass "
                "--on-bad-record skip to skip and count such records."
            )
        for number, (line, cause) in zip(range(self.count + 1, SKIPS_SHOWN + 1), bad, strict=False):
            last = " Further skips are only counted." if number == SKIPS_SHOWN else ""
            _log.warning("Skipped %s: %s.%s", place_of(name, line, members), cause, last)
        self.count += len(bad)


def fills_block(num_bytes: int, count: int) -> bool:
    return num_bytes >= BLOCK_BYTES or count >= BLOCK_RECORDS


def member_path(path: str, member: str) -> str:
    return f"{path}{MEMBER_MARK}{member}" if path and member else path or member


def take_members(lines: Ints, members: MemberNames) -> list[tuple[str, int]]:
    """Each member with the index of its first line. `lines` become those inside their members."""
    if not members or not len(lines):
        return []
    numbers = lines >> LINE_BITS
    lines -= numbers << LINE_BITS
    firsts = [0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist()]
    return [(members[int(numbers[first])], first) for first in firsts]


def place_of(name: str, line: int, members: MemberNames) -> str:
    """A line of the input `name`, for a message."""
    member, line = divmod(line, 1 << LINE_BITS)
    return f"{member_path(name, printable(members.get(member, '')))}, line {line}"


def fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def too_long(name: str, line: int, what: str, fix: str = "") -> DataError:
    return DataError(
        f"{name}, line {line}: the {what} is longer than the limit of {MAX_RECORD_BYTES >> 20} "
        f"MiB. {fix or 'Check the format of the file, or split the document.'}"
    )


def utf8(content: bytes | memoryview) -> str:
    try:
        return str(content, "utf-8")
    except UnicodeDecodeError as error:
        raise DataError(
            f"the text is not UTF-8 at its byte {error.start + 1} (--encoding names another "
            "encoding, such as cp1252)"
        ) from None


def text_if_possible(value: Any) -> Any:
    """Binary formats often keep text as bytes. Other bytes stay as they are."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def as_text(value: object, place: str, advice: str = " (--chat reads messages)") -> str:
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), f"of type {type(value).__name__}")
        first = value[0] if isinstance(value, list) and value else value
        talks = isinstance(first, Mapping) and ("role" in first or "from" in first)
        raise DataError(f"{place} is {kind}, not text{advice if talks else ''}")
    return value


def missing_key(key: str, present: Iterable[object]) -> str:
    names = [excerpt(str(name), 30) for name in present]
    if not names:
        return f"the key {key!r} is missing from an empty record"
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"the key {key!r} is missing (--json-keys can name those it has: {listed})"


def lone_surrogate(key: str, value: object) -> str | None:
    """The cause, if a text in `value` is not Unicode that UTF-8 can hold."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            try:
                item.encode()
            except UnicodeEncodeError as error:
                return f"{key!r} holds a lone surrogate, U+{ord(item[error.start]):04X}"
        elif isinstance(item, list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))  # Python data can hold itself.
            waiting += item.values() if isinstance(item, dict) else item
    return None
