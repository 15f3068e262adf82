"""The random choices: their distributions beside the original's, and the cuts beside a twin."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GOLDEN, make_corpus

import tokenmill as tm
from tokenmill.core.arrays import offsets_of
from tokenmill.objectives.base import Text
from tokenmill.objectives.infilling.cuts import ENDS_DOCUMENT, Drawn, TokenKinds, cut_rows
from tokenmill.objectives.infilling.vocabulary import ENC, EOS, SENTENCE_END, WORD
from tokenmill.order.permutation import subkeys

STATS = json.loads((GOLDEN / "glm" / "stats.json").read_text())
ROWS = STATS["min_batches"] * STATS["rows_per_batch"]
PRESETS = {
    "base, large, RoBERTa large": ["base", "large"],
    "large Chinese": ["large-chinese"],
    "10B, 10B Chinese": ["10b", "10b-chinese"],
    "10B longer": ["10b-longer"],
    "10B Chinese longer": ["10b-chinese-longer"],
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One document that is longer than a row, of sentences of 17 tokens."""
    corpus = make_corpus(tmp_path_factory.mktemp("draws"), [("~" * 16 + ".") * 3000])
    assert corpus.num_tokens == 17 * 3000 + 1
    return corpus


def batch_of(objective, corpus, sample, eos_at, rows, seed=0):
    """Rows that all hold one sample, in which each index of `eos_at` is eos, then ENC."""
    edges = [-1, *eos_at, len(sample)]
    pieces = [sample[a + 2 : b] for a, b in pairwise(edges)]
    text = Text(
        tokens=np.tile(np.concatenate(pieces), rows),
        loss_mask=None,
        lengths=np.tile(list(map(len, pieces)), rows),
        row_offsets=np.arange(rows + 1) * len(pieces),
        keys=subkeys(seed, np.arange(rows)),
        flags=np.tile([ENDS_DOCUMENT] * len(eos_at) + [0], rows),
    )
    return objective.builder(corpus)(text, rows)


def mode_figures(batch, rows, ids, length):
    """The figures of `stats.json` for some rows of one mode."""
    inputs, targets, sep = batch.input_ids[rows], batch.targets[rows], batch.sep[rows]
    positions, block_positions = batch.position_ids[rows].transpose(1, 0, 2)
    owners, opens = np.nonzero(block_positions == 1)
    homes = positions[owners, opens]
    spans = np.bincount(owners)
    masked = length - (sep - spans)
    span_lengths = block_positions[targets == ids["eop"]] - 1
    suffix = ~(targets == ids["eop"]).any(axis=1)
    figures = {
        "masked_share": masked.mean() / length,
        "width": (sep + (block_positions > 0).sum(axis=1)).mean(),
        "spans_per_row": spans.mean(),
        "mask_place": (homes / sep[owners]).mean(),
        "dblock_share": (inputs == ids.get("dblock", -1)).sum() / masked.sum(),
        "suffix_share": suffix.mean(),
        "inner_span_start": homes[~suffix[owners]].mean(),
        "length_share.9+": (span_lengths >= 9).mean(),
    }
    if spans.max() > 1:
        figures["ascending_share"] = (np.diff(homes) > 0)[np.diff(owners) == 0].mean()
    return figures | {f"length_share.{k}": (span_lengths == k).mean() for k in range(1, 9)}


@pytest.mark.parametrize("config", STATS["configs"], ids=lambda config: config["name"])
def test_distributions_meet_the_originals(config, corpus):
    objective = tm.BlankInfilling(**config["settings"])
    assert all(objective.preset(name) == objective for name in PRESETS.get(config["name"], []))
    length, ids = objective.seq_length, objective.tokenizer(corpus).special_ids
    sample = corpus[0][16 : 16 + length]  # A sentence ends at each multiple of 17.
    batch = batch_of(objective, corpus, sample, config["eos_at"], ROWS)

    single = (batch.mode == 0) & ((batch.input_ids == ids["sop"]).sum(axis=1) == 1)
    found = {"token.single_span_share": single.sum() / (batch.mode == 0).sum()}
    for number, mode in enumerate(objective.MODES):
        found[f"mode_share.{mode}"] = (batch.mode == number).mean()
        if (rows := (batch.mode == number) & ~single).any():
            found |= {f"{mode}.{k}": v for k, v in mode_figures(batch, rows, ids, length).items()}

    # Shortening belongs to the order. Unshortened, these rows hold all their whole sentences.
    starts, stops, *_ = objective.order(corpus, 0).pieces(range(ROWS))
    sizes = stops - starts + 1
    short = sizes < length - 17
    found["shortened_share"] = short.mean()
    found["shortened.mean_n"] = sizes[short].mean() if short.any() else None

    expected = {k: v for k, v in config["figures"].items() if k != "shortened.rows_per_sample"}
    missed = {k: (found[k], v) for k, v in expected.items() if abs(found[k] - v[0]) > v[1]}
    assert not missed


