"""`Corpus`: tokenized documents, read in any order by any process."""

from __future__ import annotations

import bisect
import copy
import operator
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core import remote
from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
from tokenmill.corpus.description import describe_corpus, describe_document
from tokenmill.corpus.index import PairIndex, damaged
from tokenmill.corpus.origins import Origin
from tokenmill.corpus.remote_arrays import RemoteFile
from tokenmill.corpus.remote_shards import fetched_tokenizer
from tokenmill.corpus.selection import Selection
from tokenmill.corpus.splits import (
    SPLIT_NAMES,
    glm_split_ranges,
    load_permutation,
    save_permutation,
    save_text,
    split_ranges,
)
from tokenmill.corpus.store import Store
from tokenmill.corpus.suffix_file import verify_indexes
from tokenmill.corpus.verification import verify
from tokenmill.tokenizers.base import Tokenizer, require_same_tokenizer


class Corpus:
    """A corpus, named by its path or URL without `.bin`; a bare Megatron pair opens too.
    `corpus[d]` is document d as an array of ids, and `num_tokens` counts all of them. The files
    are mapped, or with `in_memory` read at once.

    Underneath, a corpus is one stream of tokens with its documents end to end, and a split is a
    view of some of them.
    """

    def __init__(self, path: StrPath, *, in_memory: bool = False) -> None:
        self.path = os.fspath(path)
        stem, extension = os.path.splitext(self.path)
        if extension in (".bin", ".idx", ".json") and not remote.exists(f"{self.path}.idx"):
            self.path = stem
        self.name = os.path.basename(self.path)
        self.store = Store(self.path, in_memory)
        self._location = remote.absolute(self.path)
        self._select(range(self.store.num_documents))
        self.parent: Corpus | None = None  # The corpus that this is a view of.
        # The parent, split string and part, if this is a split by Megatron's rule.
        self.split_of: tuple[Corpus, str, int] | None = None

    def _select(self, documents: range | Ints) -> None:
        self.documents = documents  # This view's documents, as the store numbers them.
        self._selection = None
        if not isinstance(documents, range):
            self._selection = Selection(self.store, documents)
            self.num_tokens = int(self._selection.offsets[-1])
            return
        self._first_document = documents.start
        start, stop = 0, self.store.num_tokens
        if len(documents) < self.store.num_documents:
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
        number = int(self.documents[self._checked(document)])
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

    def _sequences(self, document: int) -> tuple[PairIndex, slice]:
        shard, local = self.store.locate(int(self.documents[self._checked(document)]))
        return shard.index, slice(*shard.index.boundaries[local : local + 2])

    def split(
        self,
        spec: str,
        *,
        allow_empty: Collection[str] = (),
        shuffle: bool = False,
        seed: int | None = None,
        save_splits: StrPath | None = None,
        load_splits: StrPath | None = None,
        save_test_data: StrPath | None = None,
    ) -> tuple[Corpus | None, Corpus | None, Corpus | None]:
        """The train, validation and test splits of a string such as `949,50,1`.
        A weight of 0 gives None.

        A split that has a weight but no token is an error, unless `allow_empty` names it: then it
        is None too. Documents keep their order, unless `shuffle` asks for GLM's split (`seed`
        defaults to its 1234). `save_splits` and `load_splits` imply it, and name a `.npy` file of
        its permutation. `save_test_data` gets the test split's text.
        """
        shuffle = shuffle or save_splits is not None or load_splits is not None
        if seed is not None:
            require_whole(0, seed=seed)
            if not shuffle or seed >= 2**32:
                raise ConfigError(
                    f"seed is {seed}, and a split takes one only with shuffle=True and below "
                    "2**32. Change the call, or leave seed out."
                )
        ranges = (glm_split_ranges if shuffle else split_ranges)(spec, len(self))
        permutation = None
        if load_splits is not None:
            permutation = load_permutation(load_splits, self)
        elif shuffle and ranges.count(None) < 2:
            permutation = np.random.RandomState(1234 if seed is None else seed).permutation(
                len(self)
            )
        parts: list[Corpus | None] = []
        for number, own in enumerate(ranges):
            name, part = SPLIT_NAMES[number], None
            if own is not None:
                documents = own if permutation is None else permutation[own.start : own.stop]
                part = self._view(documents, f"{name} split")
                part.split_of = None if shuffle else (self, spec, number)
                if part.num_tokens == 0 and name not in allow_empty:
                    raise DataError(
                        f"The {name} split of {self.name} is empty: {spec} gives it "
                        f"{len(part):,} documents and 0 tokens, of {len(self):,} documents and "
                        f"{self.num_tokens:,} tokens. Give it a larger weight, or 0 to go without."
                    )
            parts.append(part if part is not None and part.num_tokens else None)
        if save_test_data is not None:
            save_text(save_test_data, parts[2])
        if save_splits is not None and load_splits is None:
            save_permutation(
                save_splits, np.arange(len(self)) if permutation is None else permutation
            )
        return parts[0], parts[1], parts[2]

    def select(self, documents: Sequence[int] | Ints) -> Corpus:
        """A view of these documents, in this order. No token is copied."""
        if isinstance(documents, range) and documents.step == 1:
            if 0 <= documents.start < documents.stop <= len(self):
                return self._view(documents, f"documents {documents[0]} to {documents[-1]}")
            documents = [*documents[:1], *documents[-1:]]  # Enough for the error below.
        numbers = np.asarray(documents)
        if (
            numbers.ndim != 1
            or numbers.dtype.kind not in "iu"
            or not numbers.size
            or not 0 <= numbers.min() <= numbers.max() < len(self)
        ):
            raise ConfigError(
                f"select takes one or more document numbers, and {self.name} has those from 0 "
                f"to {len(self) - 1:,}. Give a range or a list of them."
            )
        return self._view(numbers.astype(np.int64), f"{len(numbers):,} documents")

    def _view(self, documents: range | Ints, label: str) -> Corpus:
        view = copy.copy(self)
        view.name, view.parent, view.split_of = f"{self.name} ({label})", self, None
        if isinstance(documents, range):
            view._select(self.documents[documents.start : documents.stop])
        elif isinstance(self.documents, range):
            view._select(documents + self.documents.start)
        else:
            view._select(self.documents[documents])
        return view

    def forget_files(self, name: str) -> None:
        """For the builder of a corpus in memory: take what else is needed before the files go."""
        assert self.store.in_memory
        self.__dict__["tokenizer"] = self.tokenizer
        self.store.has_files = False
        self.name, self.path = name, f"<{name}>"

    @property
    def fingerprint(self) -> str:
        """Identifies the content: equal for a copy under another name, or in other shards."""
        if self._selection:
            return digest(self.store.fingerprint, self._selection.key)
        if len(self) == self.store.num_documents:
            return self.store.fingerprint
        return digest(
            self.store.fingerprint, self._first_document, self._first_document + len(self)
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that ids are stored in."""
        return self.store.dtype

    @property
    def vocab_size(self) -> int | None:
        """That of the tokenizer; None if the corpus records none."""
        entry = self.store.manifest and self.store.manifest.tokenizer
        return entry.vocab_size if entry else None

    @property
    def special_ids(self) -> Mapping[str, int]:
        """Ids by role (`eod`, `bos`, `pad`, ...), as far as the corpus knows them."""
        entry = self.store.manifest and self.store.manifest.tokenizer
        return dict(entry.special_ids) if entry else {}

    @property
    def tokenizer_fingerprint(self) -> str | None:
        """That of the tokenizer, without loading it; None if the corpus records none."""
        entry = self.store.manifest and self.store.manifest.tokenizer
        return entry.fingerprint if entry else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that made the corpus; None for a bare Megatron pair."""
        if self.tokenizer_fingerprint is None:
            return None
        from tokenmill.tokenizers.loading import load_stored_tokenizer

        folder = f"{self._location}.tokenizer"
        entry = self.store.manifest and self.store.manifest.tokenizer
        assert entry
        far = remote.is_url(folder)
        if not far and not os.path.isdir(folder):
            raise DataError(f"{folder} is missing. Copy it along with the corpus's other files.")
        with fetched_tokenizer(folder, entry) if far else nullcontext(folder) as local:
            tokenizer = load_stored_tokenizer(local)
        recorded = "its manifest", f"{entry.fingerprint}, {entry.vocab_size} ids"
        stored = folder, f"{tokenizer.fingerprint}, {tokenizer.vocab_size} ids"
        require_same_tokenizer([recorded, stored], "Copy the corpus again, or rebuild it")
        return tokenizer

    def describe(self, document: int | None = None) -> dict[str, Any]:
        """What `tokenmill inspect --json` prints: about the corpus, or about one document."""
        return describe_corpus(self) if document is None else describe_document(self, document)

    def verify(self) -> list[str]:
        """Read every file of the corpus, and return what was checked. Damage raises an error.

        A split stands for its whole corpus.
        """
        if not self.store.has_files:
            return self.parent.verify() if self.parent is not None else verify(self)
        same_folder = remote.absolute(self.path) == self._location
        whole = Corpus(self.path if same_folder else self._location)
        return [*verify(whole), *verify_indexes(whole.store)]

    # The stream, for loaders. Arguments and results are int64 arrays.

    def token_offsets(self, documents: Ints) -> Ints:
        """Where each document starts in the stream; `len(self)` gives `num_tokens`."""
        documents = np.asarray(documents, np.int64)
        if documents.size and not (documents.min() >= 0 and documents.max() <= len(self)):
            raise IndexError(f"{self.name} has only {len(self):,} documents")
        if self._selection:
            return self._selection.offsets[documents]
        return self.store.token_offsets(documents + self._first_document) - self._first_token

    def sequence_lengths(self) -> Ints:
        """The tokens in each stored sequence, in the order of the stream."""
        lengths = self.store.sequence_lengths(self.documents)
        if (lengths < 0).any() or lengths.sum() != self.num_tokens:
            raise damaged(f"{self.path}.idx", "its sequences do not lie end to end")
        return lengths

    def documents_at(self, positions: Ints) -> Ints:
        """The document that holds each token of the stream."""
        positions = np.asarray(positions, np.int64)
        if self._selection:
            return self._selection.documents_at(positions)
        found = self.store.documents_at(positions + self._first_token) - self._first_document
        return np.maximum(np.minimum(found, len(self) - 1), 0)

    def read(self, starts: Ints, stops: Ints) -> Tokens:
        """The tokens of the ranges, end to end, in a new array of the stored dtype."""
        return self.store.read(_TOKENS, *self._ranges(starts, stops))

    def read_mask(self, starts: Ints, stops: Ints) -> Bytes | None:
        if not self.store.has_mask:
            return None
        return self.store.read(_MASK, *self._ranges(starts, stops))

    def views(self, starts: Ints, stops: Ints, *, mask: bool = False) -> list[Tokens]:
        """The tokens of each range, or its loss mask, uncopied where that is possible."""
        column = _MASK if mask else _TOKENS
        if mask and not self.store.has_mask:
            whole = np.ones((stops - starts).sum(), np.uint8)
        elif self._selection:  # One of its ranges may be several in the store.
            whole = self.store.read(column, *self._ranges(starts, stops))
        else:
            return self.store.views(column, *self._ranges(starts, stops))
        return [whole[start:stop] for start, stop in pairwise(offsets_of(stops - starts).tolist())]

    def arrays(self) -> tuple[Tokens, Bytes | None] | None:
        """The stream and its loss mask, uncopied; None if remote, in shards or a selection."""
        if self._selection or (arrays := self.store.arrays()) is None:
            return None
        if self.num_tokens == len(arrays[0]):
            return arrays
        own = slice(self._first_token, self._first_token + self.num_tokens)
        return arrays[0][own], None if arrays[1] is None else arrays[1][own]

    def request(self, starts: Ints, stops: Ints) -> None:
        """Start to fetch ranges that will be read soon, if they are remote."""
        for file, *in_bytes in self.remote_ranges(starts, stops):
            file.request_ranges(*in_bytes)

    def remote_ranges(self, starts: Ints, stops: Ints) -> Iterator[tuple[RemoteFile, Ints, Ints]]:
        """The bytes of each remote file that these ranges read."""
        if self.store.remote:
            for column in (_TOKENS, _MASK) if self.store.has_mask else (_TOKENS,):
                yield from self.store.remote_ranges(column, *self._ranges(starts, stops))

    def _ranges(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        if np.count_nonzero((starts < 0) | (stops < starts) | (stops > self.num_tokens)):
            raise damaged(f"{self.path}.idx", "it points outside the tokens")
        if self._selection:
            return self._selection.stored_ranges(starts, stops)
        return starts + self._first_token, stops + self._first_token

    def _checked(self, document: int) -> int:
        if not -len(self) <= operator.index(document) < len(self):
            raise IndexError(f"{self.name} has {len(self):,} documents, so none is {document:,}")
        return int(document) % len(self)

    def _span(self, document: int) -> tuple[Ints, Ints]:
        offsets = self.token_offsets(self._checked(document) + np.arange(2))
        return offsets[:1], offsets[1:]

    # A pickle holds the path and not the tokens: another process maps the files for itself.
    # Only a corpus without files travels whole.

    def __copy__(self) -> Corpus:
        twin = object.__new__(Corpus)
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if not self.store.has_files:
            return self.__dict__
        state = {key: value for key, value in self.__dict__.items() if key != "tokenizer"}
        return {**state, "store": (self.store.fingerprint, self.store.in_memory)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["store"], Store):
            return
        fingerprint, in_memory = state["store"]
        self.store = (
            self.parent.store if self.parent is not None else Store(self._location, in_memory)
        )
        if self.store.fingerprint != fingerprint:
            raise DataError(f"{self.path} was replaced while in use. Start this program again.")


_TOKENS = operator.attrgetter("tokens")
_MASK = operator.attrgetter("mask")
