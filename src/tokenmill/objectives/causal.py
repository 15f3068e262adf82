"""Next-token prediction."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.core.errors import DataError, require_whole
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.order.pieces import RowOrder
from tokenmill.order.stream import StreamOrder


@dataclass(frozen=True)
class Causal:
    """Predict each next token, in rows of `seq_length` cut from the documents laid end to end.

    A batch has `input_ids`, `targets` and `position_ids` (int64) and `loss_mask` (float32), each
    [rows, seq_length]. `targets[r, i]` is what the logits at `[r, i]` should predict.
    """

    seq_length: int

    def __post_init__(self) -> None:
        require_whole(1, seq_length=self.seq_length)
        object.__setattr__(self, "seq_length", int(self.seq_length))  # NumPy's are not JSON.

    def settings(self) -> dict[str, Any]:
        return {"objective": "Causal", "seq_length": self.seq_length}

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        num_tokens = int(corpus.num_tokens)
        if num_tokens <= self.seq_length:
            shorter = f", or set seq_length to {num_tokens - 1} or less" if num_tokens > 1 else ""
            raise DataError(
                f"{corpus.name} has {num_tokens:,} tokens in {len(corpus):,} documents, and one "
                f"row of seq_length {self.seq_length} needs {self.seq_length + 1}. "
                f"Give it more documents{shorter}."
            )
        return StreamOrder(num_tokens=num_tokens, seq_length=self.seq_length, seed=seed)

    def builder(self, corpus: Corpus) -> Builder:
        ids = corpus.special_ids
        return partial(self._build, ids.get("pad", ids.get("eod", 0)))

    def _build(self, pad_id: int, text: Text, num_rows: int) -> NestedMap:
        # Four array copies: a kernel has nothing to add to them.
        rows = text.tokens.reshape(-1, self.seq_length + 1)
        real = len(rows)
        shape = (num_rows, self.seq_length)
        input_ids, targets, position_ids = np.empty((3, *shape), np.int64)
        loss_mask = np.empty(shape, np.float32)
        input_ids[:real] = rows[:, :-1]
        targets[:real] = rows[:, 1:]
        position_ids[:] = np.arange(self.seq_length)
        if text.loss_mask is None:
            loss_mask[:real] = 1
        else:
            loss_mask[:real] = text.loss_mask.reshape(rows.shape)[:, 1:]
        if real < num_rows:
            input_ids[real:] = targets[real:] = pad_id
            loss_mask[real:] = 0
        return NestedMap(
            input_ids=input_ids, targets=targets, loss_mask=loss_mask, position_ids=position_ids
        )
