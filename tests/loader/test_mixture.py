import json
import pickle
import tracemalloc
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_corpus, write_corpus

import tokenmill as tm
from tokenmill.loader.mixture_spec import parse_mixture
from tokenmill.order import documents, stream

FROZEN = Path(__file__).parents[1] / "frozen" / "loader-v1.json"
SPAN = 10_000


def numbered(folder, source, num_tokens):
    """Token p of source s is `s * SPAN + p + 1`, in documents of 2 to 30 tokens."""
    ids = list(range(source * SPAN + 1, source * SPAN + num_tokens + 1))
    cuts = [0]
    while cuts[-1] < num_tokens:
        cuts.append(cuts[-1] + 2 + len(cuts) * 11 % 29)
    parts = [ids[a:b] for a, b in pairwise(cuts)]
    return write_corpus(folder / f"s{source}", parts, vocab_size=4 * SPAN)


@pytest.fixture(scope="module")
def abc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abc")
    return [numbered(folder, source, size) for source, size in enumerate([2001, 1501, 901])]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "_MAX_BLOCK_TOKENS", 64)
    monkeypatch.setattr(stream, "_WINDOW_BLOCKS", 4)
    monkeypatch.setattr(documents, "_MAX_BLOCK_DOCUMENTS", 3)
    monkeypatch.setattr(documents, "_WINDOW_BLOCKS", 4)


def load(data, objective, state=None, allow_change=False, **options):
    loader = tm.Loader(data, objective, **options)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)), allow_change=allow_change)
    return loader


def rows(batches):
    pairs = (pair for b in batches for pair in zip(b.targets, b.loss_mask, strict=True))
    return [ids[mask == 1].tolist() for ids, mask in pairs if mask.any()]


def targets(batches):
    return [token for row in rows(batches) for token in row]


