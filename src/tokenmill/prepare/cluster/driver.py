"""One pass over the inputs on a cluster, from the parts that exist to staged corpora."""

from __future__ import annotations

import logging
import os
from collections import Counter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenmill.core import remote
from tokenmill.core.keys import digest
from tokenmill.core.uploads import Upload
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.manifest import InputEntry
from tokenmill.corpus.multipart import stage_uploads
from tokenmill.corpus.names import shard_suffix
from tokenmill.corpus.writer import CorpusWriter, WriterState, add_inputs, staged_file
from tokenmill.jobs import spans
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.journal import Journal
from tokenmill.jobs.passes import Finished
from tokenmill.jobs.storage import ObjectStore, SharedDisk, Storage, remove_parts
from tokenmill.prepare.cluster.assembly import Assembler
from tokenmill.prepare.cluster.parts import Run
from tokenmill.prepare.cluster.worker import PartsReceipt, Setup, TokenizeSpan, warm_up
from tokenmill.prepare.destination import Entry
from tokenmill.prepare.options import Progress
from tokenmill.prepare.staging import BuildJob, finish, no_documents, pass_of
from tokenmill.tokenizers.engines import REFERENCE

_log = logging.getLogger(__name__)
_PARTS_FORMAT = "0.1.0"  # The release that last changed what a part or a receipt holds.


class _Assembled(CorpusWriter):
    """Stages the tokenizer and the manifest for shards that workers wrote."""

    def _open_shard(self) -> None:
        pass

    def _finish_shard(self) -> None:
        pass


class ClusterStaging:
    """The sink of a build on Ray: it lists the parts, and has them joined at the end."""

    def __init__(
        self, cluster: Cluster, job: BuildJob, journal: Journal, entry: Entry, prefix: str
    ) -> None:
        self._cluster, self._job, self._journal, self._prefix = cluster, job, journal, prefix
        corpora = range(len(entry.counts))
        self._entry = Entry([], [{} for _ in corpora], entry.engine)
        if entry.writers:
            _log.warning("The interrupted build ran on threads. Ray starts from the beginning.")
            journal.start_over(self._entry, len(corpora))
        self._remote = remote.is_url(prefix)
        self._storage: Storage = SharedDisk()
        self._folder = str(journal.stage(0).absolute() / "parts")
        if self._remote:  # Beyond the journal's reach, so the name says whose parts they are.
            build = digest(msgspec.json.encode(job.call).decode(), entry.engine, _PARTS_FORMAT)
            self._storage, self._folder = ObjectStore(), f"{prefix}.partial/parts-{build}"
        self._counts: list[Counter[str]] = [Counter() for _ in corpora]
        self._parts: list[list[tuple[Run, int]]] = [[] for _ in corpora]  # With the lines before.
        self._inputs: list[list[InputEntry]] = [[] for _ in corpora]
        self._documents = [0 for _ in corpora]
        self._tokens, self._engine, self._warned = 0, REFERENCE, False

    def run(self) -> str:
        """Stage every corpus and name the engine."""
        job, cluster = self._job, self._cluster
        setup = cluster.share(Setup(job.recipe, job.tokenizer, self._entry.engine))
        size = sum(source.size or 0 for source in job.inputs)
        cluster.on_spare_cpus(size // spans.SPAN_BYTES, warm_up, setup)  # During the checks.
        reading = pass_of(job, self._journal, self._entry)
        place = self._storage, self._folder
        results = reading.on_ray(cluster, TokenizeSpan(), setup, *place, job.recipe.encoding)
        reading.run(results, self)
        return self._engine

    def open(self) -> None:
        for corpus in range(len(self._parts)):
            self._journal.stage(corpus).mkdir(exist_ok=True)
        if self._remote:
            remove_parts(*self._folder.rsplit("/", 1))
        else:
            os.makedirs(self._folder, exist_ok=True)

    def snapshot(self) -> tuple[Entry, list[Path]]:
        return self._entry, []

    def resumable(self, *, hurried: bool) -> bool:
        return True  # Each receipt says so for itself.

    def worth_keeping(self) -> bool:
        return True  # Spans beyond the one that failed may have their receipts.

    def report(self, bytes_read: int, total_bytes: int | None) -> None:
        if self._job.progress:
            self._job.progress(Progress(bytes_read, total_bytes, self._documents[0], self._tokens))

    def finish(self) -> None:
        if not self._documents[0]:
            raise no_documents(self._job, self._counts[0])
        for corpus in range(len(self._parts)):
            self._assemble(corpus)

    def close(self) -> None:
        """The workers have closed their own files."""

    def add(self, done: Finished[PartsReceipt]) -> None:
        receipt, path, lines = done.result, self._job.inputs[done.input].path, done.lines_before
        if receipt.changed_filter and not self._warned:
            self._warned = True
            _log.warning(
                "The filter %s changes as it runs, and each of Ray's workers has its own copy. If "
                "its verdicts depend on the texts before, build on threads with --workers 1.",
                receipt.changed_filter,
            )
        if receipt.engine != REFERENCE:
            self._engine = receipt.engine
        for corpus, (parts, inputs) in enumerate(zip(receipt.parts, self._inputs, strict=True)):
            self._counts[corpus].update(receipt.counts[corpus])
            if parts:
                runs = receipt.runs[corpus] if receipt.runs else []
                add_inputs(inputs, runs or [InputEntry(path, 0)], self._documents[corpus])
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
