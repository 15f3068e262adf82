"""Kernels that turn pieces into samples, and samples with their blanks into Part A and Part B."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.jit import kernel
from tokenmill.objectives.infilling.cuts import ENDS_DOCUMENT, ENDS_WITHOUT_LOSS
from tokenmill.objectives.infilling.vocabulary import ENC, EOS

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
    spans: Ints  # [rows, seq_length, 2]: start and stop, in Part B's order.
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


@kernel
def join(
    tokens: NDArray[np.int32],
    kinds: Bytes,
    has_loss: Bytes,
    lengths: Ints,
    flags: Ints,
    row_offsets: Ints,
    enc: int,
    eos: int,
    samples: Samples,
) -> None:
    """Fill `samples`: an ENC before each piece, and an eos after one that ends its document."""
    source = 0
    for r in range(len(row_offsets) - 1):
        row, row_kinds, row_loss = samples.tokens[r], samples.kinds[r], samples.has_loss[r]
        at = 0
        for piece in range(row_offsets[r], row_offsets[r + 1]):
            length = lengths[piece]
            if at + 1 + length + (flags[piece] & ENDS_DOCUMENT) > len(row):
                raise AssertionError("a sample is longer than seq_length")
            row[at], row_kinds[at], row_loss[at] = enc, ENC, 0
            at += 1
            _copy(tokens[source : source + length], row[at:])
            own, own_loss = kinds[source : source + length], has_loss[source : source + length]
            new, new_loss = row_kinds[at:], row_loss[at:]
            for i in range(length):
                new[i] = own[i]
                new_loss[i] = (own_loss[i] != 0) & (own[i] != ENC)
            at += length
            source += length
            if flags[piece] & ENDS_DOCUMENT:
                row[at], row_kinds[at] = eos, EOS
                row_loss[at] = not flags[piece] & ENDS_WITHOUT_LOSS
                at += 1
        samples.sizes[r] = at


@kernel
def _copy(source: NDArray[np.int32], target: NDArray[np.int32]) -> None:
    for i in range(len(source)):  # Slice assignment takes seconds to compile.
        target[i] = source[i]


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
    """Fill the last five, which start as zeros and are at least as wide as `widths` says."""
    block_at = np.empty(style.seq_length + 1, np.int64)
    homes = np.empty(style.seq_length, np.int64)
    for r in range(len(samples.sizes)):
        tokens, has_loss, size = samples.tokens[r], samples.has_loss[r], samples.sizes[r]
        spans, count, hidden = blanks.spans[r], blanks.counts[r], blanks.hidden[r]
        inputs, truth, loss = input_ids[r], targets[r], loss_mask[r]
        positions, block_positions = position_ids[r, 0], position_ids[r, 1]
        if style.masked_lm:
            for at in range(size):
                inputs[at] = truth[at] = tokens[at]
                positions[at] = at
            for block in range(count):
                for at in range(spans[block, 0], spans[block, 1]):
                    inputs[at], loss[at] = sentinels[0, 0], has_loss[at]
            sep[r] = size
            continue

        mode, suffix, offset = blanks.modes[r], blanks.suffixes[r], blanks.offsets[r]
        numbered = style.sentinel_token and not suffix
        for at in range(size):
            block_at[at] = -1
        for block in range(count):
            block_at[spans[block, 0]] = block
        at = source = 0
        while source < size:
            block = block_at[source]
            if block < 0:
                truth[at] = tokens[source]
                inputs[at] = style.dblock if hidden[source] else tokens[source]
                source += 1
            else:
                mask = style.sentence_mask if mode == SENTENCE else style.generation_mask
                if mode == TOKEN:
                    mask = sentinels[block if numbered else 0, 0]
                inputs[at] = truth[at] = mask
                homes[block] = style.seq_length if numbered else at + offset
                source = spans[block, 1]
            positions[at] = at + offset
            at += 1
        sep[r] = at

        for block in range(count):
            first, any_loss = at, 0
            inputs[at] = sentinels[block if numbered else 0, 1]
            if style.encoder_decoder and block:
                truth[at - 1] = inputs[at]
            for source in range(spans[block, 0], spans[block, 1]):
                truth[at], loss[at] = tokens[source], has_loss[source]
                any_loss |= has_loss[source]
                at += 1
                if not suffix or source < size - 1:
                    inputs[at] = style.dblock if hidden[source] else tokens[source]
            if not suffix:
                truth[at], loss[at] = style.eop, any_loss
                at += 1
            for position in range(first, at):
                positions[position] = homes[block]
                block_positions[position] = 1 if style.no_block_position else position - first + 1


def widths(samples: Samples, blanks: Blanks, style: Style) -> Ints:
    """Each row's tokens before padding."""
    return samples.sizes + (0 if style.masked_lm else 2 * blanks.counts - blanks.suffixes)
