"""One resumable pass: work on threads or Ray, results in input order, and a journal of both."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, tee
from pathlib import Path
from typing import Generic, Literal, Protocol, TypeVar

from msgspec.structs import replace

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.jobs import spans
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.journal import Bookmark, Journal
from tokenmill.jobs.readiness import check_nodes
from tokenmill.jobs.receipts import Kept, SpanTask, SpanWork, count_lines, run_span
from tokenmill.jobs.small_files import NumberedBlock, joined_blocks, small_runs
from tokenmill.jobs.storage import Storage
from tokenmill.jobs.threads import ItemSource, in_order
from tokenmill.readers.inputs import FileInput, require_unchanged
from tokenmill.readers.records import (
    BLOCK_BYTES,
    BadRecord,
    BadRecords,
    Input,
    InputBlock,
    InputPosition,
    MemberNames,
    Wanted,
    place_of,
)
from tokenmill.readers.suffixes import suffix_of
from tokenmill.readers.tally import Tally

_OPENED_EARLY = 4  # Inputs after the current one, so that objects cost no round trips in turn.
_MOST_SPANS = 32  # Of one file on threads, roughly. Each reads the file's footer.


class Checked(Protocol):
    @property
    def bad(self) -> list[BadRecord]: ...


Result = TypeVar("Result", bound=Checked)


@dataclass(frozen=True)
class Finished(Generic[Result]):
    """The result of a block on threads, or of a span on Ray."""

    result: Result
    input: int
    bytes_read: int  # Of that input.
    stop: InputPosition | None = None  # Where a rerun goes on. A span has its receipt instead.
    lines_before: int = 0  # To be added to the lines in a span's files.
    members: MemberNames = dataclasses.field(default_factory=dict)
    tally: Tally | None = None
    joined: range = range(0)  # The inputs of a block of several, which stand in for `members`.

    def named(self, inputs: list[Input], by: Literal["name", "path"]) -> tuple[str, MemberNames]:
        """The input and its members, as `place_of` and `member_path` take them."""
        if not self.joined:
            return getattr(inputs[self.input], by), self.members
        return "", {at: getattr(inputs[number], by) for at, number in enumerate(self.joined)}


class Sink(Protocol[Result]):
    """Where a job puts its results."""

    def open(self) -> None: ...

    def add(self, done: Finished[Result]) -> None: ...

    def snapshot(self) -> tuple[Bookmark, list[Path]]:
        """The journal entry for all that was added, and the files to flush before it."""

    def resumable(self, *, hurried: bool) -> bool:
        """Whether a rerun that went on from here would give the same. If not, it goes on from the
        last entry. If `hurried`, the sink may say no to save time.
        """

    def worth_keeping(self) -> bool:
        """Whether a rerun after an error would gain from what is on disk."""

    def report(self, bytes_read: int, total_bytes: int | None) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


def check_for_ray(inputs: list[Input], output: str) -> None:
    for source in inputs:
        if source.size is None or not isinstance(source, FileInput):
            raise ConfigError(
                f"Ray's workers cannot read the input {source.name}, which only this process has. "
                "Write it to a file that they see, or leave out --ray-address."
            )
    if remote.is_url(output) and not output.startswith("s3://"):
        raise ConfigError(f"Ray cannot write to {output}. Give a shared path or an s3:// URL.")


def _died(who: str, error: BaseException) -> TokenmillError:
    if isinstance(error, MemoryError):
        cause = "ran out of memory. Free some or lower --workers"
    else:
        cause = f"died of {type(error).__name__}: {error}. Remove the cause"
    return TokenmillError(f"{who} {cause}, then run this again to continue.")


@dataclass(frozen=True)
class Pass:
    """`run` takes the results of `on_threads` or of `on_ray`."""

    inputs: list[Input]
    stamps: list[str | None]  # As the journal's call records them.
    wanted: Wanted
    on_bad_record: str
    journal: Journal
    start: Bookmark
    # Gains what was read and left out, once all is read.
    tally: Tally = dataclasses.field(default_factory=Tally)

    def run(self, results: Generator[Finished[Result], None, None], sink: Sink[Result]) -> None:
        """Add each result to `sink`, and finish it. After an error, what a rerun can use stays."""
        before = list(accumulate((each.size or 0 for each in self.inputs), initial=0))
        total = before[-1] if all(each.size is not None for each in self.inputs) else None
        bad_records = BadRecords(self.on_bad_record)
        number, position = self.start.input, self.start.position
        tally = self.start.tally.copy()
        receipts = Tally()  # Not for the journal: a rerun gets every span's again.
        consistent = False  # Whether the sink holds exactly what precedes that place.

        def snapshot(state: str = "running") -> tuple[Bookmark, list[Path]]:
            entry, files = sink.snapshot()
            entry = replace(entry, input=number, position=position, state=state)
            return replace(entry, tally=tally.copy()), files

        try:
            sink.open()
            consistent = True
            self.journal.save_soon(*snapshot())
            with closing(results):
                for done in results:
                    bad_records.report(done.result.bad, *done.named(self.inputs, "name"))
                    consistent = False
                    sink.add(done)
                    (receipts if done.stop is None else tally).add(done.tally)
                    if done.stop is not None:
                        number, position = done.input, done.stop
                    consistent = True
                    if done.stop is not None and self.journal.due and sink.resumable(hurried=True):
                        self.journal.save_soon(*snapshot())
                    sink.report(before[done.input] + done.bytes_read, total)
            if position != InputPosition():  # Finishing changes the files that the place refers to.
                consistent = False
            whole = tally.copy()
            whole.add(receipts)
            whole.log()
            self.tally.add(whole)
            sink.finish()
        except (TokenmillError, OSError, MemoryError, KeyboardInterrupt) as error:
            state = "running" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(OSError):  # On a full disk the last entry still holds.
                of_use = None not in self.stamps and sink.worth_keeping()
                if not (of_use and sink.resumable(hurried=False)):
                    self.journal.remove()
                elif consistent:
                    self.journal.save(*snapshot(state))
            if isinstance(error, MemoryError):
                raise _died("The build", error) from None
            raise
        finally:
            sink.close()

    def on_threads(
        self, work: Callable[[InputBlock], Result], workers: int, verb: str
    ) -> Generator[Finished[Result], None, None]:
        """The result of each block after `start`. `verb` names the work, in the past tense."""

        def finish(item: NumberedBlock) -> Finished[Result]:
            number, block, joined = item
            try:
                return Finished(
                    work(block),
                    number,
                    block.bytes_read,
                    block.stop,
                    0,
                    block.members,
                    block.tally,
                    joined,
                )
            except (TokenmillError, OSError, KeyboardInterrupt):
                raise
            except BaseException as error:  # A panic in Rust code is no Exception.
                place = place_of(self.inputs[number].name, block.stop.lines + 1, block.members)
                place = " before line ".join(place.rsplit(", line ", 1))
                raise _died(f"The worker that {verb} {place}", error) from error

        def weight(item: NumberedBlock) -> float:
            return item.block.num_bytes / BLOCK_BYTES

        return in_order(finish, self._sources(workers), workers, weight, self.journal.stage(0))

    def _sources(self, workers: int) -> Iterator[ItemSource]:
        """Python data may be tied to this thread, and a pipe or a server may keep it waiting."""
        for run in small_runs(self.inputs, self.start.input):
            first = self.inputs[run.start]
            local = isinstance(first, FileInput) and first.is_local
            if len(run) > 1:
                yield ItemSource(joined_blocks(self._blocks(run), self.wanted), local)
            elif local and len(self.inputs) < workers and (parts := self._row_spans(run.start)):
                yield from (ItemSource(self._blocks(run, span), local) for span in parts)
            else:
                yield ItemSource(self._blocks(run), local)

    def _row_spans(self, number: int) -> list[spans.Span]:
        """What is left of a large Parquet file, which is slow to read, as if it were several."""
        source = self.inputs[number]
        step = max(spans.SPAN_BYTES, (source.size or 0) // _MOST_SPANS)
        if suffix_of(source.name) != "parquet" or (source.size or 0) <= step:
            return []
        done = self.start.position.lines if number == self.start.input else 0
        found = spans.spans_of(source, self.wanted, None, step)
        left = [span for span in found if span.kind == "rows" and span.stop > done]
        return [span._replace(start=max(span.start, done)) for span in left]

    def _blocks(
        self, numbers: range, span: spans.Span | None = None
    ) -> Generator[NumberedBlock, None, None]:
        for number in numbers:
            source = self.inputs[number]
            start = self.start.position if number == self.start.input else InputPosition()
            for coming in self.inputs[number + 1 : number + 1 + _OPENED_EARLY]:
                if isinstance(coming, FileInput):
                    coming.open_early()
            if span:
                blocks = spans.blocks_of(source, span, self.wanted, 0)
            else:
                blocks = source.blocks(self.wanted.keys, start, self.wanted.optional)
            for block in blocks:
                yield NumberedBlock(number, block)
            require_unchanged(source, self.stamps[number])

    def on_ray(
        self,
        cluster: Cluster,
        work: SpanWork[Kept],
        setup: object,
        storage: Storage,
        folder: str,
        encoding: str | None,
    ) -> Generator[Finished[Kept], None, None]:
        """The receipt of each span, kept in `folder`. `setup` comes from `cluster.share`."""
        check_nodes(cluster, list(zip(self.inputs, self.stamps, strict=True)), storage, folder)
        uncounted: list[TokenmillError] = []
        tasks = self._tasks(cluster, storage, folder, encoding)
        with closing(_numbered(cluster, tasks, uncounted)) as numbered:
            behind, ahead = tee(numbered)
            calls = ((work, setup, task) for _, task in ahead)
            with closing(cluster.in_order(run_span, calls)) as receipts:
                for receipt, (number, task) in zip(receipts, behind, strict=True):
                    if isinstance(receipt, TokenmillError):
                        raise receipt
                    yield Finished(
                        receipt,
                        number,
                        task.span.bytes_read,
                        None,
                        task.lines_before,
                        receipt.members,
                        receipt.tally,
                    )
        if uncounted:
            raise uncounted[0]

    def _tasks(
        self, cluster: Cluster, storage: Storage, folder: str, encoding: str | None
    ) -> Iterator[tuple[int, SpanTask]]:
        step = max(spans.SPAN_BYTES, spans.LEAST_SPAN_BYTES)
        large = [source for source in self.inputs if (source.size or 0) > step]
        calls = ((source, self.wanted, encoding, step) for source in large)
        cut = iter(list(cluster.in_order(spans.spans_of, calls)))
        for number, (source, stamp) in enumerate(zip(self.inputs, self.stamps, strict=True)):
            for span in next(cut) if (source.size or 0) > step else spans.whole(source):
                path = f"{folder}/{number}-{span.kind}-{span.start}-{span.stop}"
                yield number, SpanTask(source, stamp, span, self.wanted, storage, path)


def _numbered(
    cluster: Cluster, tasks: Iterator[tuple[int, SpanTask]], errors: list[TokenmillError]
) -> Generator[tuple[int, SpanTask], None, None]:
    """The tasks with their `lines_before`, which other tasks count a little ahead of them.

    A span that cannot be counted is the last. Its own task then names the true line of the cause.
    """

    def has_successor(task: SpanTask) -> bool:
        return task.span.is_lines and task.span.stop != task.source.size

    tasks, ahead = tee(tasks)
    calls = ((task,) for _, task in ahead if has_successor(task))
    with closing(cluster.in_order(count_lines, calls)) as counts:
        lines = 0
        for number, task in tasks:
            yield number, dataclasses.replace(task, lines_before=lines)
            if not has_successor(task):
                lines = 0
            elif isinstance(count := next(counts), TokenmillError):
                errors.append(count)
                return
            else:
                lines += count
