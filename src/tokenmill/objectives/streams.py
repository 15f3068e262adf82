"""Next-token prediction for Transformer-XL."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.objectives.options import find_id, normalize, padding_id, settings_of
from tokenmill.objectives.segments import segmented
from tokenmill.order.streams import StreamsOrder


@dataclass(frozen=True)
class CausalStreams:
    """Next-token prediction for Transformer-XL: each row continues that row of the step before.

    Beside the keys of `Causal`, `reset` [rows] is true where a row continues nothing, and
    `segment_ids` is 1 + each input's document, in every step alike, or 0 for padding.
    A document's last token predicts eod; it has no loss if it is eod, or if there is no such id.
    """

    seq_length: int
    _: KW_ONLY
    eod_id: int | None = None
    pad_id: int | None = None

    def __post_init__(self) -> None:
        normalize(self, seq_length=1)

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def order(self, corpus: Corpus, seed: int) -> StreamsOrder:
        return StreamsOrder(corpus, self.seq_length)

    def builder(self, corpus: Corpus) -> Builder:
        return partial(self._build, padding_id(self, corpus), find_id(self, corpus, "eod"))

    def _build(self, pad_id: int, eod_id: int | None, text: Text, num_rows: int) -> NestedMap:
        batch = segmented(text, num_rows, self.seq_length, pad_id, across=False)
        del batch["cu_seqlens"]
        batch["position_ids"][:] = np.arange(self.seq_length)
        firsts = text.row_offsets[:-1]
        rows = np.repeat(np.arange(len(firsts)), np.diff(text.row_offsets))
        stops = np.cumsum(text.lengths)
        lasts = stops - 1 - (stops - text.lengths)[firsts][rows]  # Each piece's, within its row.
        if eod_id is not None:
            ended = (lasts < self.seq_length) & (text.tokens[stops - 1] != eod_id)
            batch["targets"][rows[ended], lasts[ended]] = eod_id
            batch["loss_mask"][rows[ended], lasts[ended]] = 1
        segments = batch["segment_ids"][: len(firsts)]
        segments[:] = (text.flags[firsts[:, None] + segments - 1] // 2 + 1) * (segments > 0)
        batch["reset"] = np.ones(num_rows, bool)
        batch["reset"][: len(firsts)] = text.flags[firsts] % 2
        return batch
