"""Next-token prediction."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.native import NativeKernel
from tokenmill.core.nested import NestedMap
from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Builder, Text
from tokenmill.objectives.options import find_id, normalize, padding_id, require_id, settings_of
from tokenmill.order.boundaries import CutOrder
from tokenmill.order.pieces import Pieces, RowOrder
from tokenmill.order.stream import StreamOrder

_PACKINGS = ("stream", "whole", "none")
_REPORT_DOCUMENTS = 1 << 20
_fill = NativeKernel("tokenmill.objectives.full_rows", "fill")
_copy_loss = NativeKernel("tokenmill.objectives.full_rows", "copy_loss")


@dataclass(frozen=True)
class Causal:
    """Predict each next token, in rows of `seq_length`.

    A batch has `input_ids`, `targets` and `position_ids` (int64) and `loss_mask` (float32), each
    [rows, seq_length]. `targets[r, i]` is what the logits at `[r, i]` should predict. Rows that are
    packed whole or isolated add `segment_ids` and `cu_seqlens`, and no loss crosses a boundary.
    """

    seq_length: int
    packing: str = "stream"  # Documents end to end; "whole": by best fit; "none": one per row.
    isolate_documents: bool = False
    _: KW_ONLY
    max_tokens: int | None = None  # With packing="none": length buckets under this budget.
    fixed_shape: bool = False  # With packing="none": pad to seq_length, not to the longest row.
    drop_long: bool = False  # Unless streamed: leave out, and do not cut, what exceeds a row.
    # Megatron's options. The first three look for the eod id among the inputs.
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    create_attention_mask: bool = False
    inter_document_masking: bool = False
    mask_pad_tokens: bool = False  # A pad id in the text has no loss, and becomes 0.
    eod_id: int | None = None
    pad_id: int | None = None

    def __post_init__(self) -> None:
        normalize(self, seq_length=1, max_tokens=1)
        if self.packing not in _PACKINGS:
            advice = did_you_mean(str(self.packing), _PACKINGS)
            raise ConfigError(f"Unknown packing {self.packing!r}. {advice}")
        if self.drop_long and self.packing == "stream":
            raise ConfigError('drop_long needs whole documents. Set packing to "whole" or "none".')
        if self.max_tokens is not None and self.packing != "none":
            raise ConfigError(
                f'max_tokens groups rows by length, and packing="{self.packing}" gives rows of one '
                'length. Set packing="none", or leave max_tokens out.'
            )
        if self.max_tokens is not None and self.fixed_shape:
            raise ConfigError("max_tokens gives batches of many shapes. Drop it or fixed_shape.")
        if self.max_tokens is not None and self.max_tokens < self.seq_length:
            raise ConfigError(
                f"max_tokens is {self.max_tokens}, too few for one row of seq_length "
                f"{self.seq_length}. Raise max_tokens, or lower seq_length."
            )

    def settings(self) -> dict[str, Any]:
        return settings_of(self)

    def order(self, corpus: Corpus, seed: int) -> RowOrder:
        if self.packing != "stream":
            from tokenmill.order.documents import DocumentOrder
            from tokenmill.order.packing import one_per_row, packed, without_long

            planner = partial(packed if self.packing == "whole" else one_per_row, self.seq_length)
            plan = {"objective": "Causal", "seq_length": self.seq_length, "packing": self.packing}
            if self.drop_long:
                planner = partial(without_long, self.seq_length, planner)
            return DocumentOrder(corpus, seed, planner, plan)
        num_tokens = int(corpus.num_tokens)
        if num_tokens <= self.seq_length:
            shorter = f", or set seq_length to {num_tokens - 1} or less" if num_tokens > 1 else ""
            raise DataError(
                f"{corpus.name} has {num_tokens:,} tokens in {len(corpus):,} documents, and one "
                f"row of seq_length {self.seq_length} needs {self.seq_length + 1}. "
                f"Give it more documents{shorter}."
            )
        order = StreamOrder(num_tokens=num_tokens, seq_length=self.seq_length, seed=seed)
        if self.isolate_documents or self.inter_document_masking:
            return CutOrder(order, corpus, sequences=self.inter_document_masking)
        return order

    def report(self, corpus: Corpus, *, seed: int = 0) -> dict[str, int | float]:
        """What packing costs in one epoch, with padding counted up to `seq_length`.

        The keys are `rows`, `padding_tokens`, `padding_fraction`, `cut_documents` (those whose
        tokens are inputs of several rows) and `tokens_left_out`. No token is read.
        """
        order: Any = self.order(corpus, seed)
        stream = self.packing == "stream"
        cut = self._cut_in_stream(corpus) if stream else order.report()["cut_documents"]
        places = order.samples_per_epoch * self.seq_length
        padding = max(places - int(corpus.num_tokens), 0)
        return {
            "rows": order.samples_per_epoch,
            "padding_tokens": padding,
            "padding_fraction": padding / max(places, 1),
            "cut_documents": cut,
            "tokens_left_out": order.tokens_left_out,
        }

    def _cut_in_stream(self, corpus: Corpus) -> int:
        cut = 0
        for first in range(0, len(corpus), _REPORT_DOCUMENTS):
            last = min(first + _REPORT_DOCUMENTS, len(corpus))
            offsets = corpus.token_offsets(np.arange(first, last + 1))
            cut += int((offsets[:-1] % self.seq_length + np.diff(offsets) > self.seq_length).sum())
        return cut

    def builder(self, corpus: Corpus) -> Builder:
        by_value = self.eod_mask_loss or self.reset_position_ids or self.reset_attention_mask
        eod_id = require_id(self, corpus, "eod") if by_value else None
        masked_id = find_id(self, corpus, "pad") if self.mask_pad_tokens else None
        others = {value for role, value in corpus.special_ids.items() if role != "pad"}
        if masked_id in others | {self.eod_id}:
            masked_id = None
        return _CausalBuilder(self, padding_id(self, corpus), eod_id, masked_id)


class _CausalBuilder:
    def __init__(
        self, options: Causal, pad_id: int, eod_id: int | None, masked_id: int | None
    ) -> None:
        self._options, self._pad_id = options, pad_id
        self._eod_id, self._masked_id = eod_id, masked_id
        self._isolated = options.isolate_documents or options.packing == "whole"
        self._has_segments = self._isolated or options.inter_document_masking

    def __call__(self, text: Text, num_rows: int) -> NestedMap:
        options, size = self._options, self._options.seq_length + 1
        if not self._has_segments and len(text.tokens) == (len(text.row_offsets) - 1) * size:
            starts = np.arange(0, len(text.tokens), size, dtype=np.int64)
            batch = self._full_rows(text.tokens, text.loss_mask, starts, num_rows)
            assert batch is not None
            return batch
        from tokenmill.objectives.segments import segmented

        width = options.seq_length
        if options.packing == "none" and not options.fixed_shape:
            width = int(text.lengths.max(initial=2)) - 1  # The last token is only a target.
        batch = segmented(text, num_rows, width, self._pad_id, across=not self._isolated)
        if not self._has_segments:
            del batch["segment_ids"], batch["cu_seqlens"]
            batch["position_ids"][:] = np.arange(width)
        return self._with_options(batch)

    def in_place(
        self, tokens: Tokens, loss_mask: Bytes | None, pieces: Pieces, num_rows: int
    ) -> NestedMap | None:
        plain = self._options.packing == "stream" and not self._has_segments
        if plain and len(pieces.starts) == len(pieces.keys):
            return self._full_rows(tokens, loss_mask, pieces.starts, num_rows)
        return None

    def _full_rows(
        self, tokens: Tokens, loss_mask: Bytes | None, starts: Ints, num_rows: int
    ) -> NestedMap | None:
        assert len(starts) <= num_rows and (loss_mask is None or len(loss_mask) == len(tokens))
        length = self._options.seq_length
        size = num_rows * length
        # One block, which the allocator keeps for a later batch. Several would go back to the
        # system together, and their pages would have to be faulted in again.
        memory = np.empty(3 * size + size // 2 + 8, np.int64)
        first = _fill(tokens, starts, num_rows, length, self._pad_id, memory)
        if first < 0:
            return None
        ids = np.ndarray((3, num_rows, length), np.int64, memory, 8 * first)
        weights = np.ndarray((num_rows, length), np.float32, memory, 8 * (first + 3 * size))
        if loss_mask is not None:
            _copy_loss(loss_mask, starts, weights)
        return self._with_options(
            NestedMap(input_ids=ids[0], targets=ids[1], loss_mask=weights, position_ids=ids[2])
        )

    def _with_options(self, batch: NestedMap) -> NestedMap:
        """Apply Megatron's options."""
        options, eod_id, masked_id = self._options, self._eod_id, self._masked_id
        if options.inter_document_masking:
            batch["max_seqlen"] = np.diff(batch["cu_seqlens"]).max(axis=1)
        if eod_id is not None:
            self._reset_at(batch["input_ids"] == eod_id, batch)
        if masked_id is not None:
            batch["loss_mask"][batch["targets"] == masked_id] = 0
            for ids in batch["input_ids"], batch["targets"]:
                ids[ids == masked_id] = 0
        if options.create_attention_mask:
            segments = batch.get("segment_ids", np.ones_like(batch["input_ids"]))
            hidden = segments[:, None, :, None] != segments[:, None, None, :]
            batch["attention_mask"] = hidden | ~np.tri(segments.shape[1], dtype=bool)
        return batch

    def _reset_at(self, is_eod: Any, batch: NestedMap) -> None:
        options = self._options
        if options.eod_mask_loss:
            batch["loss_mask"][is_eod] = 0
        begins = np.zeros_like(is_eod)
        begins[:, 1:] = is_eod[:, :-1]
        if options.reset_position_ids:
            places = np.arange(begins.shape[1])
            since_eod = places - np.maximum.accumulate(begins * places, axis=1)
            np.minimum(batch["position_ids"], since_eod, out=batch["position_ids"])
        if options.reset_attention_mask:
            segments = batch.get("segment_ids", np.ones_like(batch["input_ids"]))
            begins[:, 1:] |= segments[:, 1:] != segments[:, :-1]
            batch["segment_ids"] = (np.cumsum(begins, axis=1) + 1) * (segments > 0)
