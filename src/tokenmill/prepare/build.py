"""Decides whether to start, resume, extend or refuse a build."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass

from msgspec.structs import replace

from tokenmill.core import remote
from tokenmill.core.errors import DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.prepare.appending import append_job
from tokenmill.prepare.checking import EngineMismatch
from tokenmill.prepare.destination import Destination, Entry, claim
from tokenmill.prepare.staging import BuildJob, Staging
from tokenmill.tokenizers.engines import REFERENCE

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    corpora: list[Corpus]  # One for each key.
    engine: str | None  # The engine that ran; None if the corpora were up to date.
    summary: tuple[str, ...] = ()  # Sentences on how files were read, and what was left out.


def build(job: BuildJob, prefix: str, *, engine: str, overwrite: bool, append: bool) -> Built:
    paths = job.recipe.corpus_paths(prefix)
    with claim(prefix, paths, overwrite=overwrite) as destination:
        job = dataclasses.replace(job, call=destination.matched(job.call))
        ran = destination.completed[1].engine if destination.completed else None
        if append and any(remote.exists(p + end) for p in paths for end in (".json", ".idx")):
            ran = _append(job, destination, engine) or ran
        elif not destination.just_completed(job.call):
            replacing = overwrite and not append
            ran = (
                _run(job, destination, [], engine)
                if replacing or not destination.holds(job.call)
                else None
            )
        if remote.is_url(prefix):  # Also when up to date: a kill may have followed the commit.
            from tokenmill.jobs.storage import remove_parts

            remove_parts(f"{prefix}.partial")
        return Built(list(map(Corpus, paths)), ran, tuple(job.tally.lines()))


def _append(job: BuildJob, destination: Destination, engine: str) -> str | None:
    if destination.completed and not (destination.completed[0].repeatable or job.call.repeatable):
        raise DataError(
            f"An interrupted build had read all of its stream, and {destination.paths[0]} now "
            "holds it. Run this again only if this stream has other documents."
        )
    bases = list(map(Corpus, destination.paths))
    rest = append_job(job, bases)
    return None if rest is None else _run(rest, destination, bases, engine)


def _run(job: BuildJob, destination: Destination, bases: list[Corpus], engine: str) -> str:
    sharded = job.recipe.shard_tokens is not None or any(base.store.sharded for base in bases)
    resumed = destination.begin(job.call, sharded=sharded)
    entry = resumed or Entry([], [{} for _ in destination.paths], engine)
    if engine == REFERENCE:
        entry = replace(entry, engine=REFERENCE)
    try:
        if job.cluster:
            from tokenmill.prepare.cluster.driver import ClusterStaging

            ran = ClusterStaging(
                job.cluster(), job, destination.journal, entry, destination.prefix
            ).run()
        else:
            if resumed and not resumed.writers:
                _log.warning("The interrupted build ran on Ray. Threads start from the beginning.")
                destination.journal.start_over(entry, len(destination.paths))
            ran = Staging(job, destination.journal, replace(entry, state="running"), bases).run()
    except EngineMismatch as mismatch:
        destination.journal.remove()
        if not job.call.repeatable:
            raise DataError(
                f"{mismatch}, and the input cannot be read again. Pass --engine reference."
            ) from None
        _log.warning("%s. Starting over on the reference.", mismatch)
        return _run(job, destination, bases, REFERENCE)
    destination.commit(ran)
    return ran
