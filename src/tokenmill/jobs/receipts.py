"""A span's work on a Ray worker, and the receipt that spares a rerun from doing it again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from tokenmill.core.errors import StorageError, TokenmillError
from tokenmill.jobs.spans import Span, blocks_of
from tokenmill.jobs.storage import Storage
from tokenmill.readers.inputs import require_unchanged
from tokenmill.readers.records import LINE_BITS, BadRecord, Input, InputBlock, MemberNames, Wanted
from tokenmill.readers.tally import Tally


class Receipt(msgspec.Struct, kw_only=True):
    """A job's receipt derives from this, and adds what the span gave."""

    # On disk, their lines count from the span's start, as those in the job's own files should.
    bad: list[BadRecord] = []  # The first few.
    lines: int = 0  # In the span.
    members: MemberNames = {}  # Those that `bad` refers to.
    tally: Tally = msgspec.field(default_factory=Tally)


Kept = TypeVar("Kept", bound=Receipt)


@dataclass(frozen=True)
class SpanTask:
    source: Input
    stamp: str | None
    span: Span
    wanted: Wanted
    storage: Storage
    path: str  # Of the receipt. The names of the job's files for this span start with it.
    lines_before: int = 0


class SpanWork(Protocol[Kept]):
    """What a job does with a span. `setup` is the pickle that the job has shared."""

    receipt_type: type[Kept]

    def run(self, setup: bytes, task: SpanTask, blocks: Iterator[InputBlock]) -> Kept:
        """Write the span's files. Blocks, and the bad records returned, have true line numbers."""

    def is_intact(self, task: SpanTask, receipt: Kept) -> bool:
        """Whether the files that an earlier run wrote are whole."""


def _stored(task: SpanTask, kind: type[Kept]) -> Kept | None:
    try:
        return msgspec.json.decode(task.storage.read(task.path), type=kind)
    except (StorageError, msgspec.DecodeError, UnicodeError):
        return None


def count_lines(task: SpanTask) -> int | TokenmillError:
    """The lines in a span, by its receipt or by reading it without decoding."""
    if receipt := _stored(task, Receipt):
        return receipt.lines
    try:
        blocks = blocks_of(task.source, task.span, task.wanted, 0)
        return max((block.stop.lines for block in blocks), default=0)
    except TokenmillError as error:
        return error


def run_span(work: SpanWork[Kept], setup: bytes, task: SpanTask) -> Kept | TokenmillError:
    """An error is returned, since the driver knows what to do about it and Ray does not."""
    lines, complete, tally = 0, False, Tally()
    members: MemberNames = {}

    def blocks() -> Iterator[InputBlock]:
        nonlocal lines, complete
        for block in blocks_of(task.source, task.span, task.wanted, task.lines_before):
            lines = block.stop.lines - task.lines_before
            tally.add(block.tally)
            members.update(block.members)
            yield block
        require_unchanged(task.source, task.stamp)
        complete = True

    try:
        if (earlier := _stored(task, work.receipt_type)) and work.is_intact(task, earlier):
            earlier.bad = _shifted(earlier.bad, task.lines_before)
            return earlier
        receipt = work.run(setup, task, blocks())
        named = {each.line >> LINE_BITS for each in receipt.bad} & members.keys()
        receipt.tally, receipt.members = tally, {number: members[number] for number in named}
        if complete:  # The work stops early at a bad record that ends the job.
            bad = _shifted(receipt.bad, -task.lines_before)
            stored = msgspec.structs.replace(receipt, bad=bad, lines=lines)
            task.storage.write(task.path, [msgspec.json.encode(stored)])
        return receipt
    except TokenmillError as error:
        return error


def _shifted(bad: list[BadRecord], lines: int) -> list[BadRecord]:
    return [BadRecord(line + lines, cause) for line, cause in bad]
