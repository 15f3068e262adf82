"""Kernels that turn pieces into samples, and samples with their blanks into Part A and Part B."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, Tokens
from tokenmill.core.jit import kernel, leaf_kernel, prefetch
from tokenmill.objectives.infilling.cuts import ENDS_DOCUMENT, ENDS_WITHOUT_LOSS
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, UNSEEN, WORD

TOKEN, SENTENCE, GENERATION = range(3)  # The modes.


class Samples(NamedTuple):
    """Text with its ENC and eos tokens. Row r is filled up to `sizes[r]`."""

    tokens: NDArray[np.int32]
    kinds: Bytes
    has_loss: Bytes
    sizes: Ints


class Blanks(NamedTuple):
    """Every random choice, for each row."""

    modes: Ints
    counts: Ints
    suffixes: Ints  # 1 if the one span is the rest of the sample, and gets no eop.
    offsets: Ints  # Added to the positions.
    spans: Ints  # [rows, seq_length, 2]: start and stop, in the text's order.
    order: Ints  # [rows, seq_length]: the span of each block of Part B.
    hidden: Bytes  # [rows, seq_length]: 1 for a token of the sample whose input is dBLOCK.


class Style(NamedTuple):
    """Command ids, and the options of `BlankInfilling` that shape a row."""

    seq_length: int
    sentence_mask: int
    generation_mask: int
    eop: int
    dblock: int
    sentinel_token: bool
    no_block_position: bool
    masked_lm: bool
    encoder_decoder: bool


class StoredText(NamedTuple):
    """Pieces, as ranges of `tokens`."""

    tokens: Tokens
    has_loss: Bytes  # Empty if every token has loss.
    starts: Ints
    stops: Ints
    flags: Ints
    row_offsets: Ints


@leaf_kernel
def join(
    text: StoredText, enc: int, eos: int, by_id: Bytes, sentences: bool, samples: Samples
) -> bool:
    """Fill `samples`: an ENC before each piece, and an eos after one that ends its document.

    Only with `sentences` are their ends told from other words. False if a piece is not within the
    text, or an id is not in `by_id`, or is needed and UNSEEN.
    """
    for r in range(len(text.row_offsets) - 1):
        row, kinds, has_loss = samples.tokens[r], samples.kinds[r], samples.has_loss[r]
        at = 0
        for piece in range(text.row_offsets[r], text.row_offsets[r + 1]):
            start, stop, flags = text.starts[piece], text.stops[piece], text.flags[piece]
            if not 0 <= start <= stop <= len(text.tokens):
                return False
            if at + 1 + stop - start + (flags & ENDS_DOCUMENT) > len(row):
                raise AssertionError("a sample is longer than seq_length")
            if piece + 2 < len(text.starts):  # Pieces lie far apart.
                coming = text.tokens[text.starts[piece + 2] : text.stops[piece + 2]]
                for i in range(0, len(coming), 64 // coming.itemsize):
                    prefetch(coming, i)
            row[at], kinds[at], has_loss[at] = enc, ENC, 0
            at += 1
            own = text.tokens[start:stop]
            new, new_kinds, new_loss = row[at:], kinds[at:], has_loss[at:]
            wrong = False
            for i in range(len(own)):
                new[i] = own[i]
                wrong |= (own[i] < 0) | (own[i] >= len(by_id))
            if wrong:
                return False
            if sentences:
                for i in range(len(own)):
                    new_kinds[i] = by_id[np.uint32(new[i])]
                for i in range(len(own)):
                    wrong |= new_kinds[i] == UNSEEN
                if wrong:
                    return False
            else:
                for i in range(len(own)):
                    is_enc, is_eos = new[i] == np.int32(enc), new[i] == np.int32(eos)
                    new_kinds[i] = ENC if is_enc else EOS if is_eos else WORD
            for i in range(len(own)):
                new_loss[i] = new_kinds[i] != ENC
            own_loss = text.has_loss[start:stop]
            for i in range(len(own_loss)):
                new_loss[i] &= own_loss[i] != 0
            at += len(own)
            if flags & ENDS_DOCUMENT:
                row[at], kinds[at], has_loss[at] = eos, EOS, not flags & ENDS_WITHOUT_LOSS
                at += 1
        samples.sizes[r] = at
    return True


class BatchRow(NamedTuple):
    """A row of each array of a batch."""

    inputs: Ints
    targets: Ints
    loss_mask: NDArray[np.float32]
    positions: Ints
    block_positions: Ints


@kernel
def lay_out(
    samples: Samples,
    blanks: Blanks,
    style: Style,
    sentinels: Ints,
    input_ids: Ints,
    targets: Ints,
    loss_mask: NDArray[np.float32],
    position_ids: Ints,
    sep: Ints,
) -> None:
    """Fill the last five, which are at least as wide as `widths` says. Padding is zeros."""
    work = np.empty((4, samples.tokens.shape[1] + 1), np.int32)
    arrays = input_ids, targets, loss_mask, position_ids, sep
    _lay_out(samples, blanks, style, sentinels, arrays, work)


@leaf_kernel
def _lay_out(
    samples: Samples,
    blanks: Blanks,
    style: Style,
    sentinels: Ints,
    arrays: tuple[Ints, Ints, NDArray[np.float32], Ints, Ints],
    work: NDArray[np.int32],
) -> None:
    input_ids, targets, loss_mask, position_ids, sep = arrays
    for r in range(len(sep)):
        row = BatchRow(
            input_ids[r], targets[r], loss_mask[r], position_ids[r, 0], position_ids[r, 1]
        )
        _fill(row.loss_mask, 0)
        _fill(row.block_positions, 0)
        end = sep[r] = 0
        if r < len(samples.sizes) and style.masked_lm:
            end = sep[r] = _masked(samples, blanks, r, sentinels[0, 0], row)
        elif r < len(samples.sizes):
            sep[r], end = _parts(samples, blanks, r, style, sentinels, work, row)
        _fill(row.inputs[end:], 0)
        _fill(row.targets[end:], 0)
        _fill(row.positions[end:], 0)


@leaf_kernel
def _masked(samples: Samples, blanks: Blanks, r: int, mask: int, row: BatchRow) -> int:
    tokens, spans = samples.tokens[r, : samples.sizes[r]], blanks.spans[r]
    for at in range(len(tokens)):
        row.inputs[at] = row.targets[at] = tokens[at]
        row.positions[at] = at
    for span in range(blanks.counts[r]):
        for at in range(spans[span, 0], spans[span, 1]):
            row.inputs[at], row.loss_mask[at] = mask, samples.has_loss[r, at]
    return len(tokens)


@leaf_kernel
def _parts(
    samples: Samples,
    blanks: Blanks,
    r: int,
    style: Style,
    sentinels: Ints,
    work: NDArray[np.int32],
    row: BatchRow,
) -> tuple[int, int]:
    """Write Part A and Part B, and return where each ends."""
    size, count, spans, order = samples.sizes[r], blanks.counts[r], blanks.spans[r], blanks.order[r]
    mode, suffix, offset = blanks.modes[r], blanks.suffixes[r], blanks.offsets[r]
    tokens, has_loss, hidden = samples.tokens[r, :size], samples.has_loss[r], blanks.hidden[r]
    # For each span its place in Part A; for each token whether Part A has it; and Part A.
    homes, stays, kept = work[0], work[1, :size], work[3]
    numbered = style.sentinel_token and not suffix

    any_hidden = False
    for at in range(size):
        any_hidden |= hidden[at] != 0
    shown = work[2, :size] if any_hidden else tokens
    for at in range(size if any_hidden else 0):
        shown[at] = style.dblock if hidden[at] else tokens[at]
    _fill(stays, 1)
    removed = 0
    for span in range(count):
        homes[span] = spans[span, 0] - removed
        removed += spans[span, 1] - spans[span, 0] - 1
    sep = at = size - removed

    for block in range(count):
        span = order[block]
        start, stop = spans[span, 0], spans[span, 1]
        home = style.seq_length if numbered else homes[span] + offset
        following, any_loss = sentinels[block if numbered else 0, 1], 0
        if style.encoder_decoder and block:
            row.targets[at - 1] = following
        for i in range(stop - start):
            source, place = np.uint64(start + i), np.uint64(at + i)
            row.inputs[place], row.targets[place] = following, tokens[source]
            row.loss_mask[place], row.positions[place] = has_loss[source], home
            row.block_positions[place] = 1 if style.no_block_position else i + 1
            following, stays[source] = shown[source], i == 0
            any_loss |= has_loss[source]
        at += stop - start
        if not suffix:
            place = np.uint64(at)
            row.inputs[place], row.targets[place] = following, style.eop
            row.loss_mask[place], row.positions[place] = any_loss, home
            row.block_positions[place] = 1 if style.no_block_position else stop - start + 1
            at += 1

    _keep(tokens, stays, kept)
    _copy(kept[:sep], row.targets)
    if any_hidden:
        _keep(shown, stays, kept)
    _copy(kept[:sep], row.inputs)
    for position in range(sep):
        row.positions[position] = position + offset
    for block in range(count):
        mask = style.sentence_mask if mode == SENTENCE else style.generation_mask
        if mode == TOKEN:
            mask = sentinels[block if numbered else 0, 0]
        home = homes[order[block]]
        row.inputs[home] = row.targets[home] = mask
    return sep, at


@leaf_kernel
def _keep(tokens: NDArray[np.int32], stays: NDArray[np.int32], kept: NDArray[np.int32]) -> None:
    at = 0
    for i in range(len(tokens)):  # Without a branch, which would be guessed wrongly at each span.
        kept[np.uint64(at)] = tokens[i]
        at += stays[i]


@leaf_kernel
def _copy(source: NDArray[np.int32], target: Ints) -> None:
    for i in range(len(source)):  # Slice assignment takes seconds to compile.
        target[i] = source[i]


@leaf_kernel
def _fill(array: NDArray[Any], value: int) -> None:
    for i in range(len(array)):
        array[i] = value


def widths(samples: Samples, blanks: Blanks, style: Style) -> Ints:
    """Each row's tokens before padding."""
    return samples.sizes + (0 if style.masked_lm else 2 * blanks.counts - blanks.suffixes)
