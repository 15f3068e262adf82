"""Stream packing: rows of one length, cut from the documents laid end to end."""

import numpy as np

from tokenmill.core.arrays import Ints, ranges_of
from tokenmill.core.keys import derive_key
from tokenmill.order.inverse import Holders, stream_rows
from tokenmill.order.look_ahead import LookAhead
from tokenmill.order.permutation import subkeys
from tokenmill.order.pieces import OrderWindow, Pieces
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle
from tokenmill.order.windows import Ranges, Rows, Unread, merged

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
        self._ahead = LookAhead(_LOOKAHEAD_SAMPLES)

    def pieces(self, samples: range) -> Pieces:
        rows, first = self._ahead.rows(samples, self.pieces_at)
        own = slice(first, first + len(samples))
        row_offsets = rows.row_offsets[: len(samples) + 1]
        return Pieces(
            rows.starts[own], rows.stops[own], row_offsets, rows.keys[own], rows.flags[own]
        )

    def pieces_at(self, samples: Ints) -> Pieces:
        starts = self._shuffle.items_at(samples) * self._seq_length
        row_offsets = np.arange(len(starts) + 1, dtype=np.int64)
        keys, flags = subkeys(self._shuffle.key, samples), np.zeros_like(starts)
        return Pieces(starts, starts + (self._seq_length + 1), row_offsets, keys, flags)

    def samples_holding(self, ranges: Ranges, samples: range) -> Holders:
        size = self.samples_per_epoch
        which, rows = stream_rows(ranges, self._seq_length, size)
        epochs = np.arange(samples.start // size, (samples.stop - 1) // size + 1)
        positions = self._shuffle.positions_of(np.tile(rows, len(epochs)), epochs.repeat(len(rows)))
        return Holders(np.tile(which, len(epochs)), positions).within(samples)

    def window(self, sample: int) -> OrderWindow | None:
        if self._shuffle.num_windows == 1:
            return None
        epoch, position = divmod(sample, self.samples_per_epoch)
        number = self._shuffle.window_at(position)

        def ranges() -> Ranges:
            firsts, stops = self._shuffle.blocks(epoch, number)
            return firsts * self._seq_length, stops * self._seq_length + 1

        return OrderWindow(self._shuffle.positions(number), ranges).shifted(sample - position)

    def unread(self, samples: int) -> Unread:
        epoch, position = divmod(samples - 1, self.samples_per_epoch)
        window = self._shuffle.window_at(position)

        def ranges(number: int) -> Ranges:
            if number:
                firsts, stops = self._shuffle.blocks(epoch, window + number)
            else:
                rest = self._shuffle.positions(window).stop - position - 1
                firsts = self._shuffle.items_at(np.arange(samples, samples + rest, dtype=np.int64))
                stops = firsts + 1
            return merged(firsts * self._seq_length, stops * self._seq_length + 1, touching=False)

        return Unread(epoch, self._shuffle.num_windows - window, ranges)

    def remainder(self, rows: Rows, consumed: int) -> Ranges:
        return merged(rows.starts[consumed:], rows.stops[consumed:], touching=False)

    def replan(self, starts: Ints, stops: Ints, key: int) -> Rows:
        """As many rows as fit in each range."""
        counts = (stops - starts - 1) // self._seq_length
        starts = starts.repeat(counts) + ranges_of(np.zeros_like(counts), counts) * self._seq_length
        rows = np.arange(len(starts) + 1, dtype=np.int64)
        return Rows(starts, starts + (self._seq_length + 1), rows, np.zeros_like(starts))
