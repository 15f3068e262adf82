"""The staging folder of a build, and the journal in it that makes a kill cheap."""

from __future__ import annotations

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import DataError
from tokenmill.core.files import atomic_write
from tokenmill.core.formats import upgrade_json
from tokenmill.corpus.summed import sync_files
from tokenmill.readers.records import InputPosition
from tokenmill.readers.tally import Tally

VERSION = 1
_INTERVAL_SECONDS = 0.25
_Call = TypeVar("_Call")
_Stored = TypeVar("_Stored")


class StampedInput(msgspec.Struct, frozen=True):
    path: str
    stamp: str | None


def input_difference(inputs: list[StampedInput], earlier: list[StampedInput]) -> str | None:
    """The first thing that is not as in the `earlier` inputs, as a clause."""
    for now, before in zip(inputs, earlier, strict=False):
        if now.path != before.path:
            return f"the input {now.path} is now in the place of {before.path}"
        if now.stamp is None:
            return f"the input {now.path} is a stream, which cannot be compared"
        if now.stamp != before.stamp:
            return f"the input {now.path} has changed"
    if len(inputs) > len(earlier):
        return f"the input {inputs[len(earlier)].path} is new"
    if len(inputs) < len(earlier):
        return f"the input {earlier[len(inputs)].path} is gone"
    return None


class Bookmark(msgspec.Struct, frozen=True, kw_only=True):
    """How far a pass has come. A job's entry derives from it, and adds what it has written."""

    input: int = 0
    position: InputPosition = InputPosition()
    tally: Tally = msgspec.field(default_factory=Tally)  # Of what precedes that place.
    # A staged job has only its renames left. A failed one stopped with an error of its own.
    state: Literal["running", "failed", "staged"] = "running"
    version: int = VERSION  # Of all that the folder holds.


class Journal:
    def __init__(self, output_prefix: str) -> None:
        self.folder = remote.working_path(f"{output_prefix}.partial")
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="tokenmill-journal")
        self._saving: Future[None] | None = None
        self._next_save = 0.0

    def stage(self, output: int) -> Path:
        return self.folder / str(output)

    def load(self, call: type[_Call], entry: type[_Stored]) -> tuple[_Call, _Stored] | None:
        """What an earlier build left, if it got as far as an entry."""
        if not (self.folder / "journal").exists():
            return None
        bookmark = self._read("journal", entry)  # First, because it holds the version.
        return self._read("call", call), bookmark

    def _read(self, name: str, kind: type[_Stored]) -> _Stored:
        try:
            content = (self.folder / name).read_bytes()
            if name == "journal":
                content = upgrade_json(content, self.folder, version=VERSION)
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, FileNotFoundError) as error:
            raise DataError(
                f"{self.folder / name} is damaged ({error}). Pass --overwrite to start over."
            ) from None

    def begin(self, call: msgspec.Struct) -> None:
        self.folder.mkdir(exist_ok=True)
        with atomic_write(self.folder / "call") as file:
            file.write(msgspec.json.encode(call))

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save and (not self._saving or self._saving.done())

    def save_soon(self, entry: Bookmark, files: list[Path]) -> None:
        """Flush `files` and then write `entry`, while the build goes on."""
        self.wait()
        self._saving = self._pool.submit(self._save, entry, files)

    def _save(self, entry: Bookmark, files: list[Path]) -> None:
        sync_files(files)
        started = time.monotonic()
        content = msgspec.json.encode(entry)
        # The entry grows with the number of inputs: keep its cost a small share of the build's.
        self._next_save = started + max(_INTERVAL_SECONDS, 50 * (time.monotonic() - started))
        with atomic_write(self.folder / "journal") as file:
            file.write(content)

    def save(self, entry: Bookmark, files: list[Path]) -> None:
        self.save_soon(entry, files)
        self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def start_over(self, entry: Bookmark, outputs: int) -> None:
        """Drop what is staged. `entry` describes none of it."""
        self.save(entry, [])
        for output in range(outputs):
            shutil.rmtree(self.stage(output), ignore_errors=True)

    def remove(self) -> None:
        """The entry goes first, so that it never describes files that are gone."""
        if self._saving:
            self._saving.exception()
            self._saving = None
        if not self.folder.exists():
            return
        if others := [p for p in self.folder.iterdir() if not _is_ours(p.name)]:
            raise DataError(f"{others[0]} is no part of a build. Move it, or use another prefix.")
        (self.folder / "journal").unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def close(self) -> None:
        self._pool.shutdown()


def _is_ours(name: str) -> bool:
    return name.isdigit() or name.removeprefix(".").removesuffix(".partial") in ("call", "journal")
