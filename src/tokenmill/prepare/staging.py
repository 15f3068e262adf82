"""What a build is given, and how it stages its corpora on threads."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenmill.core.errors import DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.manifest import InputEntry
from tokenmill.corpus.writer import CorpusWriter
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.journal import Journal
from tokenmill.jobs.passes import Finished, Pass
from tokenmill.prepare.blocks import BlockTokenizer, Tokenized, encoding_tokenizer
from tokenmill.prepare.calls import Call
from tokenmill.prepare.destination import Entry
from tokenmill.prepare.framing import special_ids
from tokenmill.prepare.options import Progress
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import FILTER_ERRORS, WHERE, Selector, describe_count
from tokenmill.readers.records import Input, MemberNames, member_path, take_members
from tokenmill.readers.tally import Tally
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, open_engine

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class BuildJob:
    inputs: list[Input]
    select: Selector
    recipe: Recipe
    tokenizer: Tokenizer
    call: Call
    workers: int
    progress: Callable[[Progress], None] | None
    cluster: Callable[[], Cluster] | None = None  # Connects to Ray, if the build runs there.
    tally: Tally = field(default_factory=Tally)  # Grows as files are read and left out.


def no_documents(job: BuildJob, counts: Counter[str]) -> DataError:
    names = job.inputs[0].name + (" or the other inputs" if len(job.inputs) > 1 else "")
    bad, unwanted = counts["skipped_records"], counts["filtered_out"]
    cause = f": {bad:,} were bad and {unwanted:,} filtered out" if any(counts.values()) else ""
    for name, count in counts.items():
        cause += (
            f", {count:,} {describe_count(name)}" if name.startswith((WHERE, FILTER_ERRORS)) else ""
        )
    left_out = "".join(f" {line}" for line in job.tally.left_out_lines())
    return DataError(f"There are no documents in {names}{cause}.{left_out} Check the input.")


def member_runs(documents: Documents, path: str, members: MemberNames) -> list[InputEntry]:
    """Those of an archive at `path`. The documents' lines become the members' own."""
    found = take_members(documents.lines, members)
    return [InputEntry(member_path(path, member), first) for member, first in found]


def finish(job: BuildJob, writer: CorpusWriter, counts: Counter[str]) -> None:
    for condition in job.recipe.where:
        if not counts[WHERE + condition]:
            _log.warning("--where %r has left out no record.", condition)
    writer.finish(
        job.tokenizer,
        special_ids=special_ids(job.recipe, job.tokenizer),
        build=msgspec.to_builtins(job.call),
        counts=counts,
        framing=job.call.framing,
    )


def pass_of(job: BuildJob, journal: Journal, start: Entry) -> Pass:
    stamps = [each.stamp for each in job.call.inputs]
    return Pass(
        job.inputs, stamps, job.select.wanted, job.recipe.on_bad_record, journal, start, job.tally
    )


class Staging:
    """The sink of a build on threads: it appends each block's documents to the staged corpora."""

    def __init__(self, job: BuildJob, journal: Journal, entry: Entry, bases: list[Corpus]) -> None:
        self._bases = bases  # The corpora that an append extends.
        self._job, self._journal, self._entry = job, journal, entry
        self._counts = [Counter(counts) for counts in entry.counts]
        self._writers: list[CorpusWriter] = []
        self._engine = REFERENCE

    def run(self) -> str:
        """Stage every corpus and name the engine."""
        reading = pass_of(self._job, self._journal, self._entry)
        reading.run(self._results(reading), self)
        return self._engine

    def _results(self, reading: Pass) -> Generator[Finished[Tokenized], None, None]:
        job = self._job
        encoder = encoding_tokenizer(job.recipe, job.tokenizer)
        with open_engine(encoder, fast=self._entry.engine != REFERENCE) as engine:
            tokenize = BlockTokenizer(job.recipe, job.tokenizer, engine, job.select)
            yield from reading.on_threads(tokenize, job.workers, "tokenized")
        self._engine = engine.name

    def open(self) -> None:
        for number in range(len(self._counts)):
            writer = CorpusWriter(
                self._journal.stage(number),
                dtype_for(self._job.tokenizer.vocab_size),
                self._entry.writers[number] if self._entry.writers else None,
                shard_tokens=self._job.recipe.shard_tokens,
                base=self._bases[number] if self._bases else None,
            )
            self._writers.append(writer)

    @property
    def _new_documents(self) -> int:
        return self._writers[0].documents - (len(self._bases[0]) if self._bases else 0)

    def add(self, done: Finished[Tokenized]) -> None:
        path, members = done.named(self._job.inputs, "path")
        for number, writer in enumerate(self._writers):
            documents = done.result.documents[number]
            writer.add(documents, path, member_runs(documents, path, members))
            self._counts[number] += done.result.counts[number]

    def report(self, bytes_read: int, total_bytes: int | None) -> None:
        if self._job.progress:
            tokens = sum(writer.tokens for writer in self._writers)
            tokens -= sum(base.num_tokens for base in self._bases)
            self._job.progress(Progress(bytes_read, total_bytes, self._new_documents, tokens))

    def snapshot(self) -> tuple[Entry, list[Path]]:
        snapshots = [writer.snapshot() for writer in self._writers]
        writers = [state for state, _ in snapshots]
        entry = replace(self._entry, writers=writers, counts=list(map(dict, self._counts)))
        return entry, [path for _, paths in snapshots for path in paths]

    def resumable(self, *, hurried: bool) -> bool:
        return self._job.select.watch.surely_unchanged(hurried=hurried)

    def worth_keeping(self) -> bool:
        opened = len(self._writers) == len(self._counts)
        return self._new_documents > 0 if opened else bool(self._entry.writers)

    def finish(self) -> None:
        if self._new_documents == 0:
            raise no_documents(self._job, self._counts[0])
        if (name := self._job.select.watch.changed()) and self._job.workers > 1:
            _log.warning(
                "The filter %s changed as it ran. If its verdicts depend on the texts before, "
                "they depend on the threads' timing too: pass --workers 1 for a repeatable corpus.",
                name,
            )
        for writer, counts in zip(self._writers, self._counts, strict=True):
            finish(self._job, writer, counts)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
