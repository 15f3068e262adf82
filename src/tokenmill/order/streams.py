"""Rows that each continue the same row of the step before, for models with memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.core.errors import DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.order.boundaries import cut_at_documents
from tokenmill.order.inverse import Holders, stream_rows
from tokenmill.order.pieces import Pieces
from tokenmill.order.windows import Ranges


@dataclass(frozen=True)
class StreamsOrder:
    """Sample n is row `n % batch_size` of step `n // batch_size`. Nothing is random.

    The rows start evenly spaced in the corpus, and each goes round it without end. A row has one
    piece per document, and one token more than its inputs unless the corpus ends there. A piece's
    flag is twice its document's number, plus 1 if its row continues nothing.
    """

    corpus: Corpus
    seq_length: int
    batch_size: int = 1

    def __post_init__(self) -> None:
        if self._windows < self.batch_size:
            raise DataError(
                f"{self.corpus.name} has {self.corpus.num_tokens:,} tokens, too few for "
                f"{self.batch_size:,} streams of seq_length {self.seq_length}. "
                "Give it more documents, or lower batch_size or seq_length."
            )

    def for_batch(self, batch_size: int) -> StreamsOrder:
        return replace(self, batch_size=batch_size)

    @property
    def _windows(self) -> int:
        return -(-int(self.corpus.num_tokens) // self.seq_length)

    @property
    def samples_per_epoch(self) -> int:
        return self._windows - self._windows % self.batch_size

    @property
    def tokens_left_out(self) -> int:
        return max(int(self.corpus.num_tokens) - self.samples_per_epoch * self.seq_length, 0)

    def pieces(self, samples: range) -> Pieces:
        numbers = np.arange(samples.start, samples.start + len(samples))
        steps, rows = np.divmod(numbers, self.batch_size)
        windows = (steps + rows * (self._windows // self.batch_size)) % self._windows
        starts = windows * self.seq_length
        stops = np.minimum(starts + self.seq_length + 1, self.corpus.num_tokens)
        resets = ((steps == 0) | (windows == 0)).astype(np.int64)
        whole = Pieces(starts, stops, np.arange(len(starts) + 1), numbers.astype(np.uint64), resets)
        cut, documents = cut_at_documents(self.corpus, whole)
        return cut._replace(flags=cut.flags + 2 * documents)

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders:
        which, windows = stream_rows(ranges, self.seq_length, self._windows)
        rows = np.arange(self.batch_size)
        steps = (windows[:, None] - rows * (self._windows // self.batch_size)) % self._windows
        per_round = self._windows * self.batch_size
        rounds = np.arange(samples.start // per_round, (samples.stop - 1) // per_round + 1)
        found = rounds[:, None] * per_round + (steps * self.batch_size + rows).ravel()
        return Holders(np.tile(which.repeat(len(rows)), len(rounds)), found.ravel()).within(samples)
