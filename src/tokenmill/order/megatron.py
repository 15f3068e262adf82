"""Megatron's GPT samples: stored sequences, shuffled over all epochs and cut into rows.

Its shuffles are NumPy's, over the whole run, so unlike our own order this one needs tables.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.core.keys import derive_key
from tokenmill.order.permutation import subkeys
from tokenmill.order.pieces import Pieces

Table = NDArray[np.signedinteger[Any]]

_SEPARATE_BELOW = 0.8  # A last epoch that is needed less than this is shuffled by itself.


class MegatronSamples:
    """The items of Megatron's `GPTDataset` over sequences of `lengths`, which lie end to end.

    `num_samples` is the least number wanted, and None asks for one epoch. There must be a token.
    """

    def __init__(
        self, lengths: Ints, *, seq_length: int, seed: int, num_samples: int | None
    ) -> None:
        self._offsets = offsets_of(lengths)
        self._seq_length, self._seed = seq_length, seed
        tokens = int(self._offsets[-1])
        self._epochs = 1 if num_samples is None else -(-(num_samples * seq_length + 1) // tokens)
        self.length = (self._epochs * tokens - 1) // seq_length
        self.samples_per_pass = tokens / seq_length
        self._separate_from = None
        if num_samples is not None and self._epochs > 1:
            before = ((self._epochs - 1) * tokens - 1) // seq_length
            if num_samples - before < int(_SEPARATE_BELOW * ((tokens - 1) // seq_length)):
                self._separate_from = before
        self._key = derive_key("megatron", seed, tokens)

    @cached_property
    def tables(self) -> tuple[Table, Ints, Table]:
        """The shuffled sequences, where each starts in their stream, and the shuffled samples."""
        count = len(self._offsets) - 1
        sequences, samples = np.tile(_numbers(count), self._epochs), _numbers(self.length)
        parts = [sequences, samples]
        if self._separate_from is not None:
            parts = [*np.split(sequences, [-count]), *np.split(samples, [self._separate_from])]
        generator = np.random.RandomState(self._seed)
        for part in parts:
            generator.shuffle(part)
        return sequences, offsets_of(np.diff(self._offsets)[sequences]), samples

    def pieces(self, items: Ints) -> Pieces:
        """A row of `seq_length + 1` tokens for each item, cut where its sequences end."""
        sequences, stream, samples = self.tables
        begins = samples[items].astype(np.int64) * self._seq_length
        ends = begins + (self._seq_length + 1)
        firsts = stream.searchsorted(begins, side="right") - 1
        counts = stream.searchsorted(ends) - firsts
        slots = ranges_of(firsts, counts)
        shifts = self._offsets[sequences[slots]] - stream[slots]
        starts = np.maximum(stream[slots], begins.repeat(counts)) + shifts
        stops = np.minimum(stream[slots + 1], ends.repeat(counts)) + shifts
        filled = starts < stops
        row_offsets = offsets_of(filled)[offsets_of(counts)]
        flags = np.zeros(row_offsets[-1], np.int64)
        return Pieces(starts[filled], stops[filled], row_offsets, subkeys(self._key, items), flags)


def _numbers(count: int) -> Table:
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
