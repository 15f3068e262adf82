import json
from itertools import chain, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FROZEN

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError

KINDS = ["random", "sequential", "sorted", "bucketed", "listed", "mix", "polling", "in turn"]


def loader(kind, size, batch_size, **options):
    rows = list(range(size))
    lengths = [row * 7 % 5 for row in rows]
    options |= {"collate_fn": list, "batch_size": batch_size}
    if kind in ("mix", "polling", "in turn"):
        sets = {"a": rows[: size // 3], "b": rows[size // 3 :]}
        mode = "sequential" if kind == "in turn" else kind
        return tm.MixDataLoader(sets, mode, sampler="rand", **options)
    sampler = {
        "random": lambda: tm.RandomSampler(rows, seed=3),
        "sequential": lambda: tm.SequentialSampler(rows),
        "sorted": lambda: tm.SortedSampler(rows, lengths),
        "bucketed": lambda: tm.BucketedBatchSampler(rows, lengths, batch_size, 2),
        "listed": lambda: rows[::-1],
    }[kind]()
    return tm.DataLoader(rows, sampler=sampler, **options)


def ranks(kind, size, batch_size, world_size, **options):
    return [
        loader(kind, size, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def flat(batches):
    return list(chain.from_iterable(batches))


shapes = st.tuples(st.integers(1, 5), st.integers(1, 3))
quick = settings(max_examples=120, deadline=None, derandomize=True)


@quick
@given(st.sampled_from(KINDS), st.integers(0, 60), st.lists(shapes, max_size=3), shapes)
def test_resume_on_other_batch_sizes_and_ranks_gives_exactly_the_unseen(kind, size, stops, last):
    seen, state = [], loader(kind, size, 1).state_dict()
    for shape in stops:
        group = ranks(kind, size, *shape, drop_last=True)
        for member in group:
            member.load_state_dict(json.loads(json.dumps(state)))
            seen += flat(islice(member, 1))
        state = group[-1].state_dict()
        assert all(member.state_dict() == state for member in group)
        if state["epoch"]:  # No full step was left.
            return
    for member in ranks(kind, size, *last, training=False):
        member.load_state_dict(state)
        seen += flat(member)
    assert sorted(seen) == list(range(size))


@quick
@given(st.sampled_from(KINDS), st.integers(0, 40), shapes, st.booleans())
def test_training_ranks_take_equal_steps_and_evaluation_sees_each_once(kind, size, shape, drop):
    group = ranks(kind, size, *shape, training=True, drop_last=drop)
    passes = [list(member) for member in group]
    assert len({tuple(map(len, batches)) for batches in passes}) == 1
    assert [len(member) for member in group] == [len(batches) for batches in passes]
    seen = flat(map(flat, passes))
    assert len(set(seen)) == (len(seen) if drop else size)
    twins = [member.for_evaluation() for member in group]
    assert sorted(flat(map(flat, twins))) == list(range(size))
    assert [len(twin) for twin in twins] == [len(list(twin)) for twin in twins]


@pytest.mark.parametrize("kind", ["random", "bucketed"])
@pytest.mark.parametrize(("size", "trimmed_repeats"), [(101, 0), (98, 2), (96, 0)])
def test_a_remainder_is_filled_with_repeats_that_are_marked(kind, size, trimmed_repeats):
    for trimmed, expected in (False, -size % 4), (True, trimmed_repeats):
        real, repeats = [], 0
        for member in ranks(kind, size, 2, 4):
            if trimmed:
                member.even_out_for_training()
            steps = [(batch, member.cur_batch_repeats) for batch in member]
            assert len(steps) == len(member) == -(-size // 8)
            real += flat(batch[: len(batch) - extra] for batch, extra in steps)
            repeats += sum(extra for _, extra in steps)
        assert (sorted(real), repeats) == (list(range(size)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_equals_an_unbroken_one(kind):
    unbroken, first, second = (loader(kind, 23, 4) for _ in range(3))
    expected = [list(unbroken) for _ in range(3)]
    list(first)  # No set_epoch: the state must still hold the order in use.
    head = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert [head + list(second), list(second)] == expected[1:]


def test_a_state_knows_whether_its_pass_had_ended():
    first, second = loader("random", 8, 4), loader("random", 8, 4)
    for _ in first:
        inside = first.state_dict()
    second.load_state_dict(inside)
    assert list(second) == []
    second.load_state_dict(first.state_dict())
    assert list(second) == list(first)


def test_seed_and_epoch_are_hashed_not_summed():
    def order(seed, epoch):
        sampler = tm.RandomSampler(range(30), seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order(0, 1) != order(1, 0)
    moving = tm.RandomSampler(range(30))
    next(iter(moving))
    assert list(moving) == order(0, 1)  # The unfinished pass was abandoned.


def test_sorted_is_longest_first_with_ties_by_index():
    table = tm.DataSet({"words": [[0] * (row % 2) for row in range(40)]}).add_seq_len("words")
    for data, length in (table, "words"), (table, "seq_len"), (list(table), "words"):
        assert list(tm.SortedSampler(data, length)) == [*range(1, 40, 2), *range(0, 40, 2)]
    with pytest.raises(tm.TokenmillError, match="Did you mean words"):
        tm.SortedSampler(table, "word")
    with pytest.raises(DataError, match="None in row 1"):
        tm.SortedSampler([0, 0], [1, None])


def test_buckets_hold_similar_lengths_and_the_short_batch_is_last():
    batches = list(tm.BucketedBatchSampler(range(50), range(50), 4, 3))
    buckets = [{(49 - row) // 12 for row in batch} for batch in batches]
    assert list(map(len, batches)) == [4] * 12 + [2]
    assert all(len(bucket) == 1 for bucket in buckets)
    assert flat(buckets) != sorted(flat(buckets))
    assert any(max(batch) - min(batch) > 3 for batch in batches)


@pytest.mark.parametrize(
    ("pad", "expected"),
    [(True, [[0, 2, 4], [1, 3, 4]]), (False, [[0, 2], [1, 3]]), (None, [[0, 2, 4], [1, 3]])],
)
def test_set_distributed_deals_indices_in_turn(pad, expected):
    for rank in 0, 1:
        sampler = tm.SequentialSampler(range(5))
        sampler.set_distributed(2, rank, pad)
        assert (list(sampler), len(sampler)) == (expected[rank], len(expected[rank]))
        assert flat(tm.DataLoader(range(5), 2, sampler=sampler, collate_fn=list)) == expected[rank]


def test_the_launcher_gives_the_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert flat(tm.DataLoader(range(5), backend="raw")) == [1, 3]
    with pytest.raises(ConfigError, match="each read all"):
        list(tm.DataLoader(range(5), batch_sampler=[[0, 1]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 21}, "length 21.*length 20"),
        ({"kind": "sorted"}, "'sorted'.*'bucketed'"),
        ({"fingerprint": "0"}, "other sample lengths"),
        ({"version": 2}, "version 2"),
        ({"epoch": -1}, "damaged"),
        ({"stretches": [{"step_samples": 4, "drop_last": False, "samples": 24}]}, "no step ends"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    made = loader("bucketed", 20, 4)
    before = made.state_dict()
    with pytest.raises(DataError, match=message):
        made.load_state_dict(before | change)
    assert made.state_dict() == before


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_states_resume_in_their_order(kind):
    frozen = json.loads((FROZEN / "dataloader-v1.json").read_text())[kind]
    made = loader(kind, 23, 5)
    made.load_state_dict(frozen["state"])
    assert list(made) == frozen["rest"]
