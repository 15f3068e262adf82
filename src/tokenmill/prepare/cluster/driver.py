"""One pass over the inputs on a cluster, from the parts that exist to staged corpora."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import accumulate, tee

import msgspec
from msgspec.structs import replace

from tokenmill import __version__
from tokenmill.core import remote
from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.core.keys import digest
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.manifest import InputEntry
from tokenmill.corpus.multipart import Upload, stage_uploads
from tokenmill.corpus.names import shard_suffix
from tokenmill.corpus.writer import CorpusWriter, WriterState, staged_file
from tokenmill.jobs import spans
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.journal import Entry, Journal
from tokenmill.jobs.storage import ObjectStore, SharedDisk, Storage, remove_parts
from tokenmill.prepare.cluster.assembly import Assembler
from tokenmill.prepare.cluster.parts import Run
from tokenmill.prepare.cluster.readiness import check_nodes
from tokenmill.prepare.cluster.worker import Receipt, Setup, Task, tokenize_span, warm_up
from tokenmill.prepare.staging import Job, Progress, finish, no_documents
from tokenmill.readers.records import BadRecord, BadRecords, Wanted
from tokenmill.tokenizers.engines import REFERENCE

_log = logging.getLogger(__name__)
SPAN_BYTES = 16 << 20


class _Assembled(CorpusWriter):
    """Stages the tokenizer and the manifest for shards that workers wrote."""

    def _open_shard(self) -> None:
        pass

    def _finish_shard(self) -> None:
        pass


class ClusterStaging:
    def __init__(
        self, cluster: Cluster, job: Job, journal: Journal, entry: Entry, prefix: str
    ) -> None:
        self._cluster, self._job, self._journal, self._prefix = cluster, job, journal, prefix
        corpora = range(len(entry.counts))
        self._entry = Entry([], [{} for _ in corpora], entry.engine)
        if entry.writers:
            _log.warning("The interrupted build ran on threads. Ray starts from the beginning.")
            journal.start_over(self._entry)
        self._remote = remote.is_url(prefix)
        self._storage: Storage = SharedDisk()
        self._folder = str(journal.stage(0).absolute() / "parts")
        if self._remote:  # Beyond the journal's reach, so the name says whose parts they are.
            build = digest(msgspec.json.encode(job.call).decode(), entry.engine, __version__)
            self._storage, self._folder = ObjectStore(), f"{prefix}.partial/parts-{build}"
        self._counts: list[Counter[str]] = [Counter() for _ in corpora]
        self._parts: list[list[tuple[Run, int]]] = [[] for _ in corpora]  # With the lines before.
        self._inputs: list[list[InputEntry]] = [[] for _ in corpora]
        self._documents = [0 for _ in corpora]
        self._tokens = 0

    def run(self) -> str:
        """Stage every corpus and name the engine. After an error, finished parts stay."""
        for corpus in range(len(self._parts)):
            self._journal.stage(corpus).mkdir(exist_ok=True)
        if self._remote:
            remove_parts(*self._folder.rsplit("/", 1))
        else:
            os.makedirs(self._folder, exist_ok=True)
        self._journal.save(self._entry, [])
        try:
            job = self._job
            setup = self._cluster.share(Setup(job.recipe, job.tokenizer, self._entry.engine))
            size = sum(source.size or 0 for source in job.inputs)
            self._cluster.on_spare_cpus(size // SPAN_BYTES, warm_up, setup)  # During the checks.
            check_nodes(self._cluster, job, self._storage, self._folder)
            engine = self._tokenize(setup)
            if not self._documents[0]:
                raise no_documents(self._job, self._counts[0])
            for corpus in range(len(self._parts)):
                self._assemble(corpus)
        except TokenmillError:
            with suppress(OSError):
                self._journal.save(replace(self._entry, state="failed"), [])
            raise
        return engine

    def _tasks(self) -> Iterator[tuple[int, Task]]:
        job, step = self._job, max(SPAN_BYTES, spans.LEAST_SPAN_BYTES)
        wanted = Wanted.of(job.select.layout.keys, job.select.layout.optional_keys)
        large = [source for source in job.inputs if (source.size or 0) > step]
        calls = ((source, wanted, job.recipe.reading.encoding, step) for source in large)
        cut = iter(list(self._cluster.in_order(spans.spans_of, calls)))
        for number, source in enumerate(job.inputs):
            stamp = job.call.inputs[number].stamp
            for span in next(cut) if (source.size or 0) > step else spans.whole(source):
                path = f"{self._folder}/{number}-{span.kind}-{span.start}-{span.stop}"
                yield number, Task(source, stamp, span, wanted, self._storage, path)

    def _tokenize(self, setup: object) -> str:
        job, cluster = self._job, self._cluster
        before = list(accumulate((each.size or 0 for each in job.inputs), initial=0))
        bad_records, engine, lines = BadRecords(job.recipe.on_bad_record), REFERENCE, 0
        tasks, ahead = tee(self._tasks())
        with closing(cluster.in_order(tokenize_span, ((setup, t) for _, t in ahead))) as results:
            for receipt, (number, task) in zip(results, tasks, strict=True):
                if not (task.span.counts_from_zero and task.span.start):
                    lines = 0
                if isinstance(receipt, DataError) and lines:  # Again, for its true line number.
                    again = dataclasses.replace(task, lines=lines)
                    receipt = cluster.call(tokenize_span, setup, again)
                if not isinstance(receipt, Receipt):
                    raise receipt
                bad = [BadRecord(lines + line, cause) for line, cause in receipt.bad]
                bad_records.report(task.source, bad)
                self._add(receipt, task.source.path, lines)
                lines += receipt.lines
                if receipt.engine != REFERENCE:
                    engine = receipt.engine
                if job.progress:
                    read = before[number] + task.span.bytes_read
                    job.progress(Progress(read, before[-1], self._documents[0], self._tokens))
        return engine

    def _add(self, receipt: Receipt, path: str, lines: int) -> None:
        for corpus, (parts, inputs) in enumerate(zip(receipt.parts, self._inputs, strict=True)):
            self._counts[corpus].update(receipt.counts[corpus])
            if parts and (not inputs or inputs[-1].path != path):
                inputs.append(InputEntry(path, self._documents[corpus]))
            self._parts[corpus] += [(part, lines) for part in parts]
            self._documents[corpus] += sum(part.documents for part in parts)
            self._tokens += sum(part.tokens for part in parts)

    def _assemble(self, corpus: int) -> None:
        job, stage = self._job, self._journal.stage(corpus).absolute()
        dtype, size = dtype_for(job.tokenizer.vocab_size), job.recipe.shard_tokens
        assembler = Assembler(self._cluster, self._storage, dtype)
        shards = assembler.shards(self._parts[corpus], size)
        suffixes = [shard_suffix(number) if size else "" for number in range(len(shards))]
        paths: list[dict[str, str]] = [{} for _ in shards]
        files, final = {}, job.recipe.corpus_paths(self._prefix)[corpus]
        for number, shard in enumerate(shards):
            for end, segments in shard.files(dtype).items():
                url, staged = f"{final}{suffixes[number]}.{end}", staged_file(stage, number, end)
                paths[number][end] = path = url if self._remote else str(staged)
                files[path] = segments
        written = assembler.write(files)
        if uploads := [
            replace(target, tags=tags)
            for target, _, tags in written.values()
            if isinstance(target, Upload)
        ]:
            stage_uploads(stage, uploads)
        entries = [
            shard.entry(suffix, {end: written[path].sums for end, path in ends.items()})
            for shard, suffix, ends in zip(shards, suffixes, paths, strict=True)
        ]
        state = WriterState(entries, inputs=self._inputs[corpus])
        finish(job, _Assembled(stage, dtype, state, shard_tokens=size), self._counts[corpus])
