"""`Corpus`: tokenized documents, read in any order by any process."""

from __future__ import annotations

import bisect
import copy
import operator
import os
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
from tokenmill.corpus.index import Index, damaged
from tokenmill.corpus.origins import Origin
from tokenmill.corpus.splits import SPLIT_NAMES, split_ranges
from tokenmill.corpus.store import Store

if TYPE_CHECKING:
    from tokenmill.tokenizers.base import Tokenizer


class Corpus:
    """A corpus on disk, named by its path without `.bin`; a bare Megatron pair opens too.

    `corpus[d]` is document d as an array of ids. Underneath, a corpus is one stream of tokens
    with its documents end to end, and a split is a view of a stretch of it.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = os.fspath(path)
        stem, extension = os.path.splitext(self.path)
        if extension in (".bin", ".idx", ".json") and not os.path.exists(f"{self.path}.idx"):
            self.path = stem
        self.name = os.path.basename(self.path)
        self.store = Store(self.path)
        self._location = os.path.abspath(self.path)
        self._select(range(self.store.num_documents))
        self.split_of: tuple[Corpus, str, int] | None = None  # The parent, split string and part.

    def _select(self, documents: range) -> None:
        self.documents = documents  # This view's documents, as the store numbers them.
        start, stop = self.store.token_offsets(np.array([documents.start, documents.stop]))
        if not 0 <= start <= stop <= self.store.num_tokens:
            raise damaged(f"{self.path}.idx", "its sequences are out of order")
        self._first_token = int(start)
        self.num_tokens = int(stop - start)

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, document: int) -> Tokens:
        return self.read(*self._span(document))

    def __iter__(self) -> Iterator[Tokens]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Corpus {self.name}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def loss_mask(self, document: int) -> Bytes | None:
        """1 for each token of the document that has loss; None if the corpus has no mask."""
        return self.read_mask(*self._span(document))

    def origin(self, document: int) -> Origin | None:
        """The file and line that the document came from; None for a bare Megatron pair."""
        number = self.documents[self._checked(document)]
        inputs = self.store.manifest.inputs if self.store.manifest else []
        place = bisect.bisect_right(inputs, number, key=lambda entry: entry.first_document) - 1
        shard, local = self.store.locate(number)
        if place < 0 or (path := inputs[place].path) is None or shard.lines is None:
            return None
        return Origin(path, int(shard.lines[local]))

    def sequences(self, document: int) -> list[Tokens]:
        """The document's ids, cut into its sequences: its sentences, or the items of its list."""
        index, own = self._sequences(document)
        ends = np.cumsum(index.lengths[own], dtype=np.int64)
        return np.split(self[document], ends)[:-1]

    def modes(self, document: int) -> list[int] | None:
        """Megatron's mode of each of the document's sequences; None if not multimodal."""
        index, own = self._sequences(document)
        return None if index.modes is None else list(index.modes[own].tolist())

    def _sequences(self, document: int) -> tuple[Index, slice]:
        shard, local = self.store.locate(self.documents[self._checked(document)])
        return shard.index, slice(*shard.index.boundaries[local : local + 2])

    def split(
        self, spec: str, *, allow_empty: Collection[str] = ()
    ) -> tuple[Corpus | None, Corpus | None, Corpus | None]:
        """The train, validation and test splits of a string such as `949,50,1`.

        Documents keep their order. A weight of 0 gives None. A split that has a weight but no
        token is an error, unless `allow_empty` names it: then it is None too.
        """
        parts: list[Corpus | None] = []
        for number, documents in enumerate(split_ranges(spec, len(self))):
            name = SPLIT_NAMES[number]
            part = None if documents is None else self._view(documents, f"{name} split")
            if part is not None:
                part.split_of = (self, spec, number)
                if part.num_tokens == 0 and name not in allow_empty:
                    raise DataError(
                        f"The {name} split of {self.name} is empty: {spec} gives it "
                        f"{len(part):,} documents and 0 tokens, of {len(self):,} documents and "
                        f"{self.num_tokens:,} tokens. Give it a larger weight, or 0 to go without."
                    )
            parts.append(part if part is not None and part.num_tokens else None)
        return parts[0], parts[1], parts[2]

    def _view(self, documents: range, label: str) -> Corpus:
        view = copy.copy(self)
        view.name = f"{self.name} ({label})"
        view._select(self.documents[documents.start : documents.stop])
        return view

    @property
    def fingerprint(self) -> str:
        """Identifies the content: equal for a copy under another name, or in other shards."""
        if len(self) == self.store.num_documents:
            return self.store.fingerprint
        return digest(self.store.fingerprint, self.documents.start, self.documents.stop)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.store.dtype

    @property
    def vocab_size(self) -> int | None:
        entry = self.store.manifest and self.store.manifest.tokenizer
        return entry.vocab_size if entry else None

    @property
    def special_ids(self) -> Mapping[str, int]:
        """Ids by role (`eod`, `bos`, `pad`, ...), as far as the corpus knows them."""
        entry = self.store.manifest and self.store.manifest.tokenizer
        return dict(entry.special_ids) if entry else {}

    @property
    def tokenizer_fingerprint(self) -> str | None:
        entry = self.store.manifest and self.store.manifest.tokenizer
        return entry.fingerprint if entry else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that made the corpus; None for a bare Megatron pair."""
        if self.tokenizer_fingerprint is None:
            return None
        from tokenmill.tokenizers.loading import load_tokenizer

        folder = f"{self._location}.tokenizer"
        if not os.path.isdir(folder):
            raise DataError(f"{folder} is missing. Copy it along with the corpus's other files.")
        tokenizer = load_tokenizer(folder)
        expected = self.tokenizer_fingerprint, self.vocab_size
        if (tokenizer.fingerprint, tokenizer.vocab_size) != expected:
            raise damaged(folder, "it is not the tokenizer that the manifest describes")
        return tokenizer

    def describe(self, document: int | None = None) -> dict[str, Any]:
        """What `tokenmill inspect --json` prints: about the corpus, or about one document."""
        from tokenmill.corpus.description import describe_corpus, describe_document

        return describe_corpus(self) if document is None else describe_document(self, document)

    def verify(self) -> list[str]:
        """Read every file of the corpus, and return what was checked. Damage is a `DataError`.

        A split stands for its whole corpus.
        """
        from tokenmill.corpus.verification import verify

        same_folder = os.path.abspath(self.path) == self._location
        return verify(Corpus(self.path if same_folder else self._location))

    # The stream, for loaders. Arguments and results are int64 arrays.

    def token_offsets(self, documents: Ints) -> Ints:
        """Where each document starts in the stream; `len(self)` gives `num_tokens`."""
        documents = np.asarray(documents, np.int64)
        if documents.size and not (documents.min() >= 0 and documents.max() <= len(self)):
            raise IndexError(f"{self.name} has only {len(self):,} documents")
        return self.store.token_offsets(documents + self.documents.start) - self._first_token

    def documents_at(self, positions: Ints) -> Ints:
        """The document that holds each token of the stream."""
        positions = np.asarray(positions, np.int64) + self._first_token
        found = np.full(positions.shape, self.documents.start)
        for bit in reversed(range(len(self).bit_length())):
            further = np.minimum(found + (1 << bit), self.documents.stop - 1)
            found = np.where(self.store.token_offsets(further) <= positions, further, found)
        return found - self.documents.start

    def read(self, starts: Ints, stops: Ints) -> Tokens:
        """The tokens of the ranges, end to end, in a new array of the stored dtype."""
        return self.store.read(_TOKENS, *self._ranges(starts, stops))

    def read_mask(self, starts: Ints, stops: Ints) -> Bytes | None:
        if not self.store.has_mask:
            return None
        return self.store.read(_MASK, *self._ranges(starts, stops))

    def _ranges(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        if ((starts < 0) | (stops < starts) | (stops > self.num_tokens)).any():
            raise damaged(f"{self.path}.idx", "it points outside the tokens")
        return starts + self._first_token, stops + self._first_token

    def _checked(self, document: int) -> int:
        if not -len(self) <= operator.index(document) < len(self):
            raise IndexError(f"{self.name} has {len(self):,} documents, so none is {document:,}")
        return int(document) % len(self)

    def _span(self, document: int) -> tuple[Ints, Ints]:
        offsets = self.token_offsets(self._checked(document) + np.arange(2))
        return offsets[:1], offsets[1:]

    # A pickle holds the path and not the tokens: another process maps the files for itself.

    def __copy__(self) -> Corpus:
        twin = object.__new__(Corpus)
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in self.__dict__.items() if key != "tokenizer"}
        return {**state, "store": self.store.fingerprint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, store=Store(state["_location"]))
        if self.store.fingerprint != state["store"]:
            raise DataError(f"{self.path} was replaced while in use. Start this program again.")


_TOKENS = operator.attrgetter("tokens")
_MASK = operator.attrgetter("mask")
