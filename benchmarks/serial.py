"""The stages of a build that one thread does at a time, and how many cores each could serve.

Each is timed inside a real build, in the CPU seconds of the threads that do it. A stage is the
limit at as many cores as the whole build takes longer than it. Output goes to the temporary folder.
"""

import argparse
import gzip
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from corpora import corpus_file
from preprocess import GPT2

import tokenmill as tm
from tokenmill.core.allocator import keep_freed_memory
from tokenmill.corpus.direct import DirectAppender
from tokenmill.corpus.summed import GrowingFile, SummedFile
from tokenmill.jobs.journal import Journal
from tokenmill.jobs.passes import Pass

GZIP_FILES = 8
READING = "reading"  # With decompressing and finding lines.
PARTS = "parts"  # Files, or spans of Parquet, that can be read at once.
IN_ORDER = "taking results in order"  # The caller's thread, from the first block to the last.
WRITING, CHECKSUMS, FLUSHING = "  of which writing", "  of which checksums", "flushing"
TO_DISK = "writing past the cache"


class Clock:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.text_bytes = self.parts = 0
        self._lock, self._inner = threading.Lock(), threading.local()

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """What a timed call inside it takes counts for that one's stage alone."""

        def call(*arguments: Any) -> Any:
            start, before = time.thread_time(), getattr(self._inner, "seconds", 0.0)
            self._inner.seconds = 0.0
            try:
                return function(*arguments)
            finally:
                taken = time.thread_time() - start
                with self._lock:
                    self.seconds[stage] += taken - self._inner.seconds
                self._inner.seconds = before + taken

        return call

    def reading(self, function: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def blocks(*arguments: Any) -> Iterator[Any]:
            self.parts += 1
            items, step = function(*arguments), self.timed(READING, next)
            while item := step(items, None):
                with self._lock:
                    self.text_bytes += item.block.num_bytes
                yield item

        return blocks


def one_build(source: Path, tokenizer: tm.Tokenizer) -> dict[str, float]:
    """Each stage's CPU seconds, and under "" the whole build's, for a gigabyte of input."""
    clock, marks = Clock(), []
    timers = {
        (Pass, "_blocks"): clock.reading(Pass._blocks),
        (GrowingFile, "write"): clock.timed(WRITING, GrowingFile.write),
        (SummedFile, "write"): clock.timed(CHECKSUMS, SummedFile.write),
        (DirectAppender, "_write"): clock.timed(TO_DISK, DirectAppender._write),
        (Journal, "_save"): clock.timed(FLUSHING, Journal._save),
    }

    def mark(_: object) -> None:
        marks.append((time.process_time(), time.thread_time()))

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for (owner, name), timer in timers.items():
            patches.enter_context(mock.patch.object(owner, name, timer))
        tm.preprocess(source, Path(folder, "out"), tokenizer, append_eod=True, progress=mark)
    whole, caller = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    seconds = {"": whole, IN_ORDER: caller, **clock.seconds}
    scale = 1e9 / clock.text_bytes
    return {PARTS: clock.parts} | {stage: value * scale for stage, value in seconds.items()}


def report(title: str, source: Path, tokenizer: tm.Tokenizer, rounds: int) -> None:
    one_build(source, tokenizer)  # Fills the page cache, and compiles.
    builds = [one_build(source, tokenizer) for _ in range(rounds)]
    whole = statistics.median(each[""] for each in builds)
    print(f"{title}: {1e3 / whole:,.0f} MB per CPU second, median of {rounds}")
    for stage in (READING, IN_ORDER, WRITING, CHECKSUMS, TO_DISK, FLUSHING):
        if not (seconds := statistics.median(each.get(stage, 0) for each in builds)):
            continue
        parts = int(builds[0][PARTS]) if stage == READING else 1
        limit = f"the limit at {whole / seconds:4.0f} cores"
        if parts > 1:
            limit += f" for each of {parts} parts, {parts * whole / seconds:.0f} for all"
        print(f"  {stage:<25}{seconds / whole:6.1%}{1 / seconds:7.1f} GB/s   {limit}", flush=True)


def write_gzip_files(source: Path, folder: Path) -> None:
    with source.open("rb") as file:
        for number in range(GZIP_FILES):
            content = file.read(source.stat().st_size // GZIP_FILES + 1) + file.readline()
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=GPT2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory(largest_bytes=12 << 20, total_bytes=48 << 20)  # As the command does.
    given = tm.load_tokenizer(args.tokenizer), args.rounds
    report("JSON Lines, code", corpus_file("code"), *given)
    with tempfile.TemporaryDirectory() as folder:
        write_gzip_files(corpus_file("prose"), Path(folder))
        report("A folder of gzip files, prose", Path(folder), *given)
    report("Parquet, prose", corpus_file("prose-parquet"), *given)


if __name__ == "__main__":
    main()
