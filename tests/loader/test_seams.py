"""The loader's promises, for every objective over every kind of corpus."""

import json
import logging
import pickle

import numpy as np
import pytest
from support import make_corpus, write_corpus

import tokenmill as tm

BERT = {"cls_id": 1, "sep_id": 2, "mask_id": 3}
T5 = {"sentinel_ids": range(1, 13), "bos_id": 0}
OBJECTIVES = {
    "stream": tm.Causal,
    "isolated": lambda length: tm.Causal(length, isolate_documents=True),
    "whole": lambda length: tm.Causal(length, "whole"),
    "unpacked": lambda length: tm.Causal(length, "none"),
    "buckets": lambda length: tm.Causal(length, "none", max_tokens=200),
    "glm": lambda length: tm.BlankInfilling.preset("10b", length),
    "bert": lambda length: tm.MaskedLM(length, **BERT),
    "t5": lambda length: tm.SpanCorruption(length, **T5),
}
every_objective = pytest.mark.parametrize("make", OBJECTIVES.values(), ids=OBJECTIVES)


def texts(seed, count):
    rng = np.random.default_rng(seed)
    words = ["the", "mill", "turns.", "water", "runs", "and", "grain", "falls."]
    return [" ".join(rng.choice(words, size)) for size in rng.integers(1, 30, count)]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """A plain corpus, a part of a shuffled split, and one in shards."""
    folder = tmp_path_factory.mktemp("seams")
    sharded = make_corpus(folder, texts(2, 50), "sharded", shard_tokens=500)
    assert len(sharded.store.shards) > 1
    part = make_corpus(folder, texts(1, 60), "split").split("3,1,0", shuffle=True)[0]
    return make_corpus(folder, texts(0, 40), "plain"), part, sharded


def loss_rows(*batches):
    """The targets that have loss, for each row that has any."""
    rows = (row for b in batches for row in zip(b.targets, b.loss_mask, strict=True))
    return [targets[mask > 0].tolist() for targets, mask in rows if mask.any()]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@every_objective
