"""Writes a corpus into a staging folder, under names that nothing opens as a corpus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import atomic_write
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.documents import Documents, join_hashes, shard_edges
from tokenmill.corpus.index import MAX_SEQUENCE_TOKENS, index_parts
from tokenmill.corpus.manifest import InputEntry, Manifest, ShardEntry, TokenizerEntry
from tokenmill.corpus.names import shard_suffix
from tokenmill.corpus.summed import GrowingFile, SummedFile, sums_of, sync_files
from tokenmill.corpus.verification import checked_runs
from tokenmill.tokenizers.base import Tokenizer

STAGED_MANIFEST = "manifest"
STAGED_TOKENIZER = "tokenizer"
_KEPT = ("bin", "origins", "mask")  # The other columns end up inside the index.


def staged_file(stage: Path, shard: int, extension: str) -> Path:
    return stage / f"{shard}-{extension}"


def add_inputs(inputs: list[InputEntry], runs: Sequence[InputEntry], before: int) -> None:
    """`runs` count their documents from `before`."""
    for run in runs:
        if not inputs or inputs[-1].path != run.path:
            inputs.append(InputEntry(run.path, before + run.first_document))


class ShardState(msgspec.Struct):
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    content: int = 0
    sizes: dict[str, int] = {}  # msgspec copies defaults.


class WriterState(msgspec.Struct):
    """All that a writer needs to go on after a kill."""

    finished: list[ShardEntry] = []
    current: ShardState = msgspec.field(default_factory=ShardState)
    inputs: list[InputEntry] = []


class CorpusWriter:
    """Call `add` for each run of documents, then `finish`; `publish` moves the result in place."""

    def __init__(
        self,
        stage: Path,
        dtype: np.dtype[Any],
        state: WriterState | None = None,
        *,
        shard_tokens: int | None = None,
        base: Corpus | None = None,
    ) -> None:
        """With a `base`, the new corpus starts with its documents, unless `state` has them already.

        Its shards stay where they are. A single pair is copied, since it must hold everything.
        """
        self.stage, self.dtype, self._base = stage, dtype, base
        self._old = old = None if base is None else base.store.manifest
        self._keeps_shards = base is not None and base.store.sharded
        self._shard_tokens = shard_tokens
        copying = state is None and not self._keeps_shards
        if old and self._keeps_shards:
            self._shard_tokens = shard_tokens or old.shard_tokens
            state = state or WriterState(list(old.shards), inputs=list(old.inputs))
        state = state or WriterState()
        self._finished, self._current, self._inputs = state.finished, state.current, state.inputs
        self.documents = sum(shard.documents for shard in self._finished) + self._current.documents
        self.tokens = sum(shard.tokens for shard in self._finished) + self._current.tokens
        self._files: dict[str, GrowingFile] = {}
        stage.mkdir(parents=True, exist_ok=True)
        try:
            self._open_shard()
            for run, path in checked_runs(base) if base is not None and copying else ():
                self.add(run, path)
        except BaseException:
            self.close()
            raise

    def _open_shard(self) -> None:
        for column in {"bin", "origins", "lengths", "counts", *self._current.sizes}:
            self._file(column)

    def _file(self, column: str) -> GrowingFile:
        if column not in self._files:
            kind = SummedFile if column in _KEPT else GrowingFile
            path = staged_file(self.stage, len(self._finished), column)
            self._files[column] = kind(path, self._current.sizes.get(column, 0))
        return self._files[column]

    def add(
        self, documents: Documents, input_path: str | None, runs: Sequence[InputEntry] = ()
    ) -> None:
        """`runs` are for documents from several members of an archive, counted from the first."""
        if len(documents) == 0:
            return
        assert documents.tokens.dtype == self.dtype
        if (longest := int(documents.lengths.max(initial=0))) > MAX_SEQUENCE_TOKENS:
            raise DataError(
                f"{input_path or 'The input'} has a sequence of {longest:,} tokens, and Megatron's "
                f"index holds at most {MAX_SEQUENCE_TOKENS:,}. Split it."
            )
        self._check_fit(documents)
        add_inputs(self._inputs, runs or [InputEntry(input_path, 0)], self.documents)
        if (size := self._shard_tokens) is None:
            return self._write(documents)
        edges = shard_edges(documents.token_offsets, size - self._current.tokens, size)
        for number, (start, stop) in enumerate(edges):
            if number:
                self._finish_shard()
                self._open_shard()
            self._write(documents.part(start, stop))

    def _check_fit(self, documents: Documents) -> None:
        if self._base is None:
            return
        store = self._base.store
        for name, old, new in (
            ("a loss mask", store.has_mask, documents.mask is not None),
            ("modes", store.has_modes, documents.modes is not None),
        ):
            if old != new:
                raise ConfigError(
                    f"Cannot append to {store.path}: only {'it has' if old else 'the input has'} "
                    f"{name}. Build the input under another prefix, and use `tokenmill merge`."
                )

    def _write(self, documents: Documents) -> None:
        if len(documents) == 0:
            return
        columns = {
            "bin": documents.tokens,
            "origins": documents.lines.astype("<i8"),
            "lengths": documents.lengths.astype("<i4"),
            "counts": documents.sequence_counts.astype("<i8"),
            "mask": documents.mask,
            "modes": documents.modes,
        }
        for column, values in columns.items():
            if values is not None:
                self._file(column).write(values.view(np.uint8).data)
        shard = self._current
        shard.content = join_hashes(shard.content, shard.documents, documents.content_hash)
        shard.documents += len(documents)
        shard.sequences += len(documents.lengths)
        shard.tokens += len(documents.tokens)
        self.documents += len(documents)
        self.tokens += len(documents.tokens)

    def snapshot(self) -> tuple[WriterState, list[Path]]:
        """The state now, and the files that must reach the disk before it is relied on."""
        for file in self._files.values():
            file.flush()
        sizes = {column: file.size for column, file in self._files.items()}
        current = msgspec.structs.replace(self._current, sizes=sizes)
        paths = [path for file in self._files.values() for path in file.paths()]
        return WriterState(list(self._finished), current, list(self._inputs)), paths

    def _finish_shard(self) -> None:
        shard, files = self._current, self._files
        files["idx"] = index = SummedFile(staged_file(self.stage, len(self._finished), "idx"), 0)
        for part in index_parts(
            self.dtype,
            shard.sequences,
            shard.documents,
            lambda: files["lengths"].pieces("<i4"),
            files["counts"].pieces("<i8"),
        ):
            index.write(part)
        for modes in files["modes"].pieces("i1") if "modes" in files else ():
            index.write(modes.tobytes())
        kept = {name: f for name, f in sorted(files.items()) if isinstance(f, SummedFile)}
        for file in kept.values():
            file.flush()
        sync_files([file.path for file in kept.values()])
        sums = {name: file.sums() for name, file in kept.items()}
        counts = shard.documents, shard.sequences, shard.tokens
        sharded = self._shard_tokens is not None or self._keeps_shards
        suffix = shard_suffix(len(self._finished)) if sharded else ""
        self._finished.append(ShardEntry(suffix, *counts, f"{shard.content:016x}", sums))
        self.close()
        self._current = ShardState()

    def finish(
        self,
        tokenizer: Tokenizer | None,
        *,
        special_ids: dict[str, int] | None = None,
        build: dict[str, Any] | None = None,
        counts: dict[str, int] | None = None,
        framing: list[str] | None = None,
    ) -> None:
        """Stage the index, the tokenizer and, last, the manifest."""
        self._finish_shard()
        old, entry = self._old, None
        if old and self._base is not None and old.tokenizer:
            tokenizer, special_ids = (
                self._base.tokenizer,
                {**(special_ids or {}), **old.tokenizer.special_ids},
            )
        if old and self._keeps_shards:
            entry = old.tokenizer
        elif tokenizer is not None:
            tokenizer.save(self.stage / STAGED_TOKENIZER)
            entry = TokenizerEntry(
                tokenizer.fingerprint,
                tokenizer.vocab_size,
                {**tokenizer.special_ids, **(special_ids or {})},
                {name: sums_of(content) for name, content in tokenizer.files().items()},
            )
        manifest = Manifest(
            documents=self.documents,
            tokens=self.tokens,
            dtype=self.dtype.name,
            counts=dict(sorted((Counter(counts) + Counter(old.counts if old else {})).items())),
            build=old.build if old else build or {},
            appends=[*old.appends, build or {}] if old else [],
            framing=old.framing if old else framing,
            shard_tokens=self._shard_tokens,
            tokenizer=entry,
            inputs=self._inputs,
            shards=self._finished,
        )
        with atomic_write(self.stage / STAGED_MANIFEST) as file:
            file.write(manifest.to_json())

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files = {}
