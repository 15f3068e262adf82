"""Rows that are planned from documents' lengths, one window of documents at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import DataError
from tokenmill.core.keys import derive_key
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.inverse import Holders, rows_holding
from tokenmill.order.permutation import Keys, subkeys
from tokenmill.order.pieces import OrderWindow, Pieces
from tokenmill.order.shuffle import ORDER_VERSION
from tokenmill.order.windows import (
    Marks,
    Ranges,
    Recent,
    Rows,
    Unread,
    cut,
    joined,
    merged,
    permuted,
    shuffled,
)

_BLOCK_TOKENS = 2**16
_MAX_BLOCK_DOCUMENTS = 128
_WINDOW_BLOCKS = 512


class Window(NamedTuple):
    """Documents in a shuffled order, as ranges of the corpus's stream. None is empty.

    After a change of length, a range may be only the unread part of its document.
    """

    documents: Ints
    starts: Ints
    stops: Ints


# A pure function of a window and a random key. It may look up lengths, but reads no tokens.
Planner = Callable[[Window, int], Rows]


class DocumentOrder:
    """Random blocks of documents make a window, and `planner` makes its rows.

    Each epoch takes the windows, and the rows of each, in a new order and with new keys. The rows
    themselves are the same in every epoch: so all epochs are equally long, and no sample is more
    than one epoch's planning away. With a `mark`, it is one window's planning away.
    """

    def __init__(self, corpus: Corpus, seed: int, planner: Planner, settings: object) -> None:
        self._corpus, self._planner = corpus, planner
        self._key = derive_key("documents", ORDER_VERSION, seed, corpus.num_tokens, len(corpus))
        self._plan_key = derive_key(self._key, settings)
        fitting = _BLOCK_TOKENS * len(corpus) // max(corpus.num_tokens, 1)
        self._block_documents = min(max(fitting, 1), _MAX_BLOCK_DOCUMENTS)
        self._num_blocks = -(-len(corpus) // self._block_documents)
        self._num_windows = max(self._num_blocks // _WINDOW_BLOCKS, 1)
        self._sizes: dict[int, int] = {}
        self._plan = Recent(self._make_plan, 1)
        # A turn is a window's position in the endless series: each epoch has `_num_windows` turns.
        self._turn = Recent(self._make_turn)
        self._schedule = Recent(self._make_schedule)
        self._marks = Marks(self._turn_size)

    @cached_property
    def samples_per_epoch(self) -> int:
        """Plans every window, once."""
        return sum(map(self._size, range(self._num_windows)))

    @property
    def tokens_left_out(self) -> int:
        return self.report()["tokens_left_out"]

    def report(self) -> dict[str, int]:
        """An epoch's totals. `tokens` counts all that rows hold, so the rest of them is padding."""
        return dict(self._totals)

    @cached_property
    def _totals(self) -> dict[str, int]:
        rows = tokens = covered = cut_documents = 0
        for window in range(self._num_windows):
            plan = self._plan(window)
            starts, stops = merged(plan.starts, plan.stops, touching=True)
            rows += plan.num_rows
            tokens += int((plan.stops - plan.starts).sum())
            covered += int((stops - starts).sum())
            _, counts = np.unique(self._corpus.documents_at(plan.starts), return_counts=True)
            cut_documents += int((counts > 1).sum())
        return {
            "rows": rows,
            "tokens": tokens,
            "tokens_left_out": self._corpus.num_tokens - covered,
            "cut_documents": cut_documents,
        }

    def pieces(self, samples: range) -> Pieces:
        parts, sample = [], samples.start
        while sample < samples.stop:
            turn, first = self._find(sample)
            rows, keys = self._turn(turn)
            stop = min(samples.stop - first, rows.num_rows)
            parts.append(cut(rows, sample - first, stop, keys))
            sample = first + stop
        return joined(parts)

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders:
        """For ranges that each lie within a document."""
        count = self._num_windows
        blocks = self._corpus.documents_at(ranges[0]) // self._block_documents
        if count > 1:
            blocks = permuted(blocks, self._num_blocks, self._key, back=True)
        windows = set((((blocks + 1) * count - 1) // self._num_blocks).tolist())
        rows = cache(lambda window: rows_holding(self._plan(window), ranges))
        found = []
        turn, first = self._find(samples.start)
        while first < samples.stop:
            window = self._window_of(turn)
            if window in windows and len((own := rows(window)).numbers):
                keys = subkeys(
                    derive_key(self._plan_key, "rows", turn), np.arange(self._size(window))
                )
                found.append(Holders(own.ranges, first + _ranks(keys, own.numbers)))
            turn, first = turn + 1, first + self._size(window)
        return Holders.joined(found).within(samples)

    def mark(self, samples: int) -> list[int]:
        """What `restore` needs to go on at once after `samples`: a window and its first sample."""
        return list(self._find(samples - 1)) if samples else []

    def restore(self, mark: Sequence[int]) -> None:
        if mark:
            self._marks.add(mark[0], mark[1])

    def epochs_at(self, samples: int) -> float:
        """Passes over the corpus, taking its windows as equally large."""
        if not samples:
            return 0.0
        turn, first = self._find(samples - 1)
        return (turn + (samples - first) / self._turn_size(turn)) / self._num_windows

    def window(self, sample: int) -> OrderWindow | None:
        if self._num_windows == 1:
            return None
        turn, first = self._find(sample)

        def ranges() -> Ranges:
            return merged(*self._documents(self._window_of(turn))[1:], touching=True)

        return OrderWindow(range(first, first + self._turn_size(turn)), ranges)

    def unread(self, samples: int) -> Unread:
        turn, first = self._find(samples - 1)
        epoch, position = divmod(turn, self._num_windows)

        def ranges(number: int) -> Ranges:
            if number:
                return self._documents(self._window_of(turn + number))[1:]
            return self.remainder(self._turn(turn)[0], samples - first)

        return Unread(epoch, self._num_windows - position, ranges)

    def remainder(self, rows: Rows, consumed: int) -> Ranges:
        """The ranges of the rows after the first `consumed`, joined within each document."""
        # Where pieces share a token, two that only touch have a target between them.
        shared = len(merged(rows.starts, rows.stops, touching=False)[0]) < len(rows.starts)
        rest = slice(int(rows.row_offsets[consumed]), None)
        apart = self._corpus.documents_at(rows.starts[rest])  # Keeps documents from touching.
        starts, stops = rows.starts[rest] + apart, rows.stops[rest] + apart
        by_start = np.argsort(starts, kind="stable")
        new_starts, new_stops = merged(starts, stops, touching=not shared)
        apart = apart[by_start][np.searchsorted(starts[by_start], new_starts)]
        return new_starts - apart, new_stops - apart

    def replan(self, starts: Ints, stops: Ints, key: int) -> Rows:
        """Rows from ranges that each lie within a document."""
        return self._planned(Window(self._corpus.documents_at(starts), starts, stops), key)

    def _find(self, sample: int) -> tuple[int, int]:
        count = self._num_windows
        turn, _ = self._marks.before(sample)
        if len(self._sizes) < count:
            stop_turn = (turn // count + 2) * count
            turn, first = self._marks.find(sample, stop_turn)
            if turn < stop_turn:
                return turn, first
        if not self.samples_per_epoch:
            raise DataError(
                f"{self._corpus.name} gives no row: none of its {len(self._corpus):,} documents "
                "has a length that the objective takes. Give it others, or change seq_length."
            )
        epoch = sample // self.samples_per_epoch
        if turn < epoch * count:
            self._marks.add(epoch * count, epoch * self.samples_per_epoch)
        return self._marks.find(sample, (epoch + 1) * count)

    def _make_schedule(self, epoch: int) -> Ints:
        return shuffled(self._num_windows, derive_key(self._key, "windows", epoch))

    def _window_of(self, turn: int) -> int:
        epoch, position = divmod(turn, self._num_windows)
        return int(self._schedule(epoch)[position])

    def _turn_size(self, turn: int) -> int:
        return self._size(self._window_of(turn))

    def _size(self, window: int) -> int:
        if window not in self._sizes:
            self._sizes[window] = self._plan(window).num_rows
        return self._sizes[window]

    def _make_turn(self, turn: int) -> tuple[Rows, Keys]:
        rows = self._plan(self._window_of(turn)).shuffled(derive_key(self._plan_key, "rows", turn))
        return rows, subkeys(derive_key(self._plan_key, "keys", turn), np.arange(rows.num_rows))

    def _documents(self, window: int) -> Window:
        first, stop = (self._num_blocks * w // self._num_windows for w in (window, window + 1))
        blocks: Ints = np.arange(first, stop, dtype=np.int64)
        if self._num_windows > 1:
            blocks = np.sort(permuted(blocks, self._num_blocks, self._key))
        size = self._block_documents
        documents: Ints = (blocks[:, None] * size + np.arange(size)).ravel()
        documents = documents[documents < len(self._corpus)]
        starts, stops = map(self._corpus.token_offsets, (documents, documents + 1))
        filled = stops > starts
        return Window(documents[filled], starts[filled], stops[filled])

    def _make_plan(self, window: int) -> Rows:
        return self._planned(self._documents(window), derive_key(self._plan_key, "plan", window))

    def _planned(self, window: Window, key: int) -> Rows:
        if not len(window.starts):
            return Rows(window.starts, window.stops, np.zeros(1, np.int64), window.starts)
        order = shuffled(len(window.starts), derive_key(key, "documents"))
        return self._planner(Window(*(column[order] for column in window)), key)


def _ranks(keys: Keys, chosen: Ints) -> Ints:
    """Where sorting the distinct `keys` puts those `chosen`. For a few, counting is quicker."""
    if len(chosen) > 16:
        return np.searchsorted(np.sort(keys), keys[chosen])
    return (keys < keys[chosen, None]).sum(axis=1)
