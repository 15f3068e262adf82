"""Reads the files in an archive, and the sheets of a workbook, as one input.

Members are numbered in the order met, through every level of nesting. A member's number is part
of each of its line numbers (see `MemberNames`), so one `InputPosition` says where to go on.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.text import printable
from tokenmill.readers import archives, records
from tokenmill.readers.formats import CONTAINERS, Opened, open_stream, read_opened
from tokenmill.readers.joining import PARTS_IN_BLOCK, Part, decode_joined, texts_of_joined
from tokenmill.readers.not_data import (
    NOT_DATA,
    SIDE_FILE,
    is_hidden,
    is_not_data,
    mixed_splits,
    splits_of,
)
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import (
    LINE_BITS,
    MEMBER_MARK,
    Damage,
    InputBlock,
    InputPosition,
    Wanted,
)
from tokenmill.readers.suffixes import SIDE, format_of, suffix_of
from tokenmill.readers.tally import Tally

MAX_NESTING = 4
_MEMBERS_SAMPLED = 10_000  # From these, the number of all members is estimated.
_READ_AHEAD_BYTES = 2 << 20
_LISTERS = {"tar": archives.tar_members, "zip": archives.zip_members}


class MemberReader:
    """Joins the blocks of small members, since a block has a cost of its own in a build."""

    def __init__(
        self,
        top: Opened,
        wanted: Wanted,
        options: ReadOptions,
        pattern: str | None,
        stored_bytes: int | None,
    ) -> None:
        self._stored_bytes = stored_bytes
        self._top, self._wanted, self._options, self._pattern = top, wanted, options, pattern
        self._number = 0  # Of the member at hand.
        self._first, self._start = 0, InputPosition()  # The member to go on in, and the place.
        self._parts: list[Part] = []
        self._names: dict[int, str] = {}
        self._tally, self._size, self._lines = Tally(), 0, 0
        self._splits: dict[str, str] = {}
        self._matched = self._columnar = False

    def blocks(self, start: InputPosition) -> Iterator[InputBlock]:
        self._first, line = divmod(start.lines, 1 << LINE_BITS)
        self._start = InputPosition(start.offset, line)
        if self._top.kind == "tar" and not self._first:
            archives.refuse_crowded_tar(self._top.stream)
        yield from self._container(self._top, "", 1)
        name = self._top.stream.name
        if self._pattern is not None and not self._matched:
            raise ConfigError(
                f"{name} has nothing that matches {self._pattern}. "
                f"{' '.join(self._tally.left_out_lines())} Check the pattern."
            )
        if self._first <= self._number:
            if len(self._splits) > 1:
                split = "train" if "train" in self._splits else "test"
                pattern = f"{name}{MEMBER_MARK}*{split}*"
                self._tally.warnings.append(mixed_splits(name, self._splits, pattern))
            yield self._block(InputPosition(0, (self._number + 1) << LINE_BITS))

    def _block(self, stop: InputPosition) -> InputBlock:
        block = InputBlock(
            stop,
            self._top.stream.stored_position(),
            self._size,
            functools.partial(decode_joined, self._parts, self._wanted),
            members=self._names,
            tally=self._tally,
            decode_texts=functools.partial(texts_of_joined, self._parts),
        )
        self._parts, self._names, self._tally, self._size, self._lines = [], {}, Tally(), 0, 0
        return block

    def _next_member(self) -> None:
        self._number += 1
        if self._number > archives.MAX_MEMBERS:
            raise archives.too_many_members(self._top.stream.name)
        if self._number == _MEMBERS_SAMPLED and self._stored_bytes:
            read = self._top.stream.stored_position() - _READ_AHEAD_BYTES
            if self._number * self._stored_bytes > archives.MAX_MEMBERS * read:
                self._count_ahead()

    def _count_ahead(self) -> None:
        """At the rate so far there are too many members. Counting is quicker than reading."""
        count = 0
        # Reading meets any damage again, and names its member.
        with self._top.stream.second_reading() as stream, suppress(Damage, DataError):
            for _ in self._listed(self._top._replace(stream=stream), "", 1) if stream else ():
                if (count := count + 1) > archives.MAX_MEMBERS:
                    break
        if count > archives.MAX_MEMBERS:
            raise archives.too_many_members(self._top.stream.name)

    def _listed(self, opened: Opened, path: str, depth: int) -> Iterator[archives.ArchiveMember]:
        """The members at every level. Only those that could be archives are opened."""
        if opened.kind not in _LISTERS or depth > MAX_NESTING:
            return
        for member in _LISTERS[opened.kind](opened.stream):
            yield member
            if member.chunks is not None and _could_be_container(member.name):
                own, name = _names(member, path)
                if not self._why_left_out(own, name):
                    inner = open_stream(opened.stream.through(member.chunks, name))
                    yield from self._listed(inner, name, depth + 1)

    def _leave_out(self, cause: str, member: str) -> None:
        if self._number > self._first:
            self._tally.leave_out(cause, self._full_name(member))

    def _full_name(self, member: str) -> str:
        return printable(records.member_path(self._top.stream.name, member))

    def _container(self, opened: Opened, path: str, depth: int) -> Iterator[InputBlock]:
        """`path` names the container inside the input, and is empty for the input itself."""
        if depth > MAX_NESTING:
            raise DataError(
                f"{opened.stream.name} lies deeper than the limit of {MAX_NESTING} archives in "
                "one another. Unpack the outer ones."
            )
        if not self._first or self._number > self._first:
            self._tally.read_as(opened.description, opened.stream.name)
        if opened.kind == "workbook":
            yield from self._sheets(opened, path)
            return
        for member in _LISTERS[str(opened.kind)](opened.stream):
            self._next_member()
            if member.is_folder:
                continue
            own, name = _names(member, path)
            if member.chunks is None:
                self._leave_out("a link or a special file in an archive", name)
            elif cause := self._why_left_out(own, name):
                self._leave_out(cause, name)
            else:
                stream = opened.stream.through(member.chunks, self._full_name(name))
                with _named_damage(stream.name):
                    yield from self._file(open_stream(stream), name, depth)

    def _matches(self, name: str) -> bool:
        """Whether the pattern names this member, or a folder or an archive that holds it."""
        pattern = (self._pattern or "*").rstrip("/")
        ends = ("", "/*", MEMBER_MARK + "*")
        return name == pattern or any(fnmatch.fnmatchcase(name, pattern + end) for end in ends)

    def _why_left_out(self, own: str, name: str) -> str | None:
        *folders, last = own.split("/")
        if name == self._pattern:
            return None
        named = (self._pattern or "").endswith(last)
        hidden = any(is_hidden(each) for each in folders if each not in (".", ".."))
        if hidden or (is_not_data(last) and not named):
            return NOT_DATA
        suffix = suffix_of(last)
        asked_for = self._options.document_per or suffix_of(self._pattern or "") == suffix
        if suffix in SIDE and not asked_for:
            return SIDE_FILE
        if self._matches(name) or self._could_hold_match(name):
            return None
        return f"no match for {self._pattern}"

    def _could_hold_match(self, name: str) -> bool:
        """If not, the member stays closed: its damage and its own members do not count."""
        if not _could_be_container(name):
            return False
        fixed, inside = re.split(r"[*?\[]", self._pattern or "")[0], name + MEMBER_MARK
        return inside.startswith(fixed) or fixed.startswith(inside)

    def _file(self, opened: Opened, name: str, depth: int) -> Iterator[InputBlock]:
        if opened.is_container:
            yield from self._container(opened, name, depth + 1)
        elif self._chosen(name):
            columnar = opened.kind in ("parquet", "arrow")
            if self._parts and columnar != self._columnar:  # A block's records are of one sort.
                yield self._block(InputPosition(0, self._number << LINE_BITS))
            self._columnar = columnar
            if len(self._splits) < 3:
                self._splits = splits_of([name]) | self._splits
            read = functools.partial(read_opened, opened, self._wanted, options=self._options)
            yield from self._read(read, name)

    def _note_lines_of_text(self, block: InputBlock) -> None:
        """In archives such as OpenWebText, a file is a document."""
        if block.line_format == "text" and block.stop.lines > 1 and not self._options.document_per:
            self._tally.warn(
                "Each line of the text files in an archive is read as a document. If each file is "
                "one, as in OpenWebText, pass --document-per file; if not, --document-per line."
            )

    def _chosen(self, name: str) -> bool:
        if self._pattern is None or self._matches(name):
            self._matched = True
            return True
        self._leave_out(f"no match for {self._pattern}", name)
        return False

    def _sheets(self, opened: Opened, path: str) -> Iterator[InputBlock]:
        from tokenmill.readers.workbooks import read_sheet, sheets

        refusals, fitting = [], 0
        for sheet in sheets(opened.stream, self._wanted, self._tally.warn):
            self._next_member()
            name = records.member_path(path, sheet.name)
            if not self._chosen(name):
                continue
            if sheet.hidden and name != self._pattern:
                self._leave_out("a hidden sheet", name)
            elif sheet.refusal:
                refusals.append(f"{self._full_name(name)}: {sheet.refusal}.")
                self._leave_out("a sheet without the wanted columns", name)
            else:
                fitting += 1
                read = functools.partial(read_sheet, sheet, self._wanted)
                yield from self._read(read, path if sheet.is_alone else name)
        if refusals and not fitting:
            raise DataError(" ".join(refusals[:3]))

    def _read(
        self, read: Callable[[InputPosition], Iterator[InputBlock]], name: str
    ) -> Iterator[InputBlock]:
        if self._number < self._first:
            return
        start = self._start if self._number == self._first else InputPosition()
        for block in read(start):
            self._parts.append((self._number, block))
            self._names[self._number] = name
            self._tally.add(block.tally)
            self._note_lines_of_text(block)
            self._size += block.num_bytes
            self._lines += block.stop.lines - start.lines
            start = block.stop
            full = records.fills_block(2 * self._size, self._lines)
            if full or len(self._parts) >= PARTS_IN_BLOCK:
                offset, line = block.stop
                yield self._block(InputPosition(offset, self._number << LINE_BITS | line))


def _names(member: archives.ArchiveMember, path: str) -> tuple[str, str]:
    """Its name in its own archive, which is at `path`, and in the whole input."""
    own = member.name.removeprefix("./")
    return own, records.member_path(path, own)


def _could_be_container(name: str) -> bool:
    return format_of(suffix_of(name)) in (None, *CONTAINERS)


@contextmanager
def _named_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise DataError(f"{name}: {damage}. Restore the file, or fetch it again.") from None
