"""Stream packing: rows of one length, cut from the documents laid end to end."""

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.keys import derive_key
from tokenmill.order.permutation import subkeys
from tokenmill.order.pieces import Pieces
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle

_MAX_BLOCK_TOKENS = 2**18  # Half a megabyte of 16-bit ids: worth a seek or a request.
_WINDOW_BLOCKS = 512
_LOOKAHEAD_SAMPLES = 8192  # Shuffling this many costs little more than shuffling one batch.


class StreamOrder:
    """Row r is tokens `r * seq_length` to `(r + 1) * seq_length`, both included; rows are shuffled.

    A row's last token is the next one's first, so each is a target once. A block is a power of two
    of rows, not a fixed count of tokens, so that no row of any length joins unrelated text. For
    lengths that differ by a power of two, the blocks and windows hold the same tokens.
    """

    def __init__(self, *, num_tokens: int, seq_length: int, seed: int) -> None:
        self._seq_length = seq_length
        self.samples_per_epoch, self.tokens_left_out = divmod(num_tokens - 1, seq_length)
        self._shuffle = WindowShuffle(
            size=self.samples_per_epoch,
            block_items=1 << (max(_MAX_BLOCK_TOKENS // seq_length, 1).bit_length() - 1),
            window_blocks=_WINDOW_BLOCKS,
            # The size tells the sources of a run apart, and is the same however they are stored.
            key=derive_key("stream", ORDER_VERSION, seed, num_tokens),
        )
        self._ahead: tuple[int, Ints] = (0, np.empty(0, np.int64))

    def pieces(self, samples: range) -> Pieces:
        first, rows = self._ahead  # Read once: another thread may replace it.
        if samples.start < first or samples.stop > first + len(rows):
            first = samples.start
            count = max(len(samples), _LOOKAHEAD_SAMPLES)
            rows = self._shuffle.items_at(np.arange(first, first + count, dtype=np.int64))
            self._ahead = first, rows
        starts = rows[samples.start - first : samples.stop - first] * self._seq_length
        row_offsets = np.arange(len(starts) + 1, dtype=np.int64)
        keys = subkeys(self._shuffle.key, np.arange(samples.start, samples.start + len(starts)))
        stops = starts + (self._seq_length + 1)
        return Pieces(starts, stops, row_offsets, keys, np.zeros_like(starts))