def sources(batches):
    return [row[0] // SPAN for row in rows(batches)]


def test_a_rare_source_gets_its_share_and_weight_0_gets_nothing(tmp_path):
    a, b, c = (numbered(tmp_path, *each) for each in enumerate([21, 201, 3]))
    loader = load({a: 0.001, b: 0.999, c: 0}, tm.Causal(4), batch_size=1000)
    assert Counter(sources(islice(loader, 10))) == {0: 10, 1: 9990}
    assert [entry["passes"] for entry in loader.report()] == [2, 199.8, 0]


def test_new_weights_continue_each_source_and_are_recorded(abc):
    a, b, _ = abc
    first = load({a: 1, b: 1}, tm.Causal(4), batch_size=10)
    seen = list(islice(first, 10))
    with pytest.raises(tm.TokenmillError, match=r"was \[1 of .* now \[3 of .*allow_change"):
        load({a: 3, b: 1}, tm.Causal(4), first.state_dict(), batch_size=10)
    load({b: 0.5, a: 0.5}, tm.Causal(4), first.state_dict(), batch_size=10)
    second = load({a: 3, b: 1}, tm.Causal(4), first.state_dict(), True, batch_size=10)
    seen += islice(second, 10)
    for source, count in (0, 125), (1, 75):
        alone = rows([next(load(abc[source], tm.Causal(4), batch_size=count))])
        assert [row for row in rows(seen) if row[0] // SPAN == source] == alone
    phases = second.state_dict()["phases"]
    assert [(p["first_sample"], p["weights"]) for p in phases] == [(0, [1, 1]), (100, [3, 1])]


def test_a_source_that_comes_back_goes_on_where_it_was(abc):
    a, b, _ = abc
    state, seen = None, []
    for data in {a: 1, b: 1}, {b: 1}, {a: 1}:
        loader = load(data, tm.Causal(4), state, True, batch_size=4)
        seen += islice(loader, 5)
        state = loader.state_dict()
    assert [r for r in rows(seen) if r[0] < SPAN] == rows(
        [next(load(a, tm.Causal(4), batch_size=30))]
    )
    with pytest.raises(tm.TokenmillError, match=f"{b.fingerprint}.*weight of 0"):
        loader.trace(1)


def test_a_schedule_counts_samples(abc):
    data = {"a": (abc[0], 1), "b": (abc[1], 0)}
    loader = load(data, tm.Causal(4), batch_size=7, schedule={10: {"b": 1}, 20: [1, 1]})
    drawn = sources(islice(loader, 10))
    assert drawn[:20] == [0] * 10 + [1] * 10 and Counter(drawn[20:]) == {0: 25, 1: 25}
    assert [(e["name"], e["weight"]) for e in loader.report()] == [("a", 0.5), ("b", 0.5)]


@pytest.mark.parametrize("packing", ["stream", "whole"])
def test_finite_epochs_read_every_source_that_often(abc, small_windows, packing):
    objective = tm.Causal(4, packing=packing)
    loader = load(dict(zip(abc, [1, 5, 0.3], strict=True)), objective, batch_size=32, epochs=2)
    counts = Counter(targets(loader))
    assert set(counts.values()) == {2}
    assert set(counts) == {
        t for c in abc for t in targets(load(c, objective, batch_size=99, epochs=1))
    }
    assert [entry["passes"] for entry in loader.report()] == [2, 2, 2]


OBJECTIVES = st.builds(
    lambda length, options: tm.Causal(length, **options),
    st.sampled_from([3, 4, 8, 13]),
    st.sampled_from(
        [
            {},
            {},
            {"isolate_documents": True},
            {"packing": "whole"},
            {"packing": "none", "max_tokens": 40},
        ]
    ),
)
LEGS = st.tuples(
    OBJECTIVES,
    st.lists(st.sampled_from([0, 0.5, 1, 3]), min_size=3, max_size=3).filter(any),
    st.sampled_from([2, 6]),
    st.integers(0, 25),
)


@pytest.mark.parametrize("windows", ["one", "many"])
def test_no_change_repeats_a_token_or_alters_an_earlier_step(abc, request, windows):
    if windows == "many":
        request.getfixturevalue("small_windows")

    @settings(deadline=None, derandomize=True, max_examples=12)
    @given(st.lists(LEGS, min_size=1, max_size=4))
    def check(legs):
        state, seen = None, []
        for objective, weights, batch_size, steps in legs:
            data, options = (
                dict(zip(abc, weights, strict=True)),
                {"batch_size": batch_size, "epochs": 1},
            )
            loader = load(data, objective, state, True, **options)
            seen += islice(loader, steps)
            state = loader.state_dict()
        ranks = [load(data, objective, state, rank=r, world_size=2, **options) for r in (0, 1)]
        for batch in islice(pickle.loads(pickle.dumps(loader)), 9):
            assert rows(map(next, ranks)) == rows([batch])
        seen += loader
        assert max(Counter(targets(seen)).values()) == 1
        last = load(data, objective, loader.state_dict(), **options)
        assert next(last, None) is None
        for step in range(1, len(seen) + 1, 7):
            np.testing.assert_equal(last.batch_at(step), seen[step - 1])
        traced = {
            t for row in last.trace(1) for p in row for t in p.corpus[p.document][p.start : p.stop]
        }
        assert traced >= set(targets(seen[:1]))

    check()


@pytest.mark.parametrize("isolate", [False, True])
def test_a_new_length_drops_part_of_one_window_and_counts_it(abc, small_windows, isolate):
    old, new = (tm.Causal(length, isolate_documents=isolate) for length in (4, 8))
    first = load(abc[0], old, batch_size=10)
    before = list(islice(first, 9))
    second = load(abc[0], new, first.state_dict(), True, batch_size=1, epochs=1)
    after = list(second)
    [entry] = second.report()
    assert 90 * 4 + len(after) * 8 + entry["tokens_dropped"] == 2000
    assert 0 < entry["tokens_dropped"] < 256 and entry["passes"] == 1
    assert not set(targets(before)) & set(targets(after))


def test_whole_documents_lose_nothing_to_a_new_length(abc, small_windows):
    old, new = (tm.Causal(length, packing="whole") for length in (32, 64))
    first = load(abc[0], old, batch_size=5)
    seen = list(islice(first, 3))
    second = load(abc[0], new, first.state_dict(), True, batch_size=5, epochs=1)
    seen += second
    assert sorted(targets(seen)) == sorted(targets(load(abc[0], new, batch_size=5, epochs=1)))
    assert second.report()[0]["tokens_dropped"] == 0


def test_resuming_plans_only_the_window_it_is_in(abc, small_windows, monkeypatch):
    objective = tm.Causal(8, packing="whole")
    first = load(abc[0], objective, batch_size=1)
    list(islice(first, 700))
    planned, plan = [], documents.DocumentOrder._make_plan
    monkeypatch.setattr(
        documents.DocumentOrder, "_make_plan", lambda *a: planned.append(a[1]) or plan(*a)
    )
    batch = next(load(abc[0], objective, first.state_dict(), batch_size=1))
    assert 1 <= len(planned) <= 2
    np.testing.assert_equal(batch, next(first))
    np.testing.assert_equal(load(abc[0], objective, batch_size=1).batch_at(701), batch)


@pytest.mark.parametrize("max_tokens", [None, 48])
def test_all_ranks_take_the_same_steps_over_101_samples(tmp_path, max_tokens):
    corpus = write_corpus(tmp_path / "c", [[n + 1] * (2 + n % 15) for n in range(101)])
    objective = tm.Causal(16, packing="none", max_tokens=max_tokens)
    ranks = [
        list(load(corpus, objective, batch_size=8, rank=rank, world_size=4, epochs=1))
        for rank in range(4)
    ]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(row[0] for batches in ranks for row in rows(batches)) == list(range(1, 102))
    if max_tokens:
        whole = list(load(corpus, objective, batch_size=8, epochs=1))
        assert max(batch.input_ids.size for batch in whole) <= max_tokens
        assert len(targets(whole)) > 0.85 * sum(batch.input_ids.size for batch in whole)


def test_200_corpora_give_the_last_of_500_million_samples_in_little_memory(tmp_path):
    data = {write_corpus(tmp_path / f"c{n}", [[n] * 30], 200): n + 0.5 for n in range(200)}
    tracemalloc.start()
    loader = load(data, tm.Causal(4), batch_size=500, num_samples=500_000_000)
    batches = loader.batch_at(1), loader.batch_at(10**6)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20
    for batch in batches:
        counts = np.bincount(batch.input_ids[:, 0], minlength=200)
        assert abs(counts - (np.arange(200) + 0.5) / 40).max() < 2
    with pytest.raises(tm.TokenmillError, match="after this loader's last"):
        loader.batch_at(10**6 + 1)


def test_ranks_with_their_own_copies_agree(abc, tmp_path):
    copies = [numbered(tmp_path, 0, 2001), numbered(tmp_path, 1, 1501)]
    second = load(copies, tm.Causal(4), batch_size=8, rank=1, world_size=2)
    first = load(abc[:2], tm.Causal(4), batch_size=8, rank=0, world_size=2)
    assert rows([next(first), next(second)]) == rows(
        [next(load(abc[:2], tm.Causal(4), batch_size=8))]
    )
    assert first.state_dict() == second.state_dict()


def test_other_tokenizers_are_refused_and_masks_mix(tmp_path):
    plain = write_corpus(tmp_path / "plain", [[1] * 9], 9)
    masked = write_corpus(tmp_path / "masked", [[2] * 9], 9, masks=[[0] * 9])
    batch = next(load([plain, masked], tm.Causal(4), batch_size=4))
    assert (batch.loss_mask == (batch.targets == 1)).all() and batch.loss_mask.mean() == 0.5
    with pytest.raises(tm.TokenmillError, match=r"other .* plain .* different tokenizers"):
        load([plain, write_corpus(tmp_path / "other", [[1] * 9], 20)], tm.Causal(4), batch_size=4)


def test_data_path_forms(abc, tmp_path):
    a, b = abc[0].path, abc[1].path
    for data in f"3 {a} 1 {b}", ["3", a, "1", b], [3, Path(a), 1, b]:
        assert Counter(sources([next(load(data, tm.Causal(4), batch_size=8))])) == {0: 6, 1: 2}
    assert Counter(sources([next(load(f"{a} {b}", tm.Causal(4), batch_size=7))])) == {0: 4, 1: 3}
    spaced = write_corpus(tmp_path / "1 c", [[1] * 9]).path
    assert parse_mixture(spaced) == [(spaced, None)]
    assert parse_mixture(f"2 '{spaced}'") == [(spaced, 2)]


def frozen_run(abc, state=None):
    """A loader after a stream phase and a change to whole documents."""
    if state is None:
        first = load(dict(zip(abc, [3, 1, 0.5], strict=True)), tm.Causal(4), batch_size=6)
        list(islice(first, 7))
        state = first.state_dict()
    data = dict(zip(abc, [1, 1, 2], strict=True))
    return load(
        data, tm.Causal(8, packing="whole"), state, True, batch_size=4, schedule={60: [1, 2, 0]}
    )


def test_a_frozen_state_gives_the_pinned_rows(abc):
    frozen = json.loads(FROZEN.read_text())
    loader = frozen_run(abc, frozen["state"])
    assert loader.state_dict() == frozen["state"]
    for step, firsts in frozen["first_inputs"].items():
        assert loader.batch_at(int(step)).input_ids[:, 0].tolist() == firsts


def test_rows_that_continue_refuse_what_would_break_them(abc):
    objective = tm.CausalStreams(4)
    first = load(abc[0], objective, batch_size=4)
    next(first)
    state = first.state_dict()
    np.testing.assert_equal(next(load(abc[0], objective, state, batch_size=4)), next(first))
    with pytest.raises(tm.TokenmillError, match="batch_size was 4 and is now 2"):
        load(abc[0], objective, state, True, batch_size=2)
    with pytest.raises(tm.TokenmillError, match="cannot take a new objective"):
        load(abc[0], tm.CausalStreams(8), state, True, batch_size=4)
    with pytest.raises(tm.TokenmillError, match="no mixture"):
        load(abc, objective, batch_size=4)


def test_blank_infilling_keeps_its_passes_under_a_new_length(tmp_path):
    corpus = make_corpus(tmp_path, [f"Line {n} says hello. " * 9 for n in range(60)])
    first = load(corpus, tm.BlankInfilling(64), batch_size=4)
    seen = list(islice(first, 5))
    second = load(corpus, tm.BlankInfilling(128), first.state_dict(), True, batch_size=4, epochs=1)
    assert 0 < len(list(second)) < second.samples_per_epoch / 4
    assert second.report()[0]["passes"] == 1
    np.testing.assert_equal(second.batch_at(3), seen[2])
