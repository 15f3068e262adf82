"""Megatron's cyclic sampler: the items again and again, in an order drawn from the epoch alone."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, import_extra


class CyclicSampler:
    """Global batches of `batch_size`, of which each rank has a contiguous slice: its micro-batch.

    If `sharded`, each rank draws from its own stretch of the items.
    """

    def __init__(self, length: int, *, batch_size: int, world_size: int, sharded: bool) -> None:
        if length < batch_size:
            raise ConfigError(
                f"The cyclic sampler has {length:,} samples, fewer than one batch of "
                f"{batch_size}. Give it more data or a larger num_samples, or lower batch_size."
            )
        import_extra("torch", "train")  # The permutation is `torch.randperm`'s.
        self._batch_size, self._world_size, self._sharded = batch_size, world_size, sharded
        self._micro = batch_size // world_size
        self.samples_per_epoch = length - length % batch_size
        self._size = (
            self.samples_per_epoch // world_size if sharded else length - length % self._micro
        )
        self._cached: tuple[int, Ints] = (-1, np.empty(0, np.int64))

    def items_at(self, positions: Ints) -> Ints:
        """The item at each of `positions`, which count the rows of all ranks and all epochs."""
        epochs, offsets = np.divmod(positions, self.samples_per_epoch)
        batches, rows = np.divmod(offsets, self._batch_size)
        ranks, rows = np.divmod(rows, self._micro)
        draws = batches * self._micro + rows
        if not self._sharded:
            draws = draws * self._world_size + ranks
        items = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            items[epochs == epoch] = self._permutation(epoch)[draws[epochs == epoch]]
        return items + ranks * self._size if self._sharded else items

    def _permutation(self, epoch: int) -> Ints:
        cached, permutation = self._cached  # Read once: another thread may replace it.
        if cached != epoch:
            torch = import_extra("torch", "train")
            generator = torch.Generator().manual_seed(epoch)
            permutation = torch.randperm(self._size, generator=generator, device="cpu").numpy()
            self._cached = epoch, permutation
        return permutation
