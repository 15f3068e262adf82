"""`Index`: counts and finds ids or text in a corpus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints, Tokens, offsets_of
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.native import NativeKernel
from tokenmill.core.text import excerpt
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.selection import places_among
from tokenmill.corpus.store import Store
from tokenmill.corpus.suffix_file import SuffixFile
from tokenmill.retrieval.building import current_index
from tokenmill.retrieval.layout import (
    BUCKETS,
    ENDS,
    FIRST,
    IS_WHOLE,
    LEAST,
    SHIFT,
    SIZE,
    SKIPPED,
    STARTS,
    STOP,
    SUFFIXES,
    TOKENS,
    Lattice,
)
from tokenmill.retrieval.lexicon import TokenLexicon
from tokenmill.retrieval.stretches import maximal_stretches
from tokenmill.tokenizers.spelling import token_bytes

_locate, _match = (NativeKernel(f"{__package__}.query_kernels", n) for n in ("locate", "match"))
_ALL = 2**62
_NO_ROOM = np.empty((0, 4), np.int64)
_NO_SPELLING = b"\xff\xfe" * 2  # For the unknown token: two of them need not be the same text.

Query = str | Sequence[int] | Tokens
_Sought = Ints | bytes  # Ids, or text as the corpus spells it.


@dataclass(frozen=True)
class Hit:
    """An occurrence, in the tokens `corpus[document][start:stop]`, and the line that it came from.

    `path` and `line` are None for a bare Megatron pair, which records no origins.
    """

    document: int
    start: int
    stop: int
    path: str | None
    line: int | None
    # For a text: its first byte in the first token, and its size.
    _bytes: tuple[int, int] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class FoundSpan:
    """`text[start:stop]`, or `ids[start:stop]`, occurs `count` times. `hits` are the first."""

    start: int
    stop: int
    count: int
    hits: list[Hit]


class Index:
    """Counts and finds ids or text in a corpus, or in a split of one. No match crosses documents,
    and a text is found wherever the tokens spell it, however it was cut into them.

    The file `CORPUS.index` is built or brought up to date first, on `workers` threads. It goes to
    `folder` if that is given, and to the cache if the corpus's own folder is read-only. `check`
    reads all of it, and builds what is damaged again.
    """

    def __init__(
        self,
        corpus: Corpus | StrPath,
        *,
        folder: StrPath | None = None,
        workers: int | None = None,
        check: bool = False,
    ) -> None:
        if workers is not None:
            require_whole(1, workers=workers)
        self.corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        self._folder, store = folder, self.corpus.store
        file = current_index(store, folder, workers, check)
        self.path: Path = file.path
        self._words = file.content[: len(file.content) // 4 * 4].view("<u4")
        self._tokens, pieces = _piece_table(store, file)
        firsts = offsets_of(pieces[:, SIZE])

        # A split needs only its pieces, and looks at each hit only in those that it shares.
        own = self.corpus.documents
        low, high = (own.start, own.stop) if isinstance(own, range) else (own.min(), own.max() + 1)
        begin, end = store.token_offsets(np.array([low, high]))
        used = (firsts[:-1] < end) & (firsts[1:] > begin)
        whole = (firsts[:-1] >= begin) & (firsts[1:] <= end) & isinstance(own, range)
        self._pieces, self._firsts = pieces[used], firsts[:-1][used]
        self._whole = pieces[whole]
        self._shared = np.flatnonzero(~whole[used]).tolist()

    def __repr__(self) -> str:
        return f"<Index of {self.corpus.name}: {self.corpus.num_tokens:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.corpus, self._folder)

    def count(self, ids_or_text: Query) -> int:
        """The occurrences inside documents, overlapping ones included."""
        return self._count(self._sought(ids_or_text))

    def find(self, ids_or_text: Query, limit: int | None = None) -> list[Hit]:
        """The first `limit` occurrences, or all, in the order of the corpus."""
        return self._find(self._sought(ids_or_text), limit)

    def next_tokens(self, ids_or_text: Query) -> dict[int, int]:
        """How often each id follows in the same document, the commonest first. Where a text ends
        inside a token, none follows.
        """
        counts: Counter[int] = Counter()
        sought = self._sought(ids_or_text)
        for found in self._occurrences(sought, range(len(self._pieces))):
            documents = self.corpus.documents_at(found[:, FIRST])
            goes_on = found[:, STOP] < self.corpus.token_offsets(documents + 1)
            places = found[goes_on & (found[:, IS_WHOLE] == 1), STOP]
            ids, times = np.unique(self.corpus.read(places, places + 1), return_counts=True)
            counts.update(dict(zip(ids.tolist(), times.tolist(), strict=True)))
        return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))

    def spans(self, text: Query, min_tokens: int = 8, limit: int | None = 100) -> list[FoundSpan]:
        """The stretches of at least `min_tokens` that occur and cannot be lengthened, each with up
        to `limit` hits. They may overlap. For a text, `start` and `stop` count characters.
        """
        require_whole(1, min_tokens=min_tokens)
        if isinstance(text, str) and self._lexicon(text):
            return self._spans_of_text(text, min_tokens, limit)
        ids = np.asarray(self._sought(text))
        found = maximal_stretches(len(ids), min_tokens, [lambda a, b: self._count(ids[a:b]) > 0])
        return [
            FoundSpan(*_as_given(text, a, b), self._count(ids[a:b]), self._find(ids[a:b], limit))
            for a, b in found
        ]

    def context(self, hit: Hit, tokens: int = 16) -> tuple[str, str, str]:
        """The text before a hit, its own, and that after it, with so many `tokens` on each side.
        Without a tokenizer these are ids.
        """
        require_whole(0, tokens=tokens)
        offset, end = self.corpus.token_offsets(np.arange(2) + hit.document).tolist()
        low, high = max(hit.start - tokens, 0), min(hit.stop + tokens, end - offset)
        ids = self.corpus.read(np.array([offset + low]), np.array([offset + high]))
        edges = [hit.start - low, hit.stop - low]
        if (lexicon := self._spellings) is None:
            before, own, after = (" ".join(map(str, x.tolist())) for x in np.split(ids, edges))
            return before and f"{before} ", own, after and f" {after}"
        spelled, offsets = lexicon.spell(ids)
        start, stop = offsets[edges].tolist()
        if hit._bytes is not None:
            skipped, size = hit._bytes
            start += skipped
            stop = start + size
        while start and spelled[min(start, len(spelled) - 1)] & 0xC0 == 0x80:
            start -= 1
        while stop < len(spelled) and spelled[stop] & 0xC0 == 0x80:
            stop += 1
        parts = (x.tobytes().decode(errors="replace") for x in np.split(spelled, [start, stop]))
        return next(parts).lstrip("\ufffd"), next(parts), next(parts).rstrip("\ufffd")

    @cached_property
    def _spellings(self) -> TokenLexicon | None:
        tokenizer = self.corpus.tokenizer
        spellings = tokenizer and token_bytes(tokenizer)
        return TokenLexicon(tokenizer, spellings) if tokenizer and spellings else None

    def _lexicon(self, text: str) -> TokenLexicon | None:
        """None if the tokenizer's text is the ids themselves."""
        checked_query(text, self.corpus)
        return self._spellings

    def _sought(self, query: Query) -> _Sought:
        if isinstance(query, str):
            lexicon, tokenizer = self._lexicon(query), self.corpus.tokenizer
            assert tokenizer is not None
            if not (own := lexicon.normalized(query) if lexicon else tokenizer.encode(query)):
                raise ConfigError(
                    f"The tokenizer keeps nothing of {excerpt(query)}, so the query is empty. "
                    "Give more text."
                )
            return own if isinstance(own, bytes) else np.array(own, np.int64)
        return checked_ids(query)

    def _count(self, sought: _Sought, enough: int = _ALL) -> int:
        """Exact, if it is less than `enough`."""
        if isinstance(sought, bytes):
            total = self._spelled(self._lattice(sought), self._whole, _NO_ROOM, enough)
        else:
            ranks = np.empty((len(self._whole), 5), np.int64)
            total = _locate(self._tokens, self._words, self._whole, sought, ranks)
        if self._shared and total < enough:
            for found in self._occurrences(sought, self._shared):
                if (total := total + len(found)) >= enough:
                    break
        return total

    def _lattice(self, text: bytes) -> Lattice:
        assert self._spellings is not None
        return self._spellings.lattice(text)

    def _spelled(self, lattice: Lattice, pieces: Ints, found: Ints, enough: int = _ALL) -> int:
        stack = np.empty((len(lattice.firsts), 4), np.int64)
        return _match(self._tokens, self._words, pieces, lattice, stack, found, enough)

    def _occurrences(self, sought: _Sought, numbers: Sequence[int]) -> Iterator[Ints]:
        """For each piece with any, rows as `match` gives them, in the stream of `self.corpus`."""
        lattice = self._lattice(sought) if isinstance(sought, bytes) else None
        room, ranks = np.empty((1 << 10, 4), np.int64), np.empty((1, 5), np.int64)
        for number in numbers:
            piece = self._pieces[number : number + 1]
            if lattice is not None:
                while (count := self._spelled(lattice, piece, room)) > len(room):
                    room = np.empty((count + count // 2, 4), np.int64)
                found = room[:count].copy()
            else:
                count = _locate(self._tokens, self._words, piece, sought, ranks)
                places = self._words[piece[0, SUFFIXES] + ranks[0, 0] :][:count]
                found = np.ones((count, 4), np.int64)
                found[:, FIRST] = np.minimum(places, piece[0, SIZE] - 1)
                found[:, STOP] = found[:, FIRST] + len(sought)
            if count:
                found[:, :SKIPPED] += self._firsts[number]
                yield self._in_view(found)

    def _in_view(self, found: Ints) -> Ints:
        store, own = self.corpus.store, self.corpus.documents
        if isinstance(own, range):
            begin, end = store.token_offsets(np.array([own.start, own.stop]))
            if begin or end < store.num_tokens:
                found = found[(found[:, FIRST] >= begin) & (found[:, FIRST] < end)]
                found[:, :SKIPPED] -= begin
            return found
        stored = store.documents_at(found[:, FIRST])
        which, documents = places_among(own, stored, self._document_order)
        shifts = self.corpus.token_offsets(documents) - store.token_offsets(stored[which])
        found = found[which]
        found[:, :SKIPPED] += shifts[:, None]
        return found

    @cached_property
    def _document_order(self) -> Ints:
        return np.argsort(self.corpus.documents, kind="stable")

    def _find(self, sought: _Sought, limit: int | None) -> list[Hit]:
        if limit is not None:
            require_whole(0, limit=limit)
        parts, total = [_NO_ROOM], 0
        for found in self._occurrences(sought, range(len(self._pieces) if limit != 0 else 0)):
            if limit is not None and len(found) > limit:
                found = found[found[:, FIRST] <= np.partition(found[:, FIRST], limit)[limit]]
            parts.append(found)
            total += len(found)
            if limit is not None and total >= limit and isinstance(self.corpus.documents, range):
                break
        found = np.concatenate(parts)
        skipped = found[:, SKIPPED]  # A text may begin twice in one token.
        if isinstance(sought, bytes) and self._spellings:
            firsts = self.corpus.read(found[:, FIRST], found[:, FIRST] + 1)
            skipped += (skipped < 0) * self._spellings.sizes_of(firsts)
        found = found[np.lexsort((skipped, found[:, FIRST]))[:limit]]
        documents = self.corpus.documents_at(found[:, FIRST])
        found[:, :SKIPPED] -= self.corpus.token_offsets(documents)[:, None]
        origin = cache(self.corpus.origin)
        size = len(sought) if isinstance(sought, bytes) else None
        return [
            Hit(document, start, stop, path, line, (skip, size) if size else None)
            for document, (start, stop, skip, _) in zip(
                documents.tolist(), found.tolist(), strict=True
            )
            for path, line in [origin(document) or (None, None)]
        ]

    def _spans_of_text(self, text: str, min_tokens: int, limit: int | None) -> list[FoundSpan]:
        lexicon, tokenizer = self._spellings, self.corpus.tokenizer
        assert lexicon is not None and tokenizer is not None
        numbers = tokenizer.encode(text)
        parts = [_NO_SPELLING if n == lexicon.unknown_id else lexicon.spellings[n] for n in numbers]
        ids = np.array([-1 if n == lexicon.unknown_id else n for n in numbers], np.int64)
        spelled, offsets = b"".join(parts), offsets_of(np.array([*map(len, parts)], int)).tolist()

        def stretch(start: int, stop: int) -> bytes:
            """Without its first space, which a document's or a line's first word lacks."""
            own = spelled[offsets[start] : offsets[stop]]
            return own.removeprefix(b" ") or own or _NO_SPELLING

        # A text that repeats itself asks the same again and again.
        occurs = cache(lambda own: self._count(own, 1) > 0)
        facts = cache(lambda own: (self._count(own), self._find(own, limit)))
        tests = [lambda a, b: self._count(ids[a:b], 1) > 0, lambda a, b: occurs(stretch(a, b))]
        starts, stops = lexicon.characters(text, numbers)
        spans = []
        for first, last in maximal_stretches(len(ids), min_tokens, tests):
            start, stop = starts[first], stops[last]
            start += text[start : start + 1] == " " and stop > start + 1
            if start < stop:
                spans.append(FoundSpan(start, stop, *facts(stretch(first, last))))
        return spans


def checked_query(query: Query, corpus: Corpus) -> str | list[int]:
    if not isinstance(query, str):
        return list(checked_ids(query).tolist())
    if not query:
        raise ConfigError("The query is empty. Give a text, or ids.")
    if corpus.tokenizer is None:
        raise ConfigError(
            f"{corpus.name} is a bare Megatron pair, which records no tokenizer. Search for ids "
            "(--ids), or record its tokenizer with `tokenmill convert --tokenizer`."
        )
    return query


def checked_ids(query: Query) -> Ints:
    try:
        ids = np.asarray(query)
    except ValueError:
        ids = np.array(None)
    if ids.ndim == 1 and not len(ids):
        raise ConfigError("The query is empty. Give a text, or ids.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ConfigError(
            f"The query is {excerpt(repr(query))}. Give one text, or one list of ids."
        )
    return ids.astype(np.int64)


def _piece_table(store: Store, file: SuffixFile) -> tuple[Tokens, Ints]:
    """The shard that lies first in memory, from which kernels reach all, and a row per piece."""
    shards = [shard.tokens for shard in store.shards]
    base = min(shards, key=lambda tokens: (not len(tokens), tokens.ctypes.data))
    table, first = np.empty((len(file.pieces), 8), np.int64), 0
    for row, piece, start in zip(table, file.pieces, file.starts, strict=True):
        number = int(np.searchsorted(store.first_tokens[1:-1], first, side="right"))
        own = shards[number][first - store.first_tokens[number] :]
        row[TOKENS] = (own.ctypes.data - base.ctypes.data) // own.itemsize
        row[SUFFIXES] = start // 4
        row[STARTS] = row[SUFFIXES] + piece.tokens
        row[ENDS] = row[STARTS] + piece.buckets + 1
        row[[SIZE, LEAST, SHIFT, BUCKETS]] = (
            piece.tokens,
            piece.least_id,
            piece.shift,
            piece.buckets,
        )
        first += piece.tokens
    return base, table


def _as_given(query: Query, start: int, stop: int) -> tuple[int, int]:
    """Where ids are written as a text, the characters that hold those from `start` to `stop`."""
    if not isinstance(query, str):
        return start, stop
    words = query.split(" ")
    return len(" ".join(words[:start])) + (start > 0), len(" ".join(words[:stop]))


def _reopened(corpus: Corpus, folder: StrPath | None) -> Index:
    return Index(corpus, folder=folder)
