"""Kernels that make all of a row's random choices: its mode, its spans and its noise."""

from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.jit import kernel
from tokenmill.objectives.infilling.cuts import Floats
from tokenmill.objectives.infilling.layout import GENERATION, SENTENCE, TOKEN, Blanks
from tokenmill.objectives.infilling.vocabulary import EOS, SENTENCE_END
from tokenmill.order.draws import below, uniform
from tokenmill.order.permutation import Keys

TOKEN_RATIO = 0.15  # The share of a sample that token mode masks.
_MAX_SPAN = 39
_CONTEXT = 3  # Tokens on each side of a blank that context masking may hide.


class SpanOptions(NamedTuple):
    """The options of `BlankInfilling` that steer the choices."""

    seq_length: int
    bert_prob: float
    gap_sentence_prob: float
    gap_sentence_ratio: float
    gpt_infill_prob: float
    gpt_min_ratio: float
    single_span_prob: float
    block_mask_prob: float
    context_mask_ratio: float
    random_position: bool
    shuffle_blocks: bool


def length_cdf(mean: float) -> Floats:
    """The cumulative Poisson distribution over the lengths from 1."""
    logs = np.log(mean / np.arange(1, _MAX_SPAN + 1)).cumsum()
    cumulative = np.exp(logs - logs.max()).cumsum()
    return cumulative / cumulative[-1]


@kernel
def choose(
    kinds: Bytes, sizes: Ints, keys: Keys, options: SpanOptions, cumulative: Floats, blanks: Blanks
) -> None:
    """Fill `blanks`, which starts as zeros, for the samples `kinds[r, : sizes[r]]`."""
    state = np.empty(1, np.uint64)
    work = np.empty((6, options.seq_length), np.int64)
    for r in range(len(keys)):
        state[0] = keys[r]
        size = sizes[r]
        row, spans, hidden = kinds[r, :size], blanks.spans[r], blanks.hidden[r]
        single, coin = uniform(state) < options.single_span_prob, uniform(state)
        if single or coin < options.bert_prob:
            mode, count = TOKEN, _token_spans(state, row, single, cumulative, work, spans)
        elif coin < options.bert_prob + options.gap_sentence_prob:
            mode, count = SENTENCE, _sentences(state, row, options.gap_sentence_ratio, spans)
        else:
            mode, count = GENERATION, 1
            longest = max(size - 2, 1)
            shortest = min(max(int(options.gpt_min_ratio * size), 1), longest)
            length = shortest + below(state, longest - shortest + 1)
            suffix = size < 3 or uniform(state) < options.gpt_infill_prob
            for at in range(1, size - 1):
                suffix |= row[at] >= EOS
            spans[0, 0] = size - length if suffix else 1 + below(state, size - 1 - length)
            spans[0, 1] = spans[0, 0] + length
            blanks.suffixes[r] = suffix

        _sort(spans, count)
        sep = size + count
        for span in range(count):
            sep -= spans[span, 1] - spans[span, 0]
            if mode == TOKEN and options.block_mask_prob > 0:
                for at in range(spans[span, 0], spans[span, 1]):
                    hidden[at] = uniform(state) < options.block_mask_prob
        if mode == TOKEN and options.context_mask_ratio > 0:
            wanted = int(options.context_mask_ratio * size)
            _hide_context(state, spans, count, size, wanted, work[0], hidden)
        if options.shuffle_blocks:
            for span in range(count):
                _swap(spans, span, span + below(state, count - span))
        if options.random_position and not blanks.suffixes[r]:
            blanks.offsets[r] = below(state, options.seq_length - sep + 1)
        blanks.modes[r], blanks.counts[r] = mode, count


