"""Rows for given spans: the original's, and those of a plain twin."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GOLDEN

from tokenmill.objectives.infilling.layout import (
    Blanks,
    Samples,
    StoredText,
    Style,
    join,
    lay_out,
    widths,
)
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, SENTENCE_END, UNSEEN, WORD

LAYOUT = json.loads((GOLDEN / "glm" / "layout.json").read_text())
IDS = LAYOUT["special"]
MODES = ["token", "sentence", "generation"]


def kernel_row(case):
    options, size = case["options"], len(case["tokens"])
    samples = Samples(
        np.array([case["tokens"]], np.int32),
        np.zeros((1, size), np.uint8),
        np.array([case["loss_mask"]], np.uint8),
        np.array([size]),
    )
    part_a = [i for i in range(size) if not any(a < i < b for a, b in case["spans"])]
    hidden = np.zeros((1, size), np.uint8)
    hidden[0, options["dblock_tokens"] + [part_a[i] for i in options["dblock_context"]]] = 1
    spans = sorted(case["spans"])
    blanks = Blanks(
        modes=np.array([MODES.index(case["mode"])]),
        counts=np.array([len(case["spans"])]),
        suffixes=np.array([int(case["layout"] == "suffix")]),
        offsets=np.array([options["position_offset"]]),
        spans=np.array(spans, np.int64).reshape(1, -1, 2),
        order=np.array([[spans.index(span) for span in case["spans"]]], np.int64),
        hidden=hidden,
    )
    style = Style(
        seq_length=options["seq_length"],
        sentence_mask=IDS["sMASK" if options["task_mask"] else "MASK"],
        generation_mask=IDS["gMASK" if options["task_mask"] else "MASK"],
        eop=IDS["eop"],
        dblock=IDS["dBLOCK"],
        sentinel_token=options["sentinel_token"],
        no_block_position=not options["block_position"],
        masked_lm=case["layout"] == "masked_lm",
        encoder_decoder=False,
    )
    sentinels = np.stack([IDS["sentinel_MASK"], IDS["sentinel_sop"]], axis=1)
    [width] = widths(samples, blanks, style)
    tokens, targets = np.full((2, 1, width), -1)
    loss, positions = np.full((1, width), -1, np.float32), np.full((1, 2, width), -1)
    sep = np.zeros(1, np.int64)
    lay_out(samples, blanks, style, sentinels, tokens, targets, loss, positions, sep)
    return {
        "tokens": tokens[0].tolist(),
        "targets": targets[0].tolist(),
        "loss_mask": loss[0].tolist(),
        "positions": positions[0, 0].tolist(),
        "block_positions": positions[0, 1].tolist(),
        "sep": int(sep[0]),
    }


def plain_row(tokens, mask, spans, offset):
    part_a, homes = list(tokens), {}
    for start, stop in sorted(spans, reverse=True):
        part_a[start:stop] = [IDS["MASK"]]
        homes[start] = start - sum(b - a - 1 for a, b in spans if a < start)
    row = {
        "tokens": [*part_a],
        "targets": [*part_a],
        "loss_mask": [0] * len(part_a),
        "positions": [offset + i for i in range(len(part_a))],
        "block_positions": [0] * len(part_a),
        "sep": len(part_a),
    }
    for start, stop in spans:
        row["tokens"] += [IDS["sop"], *tokens[start:stop]]
        row["targets"] += [*tokens[start:stop], IDS["eop"]]
        row["loss_mask"] += [*mask[start:stop], max(mask[start:stop])]
        row["positions"] += [offset + homes[start]] * (stop - start + 1)
        row["block_positions"] += range(1, stop - start + 2)
    return row


@pytest.mark.parametrize("case", LAYOUT["cases"], ids=lambda case: case["name"])
def test_layouts_equal_the_original(case):
    expected = dict(case["expected"])
    expected.pop("context_candidates", None)
    expected["block_positions"] = expected["block_positions"] or [0] * len(expected["tokens"])
    assert kernel_row(case) == expected


@settings(deadline=None, derandomize=True)
@given(st.data(), st.lists(st.integers(0, 1), min_size=2, max_size=40), st.integers(0, 20))
def test_any_spans_and_loss_mask_are_laid_out_as_the_twin_does(data, mask, offset):
    edges = sorted(data.draw(st.sets(st.integers(1, len(mask)))))
    stretches = [[edges[i], edges[i + 1]] for i in range(len(edges) - 1)]
    spans = data.draw(st.permutations([s for s in stretches if data.draw(st.booleans())]))
    tokens = list(range(1000, 1000 + len(mask)))
    case = LAYOUT["cases"][0] | {"tokens": tokens, "loss_mask": mask, "spans": spans}
    case["options"] = case["options"] | {"position_offset": offset}
    assert kernel_row(case) == plain_row(tokens, mask, spans, offset)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_pieces_are_joined_as_the_twin_does_or_refused(seed, sentences, masked):
    rng, (eos, enc) = np.random.default_rng(seed), (2, 3)
    by_id = np.array([WORD, SENTENCE_END, EOS, ENC, UNSEEN], np.uint8)
    tokens = rng.choice([-1, 0, 1, 2, 3, 4, 5], 90, p=[0.002, 0.6, 0.2, 0.1, 0.09, 0.006, 0.002])
    mask = rng.integers(3, size=90 * masked).astype(np.uint8)
    starts = rng.integers(-1, 55, 2)
    stops, flags = starts + rng.integers(40, size=2), rng.choice([0, 1, 3], 2)
    samples = Samples(np.zeros((1, 99), np.int32), *np.zeros((2, 1, 99), np.uint8), np.array([0]))
    text = StoredText(tokens, mask, starts, stops, flags, np.array([0, 2]))
    joined = join(text, enc, eos, by_id, sentences, samples)

    places = [at for piece in map(range, starts, stops) for at in piece]
    known = range(4 if sentences else 5)
    inside = starts.min() >= 0 and stops.max() <= 90
    assert joined == (inside and all(tokens[at] in known for at in places))
    if joined:
        kinds = by_id if sentences else [WORD, WORD, EOS, ENC, WORD]
        expected = []
        for start, stop, flag in zip(starts, stops, flags, strict=True):
            expected.append((enc, ENC, 0))
            for at in range(start, stop):
                has_loss = tokens[at] != enc and (not masked or mask[at] > 0)
                expected.append((tokens[at], kinds[tokens[at]], has_loss))
            expected += [(eos, EOS, flag == 1)] * int(flag > 0)
        rows = (array[0, : samples.sizes[0]] for array in samples[:3])
        assert list(zip(*rows, strict=True)) == expected
