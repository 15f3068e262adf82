"""GLM's `.lazy` folders: each field's documents end to end, and a pickled list of their lengths."""

from __future__ import annotations

import os
import pickletools
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.files import storage_errors
from tokenmill.corpus.documents import Documents, run_edges
from tokenmill.corpus.index import damaged
from tokenmill.tokenizers.base import Encode, Encoded

_RUN_ITEMS = 1 << 21
_INTEGER_OPCODES = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4"}
_IGNORED_OPCODES = {"PROTO", "FRAME", "MARK", "PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}


def lazy_folders(path: str) -> list[str]:
    """The `.lazy` folder at `path`, or those of a `.scatter` folder in order; else none."""
    if os.path.isfile(os.path.join(path, "text.len.pkl")):
        return [path]
    if not os.path.isdir(path):
        return []
    if os.path.normpath(path).endswith(".lazy"):
        raise damaged(path, "it has no text.len.pkl")
    found = {name for name in os.listdir(path) if name.removesuffix(".lazy").isdigit()}
    found = {name for name in found if name.endswith(".lazy")}
    names = [f"{number}.lazy" for number in range(len(found))]
    if missing := [name for name in names if name not in found]:
        raise damaged(path, f"its part {missing[0]} is missing")
    return [os.path.join(path, name) for name in names]


def _pickled_lengths(content: bytes) -> list[int] | None:
    """The list of lengths in a pickle of any protocol; None if it holds anything else.

    The opcodes are only parsed, so nothing is imported or called.
    """
    lengths: list[int] | None = None
    pending: list[int] = []
    try:
        for opcode, value, _ in pickletools.genops(content):
            if opcode.name in _INTEGER_OPCODES and type(value) is int and value >= 0:
                pending.append(value)
            elif opcode.name in ("EMPTY_LIST", "LIST") and lengths is None:
                lengths, pending = pending, []
            elif opcode.name in ("APPEND", "APPENDS") and lengths is not None:
                lengths += pending
                pending = []
            elif opcode.name == "STOP" and not pending:
                return lengths
            elif opcode.name not in _IGNORED_OPCODES:
                break
    except ValueError:  # Cut short, or no pickle at all.
        pass
    return None


class _Field:
    def __init__(self, folder: str, name: str) -> None:
        self.path = os.path.join(folder, name)
        index = f"{self.path}.len.pkl"
        with storage_errors(self.path):
            size = os.path.getsize(self.path)
            lengths = _pickled_lengths(Path(index).read_bytes())
        if lengths is None:
            raise damaged(index, "it is not a list of lengths")
        if max(lengths, default=0) > size or size not in (sum(lengths), 4 * sum(lengths)):
            raise damaged(self.path, f"its {size:,} bytes are not what {index} adds up to")
        self.offsets = offsets_of(np.array(lengths, np.int64))
        self.is_text = size > 0 and size == self.offsets[-1]  # Nothing else records the type.

    def read(self, start: int, stop: int, encode: Encode | None) -> Encoded:
        offsets, width = self.offsets[start : stop + 1], 1 if self.is_text else 4
        with storage_errors(self.path), open(self.path, "rb") as file:
            file.seek(offsets[0] * width)
            content = file.read((offsets[-1] - offsets[0]) * width)
        if not self.is_text:
            return Encoded(np.frombuffer(content, "<i4"), np.diff(offsets))
        assert encode is not None
        texts = []
        for number, (first, last) in enumerate(pairwise((offsets - offsets[0]).tolist()), start):
            try:
                texts.append(content[first:last].decode())
            except UnicodeDecodeError:
                raise damaged(self.path, f"document {number:,} is not UTF-8") from None
        return encode(texts)


class LazyFolder:
    """Has `prompt` and `text`, or `text` and `mask` (KeyReader's), or `text` alone."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._text = _Field(path, "text")
        self._prompt, self._mask = self._optional("prompt"), self._optional("mask")
        self._fields = [field for field in (self._prompt, self._text, self._mask) if field]
        self.is_text = any(field.is_text for field in self._fields)
        if len({len(field.offsets) for field in self._fields}) > 1:
            raise damaged(path, "its fields have different numbers of documents")
        if self._mask and self._prompt:
            raise damaged(path, "it has both prompts and masks")
        if self.is_text and (
            self._mask or any(field.offsets[-1] and not field.is_text for field in self._fields)
        ):
            raise damaged(path, "its fields are not all ids or all text")

    def _optional(self, name: str) -> _Field | None:
        found = any(os.path.exists(os.path.join(self.path, name + end)) for end in ("", ".len.pkl"))
        return _Field(self.path, name) if found else None

    def runs(self, encode: Encode | None) -> Iterator[Documents]:
        """All documents with their masks. A document's line is its place in the folder, from 1."""
        if self.is_text and encode is None:
            raise DataError(
                f"{self.path} holds text, not ids. Name the tokenizer for it with --tokenizer."
            )
        offsets = np.sum([field.offsets for field in self._fields], axis=0)
        for start, stop in run_edges(offsets + np.arange(len(offsets)), _RUN_ITEMS):
            text = self._text.read(start, stop, encode)
            tokens, lengths = text
            mask: Bytes = np.ones(len(tokens), np.uint8)
            if self._prompt:
                prompt = self._prompt.read(start, stop, encode)
                spans: Ints = np.stack([prompt.lengths, lengths], axis=1).ravel()
                mask = _expanded(spans, np.full(stop - start, 2))
                tokens, lengths = np.empty(len(mask), np.int64), prompt.lengths + lengths
                tokens[mask == 0], tokens[mask == 1] = prompt.ids, text.ids
            elif self._mask:
                stored, counts = self._mask.read(start, stop, None)
                spans = stored.astype(np.int64)
                wrong = np.diff(offsets_of(spans)[offsets_of(counts)]) != lengths
                wrong[np.repeat(np.arange(len(counts)), counts)[spans < 0]] = True
                if wrong.any():
                    cause = f"the mask of document {start + wrong.argmax():,} does not fit its text"
                    raise damaged(self._mask.path, cause)
                mask = _expanded(spans, counts)
            filled, lines = lengths > 0, np.arange(start, stop) + 1
            yield Documents(tokens, lengths[filled], filled.astype(np.int64), lines, mask)


def _expanded(spans: Ints, counts: Ints) -> Bytes:
    """Masks from run lengths. Each document has `counts` runs, which alternate from a run of 0s."""
    places = np.arange(len(spans)) - np.repeat(offsets_of(counts)[:-1], counts)
    return np.repeat((places % 2).astype(np.uint8), spans)
