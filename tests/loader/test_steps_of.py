"""`steps_of` gives exactly the steps whose trace names a document."""

import random
from collections import defaultdict
from itertools import islice

import pytest
from support import lines_run, write_corpus

import tokenmill as tm

BERT = {"cls_id": 1, "sep_id": 2, "mask_id": 3}
OBJECTIVES = [
    tm.Causal(8),
    tm.Causal(5, isolate_documents=True),
    tm.Causal(16, "whole"),
    tm.Causal(16, "none"),
    tm.Causal(16, "none", max_tokens=24),
    tm.BlankInfilling(24),
    tm.BlankInfilling.preset("10b-longer", 40),
    tm.MaskedLM(16, **BERT),
    tm.SpanCorruption(24, sentinel_ids=range(1, 5), bos_id=5),
]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("steps"), random.Random(0)

    def corpus(name, count):
        lengths = rng.choices([0, 1, 3, 8, 9, 20, 70], k=count)
        return write_corpus(folder / name, [rng.choices(range(6, 46), k=n) for n in lengths], 46, 0)

    return [corpus("a", 60), corpus("b", 25), corpus("c", 40)]


@pytest.fixture(autouse=True)
def many_windows(monkeypatch):
    monkeypatch.setattr("tokenmill.order.stream._MAX_BLOCK_TOKENS", 32)
    monkeypatch.setattr("tokenmill.order.stream._WINDOW_BLOCKS", 3)
    monkeypatch.setattr("tokenmill.order.documents._BLOCK_TOKENS", 40)
    monkeypatch.setattr("tokenmill.order.documents._WINDOW_BLOCKS", 4)
    monkeypatch.setattr("tokenmill.loader.bucketing.WINDOW_BATCHES", 5)


def agrees(loader, corpora, until):
    traced = defaultdict(set)
    for step in range(1, until + 1):
        try:
            rows = loader.trace(step)
        except tm.TokenmillError as error:
            assert "after this loader's last" in str(error)
            break
        for piece in (piece for row in rows for piece in row):
            traced[piece.corpus.path, piece.corpus.documents[piece.document]].add(step)
    assert traced
    for corpus in corpora:
        for document in range(len(corpus)):
            wanted = sorted(traced[corpus.path, corpus.documents[document]])
            assert loader.steps_of(corpus, document, until=until) == wanted, document


@pytest.mark.parametrize("objective", [*OBJECTIVES, tm.CausalStreams(7)], ids=repr)
def test_every_objective_on_one_rank_of_two(objective, corpora):
    agrees(tm.Loader(corpora[0], objective, batch_size=4, rank=1, world_size=2), corpora[:1], 90)


@pytest.mark.parametrize("seed", range(24))
def test_through_changes_of_mixture_objective_and_batch_size(seed, corpora):
    rng, loader = random.Random(seed), None
    sources = [corpora[0].split("4,1", shuffle=seed % 2 == 1)[0], *corpora[1:]]
    kinds = OBJECTIVES if seed % 3 == 0 else OBJECTIVES[:5]
    objective = rng.choice(kinds)
    for phase in range(4):
        weights = [rng.choice([0, 1, 2.5, 0.3, 1 / 3]) for _ in sources[1:]]
        objective = rng.choice([objective, rng.choice(kinds)])
        options = {"batch_size": rng.choice([2, 4, 6]), "seed": rng.choice([0, 0, 1])}
        if rng.random() < 0.4:
            options["schedule"] = {rng.randrange(1, 300): [1, 4, 2]}
        if phase == 3:
            options |= rng.choice([{}, {"epochs": 3}, {"num_samples": 501}])
        state = loader and loader.state_dict()
        loader = tm.Loader(dict(zip(sources, [1, *weights], strict=True)), objective, **options)
        if state:
            loader.load_state_dict(state, allow_change=True)
        list(islice(loader, rng.randrange(1, 25)))
    agrees(loader, corpora, loader.step + 70)


@pytest.mark.parametrize(
    "options",
    [
        {"order": "megatron", "num_samples": 301},
        {"order": "megatron", "num_samples": 90, "sampler": "cyclic", "world_size": 2, "rank": 1},
        {"scatter": 2, "world_size": 4, "rank": 3, "epochs": 2},
    ],
    ids=["megatron", "cyclic", "scatter"],
)
def test_the_other_orders(options, corpora):
    data = {corpora[0].split("4,1")[0]: 2, corpora[1]: 1}
    agrees(tm.Loader(data, tm.Causal(8), batch_size=4, **options), corpora[:2], 100)


def test_a_document_is_named_as_its_corpus_numbers_it(corpora):
    _, valid, _ = corpora[0].split("1,1")
    loader = tm.Loader(valid, tm.Causal(8), batch_size=4)
    list(islice(loader, 40))
    piece = loader.trace(7)[0][0]
    steps = loader.steps_of(valid, piece.document)
    assert 7 in steps and steps == loader.steps_of(valid.path, 30 + piece.document, until=40)
    assert loader.steps_of(corpora[0], 3) == loader.steps_of(valid, piece.document, until=0) == []
    for arguments, message in [((corpora[1], 0), "does not read"), ((valid, 30), "has 30")]:
        with pytest.raises(tm.TokenmillError, match=message):
            loader.steps_of(*arguments)


def test_the_work_does_not_follow_the_length_of_a_causal_run(corpora):
    loader = tm.Loader({corpora[0]: 1, corpora[1]: 10**7 / 3}, tm.Causal(8), batch_size=4)
    document = max(range(60), key=lambda n: len(corpora[0][n]))
    steps = loader.steps_of(corpora[0], document, until=10**10)
    assert len(steps) > 100 and steps[-1] > 10**9
    for step in steps[::20]:
        named = {(x.corpus, x.document) for row in loader.trace(step) for x in row}
        assert (corpora[0], document) in named
    assert lines_run(lambda: loader.steps_of(corpora[0], document, until=10**10)) < 2000
