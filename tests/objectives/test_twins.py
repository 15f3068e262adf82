"""The kernels that lay out BERT's and T5's rows and choose GLM's blanks, beside plain twins."""

from bisect import bisect_right
from itertools import groupby

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.core.arrays import offsets_of
from tokenmill.objectives.base import Text
from tokenmill.objectives.infilling.layout import GENERATION, SENTENCE, TOKEN, Blanks
from tokenmill.objectives.infilling.spans import SpanOptions, choose, length_cdf
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, SENTENCE_END, WORD
from tokenmill.objectives.masked import blank_rows
from tokenmill.objectives.masking import BEGINS, Rule, choose_spans, fill_bert, fill_t5, kernel_text
from tokenmill.objectives.words import JOINS, OPEN, SPECIAL
from tokenmill.order.draws import below, uniform

quick = settings(deadline=None, derandomize=True, max_examples=200)
seeds = st.integers(0, 2**32)
CLS, SEP, MASK, PAD, WIDTH = 0, 1, 2, 3, 64
KINDS = np.array([SPECIAL] * 4 + [OPEN, OPEN | JOINS] * 8, np.uint8)
RULE = Rule(KINDS, np.array([0.5, 0.8, 1]), 0.3, 12, 8)
ORDINARY = np.arange(4, len(KINDS))


def generator(key):
    return np.array([key], np.uint64)


def random_rows(seed, most_pieces):
    """Three rows as lists of pieces of (token, has loss), and the same as a kernel's text."""
    rng = np.random.default_rng(seed)
    rows = [
        [
            rng.integers([len(KINDS), 5], size=(size, 2)).clip(max=[99, 1]).tolist()
            for size in rng.integers(1, 30, count)
        ]
        for count in rng.integers(1, most_pieces + 1, 3)
    ]
    pieces = [piece for row in rows for piece in row]
    tokens, mask = np.concatenate(pieces).T
    lengths, counts = (np.array(list(map(len, each))) for each in (pieces, rows))
    keys = rng.integers(2**63, size=3, dtype=np.uint64)
    text = Text(tokens, mask.astype(np.uint8), lengths, offsets_of(counts), keys, lengths * 0)
    return rows, kernel_text(text)


def marks_of(tokens, allowed, state):
    return choose_spans(np.array(tokens), np.array(allowed, np.uint8), RULE, state).tolist()


def padded(values, filler):
    return [*values, *[filler] * (WIDTH - len(values))]


def plain_bert(pieces, state):
    row = [(CLS, 0, 0)]
    for number, piece in enumerate(pieces):
        row += [(token, allowed, number) for token, allowed in piece if token not in (CLS, SEP)]
        row.append((SEP, 0, number))
    targets, allowed, types = zip(*row, strict=True)
    marks, inputs = marks_of(targets, allowed, state), list(targets)
    for place in np.flatnonzero(marks):
        if (coin := uniform(state)) < 0.8:
            inputs[place] = MASK
        elif coin < 0.9:
            inputs[place] = ORDINARY[below(state, len(ORDINARY))]
    return {
        "input_ids": padded(inputs, PAD),
        "targets": padded(targets, PAD),
        "token_type_ids": padded(types, 0),
        "attention_mask": padded([1] * len(row), 0),
        "loss_mask": padded([mark > 0 for mark in marks], 0),
    }


@quick
@given(seeds)
def test_bert_rows_equal_the_plain_version(seed):
    rows, text = random_rows(seed, 2)
    batch, ids = blank_rows(3, WIDTH, PAD)
    fill_bert(text, RULE, (CLS, SEP, MASK), ORDINARY, ids, batch.loss_mask)
    for number, pieces in enumerate(rows):
        want = plain_bert(pieces, generator(text.keys[number]))
        assert {key: batch[key][number].tolist() for key in want} == want


def plain_t5(piece, sentinels, state):
    tokens, allowed = zip(*piece, strict=True)
    inputs, answer, unused = [], [], iter(sentinels)
    for token, mark in zip(tokens, marks_of(tokens, allowed, state), strict=True):
        if mark == BEGINS:
            inputs.append(next(unused))
            answer.append(inputs[-1])
        (answer if mark else inputs).append(token)
    return inputs, [CLS, *answer], [*answer, SEP]


@quick
@given(seeds)
def test_t5_rows_equal_the_plain_version(seed):
    rows, text = random_rows(seed, 1)
    ids, sentinels = np.full((3, 3, WIDTH), PAD), np.arange(100, 108)
    sizes = fill_t5(text, RULE, (CLS, SEP), sentinels, ids[0], ids[1:])
    for number, [piece] in enumerate(rows):
        want = plain_t5(piece, sentinels, generator(text.keys[number]))
        assert ids[:, number].tolist() == [padded(each, PAD) for each in want]
        assert sizes[:, number].tolist() == [len(want[0]), len(want[2])]


def drawn(items, state):
    """The items in a random order, each drawn only when it is asked for."""
    items = list(items)
    for turn in range(len(items)):
        other = turn + below(state, len(items) - turn)
        items[turn], items[other] = items[other], items[turn]
        yield items[turn]


