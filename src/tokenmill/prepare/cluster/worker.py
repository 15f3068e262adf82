"""The task that tokenizes a span into parts."""

from __future__ import annotations

import functools
import os
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from tokenmill.core.allocator import keep_freed_memory
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.manifest import InputEntry
from tokenmill.corpus.writer import add_inputs
from tokenmill.jobs.receipts import Receipt, SpanTask
from tokenmill.prepare.blocks import BlockTokenizer, encoding_tokenizer
from tokenmill.prepare.cluster.parts import Run, is_intact, write_part
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import Selector
from tokenmill.prepare.staging import member_runs
from tokenmill.readers.records import SKIPS_SHOWN, InputBlock
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, Engine, ReferenceEngine, fastest_engine

_PART_TOKENS = 1 << 24


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    tokenizer: Tokenizer
    engine: str


class PartsReceipt(Receipt):
    """`parts` and `counts` have an entry for each corpus."""

    engine: str
    parts: list[list[Run]]
    counts: list[dict[str, int]]
    changed_filter: str | None = None  # The name of one that changed as it ran.
    runs: list[list[InputEntry]] = msgspec.field(default_factory=list)  # Of an archive's members.


@functools.lru_cache(1)
def _block_function(setup: bytes) -> tuple[BlockTokenizer, Setup, Engine]:
    """Made once for each worker process, from what the driver of this job has just pickled."""
    os.environ["RAYON_NUM_THREADS"] = "1"  # A task has one CPU.
    keep_freed_memory(largest_bytes=32 << 20, total_bytes=256 << 20)
    given: Setup = pickle.loads(setup)
    encoder = encoding_tokenizer(given.recipe, given.tokenizer)
    engine = ReferenceEngine(encoder) if given.engine == REFERENCE else fastest_engine(encoder)
    select = Selector(given.recipe, given.tokenizer)
    return BlockTokenizer(given.recipe, given.tokenizer, engine, select), given, engine


def warm_up(setup: bytes) -> None:
    _block_function(setup)


class TokenizeSpan:
    receipt_type = PartsReceipt

    def run(self, setup: bytes, task: SpanTask, blocks: Iterator[InputBlock]) -> PartsReceipt:
        return _tokenize(setup, task, blocks)

    def is_intact(self, task: SpanTask, receipt: PartsReceipt) -> bool:
        if receipt.changed_filter:
            return False
        parts = [part for corpus in receipt.parts for part in corpus]
        return all(p.path.startswith(task.path) and is_intact(task.storage, p) for p in parts)


def _tokenize(setup: bytes, task: SpanTask, blocks: Iterator[InputBlock]) -> PartsReceipt:
    tokenize, given, engine = _block_function(setup)
    corpora = range(len(given.recipe.json_keys))
    counts: list[Counter[str]] = [Counter() for _ in corpora]
    held: list[list[Documents]] = [[] for _ in corpora]
    receipt = PartsReceipt(engine.name, [[] for _ in corpora], [], runs=[[] for _ in corpora])
    before = [0 for _ in corpora]

    def flush(corpus: int) -> None:
        path = f"{task.path}.{corpus}.{len(receipt.parts[corpus])}"
        receipt.parts[corpus].append(write_part(task.storage, path, held[corpus]))
        held[corpus].clear()

    for block in blocks:
        done = tokenize(block)
        receipt.bad += done.bad[: SKIPS_SHOWN - len(receipt.bad)]
        if receipt.bad and given.recipe.on_bad_record == "fail":
            return receipt
        for corpus, documents in enumerate(done.documents):
            counts[corpus] += done.counts[corpus]
            if len(documents):
                runs = member_runs(documents, task.source.path, block.members)
                add_inputs(receipt.runs[corpus], runs, before[corpus])
                before[corpus] += len(documents)
                documents.lines[:] -= task.lines_before  # Parts count from their span's start.
                held[corpus].append(documents)
            if sum(len(each.tokens) + 8 * len(each) for each in held[corpus]) >= _PART_TOKENS:
                flush(corpus)
    for corpus in corpora:
        if held[corpus]:
            flush(corpus)
    receipt.counts = list(map(dict, counts))
    receipt.changed_filter = tokenize.select.watch.changed()
    receipt.engine = engine.name  # One that loads late has only now its own name.
    return receipt
