"""From the text of some rows to a batch of blank infilling."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints
from tokenmill.core.nested import NestedMap
from tokenmill.objectives.base import Text
from tokenmill.objectives.infilling.layout import Blanks, Samples, Style, join, lay_out, widths
from tokenmill.objectives.infilling.options import InfillingOptions
from tokenmill.objectives.infilling.spans import TOKEN_RATIO, SpanOptions, choose, length_cdf
from tokenmill.objectives.infilling.vocabulary import InfillingVocabulary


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
        samples = self._samples(text)
        rows, length = samples.tokens.shape
        modes, counts, suffixes, offsets = np.zeros((4, rows), np.int64)
        spans, hidden = np.empty((rows, length, 2), np.int64), np.zeros((rows, length), np.uint8)
        blanks = Blanks(modes, counts, suffixes, offsets, spans, hidden)
        keys = np.ascontiguousarray(text.keys)
        choose(samples.kinds, samples.sizes, keys, self._span_options, self._length_cdf, blanks)
        row_widths = widths(samples, blanks, self._style)
        widest = int(row_widths.max(initial=1))
        width = self._fixed_width or widest
        assert width >= widest

        numbers = np.zeros((4, num_rows, width), np.int64)
        batch = NestedMap(
            input_ids=numbers[0],
            targets=numbers[1],
            loss_mask=np.zeros((num_rows, width), np.float32),
            position_ids=numbers[2:].reshape(num_rows, 2, width),
            sep=np.zeros(num_rows, np.int64),
        )
        lay_out(samples, blanks, self._style, self._vocabulary.sentinels, *batch.values())
        batch["mode"] = _padded(blanks.modes, num_rows)
        if self._options.encoder_decoder:
            self._part(batch, _padded(row_widths, num_rows))
        return batch

    def _samples(self, text: Text) -> Samples:
        shape = len(text.keys), self._options.seq_length
        samples = Samples(
            np.empty(shape, np.int32),
            np.empty(shape, np.uint8),
            np.empty(shape, np.uint8),
            np.empty(len(text.keys), np.int64),
        )
        ids = self._vocabulary.ids
        join(
            text.tokens.astype(np.int32),
            self._vocabulary.kinds(text.tokens),
            np.ones(len(text.tokens), np.uint8) if text.loss_mask is None else text.loss_mask,
            text.lengths,
            text.flags,
            text.row_offsets,
            ids["cls"],
            ids["eos"],
            samples,
        )
        return samples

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
