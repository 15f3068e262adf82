"""`curate`: scans the inputs unless an earlier scan holds, and then decides."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.core.keys import digest
from tokenmill.core.locks import exclusive
from tokenmill.core.options import flag, several, signature_with
from tokenmill.curation.applying import curated_inputs
from tokenmill.curation.contamination import Benchmarks
from tokenmill.curation.criteria import Criteria
from tokenmill.curation.curation import Curation
from tokenmill.curation.deciding import Decision
from tokenmill.curation.options import CurateOptions
from tokenmill.curation.scan_pass import ScanEntry, ScanJob, scan
from tokenmill.curation.scanning import Scanner
from tokenmill.curation.store import (
    MANIFEST,
    CurationManifest,
    CurationStore,
    Scan,
    ScanCall,
    is_own_file,
)
from tokenmill.curation.writing import check_target, write_kept
from tokenmill.jobs.connection import Cluster, connect
from tokenmill.jobs.journal import Journal, StampedInput, input_difference
from tokenmill.jobs.passes import check_for_ray
from tokenmill.jobs.storage import remove_parts
from tokenmill.jobs.threads import thread_count
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import Input
from tokenmill.readers.tally import Tally
from tokenmill.tokenizers.base import text_problem

_log = logging.getLogger(__name__)
_LOCK = "scan.tokenmill-lock"


def curate(inputs: StrPath | Iterable[Any], output: StrPath, **given: Any) -> Curation:
    """Judge each document of `inputs`, and save the verdicts in the folder or at the URL `output`.
    The keyword arguments are the flags of `tokenmill curate`; `settings` is `--set`, as a mapping.

    The same call again continues an interrupted one. With other thresholds it decides again,
    without reading the text.
    """
    options = CurateOptions(**given)
    criteria, store, tally = Criteria.of(options), CurationStore(os.fspath(output)), Tally()
    if options.workers is not None:
        require_whole(1, workers=options.workers)
    seen = [_comparable(path, store, criteria) for path in several(options.seen)]
    benchmarks = None
    if options.against is not None:
        benchmarks = Benchmarks(
            options.against, several(options.against_keys) or None, criteria.settings
        )
    _check_folder(store)
    sources = find_inputs(inputs, criteria.reading, tally)
    sources = [each for each in sources if not each.path.startswith(f"{store.path}/")]
    call = _call_of(sources, criteria, benchmarks)
    if options.write is not None:
        check_target(os.fspath(options.write), sources, benchmarks.sources if benchmarks else [])
    with storage_errors(store.path), ExitStack() as held:
        cluster = None
        if (address := options.ray_address) is not None:
            check_for_ray(sources, store.path)
            cluster = cache(lambda: held.enter_context(connect(address, options.workers)))
        store.folder.mkdir(parents=True, exist_ok=True)
        busy = f"Another curation is writing {store.path}. Wait for it, or use another folder."
        held.enter_context(exclusive(store.folder / _LOCK, busy))
        job = ScanJob(
            inputs=sources,
            call=call,
            scanner=Scanner(criteria, benchmarks.finder if benchmarks else None),
            store=store,
            journal=held.enter_context(closing(Journal(f"{store.path}/scan"))),
            tally=tally,
            workers=thread_count(options.workers),
            progress=options.progress,
        )
        _bring_up_to_date(job, benchmarks, seen, cluster, options.overwrite)
        curation = Curation(store.path)
        if options.write is not None:
            cleaned = "c4" in criteria.rules
            curated = curated_inputs(curation, sources, Tally())
            write_kept(os.fspath(options.write), curated, criteria.key, cleaned=cleaned)
    return curation


curate.__signature__ = signature_with(curate, CurateOptions)  # type: ignore[attr-defined]


def _comparable(path: Any, store: CurationStore, criteria: Criteria) -> Curation:
    earlier = path if isinstance(path, Curation) else Curation(path)
    if earlier.path == store.path:
        raise ConfigError(f"--seen {earlier.path} is this curation's own folder. Use another.")
    words = earlier._manifest.scan.call.options["near"]
    if criteria.dedup == "near" and words != criteria.settings["near.words"]:
        made = f"with near.words={words}" if words else "without --dedup near"
        raise ConfigError(
            f"--seen {earlier.path} was made {made}, so it cannot show near duplicates here. "
            "Curate both alike, or pass --dedup exact."
        )
    return earlier


def _check_folder(store: CurationStore) -> None:
    if remote.is_url(store.path):
        scheme, _, rest = store.path.partition("://")
        if "/" not in rest:
            raise ConfigError(
                f"The output {store.path} has no name. Write it like {store.path}/clean."
            )
        remote.require_folder(f"{scheme}://{rest.partition('/')[0]}")
        names = list(remote.listing(store.path))
    else:
        with storage_errors(store.path):
            names = os.listdir(store.folder) if store.folder.exists() else []
    ours = ("scan.partial", _LOCK, ".")
    others = [name for name in names if not (is_own_file(name) or name.startswith(ours))]
    if others and MANIFEST not in others:
        raise ConfigError(
            f"{store.path} holds {min(others)}, and no curation. Name a new or an empty folder."
        )


def _call_of(sources: list[Input], criteria: Criteria, benchmarks: Benchmarks | None) -> ScanCall:
    if not sources:
        raise ConfigError("All inputs lie in the curation's own folder. Use another for --output.")
    for source in sources:
        if text_problem(source.path):
            raise ConfigError(
                f"The path {source.path} is not UTF-8, so it cannot be recorded. Rename it."
            )
    options = criteria.for_scan() | {
        "against": benchmarks.finder.fingerprint if benchmarks else None
    }
    inputs = [StampedInput(each.path, each.stamp()) for each in sources]
    return ScanCall(inputs, msgspec.json.decode(msgspec.json.encode(options)))


def _bring_up_to_date(
    job: ScanJob,
    benchmarks: Benchmarks | None,
    seen: list[Curation],
    cluster: Callable[[], Cluster] | None,
    overwrite: bool,
) -> None:
    store, criteria = job.store, job.scanner.criteria
    try:
        earlier, begun = store.read_manifest(), job.journal.load(ScanCall, ScanEntry)
    except DataError:
        if not overwrite:
            raise
        earlier = begun = None
    entry = _resumable(job, *begun, overwrite) if begun else None
    if entry is None:
        job.journal.remove()
    found = None if overwrite or entry or not earlier else _reusable(job, earlier)
    items = benchmarks.items if benchmarks else None
    decided_by = {
        "dedup": criteria.dedup,
        "seen": [each._manifest.verdicts for each in seen],
        "items": digest(items),
    }
    if (
        found
        and earlier
        and (earlier.settings, earlier.decided_by) == (criteria.settings, decided_by)
    ):
        store.file(earlier.verdicts)
        _log.info("Already up to date.")
        return
    job.journal.begin(job.call)
    if found:
        _log.info("Deciding again from the saved measures.")
    found = found or scan(job, entry or ScanEntry(), cluster)
    shutil.rmtree(work := job.journal.stage(1), ignore_errors=True)
    work.mkdir()
    store.publish(Decision(store, found, criteria, benchmarks, seen, work).run(decided_by))
    job.journal.remove()
    if remote.is_url(store.path):
        remove_parts(f"{store.path}/scan.partial")


def _resumable(job: ScanJob, call: ScanCall, entry: ScanEntry, overwrite: bool) -> ScanEntry | None:
    if entry.state == "failed" and job.call.options["on_bad_record"] == "skip":
        call.options["on_bad_record"] = "skip"  # No record was bad up to the entry.
    difference = input_difference(job.call.inputs, call.inputs) or _other_options(job.call, call)
    if difference is None:
        _log.info("Continuing the interrupted curation in %s.", job.store.path)
        return entry
    if entry.state != "failed" and all(each.stamp for each in call.inputs) and not overwrite:
        raise ConfigError(
            f"{job.store.path} holds an interrupted curation, and since then {difference}. Undo "
            "that to continue it, or pass --overwrite to start over."
        )
    return None


def _reusable(job: ScanJob, earlier: CurationManifest) -> Scan | None:
    if difference := input_difference(job.call.inputs, earlier.scan.call.inputs):
        raise ConfigError(
            f"The curation {job.store.path} exists, and {difference}. Pass --overwrite to replace "
            "it, or use another folder."
        )
    if difference := _other_options(job.call, earlier.scan.call):
        _log.info("Reading the text again, since %s.", difference)
        return None
    return earlier.scan


def _other_options(now: ScanCall, earlier: ScanCall) -> str | None:
    for name in sorted({*now.options, *earlier.options}):
        value = now.options.get(name)
        if value != earlier.options.get(name) and not (name == "near" and value is None):
            return f"{'--dedup or near.words' if name == 'near' else flag(name)} has changed"
    return None