@kernel
def _token_spans(
    state: Keys, row: Bytes, single: bool, cumulative: Floats, work: Ints, spans: Ints
) -> int:
    lengths, owners, draws = work[0], work[1], work[2]
    firsts, sizes, free = work[3], work[4], work[5]

    segments = first = 0  # Kept from shortest to longest, and of equals the later first.
    for at in range(len(row)):
        if row[at] >= EOS or at == len(row) - 1:
            if at > first:
                place = segments
                while place and sizes[place - 1] >= at - first:
                    firsts[place], sizes[place] = firsts[place - 1], sizes[place - 1]
                    place -= 1
                firsts[place], sizes[place] = first, at - first
                segments += 1
            first = at + 1
    if not segments:
        return 0

    count = total = 0
    while total < (1 if single else int(TOKEN_RATIO * len(row))):
        length, coin = 1, uniform(state)
        while coin >= cumulative[length - 1]:
            length += 1
        place = below(state, count + 1)  # Shuffled, since the last one drawn tends to be long.
        lengths[count] = lengths[place]
        lengths[place] = length
        count += 1
        total += length

    given = 0
    for segment in range(segments):
        free[segment] = sizes[segment] + 1  # A span takes its length and a gap.
        share = sizes[segment] if segment == segments - 1 else int(TOKEN_RATIO * sizes[segment])
        while given < count and lengths[given] <= share and lengths[given] < free[segment]:
            owners[given] = segment
            share -= lengths[given]
            free[segment] -= lengths[given] + 1
            given += 1
    for left in range(given, count):  # Many short documents: each goes where most room is.
        roomiest = segments - 1
        for segment in range(segments):
            if free[segment] > free[roomiest]:
                roomiest = segment
        if left == 0:  # So that the row has a span.
            lengths[left] = min(lengths[left], free[roomiest] - 1)
        owners[left] = -1
        if lengths[left] < free[roomiest]:
            owners[left] = roomiest
            free[roomiest] -= lengths[left] + 1

    placed = 0
    for segment in range(segments):
        drawn = 0
        for span in range(count):
            if owners[span] == segment:
                draw, place = below(state, free[segment] + 1), drawn
                while place and draws[place - 1] > draw:
                    draws[place] = draws[place - 1]
                    place -= 1
                draws[place] = draw
                drawn += 1
        at, drawn = firsts[segment], 0
        for span in range(count):
            if owners[span] == segment:
                spans[placed, 0] = at + draws[drawn]
                spans[placed, 1] = at + draws[drawn] + lengths[span]
                at += lengths[span] + 1
                drawn += 1
                placed += 1
    return placed


@kernel
def _sentences(state: Keys, row: Bytes, ratio: float, spans: Ints) -> int:
    count = 0
    for attempt in range(2):  # Without any sentence, a document's unfinished one will do.
        first = 0
        for at in range(len(row)):
            boundary = row[at] >= EOS
            if boundary or row[at] == SENTENCE_END or at == len(row) - 1:
                if not boundary or (attempt and at > first):
                    spans[count, 0], spans[count, 1] = first, at if boundary else at + 1
                    count += 1
                first = at + 1
        if count:
            break
    taken = total = 0
    while taken < count and total < max(int(ratio * len(row)), 1):
        _swap(spans, taken, taken + below(state, count - taken))
        total += spans[taken, 1] - spans[taken, 0]
        taken += 1
    return taken


@kernel
def _hide_context(
    state: Keys, spans: Ints, count: int, size: int, wanted: int, candidates: Ints, hidden: Bytes
) -> None:
    found = 0
    for span in range(count + 1):
        first = spans[span - 1, 1] if span else 0
        stop = spans[span, 0] if span < count else size
        for at in range(first, stop):
            if at >= stop - _CONTEXT or (span and at < first + _CONTEXT):
                candidates[found] = at
                found += 1
    for taken in range(min(wanted, found)):
        place = taken + below(state, found - taken)
        hidden[candidates[place]] = 1
        candidates[place] = candidates[taken]


@kernel
def _sort(spans: Ints, count: int) -> None:
    """By insertion: spans are few or nearly in order, and NumPy's sort is slow to compile."""
    for span in range(count):
        while span and spans[span - 1, 0] > spans[span, 0]:
            _swap(spans, span - 1, span)
            span -= 1


@kernel
def _swap(spans: Ints, one: int, other: int) -> None:
    for end in range(2):
        spans[one, end], spans[other, end] = spans[other, end], spans[one, end]