def test_context_masking_picks_evenly_among_the_tokens_beside_blanks(corpus):
    sample = corpus[0][:64]
    for ratio in (0.1, 1.0):
        objective = tm.BlankInfilling(64, context_mask_ratio=ratio)
        ids = objective.tokenizer(corpus).special_ids
        batch = batch_of(objective, corpus, sample, [], 500)
        ranks = []
        for inputs, targets, sep in zip(batch.input_ids, batch.targets, batch.sep, strict=True):
            edges = [-1, *np.flatnonzero(targets[:sep] == ids["mask"]), sep]
            stretches = [list(range(a + 1, b)) for a, b in pairwise(edges)]
            near = {i for s in stretches for i in s[-3:]} | {
                i for s in stretches[1:] for i in s[:3]
            }
            hidden = set(np.flatnonzero(inputs == ids["dblock"]))
            assert hidden <= near and len(hidden) == min(int(ratio * 64), len(near))
            ranks += [(sorted(near).index(i) + 0.5) / len(near) for i in hidden]
        assert np.mean(ranks) == pytest.approx(0.5, abs=0.02)
        assert ids["dblock"] not in batch.targets


def test_random_positions_reach_every_offset_that_fits(corpus):
    objective = tm.BlankInfilling(64, random_position=True)
    batch = batch_of(objective, corpus, corpus[0][:50], [], 500)
    offsets = batch.position_ids[:, 0, 0]
    assert offsets.min() == 0 and (offsets + batch.sep).max() == 64
    assert (offsets / (64 - batch.sep)).mean() == pytest.approx(0.5, abs=0.05)


def test_many_short_documents_keep_their_share_of_masks(corpus):
    objective = tm.BlankInfilling(512)
    batch = batch_of(objective, corpus, corpus[0][:512], list(range(9, 505, 10)), 200)
    assert ((batch.position_ids[:, 1] > 1).sum(axis=1)).mean() > 0.14 * 512


def test_generation_over_several_documents_is_always_a_suffix(corpus):
    objective = tm.BlankInfilling(64, bert_prob=0, gpt_infill_prob=0)
    eop = objective.tokenizer(corpus).special_ids["eop"]
    assert eop not in batch_of(objective, corpus, corpus[0][:64], [30], 50).targets
    assert (batch_of(objective, corpus, corpus[0][:64], [], 50).targets == eop).sum() == 50


def plain_sample(documents, begin, move, length):
    """A Block sample as (kind, place in the stream), with None as the place of ENC and eos."""

    def cut(tokens, room):
        if len(tokens) <= room:
            return tokens
        keep = max((i + 1 for i in range(room) if tokens[i][0] == SENTENCE_END), default=1)
        return tokens[: keep if keep >= room // 2 else room]

    first = [*documents[0], (EOS, None)]
    for _ in range(length // 2 * abs(move)):
        if first[begin - 1][0] == SENTENCE_END or (begin == 0 and move < 0):
            break
        begin += move
    sample = cut([(ENC, None), *first[begin:]], length)
    for document in documents[1:]:
        sample += cut([(ENC, None), *document, (EOS, None)], length - len(sample))
    return sample[:-1] if sample[-1][0] == ENC else sample


def plain_short(sample, limit, place):
    rest = sample[1:]
    if len(rest) <= limit:
        return sample
    after_end = [i for i in range(1, len(rest)) if rest[i - 1][0] in (SENTENCE_END, EOS)]
    drawn = int(place * (len(rest) - limit))
    start = max((i for i in after_end if i <= drawn and rest[i][0] != EOS), default=0)
    stop = max((i for i in after_end if limit // 2 <= i - start <= limit), default=start + limit)
    piece = rest[start:stop]
    piece = piece[:-1] if piece[-1][0] == ENC else piece
    return piece if piece[0][0] == ENC else [(ENC, None), *piece]


@settings(deadline=None, derandomize=True, max_examples=500)
@given(st.integers(0, 2**32), st.integers(8, 60), st.sampled_from([0, 0.05, 0.3]))
def test_samples_are_cut_and_shortened_as_the_twin_does(seed, length, density):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([6, length, 3 * length]), 40)
    rooms = length - offsets_of(sizes + 2)[:-1]
    sizes, rooms = sizes[rooms > 1], rooms[rooms > 1]
    bounds = offsets_of(sizes)
    kinds = np.where(rng.random(bounds[-1]) < density, SENTENCE_END, WORD).astype(np.uint8)
    begins, moves = bounds[:-1].copy(), np.zeros_like(sizes)
    if sizes[0] + 1 >= length:
        begins[0], moves[0] = rng.integers(sizes[0] + 2 - length), rng.integers(-1, 2)
    limit, place = rng.choice([length, rng.integers(4, length)]), rng.random()

    drawn = Drawn(bounds[:-1], bounds[1:], np.full_like(sizes, ENDS_DOCUMENT), begins, moves, rooms)
    by_id = np.arange(4, dtype=np.uint8)
    one_row = np.array([0, len(sizes)]), TokenKinds(kinds, by_id, by_id * 0), np.zeros_like(sizes)
    found = []
    pieces = cut_rows(drawn, *one_row, np.array([limit]), np.array([place]), length)
    for start, stop, flags in zip(*pieces, strict=True):
        if start < stop:
            text = [(kinds[i], i) for i in range(start, stop)]
            found += [(ENC, None), *text] + [(EOS, None)] * flags

    documents = [[(kinds[i], i) for i in range(a, b)] for a, b in pairwise(bounds)]
    assert found == plain_short(plain_sample(documents, begins[0], moves[0], length), limit, place)
