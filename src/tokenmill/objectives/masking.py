"""The kernels that choose spans of words, and lay out BERT's and T5's rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.jit import kernel
from tokenmill.objectives.base import Text
from tokenmill.objectives.words import JOINS, OPEN, SPECIAL
from tokenmill.order.draws import below, uniform
from tokenmill.order.permutation import Keys

BEGINS, CONTINUES = 1, 2  # Marks of the tokens in a span.
_MASK_BELOW, _RANDOM_BELOW = 0.8, 0.9


class Rule(NamedTuple):
    """How spans are chosen."""

    kinds: Bytes  # By id.
    span_cdf: NDArray[np.float64]  # The probability that a span has at most 1, 2, ... words.
    share: float
    max_tokens: int
    max_spans: int


def kernel_text(text: Text) -> Text:
    """The text in one set of types, so that a kernel is compiled once."""
    mask = np.ones(len(text.tokens), np.uint8) if text.loss_mask is None else text.loss_mask
    return text._replace(tokens=text.tokens.astype(np.int64), loss_mask=mask)


@kernel
def choose_spans(tokens: Ints, allowed: Bytes, rule: Rule, state: Keys) -> Bytes:
    """Each token's mark, or 0. Words are visited in random order, and each starts a span."""
    kinds = rule.kinds
    starts, stops, order = np.empty((3, len(tokens)), np.int64)
    words = usable = previous = 0
    for place, token in enumerate(tokens):
        kind = kinds[token] if 0 <= token < len(kinds) else 0
        if kind & SPECIAL or not allowed[place]:
            previous = 0
            continue
        if not (kind & JOINS and previous & OPEN):
            starts[words], order[words] = place, words
            words += 1
        stops[words - 1], previous = place + 1, kind
        usable += 1
    marks = np.zeros(len(tokens), np.uint8)
    budget = min(rule.max_tokens, max(1, round(usable * rule.share)))
    spans = 0
    for turn in range(words):
        if budget == 0 or spans == rule.max_spans:
            break
        other = turn + below(state, words - turn)
        order[turn], order[other] = order[other], order[turn]
        first = last = order[turn]
        draw, start = uniform(state), starts[first]
        while (
            draw >= rule.span_cdf[last - first]
            and last + 1 < words
            and starts[last + 1] == stops[last]
            and stops[last + 1] - start <= budget
        ):
            last += 1
        taken = 0
        for place in range(start, stops[last]):
            taken += marks[place]
        if not taken and stops[last] - start <= budget:
            marks[start : stops[last]] = CONTINUES
            marks[start] = BEGINS
            budget -= stops[last] - start
            spans += 1
    if words and not spans:  # Every word is over the budget, and a row needs some loss.
        start = starts[order[0]]
        marks[start : min(stops[order[0]], start + rule.max_tokens)] = CONTINUES
        marks[start] = BEGINS
    return marks


@kernel
def fill_bert(
    text: Any,
    rule: Rule,
    special: tuple[int, int, int],
    ordinary: Ints,
    ids: Ints,
    loss_mask: NDArray[np.float32],
) -> None:
    """Write over padding: `ids` holds the inputs, targets, token types and attention mask."""
    cls, sep, mask = special
    allowed = np.ones(ids.shape[2], np.uint8)
    start = 0
    for row in range(len(text.keys)):
        inputs, targets = ids[0, row], ids[1, row]
        targets[0], size = cls, 1
        for piece in range(text.row_offsets[row], text.row_offsets[row + 1]):
            begin = size
            if size + text.lengths[piece] >= len(targets):
                raise ValueError("a sample is longer than its row")
            for place in range(start, start + text.lengths[piece]):
                token = text.tokens[place]
                if token != cls and token != sep:
                    targets[size], allowed[size] = token, text.loss_mask[place]
                    size += 1
            start += text.lengths[piece]
            targets[size] = sep
            size += 1
            ids[2, row, begin:size] = piece - text.row_offsets[row]
        ids[3, row, :size] = 1
        state = text.keys[row : row + 1].copy()
        marks = choose_spans(targets[:size], allowed, rule, state)
        for place in range(size):
            inputs[place] = targets[place]
            if marks[place]:
                loss_mask[row, place] = 1
                draw = uniform(state)
                if draw < _MASK_BELOW:
                    inputs[place] = mask
                elif draw < _RANDOM_BELOW:
                    inputs[place] = ordinary[below(state, len(ordinary))]


@kernel
def fill_t5(
    text: Any, rule: Rule, special: tuple[int, int], sentinels: Ints, inputs: Ints, decoder: Ints
) -> Ints:
    """Write over padding, one piece per row: `decoder` holds its inputs and the targets.

    Returns the rows' numbers of inputs and of targets.
    """
    bos, eos = special
    sizes = np.zeros((2, len(inputs)), np.int64)
    start = 0
    for row, length in enumerate(text.lengths):
        if length > inputs.shape[1]:
            raise ValueError("a sample is longer than its row")
        tokens, allowed = text.tokens[start : start + length], text.loss_mask[start:]
        start += length
        marks = choose_spans(tokens, allowed, rule, text.keys[row : row + 1].copy())
        targets = decoder[1, row]
        kept = hidden = spans = 0
        for place, token in enumerate(tokens):
            if marks[place] == BEGINS:
                inputs[row, kept] = targets[hidden] = sentinels[spans]
                kept, hidden, spans = kept + 1, hidden + 1, spans + 1
            if marks[place]:
                targets[hidden] = token
                hidden += 1
            else:
                inputs[row, kept] = token
                kept += 1
        targets[hidden], decoder[0, row, 0] = eos, bos
        for place in range(hidden):
            decoder[0, row, place + 1] = targets[place]
        sizes[0, row], sizes[1, row] = kept, hidden + 1
    return sizes
