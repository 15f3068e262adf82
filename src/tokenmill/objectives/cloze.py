"""Prompts and answers in GLM's layout, for its supervised multi-task mixing."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.arrays import Bytes, Tokens, offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.objectives.options import normalize, settings_of
from tokenmill.order.documents import DocumentOrder, Window
from tokenmill.order.pieces import RowOrder
from tokenmill.order.windows import Rows

_ADDED_TOKENS = 2  # [CLS] and [MASK].


@dataclass(frozen=True, kw_only=True)
class Cloze:
    """A document is a row. Its stretch with loss is the blank, and the rest of it is Part A.

    Where the prompt spells out a `[MASK]`, that is the blank instead. Part B is sop and the
    answer, with no eop. A document that is too long keeps its end, where the answer is.
    """

    seq_length: int
    cls_id: int
    mask_id: int
    sop_id: int

    def __post_init__(self) -> None:
        normalize(self, seq_length=_ADDED_TOKENS + 2)

    @property
    def room(self) -> int:
        """The most tokens of a document that a row holds."""
        return self.seq_length - _ADDED_TOKENS

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        if not corpus.store.has_mask:
            raise DataError(
                f"{corpus.name} has no loss mask, so it has no answers. Build it with --prompt-key."
            )
        planner = partial(_ends, self.room)
        return DocumentOrder(corpus, seed, planner, self.settings())

    def builder(self, corpus: Corpus) -> Builder:
        return self._build

    def _build(self, text: Text, num_rows: int) -> NestedMap:
        mask = np.ones(len(text.tokens), np.uint8) if text.loss_mask is None else text.loss_mask
        edges = pairwise(offsets_of(text.lengths)[text.row_offsets].tolist())
        rows = [self._parts(text.tokens[start:stop], mask[start:stop]) for start, stop in edges]
        width = max((len(prompt) + len(answer) for prompt, _, answer in rows), default=1)
        input_ids, targets = np.zeros((2, num_rows, width), np.int64)
        position_ids = np.zeros((num_rows, 2, width), np.int64)
        loss_mask, seps = np.zeros((num_rows, width), np.float32), np.zeros(num_rows, np.int64)
        for row, (prompt, blank, answer) in enumerate(rows):
            seps[row], end = len(prompt), len(prompt) + len(answer)
            input_ids[row, :end] = prompt + [self.sop_id, *answer][:-1]
            targets[row, :end] = prompt + answer
            loss_mask[row, len(prompt) : end] = 1
            position_ids[row, 0, :end] = [*range(len(prompt)), *[blank] * len(answer)]
            position_ids[row, 1, len(prompt) : end] = range(1, len(answer) + 1)
        return NestedMap(
            input_ids=input_ids,
            targets=targets,
            loss_mask=loss_mask,
            position_ids=position_ids,
            sep=seps,
        )

    def _parts(self, tokens: Tokens, mask: Bytes) -> tuple[list[int], int, list[int]]:
        """Part A, its blank's place, and the answer: the last stretch with loss."""
        ids, flags = tokens.tolist(), mask.astype(bool).tobytes()
        stop = flags.rfind(1) + 1
        start = flags.rfind(0, 0, stop) + 1
        before, after = [self.cls_id, *ids[:start]], ids[stop:]
        if self.mask_id in before:
            return before + after, before.index(self.mask_id), ids[start:stop]
        return [*before, self.mask_id, *after], len(before), ids[start:stop]


def _ends(room: int, window: Window, key: int) -> Rows:
    starts = np.maximum(window.starts, window.stops - room)
    return Rows(starts, window.stops, np.arange(len(starts) + 1), np.zeros_like(starts))
