"""Kernels that make all of a row's random choices: its mode, its spans and its noise."""

from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.jit import kernel, leaf_kernel
from tokenmill.objectives.infilling.cuts import Floats
from tokenmill.objectives.infilling.layout import GENERATION, SENTENCE, TOKEN, Blanks
from tokenmill.objectives.infilling.vocabulary import EOS, SENTENCE_END
from tokenmill.order.draws import below, uniform
from tokenmill.order.permutation import Keys

TOKEN_RATIO = 0.15  # The share of a sample that token mode masks.
_MAX_SPAN = 39
_SKIP = 64  # Tokens that are searched for a boundary at once.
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
    state, work = np.empty(1, np.uint64), np.empty((7, options.seq_length), np.int64)
    _choose(kinds, sizes, keys, options, cumulative, blanks, state, work)


@leaf_kernel
def _choose(
    kinds: Bytes,
    sizes: Ints,
    keys: Keys,
    options: SpanOptions,
    cumulative: Floats,
    blanks: Blanks,
    state: Keys,
    work: Ints,
) -> None:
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
            suffix |= _has_boundary(row[1 : size - 1])
            spans[0, 0] = size - length if suffix else 1 + below(state, size - 1 - length)
            spans[0, 1] = spans[0, 0] + length
            blanks.suffixes[r] = suffix

        _sort(spans, count, work)
        sep = size + count
        for span in range(count):
            sep -= spans[span, 1] - spans[span, 0]
            if mode == TOKEN and options.block_mask_prob > 0:
                for at in range(spans[span, 0], spans[span, 1]):
                    hidden[at] = uniform(state) < options.block_mask_prob
        if mode == TOKEN and options.context_mask_ratio > 0:
            wanted = int(options.context_mask_ratio * size)
            _hide_context(state, spans, count, size, wanted, work[0], hidden)
        order = blanks.order[r]
        for block in range(count):
            order[block] = block
        if options.shuffle_blocks:
            for block in range(count):
                other = block + below(state, count - block)
                order[block], order[other] = order[other], order[block]
        if options.random_position and not blanks.suffixes[r]:
            blanks.offsets[r] = below(state, options.seq_length - sep + 1)
        blanks.modes[r], blanks.counts[r] = mode, count


@leaf_kernel
def _token_spans(
    state: Keys, row: Bytes, single: bool, cumulative: Floats, work: Ints, spans: Ints
) -> int:
    lengths, owners, draws = work[0], work[1], work[2]
    firsts, sizes, free, keys = work[3], work[4], work[5], work[6]

    segments = first = 0  # Kept from shortest to longest, and of equals the later first.
    while first < len(row):
        at = min(_next_boundary(row, first), len(row) - 1)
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
        for shorter in range(_MAX_SPAN):  # On vectors, this is quicker than stopping early.
            length += coin >= cumulative[shorter]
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
                # The low bits make the keys distinct.
                keys[drawn] = below(state, free[segment] + 1) << 32 | drawn
                drawn += 1
        for key in keys[:drawn]:
            draws[_rank(keys[:drawn], key)] = key >> 32
        at, drawn = firsts[segment], 0
        for span in range(count):
            if owners[span] == segment:
                spans[placed, 0] = at + draws[drawn]
                spans[placed, 1] = at + draws[drawn] + lengths[span]
                at += lengths[span] + 1
                drawn += 1
                placed += 1
    return placed


@leaf_kernel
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


@leaf_kernel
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


@leaf_kernel
def _has_boundary(kinds: Bytes) -> bool:
    found = False
    for at in range(len(kinds)):
        found |= kinds[at] >= EOS
    return found


@leaf_kernel
def _next_boundary(row: Bytes, at: int) -> int:
    """The place of the first eos or ENC from `at` on, or the end of the row."""
    while at < len(row) and row[at] < EOS:
        if not _has_boundary(row[at : at + _SKIP]):
            at += _SKIP
            continue
        while row[at] < EOS:
            at += 1
    return min(at, len(row))


@leaf_kernel
def _rank(keys: Ints, key: int) -> int:
    """Sorting by this is quadratic, but spans are few, and it runs on vectors with no branch."""
    rank = 0
    for other in range(len(keys)):
        rank += keys[other] < key
    return rank


@leaf_kernel
def _sort(spans: Ints, count: int, work: Ints) -> None:
    starts, stops, in_order = work[0, :count], work[1, :count], True
    for span in range(count):
        starts[span], stops[span] = spans[span, 0], spans[span, 1]
    for span in range(count - 1):
        in_order &= starts[span] < starts[span + 1]
    for span in range(0 if in_order else count):
        place = _rank(starts, starts[span])
        spans[place, 0], spans[place, 1] = starts[span], stops[span]


@leaf_kernel
def _swap(spans: Ints, one: int, other: int) -> None:
    for end in range(2):
        spans[one, end], spans[other, end] = spans[other, end], spans[one, end]
