"""Writes a corpus into a staging folder, under names that nothing opens as a corpus."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.files import atomic_write
from tokenmill.corpus.documents import Documents, join_hashes
from tokenmill.corpus.index import index_parts
from tokenmill.corpus.manifest import InputEntry, Manifest, ShardEntry, TokenizerEntry
from tokenmill.corpus.summed import GrowingFile, SummedFile, sums_of, sync_files
from tokenmill.tokenizers.base import Tokenizer

STAGED_MANIFEST = "manifest"
STAGED_TOKENIZER = "tokenizer"
_KEPT = ("bin", "origins", "mask")  # The other columns end up inside the index.


def staged_file(stage: Path, shard: int, extension: str) -> Path:
    return stage / f"{shard}-{extension}"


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

    def __init__(self, stage: Path, dtype: np.dtype[Any], state: WriterState | None = None) -> None:
        self.stage = stage
        self.dtype = dtype
        state = state or WriterState()
        self._finished, self._current, self._inputs = state.finished, state.current, state.inputs
        self._files: dict[str, GrowingFile] = {}
        stage.mkdir(parents=True, exist_ok=True)
        for column in {"bin", "origins", "lengths", "counts", *self._current.sizes}:
            self._file(column)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self._finished) + self._current.documents

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self._finished) + self._current.tokens

    def _file(self, column: str) -> GrowingFile:
        if column not in self._files:
            kind = SummedFile if column in _KEPT else GrowingFile
            path = staged_file(self.stage, len(self._finished), column)
            self._files[column] = kind(path, self._current.sizes.get(column, 0))
        return self._files[column]

    def add(self, documents: Documents, input_path: str | None) -> None:
        if len(documents) == 0:
            return
        assert documents.tokens.dtype == self.dtype
        if not self._inputs or self._inputs[-1].path != input_path:
            self._inputs.append(InputEntry(input_path, self.documents))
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

    def snapshot(self) -> tuple[WriterState, list[Path]]:
        """The state now, and the files that must reach the disk before it is relied on."""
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
        sync_files([file.path for file in kept.values()])
        sums = {name: file.sums() for name, file in kept.items()}
        counts = shard.documents, shard.sequences, shard.tokens
        self._finished.append(ShardEntry("", *counts, f"{shard.content:016x}", sums))
        self.close()
        self._current = ShardState()

    def finish(
        self,
        tokenizer: Tokenizer | None,
        *,
        special_ids: dict[str, int] | None = None,
        build: dict[str, Any] | None = None,
        counts: dict[str, int] | None = None,
    ) -> None:
        """Stage the index, the tokenizer and, last, the manifest."""
        self._finish_shard()
        entry = None
        if tokenizer is not None:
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
            counts=counts or {},
            build=build or {},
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
