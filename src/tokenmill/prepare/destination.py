"""Where a build, a merge or a conversion puts its corpora: one writer, one journal, one swap."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import storage_errors
from tokenmill.core.locks import exclusive
from tokenmill.core.uploads import UploadLost
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.manifest import manifest_stamp, read_manifest
from tokenmill.corpus.names import foreign_shard_suffixes
from tokenmill.corpus.publish import publish
from tokenmill.corpus.upload import sole_publisher
from tokenmill.corpus.writer import STAGED_MANIFEST, WriterState
from tokenmill.jobs.journal import Bookmark, Journal
from tokenmill.prepare.calls import Call

_log = logging.getLogger(__name__)


class Swap(msgspec.Struct, frozen=True):
    """A staged corpus's place, with the stamps of the manifest it replaces and of its own."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[^/]*\Z")]  # What follows the output prefix.
    old: str | None
    new: str | None


class Entry(Bookmark, frozen=True):
    """A build's journal entry. All that it describes is on disk."""

    writers: list[WriterState]  # One for each corpus, as are the counts. Empty on Ray.
    counts: list[dict[str, int]]
    engine: str  # "auto" or "reference"; once staged, the one that ran.
    swaps: list[Swap] = msgspec.field(default_factory=list)  # Once staged.


@contextmanager
def claim(prefix: str, paths: list[str], *, overwrite: bool) -> Iterator[Destination]:
    """Lock the corpora at `paths`, which start with `prefix`, and end a swap that a kill broke."""
    if not os.path.basename(prefix):
        raise ConfigError(f"The output prefix {prefix!r} has no name. Write it like {prefix}web.")
    if remote.is_url(prefix):
        _require_bucket(prefix)
    with _sigterm_as_interrupt(), storage_errors(prefix), ExitStack() as held:
        remote.working_path(f"{prefix}.partial").parent.mkdir(parents=True, exist_ok=True)
        for path in dict.fromkeys([prefix, *paths]):
            busy = f"Another build is writing {path}. Wait for it, or use another prefix."
            held.enter_context(exclusive(remote.working_path(f"{path}.tokenmill-lock"), busy))
        journal = held.enter_context(closing(Journal(prefix)))
        yield Destination(prefix, paths, journal, overwrite)


def earlier_options(prefix: str, path: str) -> dict[str, Any] | None:
    """Those of the build that was interrupted at `prefix`, or else of the corpus at `path`."""
    with suppress(DataError), closing(Journal(prefix)) as journal:  # `claim` reports damage.
        if begun := journal.load(Call, Entry):
            return begun[0].options
        if manifest := read_manifest(path):
            return manifest.chat_options or manifest.build.get("options")
    return None


def _require_bucket(prefix: str) -> None:
    """Find a wrong bucket or wrong keys before the work, not after it."""
    scheme, _, rest = prefix.partition("://")
    if "/" not in rest:
        raise ConfigError(f"The output prefix {prefix!r} has no name. Write it like {prefix}/web.")
    if bucket := rest.partition("/")[0]:
        remote.require_folder(f"{scheme}://{bucket}")