def plain_token_spans(row, single, cumulative, state):
    runs = groupby(range(len(row) - 1), lambda at: row[at] < EOS)
    segments = [list(places) for is_text, places in runs if is_text]
    segments.sort(key=lambda places: (len(places), -places[0]))
    if not segments:
        return []
    lengths = []
    while sum(lengths) < (1 if single else int(0.15 * len(row))):
        lengths.append(1 + bisect_right(cumulative, uniform(state)))
        other = below(state, len(lengths))
        lengths[-1], lengths[other] = lengths[other], lengths[-1]

    given = [[] for _ in segments]

    def free(n):
        return len(segments[n]) + 1 - sum(given[n]) - len(given[n])

    for n, places in enumerate(segments):
        share = len(places) if places is segments[-1] else int(0.15 * len(places))
        while lengths and sum(given[n]) + lengths[0] <= share and lengths[0] < free(n):
            given[n].append(lengths.pop(0))
    for length in lengths:
        n = max([len(segments) - 1, *range(len(segments))], key=free)
        fitted = length if any(given) else min(length, free(n) - 1)
        if fitted < free(n):
            given[n].append(fitted)

    spans = []
    for n, places in enumerate(segments):
        shifts = sorted(below(state, free(n) + 1) for _ in given[n])
        for before, (shift, length) in enumerate(zip(shifts, given[n], strict=True)):
            start = places[0] + shift + sum(given[n][:before]) + before
            spans.append([start, start + length])
    return spans


def plain_sentences(row, ratio, state):
    finished, unfinished, first = [], [], 0
    for at, kind in enumerate(row):
        if kind >= EOS:
            unfinished += [[first, at]] * (at > first)
            first = at + 1
        elif kind == SENTENCE_END or at == len(row) - 1:
            finished.append([first, at + 1])
            first = at + 1
    spans = []
    for span in drawn(finished or unfinished, state):
        spans.append(span)
        if sum(stop - start for start, stop in spans) >= max(int(ratio * len(row)), 1):
            break
    return spans


def plain_blanks(row, options, cumulative, state):
    size, suffix, hidden = len(row), False, set()
    single, coin = uniform(state) < options.single_span_prob, uniform(state)
    if single or coin < options.bert_prob:
        mode, spans = TOKEN, sorted(plain_token_spans(row, single, cumulative, state))
    elif coin < options.bert_prob + options.gap_sentence_prob:
        mode, spans = SENTENCE, sorted(plain_sentences(row, options.gap_sentence_ratio, state))
    else:
        longest = max(size - 2, 1)
        lengths = range(min(max(int(options.gpt_min_ratio * size), 1), longest), longest + 1)
        length = lengths[below(state, len(lengths))]
        suffix = size < 3 or uniform(state) < options.gpt_infill_prob or max(row[1:-1]) >= EOS
        start = size - length if suffix else 1 + below(state, size - 1 - length)
        mode, spans = GENERATION, [[start, start + length]]

    masked = [at for span in spans for at in range(*span)]
    if mode == TOKEN and options.block_mask_prob:
        hidden |= {at for at in masked if uniform(state) < options.block_mask_prob}
    if mode == TOKEN and options.context_mask_ratio:
        edges = [size, *(start for start, _ in spans), *(stop + 3 for _, stop in spans)]
        near = {at for edge in edges for at in range(max(edge - 3, 0), min(edge, size))}
        order = drawn(sorted(near - set(masked)), state)
        hidden |= {
            at for _, at in zip(range(int(options.context_mask_ratio * size)), order, strict=False)
        }
    if options.shuffle_blocks:
        spans = list(drawn(spans, state))
    room = options.seq_length - (size - len(masked) + len(spans))
    offset = below(state, room + 1) if options.random_position and not suffix else 0
    return mode, spans, suffix, offset, sorted(hidden)


@settings(quick, max_examples=1000)
@given(seeds)
def test_blanks_equal_the_plain_version(seed):
    rng, length = np.random.default_rng(seed), 120
    size, (ends, documents) = rng.integers(2, length + 1), rng.choice([0, 0.03, 0.2], 2)
    kinds = rng.choice([WORD, SENTENCE_END, EOS], length, p=[1 - ends - documents, ends, documents])
    kinds = np.where(np.append(EOS, kinds[:-1]) == EOS, ENC, kinds).astype(np.uint8)
    noise, switches = rng.choice([0, 0.2], 2).tolist(), (rng.random(2) < 0.5).tolist()
    options, cumulative = (
        SpanOptions(length, 0.5, 0.25, 0.2, 0.5, 0.25, 0.1, *noise, *switches),
        length_cdf(3),
    )
    spans, hidden = np.zeros((1, length, 2), np.int64), np.zeros((1, length), np.uint8)
    order = np.zeros((1, length), np.int64)
    blanks = Blanks(*np.zeros((4, 1), np.int64), spans, order, hidden)
    choose(kinds[None], np.array([size]), generator(seed), options, cumulative, blanks)
    mode, count, suffix, offset = (column[0] for column in blanks[:4])
    blocks = spans[0, order[0, :count]].tolist()
    found = mode, blocks, suffix, offset, np.flatnonzero(hidden).tolist()
    assert found == plain_blanks(kinds[:size].tolist(), options, cumulative, generator(seed))
