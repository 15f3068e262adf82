import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_corpus

import tokenmill as tm


def load(corpus, state=None, *, seq_length=4, **options):
    loader = tm.Loader(corpus, tm.Causal(seq_length), **options)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def starts(batches):
    return [start for b in batches for start in b.input_ids[b.loss_mask[:, 0] == 1, 0].tolist()]


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_one_state_resumes_on_any_number_of_ranks(counting, world_size):
    corpus = counting(385)
    saver = load(corpus, batch_size=12, rank=1, world_size=2)
    list(islice(saver, 5))
    ranks = [
        load(corpus, saver.state_dict(), batch_size=12, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for unbroken in islice(load(corpus, batch_size=12), 5, 25):
        assert starts(map(next, ranks)) == starts([unbroken])


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6), st.integers(1, 3)), max_size=6))
def test_new_batch_sizes_and_more_epochs_skip_and_repeat_nothing(tmp_path_factory, legs):
    corpus = write_corpus(tmp_path_factory.mktemp("legs") / "c", [list(range(45))])
    state, batches = None, []
    for batch_size, steps, epochs in legs:
        loader = load(corpus, state, batch_size=batch_size, epochs=epochs)
        batches += islice(loader, steps)
        state = loader.state_dict()
    last = load(corpus, state, batch_size=5)
    assert last.step == len(batches)
    for step, batch in enumerate(batches, 1):
        np.testing.assert_equal(last.batch_at(step), batch)
    seen = starts([*batches, next(last)])
    assert seen == starts([next(load(corpus, batch_size=len(seen)))])


def test_a_loader_can_go_back_to_an_earlier_state(counting):
    loader = load(counting(385), batch_size=7, epochs=1)
    beginning = loader.state_dict()
    first_pass = starts(loader)
    loader.load_state_dict(beginning)
    assert starts(loader) == first_pass
    assert len(first_pass) == 96


def test_numpy_integers_leave_the_state_json(counting):
    four = np.int64(4)
    loader = load(counting(385), seq_length=four, batch_size=four, seed=four, epochs=four)
    next(loader)
    assert len(json.dumps(loader.state_dict())) < 500


def test_a_state_of_version_1_resumes(counting):
    corpus = counting(385)
    state = {
        "version": 1,
        "order_version": 1,
        "phases": [
            {
                "first_sample": 0,
                "settings": {"seed": 3, "objective": "Causal", "seq_length": 4},
                "weights": [385.0],
                "schedule": [],
                "limits": None,
            }
        ],
        "buckets": None,
        "step": 5,
        "sources": [{"fingerprint": corpus.fingerprint, "num_tokens": 385, "samples": 32}],
        "stretches": [
            {"first_step": 1, "first_sample": 0, "batch_size": 8},
            {"first_step": 4, "first_sample": 24, "batch_size": 4},
        ],
    }
    loader = load(corpus, state, batch_size=4, seed=3)
    assert loader.state_dict() == state
    assert starts([next(loader)]) == [236, 352, 364, 80]


def test_other_data_is_refused_with_both_values(counting, tmp_path):
    corpus = counting(385)
    state = load(corpus, batch_size=4).state_dict()
    with pytest.raises(tm.TokenmillError, match="seed was 0 and is now 1; seq_length was 4 and"):
        load(corpus, state, batch_size=4, seed=1, seq_length=8)
    for other in write_corpus(tmp_path / "same_size", [[1] * 7] * 55), corpus.split("9,1,0")[0]:
        with pytest.raises(tm.TokenmillError, match=f"{corpus.fingerprint}.*{other.fingerprint}"):
            load(other, state, batch_size=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"order_version": 9}, "order_version 9"),
        ({"step": "3"}, r"damaged.*\$\.step"),
        ({"step": 7}, "do not add up"),
        ({"step": -1}, "do not add up"),
        ({"sources": []}, "do not add up"),
        ({"stretches": []}, "do not add up"),
        ({"stretches": [{"first_step": 1, "first_sample": 0, "batch_size": 0}]}, "do not add up"),
    ],
)
def test_a_damaged_state_is_refused_and_moves_nothing(counting, change, message):
    loader = load(counting(385), batch_size=4)
    next(loader)
    state = loader.state_dict()
    with pytest.raises(tm.TokenmillError, match=message):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("state", [None, {}, "state.json", {"loader": {}}])
def test_something_else_is_not_a_state(counting, state):
    with pytest.raises(tm.TokenmillError, match="not a loader's state"):
        load(counting(385), batch_size=4).load_state_dict(state)
