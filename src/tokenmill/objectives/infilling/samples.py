"""GLM's Block samples: which text of a corpus each row holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints, Tokens, offsets_of
from tokenmill.core.keys import derive_key
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.infilling.cuts import (
    ENDS_DOCUMENT,
    ENDS_WITHOUT_LOSS,
    Drawn,
    Floats,
    TokenKinds,
    cut_rows,
)
from tokenmill.objectives.infilling.options import MIN_SHORT_LENGTH, InfillingOptions
from tokenmill.objectives.infilling.vocabulary import InfillingVocabulary
from tokenmill.order.permutation import Keys, subkeys
from tokenmill.order.pieces import OverlappingRows, Pieces
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle
from tokenmill.order.windows import cut

_MAX_BLOCK_TOKENS = 2**18
_WINDOW_BLOCKS = 512
_MAX_AHEAD_ROWS = 4096  # Planning this many at once makes NumPy's cost per call small.
_MAX_AHEAD_TOKENS = 2**19  # Where planning needs a copy of the text.
_FRAME = 2  # A template's token and --prepend-bos or --append-eod: the most at a document's end.
_COINS = 5  # A row's first subkeys. The later ones draw its further documents.


class PickedDocuments(NamedTuple):
    """Documents as ranges of the stream, without the tokens that frame them in the corpus."""

    starts: Ints
    stops: Ints
    end_flags: Ints  # Those of a piece that reaches the document's end.


class BlockOrder(OverlappingRows):
    """A row opens with the document at one point of the stream; each piece follows an ENC.

    An epoch's points lie a row apart, are shifted together by a random amount and are visited in a
    shuffled order. So a document comes first in proportion to its length, as in GLM, but without
    replacement, and a long document's rows are spread evenly over it.
    """

    tokens_left_out = 0  # No text is ruled out: each epoch draws its cuts afresh.

    def __init__(
        self, corpus: Corpus, options: InfillingOptions, vocabulary: InfillingVocabulary, seed: int
    ) -> None:
        self._corpus, self._options, self._vocabulary = corpus, options, vocabulary
        self._stride = options.seq_length - 1
        self.samples_per_epoch = -(-corpus.num_tokens // self._stride)
        self._key = derive_key("blocks", ORDER_VERSION, seed, corpus.fingerprint)
        self._shuffle = WindowShuffle(
            size=self.samples_per_epoch,
            block_items=max(_MAX_BLOCK_TOKENS // options.seq_length, 1),
            window_blocks=_WINDOW_BLOCKS,
            key=derive_key(self._key, "points"),
        )
        self._ahead: tuple[Ints, Pieces] | None = None  # Ascending samples, and their rows.
        self._last = range(0)

    def pieces(self, samples: range) -> Pieces:
        ahead, last = self._ahead, self._last  # Read once: another thread may replace them.
        self._last = samples
        first = _place(samples, ahead[0]) if ahead else None
        if ahead is None or first is None:
            planned = len(ahead[0]) if ahead else 0
            most = _MAX_AHEAD_ROWS if self._corpus.arrays() else _MAX_AHEAD_TOKENS // self._stride
            numbers = _expected(samples, last, min(4 * planned, most))
            first = 0
            ahead = self._ahead = numbers, self._plan(numbers)
        return cut(ahead[1], first, first + len(samples), ahead[1].keys)

    def _plan(self, numbers: Ints) -> Pieces:
        options, length = self._options, self._options.seq_length
        keys = subkeys(self._key, numbers)
        coins = (subkeys(keys[:, None], np.arange(_COINS)).T >> np.uint64(11)) * 2.0**-53
        stay, left, shorten, short_length, short_place = coins

        first, places = self._documents_at(self._points(numbers))
        sizes = first.stops - first.starts + 1  # With eos.
        spare = np.maximum(sizes - length, 0)
        begins = first.starts + (places * (spare + 1)).astype(np.int64)
        moves = np.where(left < 0.5, -1, 1) * (sizes >= length)
        moves *= stay >= options.non_sentence_start
        rooms = np.full(len(keys), length)
        parts = [np.stack([np.arange(len(keys)), *first, begins, moves, rooms])]
        if not options.sample_one_document:
            parts += self._further_documents(keys, length - 1 - sizes)
        table = np.concatenate(parts, axis=1)
        rows, *columns = table.take(np.argsort(table[0], kind="stable"), axis=1)
        drawn = Drawn(*columns)

        limits = MIN_SHORT_LENGTH + (short_length * (length - 1 - MIN_SHORT_LENGTH)).astype(int)
        limits = np.where(shorten < options.short_seq_prob, limits, length)
        firsts, cuts = offsets_of(np.bincount(rows)), np.ascontiguousarray(short_place)
        (tokens, shifts), by_id = self._text(drawn), self._vocabulary.kinds
        while True:
            kinds = TokenKinds(tokens, by_id, np.zeros_like(by_id))
            starts, stops, flags = cut_rows(drawn, firsts, kinds, shifts, limits, cuts, length)
            if not kinds.missed.any():
                break
            self._vocabulary.learn(np.flatnonzero(kinds.missed))
        kept = starts < stops
        row_offsets = offsets_of(np.bincount(rows[kept]))
        return Pieces(starts[kept], stops[kept], row_offsets, keys, flags[kept])

    def _text(self, drawn: Drawn) -> tuple[Tokens, Ints]:
        """Tokens, and for each document what turns a place in the stream into one among them."""
        if arrays := self._corpus.arrays():
            return arrays[0], np.zeros_like(drawn.starts)
        # All the text that a piece could hold, wherever its start moves.
        reach = self._options.seq_length // 2 * drawn.moves
        lows = np.maximum(drawn.begins + np.minimum(reach, 0) - 1, drawn.starts)
        highs = np.minimum(drawn.begins + np.maximum(reach, 0) + drawn.rooms, drawn.stops)
        tokens = self._corpus.read(lows, highs)
        tokens.flags.writeable = False  # As the corpus's own, or numba would compile twice.
        return tokens, offsets_of(highs - lows)[:-1] - lows

    def _points(self, numbers: Ints) -> Ints:
        epoch_keys = subkeys(derive_key(self._key, "shift"), numbers // self.samples_per_epoch)
        points = self._shuffle.items_at(numbers) * self._stride + self._anywhere(epoch_keys)
        return points % self._corpus.num_tokens

    def _anywhere(self, keys: Keys) -> Ints:
        return (keys % np.uint64(self._corpus.num_tokens)).astype(np.int64)

    def _further_documents(self, keys: Keys, room: Ints) -> list[Ints]:
        """Tables of the documents that fill each row's `room`, drawn by length."""
        parts = []
        counters = np.arange(_COINS, _COINS + 2)
        while len(rows := np.flatnonzero(room > 1)):  # An ENC needs text after it.
            points = self._anywhere(subkeys(keys[rows, None], counters)).ravel()
            documents, _ = self._documents_at(points)
            sizes = (documents.stops - documents.starts + 2).reshape(len(rows), -1)
            rooms = (room[rows, None] - sizes.cumsum(axis=1) + sizes).ravel()
            room[rows] -= sizes.sum(axis=1)
            owners = rows.repeat(len(counters))
            table = np.stack([owners, *documents, documents.starts, np.zeros_like(rooms), rooms])
            parts.append(table[:, rooms > 1])
            counters = counters[-1] + 1 + np.arange(min(2 * len(counters), 16))
        return parts

    def _documents_at(self, points: Ints) -> tuple[PickedDocuments, Floats]:
        """The document at each point, and how far into it the point lies, from 0 to 1."""
        corpus, vocabulary = self._corpus, self._vocabulary
        numbers = corpus.documents_at(points)
        starts, ends = corpus.token_offsets(numbers), corpus.token_offsets(numbers + 1)
        places = (points - starts) / (ends - starts)

        widths = np.minimum(ends - starts, _FRAME)
        bounds = offsets_of(widths)
        heads, tails = corpus.read(starts, starts + widths), corpus.read(ends - widths, ends)
        opens = (heads[:, None] == vocabulary.openers).any(axis=1)
        closes = (tails[:, None] == vocabulary.closers).any(axis=1)
        stops = ends.copy()
        opening = closing = np.ones(len(points), bool)
        for depth in range(_FRAME):  # A document keeps one token, so that no piece is empty.
            closing = closing & (stops - starts > 1) & closes[bounds[1:] - 1 - depth % widths]
            stops -= closing
            opening = opening & (stops - starts > 1) & opens[bounds[:-1] + depth % widths]
            starts = starts + opening

        flags = np.full(len(points), ENDS_DOCUMENT)
        if (last_has_loss := corpus.read_mask(ends - 1, ends)) is not None:
            flags[(stops < ends) & (last_has_loss == 0)] |= ENDS_WITHOUT_LOSS
        return PickedDocuments(starts, stops, flags), places


def _place(samples: range, planned: Ints) -> int | None:
    """Where `samples` begin among the `planned` ones, if all are there."""
    if not samples:
        return 0
    first = int(planned.searchsorted(samples.start))
    last = first + len(samples) - 1
    return first if last < len(planned) and planned[last] == samples[-1] else None


def _expected(samples: range, last: range, count: int) -> Ints:
    """`samples`, then up to `count` in all that a caller who came from `last` may want next.

    Planning reads text, so one rank of many plans its own share of the coming batches only.
    """
    size, step = max(len(samples), 1), samples.start - last.start
    if 0 < step <= 4 * size:
        return samples.start + np.arange(max(count, size))
    batches = max(count // size, 1) if step > 0 and len(last) == size else 1
    return (samples.start + step * np.arange(batches)[:, None] + np.arange(size)).ravel()
