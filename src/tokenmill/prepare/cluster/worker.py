"""The task that tokenizes a span into parts, and leaves a receipt for them."""

from __future__ import annotations

import functools
import os
import pickle
from collections import Counter
from dataclasses import dataclass

import msgspec

from tokenmill.core.allocator import keep_freed_memory
from tokenmill.core.errors import DataError, StorageError, TokenmillError
from tokenmill.corpus.documents import Documents
from tokenmill.jobs.spans import Span, blocks_of
from tokenmill.jobs.storage import Storage
from tokenmill.prepare.blocks import BlockTokenizer, encoding_tokenizer
from tokenmill.prepare.checking import EngineMismatch
from tokenmill.prepare.cluster.parts import Run, is_intact, write_part
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import Selector
from tokenmill.prepare.staging import changed
from tokenmill.readers.records import SKIPS_SHOWN, BadRecord, Input, Wanted
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, Engine, ReferenceEngine, fastest_engine

_PART_TOKENS = 1 << 24


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    tokenizer: Tokenizer
    engine: str


@dataclass(frozen=True)
class Task:
    source: Input
    stamp: str | None
    span: Span
    wanted: Wanted
    storage: Storage
    path: str  # Of the receipt. The names of its parts start with it.
    lines: int = 0  # Before the span, if known.


class Receipt(msgspec.Struct):
    """`parts` and `counts` have an entry for each corpus."""

    engine: str
    parts: list[list[Run]]
    counts: list[dict[str, int]]
    bad: list[BadRecord] = []  # The first few.
    lines: int = 0


@functools.lru_cache(1)
def _block_function(setup: bytes) -> tuple[BlockTokenizer, Setup, Engine]:
    """Made once for each worker process, from what the driver of this job has just pickled."""
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # A task has one CPU.
    keep_freed_memory(largest_bytes=32 << 20, total_bytes=256 << 20)
    given: Setup = pickle.loads(setup)
    encoder = encoding_tokenizer(given.recipe, given.tokenizer)
    engine = ReferenceEngine(encoder) if given.engine == REFERENCE else fastest_engine(encoder)
    select = Selector(given.recipe, given.tokenizer)
    return BlockTokenizer(given.recipe, given.tokenizer, engine, select), given, engine


def warm_up(setup: bytes) -> None:
    _block_function(setup)


def tokenize_span(setup: bytes, task: Task) -> Receipt | TokenmillError | EngineMismatch:
    """Errors are returned, since the driver knows what to do about them and Ray does not."""
    try:
        return _earlier_receipt(task) or _tokenize(setup, task)
    except (TokenmillError, EngineMismatch) as error:
        return error


def _earlier_receipt(task: Task) -> Receipt | None:
    try:
        receipt = msgspec.json.decode(task.storage.read(task.path), type=Receipt)
    except (StorageError, msgspec.DecodeError, UnicodeError):
        return None
    parts = [part for corpus in receipt.parts for part in corpus]
    intact = all(p.path.startswith(task.path) and is_intact(task.storage, p) for p in parts)
    return receipt if intact else None


def _tokenize(setup: bytes, task: Task) -> Receipt:
    tokenize, given, engine = _block_function(setup)
    corpora = range(len(given.recipe.json_keys))
    counts: list[Counter[str]] = [Counter() for _ in corpora]
    held: list[list[Documents]] = [[] for _ in corpora]
    receipt = Receipt(engine.name, [[] for _ in corpora], [])

    def flush(corpus: int) -> None:
        path = f"{task.path}.{corpus}.{len(receipt.parts[corpus])}"
        receipt.parts[corpus].append(write_part(task.storage, path, held[corpus]))
        held[corpus].clear()

    for block in blocks_of(task.source, task.span, task.wanted, task.lines):
        done = tokenize(block)
        receipt.bad += done.bad[: SKIPS_SHOWN - len(receipt.bad)]
        if receipt.bad and given.recipe.on_bad_record == "fail":
            return receipt
        receipt.lines = block.stop.lines
        for corpus, documents in enumerate(done.documents):
            counts[corpus] += done.counts[corpus]
            held[corpus] += [documents] if len(documents) else []
            if sum(len(each.tokens) + 8 * len(each) for each in held[corpus]) >= _PART_TOKENS:
                flush(corpus)
    for corpus in corpora:
        if held[corpus]:
            flush(corpus)
    if task.source.stamp() != task.stamp:
        raise changed(task.source)
    if task.lines:
        raise DataError(f"{task.source.name} failed to be read once. Run this again to continue.")
    receipt.counts = list(map(dict, counts))
    receipt.engine = engine.name  # One that loads late has only now its own name.
    task.storage.write(task.path, [msgspec.json.encode(receipt)])
    return receipt
