"""From the text of some rows to a batch of blank infilling."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.core.nested import NestedMap
from tokenmill.objectives.base import Text
from tokenmill.objectives.infilling.layout import (
    Blanks,
    Samples,
    StoredText,
    Style,
    join,
    lay_out,
    widths,
)
from tokenmill.objectives.infilling.options import InfillingOptions
from tokenmill.objectives.infilling.spans import TOKEN_RATIO, SpanOptions, choose, length_cdf
from tokenmill.objectives.infilling.vocabulary import InfillingVocabulary
from tokenmill.order.pieces import Pieces

_ALL_HAVE_LOSS = np.frombuffer(b"", np.uint8)


class BatchBuilder:
    def __init__(self, options: InfillingOptions, vocabulary: InfillingVocabulary) -> None:
        self._options, self._vocabulary = options, vocabulary
        ids = vocabulary.ids
        values: dict[str, Any] = vars(options) | {
            "shuffle_blocks": not (options.no_shuffle_block or options.encoder_decoder),
            "sentence_mask": ids["smask" if options.task_mask else "mask"],
            "generation_mask": ids["gmask" if options.task_mask else "mask"],
            "eop": ids["eop"],
            "dblock": ids.get("dblock", -1),
        }
        self._span_options = SpanOptions(*(values[name] for name in SpanOptions._fields))
        self._style = Style(*(values[name] for name in Style._fields))
        self._length_cdf = length_cdf(options.avg_block_length)
        self._fixed_width = _widest(options) if options.fixed_shape else None

    def __call__(self, text: Text, num_rows: int) -> NestedMap:
        offsets = offsets_of(text.lengths)
        pieces = Pieces(offsets[:-1], offsets[1:], text.row_offsets, text.keys, text.flags)
        # Read-only as a corpus's own, or numba would compile twice.
        tokens = _read_only(text.tokens)
        loss_mask = None if text.loss_mask is None else _read_only(text.loss_mask)
        if (batch := self.in_place(tokens, loss_mask, pieces, num_rows)) is None:
            self._vocabulary.learn(tokens)
            batch = self.in_place(tokens, loss_mask, pieces, num_rows)
        assert batch is not None
        return batch

    def in_place(
        self, tokens: Tokens, loss_mask: Bytes | None, pieces: Pieces, num_rows: int
    ) -> NestedMap | None:
        starts, stops, row_offsets, keys, flags = pieces
        has_loss = _ALL_HAVE_LOSS if loss_mask is None else loss_mask
        text = StoredText(tokens, has_loss, starts, stops, flags, row_offsets)
        shape = rows, length = len(keys), self._options.seq_length
        numbers, marks = np.zeros((6, num_rows), np.int64), np.zeros((3, *shape), np.uint8)
        sizes, sep, modes = numbers[0, :rows], numbers[1], numbers[2]
        samples = Samples(np.empty(shape, np.int32), marks[0], marks[1], sizes)
        vocabulary, sentences = self._vocabulary, self._options.gap_sentence_prob > 0
        ids = vocabulary.ids
        if not join(text, ids["cls"], ids["eos"], vocabulary.kinds, sentences, samples):
            return None
        spans, order = np.empty((rows, length, 2), np.int64), np.empty(shape, np.int64)
        counts, suffixes, offsets = numbers[3, :rows], numbers[4, :rows], numbers[5, :rows]
        blanks = Blanks(modes[:rows], counts, suffixes, offsets, spans, order, marks[2])
        keys = np.ascontiguousarray(keys)
        choose(samples.kinds, samples.sizes, keys, self._span_options, self._length_cdf, blanks)
        row_widths = widths(samples, blanks, self._style)
        widest = int(row_widths.max(initial=1))
        width = self._fixed_width or widest
        assert width >= widest

        cells = np.empty((4, num_rows, width), np.int64)
        batch = NestedMap(
            input_ids=cells[0],
            targets=cells[1],
            loss_mask=np.empty((num_rows, width), np.float32),
            position_ids=cells[2:].reshape(num_rows, 2, width),
            sep=sep,
        )
        lay_out(samples, blanks, self._style, vocabulary.sentinels, *batch.values())
        batch["mode"] = modes
        if self._options.encoder_decoder:
            self._part(batch, _padded(row_widths, num_rows))
        return batch

    def _part(self, batch: NestedMap, row_widths: Ints) -> None:
        """Leave Part A to an encoder, and give Part B to a decoder."""
        sep, length = batch["sep"][:, None], self._options.seq_length
        rest = row_widths[:, None] - sep
        if self._fixed_width:
            source, target = np.arange(length), np.arange(self._fixed_width - 1)
        else:
            source, target = np.arange(sep.max(initial=1)), np.arange(rest.max(initial=1))
        in_a, in_b = source < sep, target < rest

        def part_b(array: NDArray[Any]) -> NDArray[Any]:
            return np.take_along_axis(array, (sep + target) * in_b, axis=1) * in_b

        batch["decoder_input_ids"] = part_b(batch["input_ids"])
        batch["targets"] = part_b(batch["targets"])
        batch["loss_mask"] = part_b(batch["loss_mask"])
        batch["input_ids"] = batch["input_ids"][:, : len(source)] * in_a
        batch["position_ids"] = batch["position_ids"][:, :, : len(source)] * in_a[:, None]
        batch["attention_mask"] = in_a.astype(np.int64)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def _padded(values: Ints, size: int) -> Ints:
    padded = np.zeros(size, np.int64)
    padded[: len(values)] = values
    return padded


def _widest(options: InfillingOptions) -> int:
    """The width that no row exceeds: a span adds two tokens, and may cover only one."""
    length = options.seq_length
    if options.masked_lm:
        return length
    ratios = [TOKEN_RATIO] * (options.bert_prob > 0)
    ratios += [options.gap_sentence_ratio] * (options.gap_sentence_prob > 0)
    return length + 2 * max(int(max(ratios, default=0) * length), 1)