def test_a_scheduled_mixture_resumes_on_other_ranks_to_its_last_epoch(corpora, make):
    def loader(**options):
        data, schedule = dict(zip(corpora, (3, 1, 0), strict=True)), {20: [1, 1, 2]}
        return tm.Loader(data, make(40), batch_size=6, epochs=2, schedule=schedule, **options)

    unbroken, first = loader(), loader(prefetch=2)
    want = [loss_rows(batch) for batch in unbroken]
    assert [entry["passes"] for entry in unbroken.report()] == [2, 2, 2]
    assert [loss_rows(next(first)) for _ in range(5)] == want[:5]
    ranks = [loader(rank=rank, world_size=3, prefetch=rank) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(saved(first))
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    assert [loss_rows(*batches) for batches in zip(*ranks, strict=True)] == want[5:]
    assert ranks[2].report() == unbroken.report()
    assert list(ranks[0]) == []


@every_objective
@pytest.mark.parametrize("then", ["stream", "whole", "buckets", "glm", "bert"])
def test_every_change_keeps_earlier_steps_and_resumes(corpora, make, then):
    def loader(weights, objective, state=None, allow_change=False, **options):
        made = tm.Loader(dict(zip(corpora, weights, strict=True)), objective, **options)
        if state:
            made.load_state_dict(state, allow_change=allow_change)
        return made

    old = loader((3, 1, 1), make(40), batch_size=4)
    early = [(loss_rows(next(old)), old.trace(step)) for step in range(1, 6)]
    changed = (0, 1, 2), OBJECTIVES[then](56)
    new = loader(*changed, saved(old), allow_change=True, batch_size=6)
    for _ in range(2):
        next(new)
    resumed = loader(*changed, saved(new), batch_size=6)
    for _ in range(25):
        assert loss_rows(next(resumed)) == loss_rows(next(new))
    assert [(loss_rows(resumed.batch_at(s)), resumed.trace(s)) for s in range(1, 6)] == early
    assert (saved(resumed), resumed.report()) == (saved(new), new.report())


@every_objective
def test_a_finished_run_goes_on_with_another_epoch(corpora, make):
    def loader(epochs):
        return tm.Loader(dict.fromkeys(corpora, 1), make(40), batch_size=7, epochs=epochs)

    first, second = loader(1), loader(2)
    rows = loss_rows(*first)
    second.load_state_dict(saved(first))
    rows += loss_rows(*second)
    assert sorted(rows) == sorted(loss_rows(*loader(2)))


@every_objective
def test_scatter_resumes_at_every_step_though_one_part_ends_early(tmp_path, make):
    corpus = make_corpus(tmp_path, ["water runs. " * 9, "the mill turns. " * 50, *texts(4, 2)])

    def loader(rank, epochs=1):
        options = {"rank": rank, "world_size": 2, "scatter": 2, "epochs": epochs}
        return tm.Loader(corpus, make(40), batch_size=4, **options)

    first = loader(0)
    steps = [(saved(first), batch.loss_mask.any()) for batch in first]
    states, has_loss = zip(*steps, strict=True)
    assert not any(has_loss[-2:])
    for rank in range(2):
        want = [loss_rows(batch) for batch in loader(rank)]
        whole = sorted(loss_rows(*loader(rank, epochs=2)))
        for step, state in enumerate(states, 1):
            resumed, longer = loader(rank), loader(rank, epochs=2)
            for each in resumed, longer:
                each.load_state_dict(state)
            assert [loss_rows(batch) for batch in resumed] == want[step:]
            early = [loss_rows(longer.batch_at(s)) for s in range(1, step + 1)]
            assert early == want[:step]
            assert sorted([*(row for rows in early for row in rows), *loss_rows(*longer)]) == whole
            resumed = loader(rank, epochs=2)
            resumed.load_state_dict(saved(longer))
            assert list(resumed) == []


@pytest.mark.parametrize("name", sorted(OBJECTIVES.keys() - {"glm"}))
def test_a_masked_corpus_mixes_with_a_bare_pair_of_wider_ids(tmp_path, name):
    ids = np.arange(100, 400).reshape(10, 30)
    masked = write_corpus(tmp_path / "m", ids, vocab_size=70400, eod=50, masks=ids % 2)
    bare = write_corpus(tmp_path / "b", ids + 1000)
    for end in "json", "origins":
        (tmp_path / f"b.{end}").unlink()
    loader = tm.Loader([bare.path, masked.path], OBJECTIVES[name](40), batch_size=4, epochs=1)
    targets = {target for row in loss_rows(*loader) for target in row if target >= 100}
    assert {(target > 1000, target % 2) for target in targets} == {(0, 1), (1, 0), (1, 1)}
    pieces = [piece for row in loader.trace(1) for piece in row]
    assert {piece.path for piece in pieces} == {None, f"{tmp_path}/m.jsonl"}


def test_a_mixture_logs_the_passes_over_each_source_in_one_line(counting, caplog):
    data = [counting(size, f"c{size}") for size in (21, 22, 23)]
    with caplog.at_level(logging.INFO, "tokenmill"):
        loader = tm.Loader(dict(zip(data, (1, 9, 2), strict=True)), tm.Causal(10), batch_size=2)
        loader.load_state_dict(loader.state_dict())
    assert caplog.messages == [
        "3 corpora hold 6 samples and leave out 3 tokens. By their weights, so many samples make "
        "these passes: c22 2.25, c23 0.5, c21 0.25"
    ]


def test_an_unknown_earlier_objective_is_named(corpora):
    loader = tm.Loader(corpora[0], tm.Causal(10), batch_size=2)
    next(loader)
    state = saved(loader)
    state["phases"][0]["settings"]["objective"] = "Loader"
    with pytest.raises(tm.TokenmillError, match="earlier objective 'Loader' cannot be rebuilt"):
        loader.load_state_dict(state, allow_change=True)