class _Terminated(KeyboardInterrupt):
    pass


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Save progress as after Ctrl-C, then die of the signal. A program's own handler is kept."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise _Terminated

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Destination:
    def __init__(self, prefix: str, paths: list[str], journal: Journal, overwrite: bool) -> None:
        self.paths, self.journal = paths, journal
        self.prefix, self._overwrite = prefix, overwrite
        self.completed: tuple[Call, Entry] | None = None  # The broken swap that was just ended.
        try:
            self._earlier = journal.load(Call, Entry)
        except DataError:
            if not overwrite:
                raise
            self._earlier = None
        if self._earlier is None:
            journal.remove()  # A kill may have left files that no entry describes.
        elif self._earlier[1].state == "staged":
            replaced = self._swap(self._earlier[1])
            for path in replaced:
                _log.warning("%s was replaced after an interrupted build, which is dropped.", path)
            self.completed = None if replaced else self._earlier
            self._earlier = None
        # The locks are this machine's. Another may publish at a URL while this one builds.
        self._found = {x: manifest_stamp(f"{x}.json") for x in paths if remote.is_url(x)}

    def matched(self, call: Call) -> Call:
        """`call` as an interrupted build recorded it, if they differ in form alone."""
        earlier = self._earlier or self.completed
        return call.with_filter_of(earlier[0]) if earlier and not self._overwrite else call

    def just_completed(self, call: Call) -> bool:
        return self.completed is not None and call.difference(self.completed[0]) is None

    def holds(self, call: Call) -> bool:
        """Whether the corpora are this call's. Raises if others are in the way."""
        return all([_up_to_date(path, call) for path in self.paths])  # noqa: C419 - checks each.

    def begin(self, call: Call, *, sharded: bool) -> Entry | None:
        """The entry to go on from. Work of no use to this call is removed, or protected."""
        for path in self.paths if sharded else ():
            if taken := foreign_shard_suffixes(path):
                raise ConfigError(
                    f"{path}{taken[0]} is another corpus, and has the name of a shard of {path}. "
                    "Move it, or use another prefix."
                )
        entry = self._resumable(call, *self._earlier) if self._earlier else None
        self._earlier = None
        if entry is None:
            self.journal.remove()
        self.journal.begin(call)
        return entry

    def _resumable(self, call: Call, earlier: Call, entry: Entry) -> Entry | None:
        if entry.state == "failed" and "on_bad_record" in call.options:
            # No record was bad up to the entry, so skipping would have written the same.
            skipping = {**earlier.options, "on_bad_record": call.options["on_bad_record"]}
            earlier = replace(earlier, options=skipping)
        difference = call.difference(earlier)
        if difference is None and earlier.masks != call.masks:
            _log.warning(
                "tokenmill 0.1 began this build, and masked turns otherwise. Starting over."
            )
            return None
        if difference is None:
            _log.info("Continuing the interrupted build in %s.", self.journal.folder)
            return entry
        if entry.state == "running" and earlier.repeatable and not self._overwrite:
            raise ConfigError(
                f"{self.journal.folder} holds an interrupted build, and since then {difference}. "
                "Undo that to continue it, or pass --overwrite to start over."
            )
        return None

    def commit(self, engine: str = "") -> None:
        """Put the staged corpora in place. From the journal entry on, any rerun completes this."""
        swaps = [
            Swap(
                path.removeprefix(self.prefix),
                self._found[path] if path in self._found else manifest_stamp(f"{path}.json"),
                manifest_stamp(self.journal.stage(number) / STAGED_MANIFEST),
            )
            for number, path in enumerate(self.paths)
        ]
        entry = Entry([], [], engine, state="staged", swaps=swaps)
        self.journal.save(entry, [])
        if replaced := self._swap(entry):
            raise TokenmillError(
                f"Another machine wrote {replaced[0]} during this build, which is dropped. Run "
                "this again, or use another prefix."
            )

    def _swap(self, entry: Entry) -> list[str]:
        """Returns the corpora that others have replaced meanwhile, which are left as they are."""
        replaced = []
        for number, swap in enumerate(entry.swaps):
            path, stage = self.prefix + swap.name, self.journal.stage(number)
            with sole_publisher(stage, path, swap.new) if remote.is_url(path) else nullcontext():
                if manifest_stamp(f"{path}.json") not in (None, swap.old, swap.new):
                    replaced.append(path)
                    continue
                try:
                    publish(stage, path)
                except UploadLost:
                    self.journal.remove()  # Or every rerun would fail here again.
                    raise
        self.journal.remove()
        return replaced


def _up_to_date(path: str, call: Call) -> bool:
    """False if the place is free. Raises if anything else than this call's corpus is in it."""
    ends = (".idx", ".bin", ".json", ".tokenizer", ".origins", ".mask", "-00000.origins")
    found = remote.existing([path + end for end in ends])
    if not found or (found == [path + ends[-1]] and foreign_shard_suffixes(path)):
        return False
    advice = "Pass --overwrite to replace it, or use another prefix."
    try:
        manifest = read_manifest(path)
        if manifest is None:
            raise ConfigError(f"{found[0]} exists, and tokenmill did not write it. {advice}")
        earlier = msgspec.convert(manifest.build, Call)
        if difference := call.with_filter_of(earlier).difference(earlier):
            raise ConfigError(f"The corpus {path} exists, and {difference}. {advice}")
        Corpus(path)
    except ConfigError:
        raise
    except (TokenmillError, msgspec.ValidationError) as error:
        raise DataError(f"{error} To rebuild it, pass --overwrite.") from None
    if earlier.masks != call.masks:
        _log.warning(
            "tokenmill 0.1 built %s, and masked turns wrongly with some chat templates. Pass "
            "--overwrite to build it again.",
            path,
        )
    if manifest.appends:
        _log.info("%s also holds the documents that were appended to it since.", path)
    return True
