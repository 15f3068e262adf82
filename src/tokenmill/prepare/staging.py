"""One pass over the inputs, from the journal's last entry to staged corpora."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.writer import CorpusWriter
from tokenmill.jobs.journal import Entry, Journal
from tokenmill.jobs.threads import in_order
from tokenmill.prepare.blocks import BlockTokenizer, Tokenized, encoding_tokenizer
from tokenmill.prepare.calls import Call
from tokenmill.prepare.checking import EngineMismatch
from tokenmill.prepare.framing import special_ids
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import Selector
from tokenmill.readers.records import BLOCK_BYTES, BadRecords, Block, Input, Position
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, open_engine

if TYPE_CHECKING:
    from tokenmill.jobs.connection import Cluster


class Progress(NamedTuple):
    """How far a build has come, what an interrupted one did included."""

    bytes_read: int
    total_bytes: int | None  # None if an input is a stream.
    documents: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Job:
    inputs: list[Input]
    select: Selector
    recipe: Recipe
    tokenizer: Tokenizer
    call: Call
    workers: int
    progress: Callable[[Progress], None] | None
    cluster: Callable[[], Cluster] | None = None  # Connects to Ray, if the build runs there.


class _Done(NamedTuple):
    input: int
    stop: Position
    bytes_read: int
    tokenized: Tokenized


def _weight(item: tuple[int, Block]) -> float:
    return item[1].num_bytes / BLOCK_BYTES


def _died(who: str, error: BaseException) -> TokenmillError:
    if isinstance(error, MemoryError):
        cause = "ran out of memory. Free some or lower --workers"
    else:
        cause = f"died of {type(error).__name__}: {error}. Remove the cause"
    return TokenmillError(f"{who} {cause}, then run this again to continue.")


def changed(source: Input) -> DataError:
    return DataError(f"{source.name} changed during the build. Run this again when it is complete.")


def no_documents(job: Job, counts: Counter[str]) -> DataError:
    names = job.inputs[0].name + (" or the other inputs" if len(job.inputs) > 1 else "")
    bad, unwanted = counts["skipped_records"], counts["filtered_out"]
    cause = f": {bad:,} were bad and {unwanted:,} filtered out" if bad or unwanted else ""
    return DataError(f"There are no documents in {names}{cause}. Check the input.")


def finish(job: Job, writer: CorpusWriter, counts: Counter[str]) -> None:
    writer.finish(
        job.tokenizer,
        special_ids=special_ids(job.recipe, job.tokenizer),
        build=msgspec.to_builtins(job.call),
        counts=counts,
        framing=job.call.framing,
    )


class Staging:
    def __init__(self, job: Job, journal: Journal, entry: Entry, bases: list[Corpus]) -> None:
        self._bases = bases  # The corpora that an append extends.
        self._job, self._journal = job, journal
        self._entry = entry  # Its place is kept current; its writers and counts are not.
        self._counts = [Counter(counts) for counts in entry.counts]
        self._writers: list[CorpusWriter] = []
        self._whole = True  # False while the corpora hold different numbers of blocks.
        self._bad_records = BadRecords(job.recipe.on_bad_record)

    def run(self) -> str:
        """Stage every corpus and name the engine. After an error, what a rerun can use stays."""
        job = self._job
        try:
            for number in range(len(self._counts)):
                writer = CorpusWriter(
                    self._journal.stage(number),
                    dtype_for(job.tokenizer.vocab_size),
                    self._entry.writers[number] if self._entry.writers else None,
                    shard_tokens=job.recipe.shard_tokens,
                    base=self._bases[number] if self._bases else None,
                )
                self._writers.append(writer)
            self._journal.save_soon(*self._snapshot())
            encoder = encoding_tokenizer(job.recipe, job.tokenizer)
            with open_engine(encoder, fast=self._entry.engine != REFERENCE) as engine:
                self._write_all(BlockTokenizer(job.recipe, job.tokenizer, engine, job.select))
            self._finish()
            return engine.name
        except (TokenmillError, OSError, MemoryError, KeyboardInterrupt) as error:
            with suppress(OSError):  # On a full disk the last entry still holds.
                self._keep_progress(failed=not isinstance(error, KeyboardInterrupt))
            if isinstance(error, MemoryError):
                raise _died("The build", error) from None
            raise
        finally:
            for writer in self._writers:
                writer.close()

    @property
    def _new_documents(self) -> int:
        return self._writers[0].documents - (len(self._bases[0]) if self._bases else 0)

    def _blocks(self) -> Iterator[tuple[int, Block]]:
        job, layout, start = self._job, self._job.select.layout, self._entry.position
        for number in range(self._entry.input, len(job.inputs)):
            source = job.inputs[number]
            for block in source.blocks(layout.keys, start, layout.optional_keys):
                yield number, block
            if source.stamp() != job.call.inputs[number].stamp:
                raise changed(source)
            start = Position()

    def _write_all(self, tokenize: BlockTokenizer) -> None:
        def work(item: tuple[int, Block]) -> _Done:
            number, block = item
            try:
                return _Done(number, block.stop, block.bytes_read, tokenize(block))
            except (TokenmillError, EngineMismatch, OSError, KeyboardInterrupt):
                raise
            except BaseException as error:  # A panic in a tokenizer's Rust code is no Exception.
                place = f"{job.inputs[number].name} before line {block.stop.lines + 1:,}"
                raise _died(f"The worker that tokenized {place}", error) from error

        job = self._job
        before = list(accumulate((each.size or 0 for each in job.inputs), initial=0))
        total = before[-1] if all(each.size is not None for each in job.inputs) else None
        with closing(in_order(work, self._blocks(), job.workers, _weight)) as results:
            for done in results:
                self._write(done)
                if self._journal.due:
                    self._journal.save_soon(*self._snapshot())
                if job.progress:
                    tokens = sum(writer.tokens for writer in self._writers)
                    tokens -= sum(base.num_tokens for base in self._bases)
                    read = before[done.input] + done.bytes_read
                    job.progress(Progress(read, total, self._new_documents, tokens))

    def _write(self, done: _Done) -> None:
        source, tokenized = self._job.inputs[done.input], done.tokenized
        self._bad_records.report(source, tokenized.bad)
        self._whole = False
        for number, writer in enumerate(self._writers):
            writer.add(tokenized.documents[number], source.path)
            self._counts[number] += tokenized.counts[number]
        self._entry = replace(self._entry, input=done.input, position=done.stop)
        self._whole = True

    def _snapshot(self) -> tuple[Entry, list[Path]]:
        snapshots = [writer.snapshot() for writer in self._writers]
        writers = [state for state, _ in snapshots]
        entry = replace(self._entry, writers=writers, counts=list(map(dict, self._counts)))
        return entry, [path for _, paths in snapshots for path in paths]

    def _keep_progress(self, *, failed: bool) -> None:
        started = len(self._writers) == len(self._counts)
        useless = self._new_documents == 0 if started else not self._entry.writers
        if useless or not self._job.call.repeatable:
            self._journal.remove()
        elif started and self._whole:
            entry, files = self._snapshot()
            self._journal.save(replace(entry, state="failed" if failed else "running"), files)

    def _finish(self) -> None:
        if self._new_documents == 0:
            raise no_documents(self._job, self._counts[0])
        self._whole = False
        for writer, counts in zip(self._writers, self._counts, strict=True):
            finish(self._job, writer, counts)
