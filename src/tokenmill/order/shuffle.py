"""An endless series of shuffled epochs whose reads stay local."""

from dataclasses import dataclass

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.order.permutation import Keys, permute, subkeys

# Kept in every loader's state. Once released, the order of a version never changes.
ORDER_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class WindowShuffle:
    """Each epoch permutes blocks of neighbouring items, then the items in each window of blocks.

    So a reader needs one window's blocks at a time, and what an epoch has consumed is always some
    whole blocks and a part of one window. The last window also takes the blocks left over and the
    short block at the end, so none is small, and fewer than two windows' worth of items get one
    full permutation.
    """

    size: int
    block_items: int
    window_blocks: int
    key: int

    @property
    def num_windows(self) -> int:
        return max(self.size // (self.block_items * self.window_blocks), 1)

    def window_at(self, offset: int) -> int:
        return min(offset // (self.block_items * self.window_blocks), self.num_windows - 1)

    def positions(self, window: int) -> range:
        """The positions in an epoch that `window` fills."""
        items = self.block_items * self.window_blocks
        last = window == self.num_windows - 1
        return range(window * items, self.size if last else (window + 1) * items)

    def blocks(self, epoch: int, window: int) -> tuple[Ints, Ints]:
        """The first item of each of a window's blocks, and the item after its last."""
        offsets = self.positions(window)
        blocks = np.arange(offsets.start, offsets.stop, self.block_items) // self.block_items
        self._move_blocks(blocks, subkeys(self.key, np.full(len(blocks), epoch)))
        starts = blocks * self.block_items
        return starts, np.minimum(starts + self.block_items, self.size)

    def items_at(self, positions: Ints) -> Ints:
        """The item at each of `positions`, which count on through the epochs."""
        epochs, offsets = np.divmod(positions, self.size)
        epoch_keys = subkeys(self.key, epochs)
        return self._with_blocks_moved(self._within_windows(offsets, epoch_keys), epoch_keys)

    def positions_of(self, items: Ints, epochs: Ints) -> Ints:
        """Undoes `items_at`: where each item comes in its epoch."""
        epoch_keys = subkeys(self.key, epochs)
        offsets = self._with_blocks_moved(items, epoch_keys, back=True)
        return epochs * self.size + self._within_windows(offsets, epoch_keys, back=True)

    def _within_windows(self, offsets: Ints, epoch_keys: Keys, back: bool = False) -> Ints:
        window_items = self.block_items * self.window_blocks
        last_window = self.num_windows - 1
        windows = np.minimum(offsets // window_items, last_window)
        window_keys = subkeys(epoch_keys, windows)

        starts = windows * window_items
        offsets = offsets - starts
        for chosen, size in (
            (windows < last_window, window_items),
            (windows == last_window, self.size - last_window * window_items),
        ):
            if chosen.any():
                offsets[chosen] = permute(offsets[chosen], size, window_keys[chosen], back=back)
        return offsets + starts

    def _with_blocks_moved(self, offsets: Ints, epoch_keys: Keys, back: bool = False) -> Ints:
        if self.num_windows == 1:
            return offsets
        blocks, within = np.divmod(offsets, self.block_items)
        self._move_blocks(blocks, epoch_keys, back)
        return blocks * self.block_items + within

    def _move_blocks(self, blocks: Ints, epoch_keys: Keys, back: bool = False) -> None:
        whole_blocks = self.size // self.block_items
        whole = blocks < whole_blocks
        blocks[whole] = permute(blocks[whole], whole_blocks, epoch_keys[whole], back=back)
