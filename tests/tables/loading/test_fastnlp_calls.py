"""What a user who comes from fastNLP calls, and expects."""

import contextlib
import copy
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from threading import Barrier, BrokenBarrierError

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

import tokenmill as tm
from tokenmill.core import keys

ROWS = list(range(20))
ORDERS = {
    "loader": lambda: tm.DataLoader(ROWS, 2, shuffle=True, collate_fn=list),
    "batches": lambda: tm.RandomBatchSampler(ROWS, 2),
    "bucketed": lambda: tm.BucketedBatchSampler(ROWS, ROWS, 2),
    "mixed": lambda: tm.MixDataLoader(
        {"a": ROWS[:8], "b": ROWS[8:]}, "mix", list, "rand", batch_size=2
    ),
}


def rows_of(batches, count=None):
    return list(chain.from_iterable(islice(batches, count)))


@pytest.mark.parametrize("look", [1, None], ids=["one batch", "a whole pass"])
@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
def test_a_look_at_the_data_does_not_make_a_resumed_epoch_repeat(make, look):
    first, resumed = make(), make()
    first.set_epoch(0)
    rows_of(first, look)
    seen = rows_of(first, 5)
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert sorted(seen + rows_of(resumed)) == ROWS


@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
def test_a_chosen_epoch_lasts_until_a_pass_ends(make):
    unchosen, chosen = make(), make()
    epochs = [rows_of(unchosen) for _ in range(4)]
    chosen.set_epoch(1)
    rows_of(chosen, 1)
    assert [rows_of(chosen), rows_of(chosen, 5)] == [epochs[1], epochs[2][:10]]
    unchosen.load_state_dict(chosen.state_dict())
    unchosen.set_epoch(3)
    assert rows_of(unchosen) == rows_of(chosen) == epochs[3]


def test_a_state_at_every_step_does_not_hash_the_data_again(monkeypatch):
    rows = list(range(5000))
    loaders = [
        tm.DataLoader(rows, sampler=tm.SortedSampler(rows, rows)),
        tm.DataLoader(rows, batch_sampler=tm.BucketedBatchSampler(rows, rows)),
        tm.DataLoader(rows, sampler=rows),
        tm.MixDataLoader({"a": rows}, sampler={"a": tm.SortedSampler(rows, rows)}),
    ]
    states = [loader.state_dict() for loader in loaders]
    hashed, hash_of = [], keys.xxhash.xxh3_128_hexdigest
    monkeypatch.setattr(keys.xxhash, "xxh3_128_hexdigest", lambda b: hashed.append(b) or hash_of(b))
    assert [loader.state_dict() for loader in loaders] == states
    assert sum(map(len, hashed)) < 500


@pytest.mark.parametrize(
    "name", ["training", "trainset", "trainData", "TrainSet", "subtrain", "pretrain", "train_dev"]
)
def test_training_splits_shuffle_under_any_name(name):
    loaders = tm.prepare_dataloader({name: ROWS, "dev": ROWS}, 20, collate_fn=list)
    assert rows_of(loaders[name]) != ROWS == rows_of(loaders["dev"])


@pytest.mark.parametrize("name", ["pretrain_dev", "trainingTestSet", "constrained-valid"])
def test_a_held_out_split_with_train_in_its_name_is_named(name, caplog):
    assert rows_of(tm.prepare_dataloader({name: ROWS}, collate_fn=list)[name]) == ROWS
    assert f"{name!r} is taken for evaluation" in caplog.text


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [6, 6, 6, 2]), (True, [6, 6, 6])])
def test_random_batches_are_the_random_samplers_order(drop_last, sizes):
    sampler = tm.RandomBatchSampler(ROWS, 6, True, drop_last, 3)
    loader = tm.DataLoader(ROWS, batch_sampler=copy.deepcopy(sampler), collate_fn=list)
    batches = list(sampler)
    assert list(map(len, batches)) == sizes and len(sampler) == len(loader) == len(sizes)
    assert rows_of(batches) == list(tm.RandomSampler(ROWS, seed=3))[: sum(sizes)]
    assert list(loader) == batches != list(sampler)
    assert rows_of(tm.RandomBatchSampler(ROWS, shuffle=False)) == ROWS


@pytest.mark.parametrize(("pad", "count", "distinct"), [(True, 9, 8), (False, 6, 6), (None, 8, 8)])
def test_random_batches_resume_on_other_ranks_and_batch_sizes(pad, count, distinct):
    before = [tm.RandomBatchSampler(ROWS, 3).set_distributed(2, rank) for rank in range(2)]
    seen = rows_of(rows_of(sampler, 2) for sampler in before)
    rest = []
    for rank in range(3):
        sampler = tm.RandomBatchSampler(ROWS, 2, seed=9).set_distributed(3, rank, pad)
        sampler.load_state_dict(json.loads(json.dumps(before[1].state_dict())))
        rest += rows_of(sampler)
    assert (len(rest), len(set(rest) - set(seen))) == (count, distinct)
    with pytest.raises(tm.TokenmillError, match="kind"):
        tm.RandomSampler(ROWS).load_state_dict(before[0].state_dict())


TORCH_SAMPLERS = {
    "random": torch_data.RandomSampler,
    "own generator": lambda rows: torch_data.RandomSampler(rows, generator=torch.Generator()),
    "subset": lambda rows: torch_data.SubsetRandomSampler(range(len(rows))),
    "weighted": lambda rows: torch_data.WeightedRandomSampler([1] * len(rows), len(rows), False),
    "distributed": lambda rows: torch_data.DistributedSampler(rows, 1, 0),
}


@pytest.mark.parametrize("mode", ["sequential", "polling", "mix"])
@pytest.mark.parametrize("kind", TORCH_SAMPLERS.values(), ids=TORCH_SAMPLERS)
def test_torchs_samplers_mix_and_resume_on_other_ranks(kind, mode):
    def make(**ranks):
        sets = {"a": ROWS[:8], "b": ROWS[8:]}
        samplers = {"a": torch_data.SequentialSampler(sets["a"]), "b": kind(sets["b"])}
        return tm.MixDataLoader(sets, mode, list, samplers, batch_size=2, **ranks)

    generators = torch.get_rng_state().tolist(), random.getstate()
    loader = make()
    first, second = rows_of(loader), rows_of(loader)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    assert first != second and sorted(first) == sorted(second) == ROWS
    assert [row for row in first if row < 8] == ROWS[:8]
    seen = rows_of(loader, 7)
    for rank in range(2):
        torch.rand(1)
        resumed = make(rank=rank, world_size=2, training=False)
        resumed.load_state_dict(loader.state_dict())
        seen += rows_of(resumed)
    assert sorted(seen) == ROWS


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (torch_data.DistributedSampler(ROWS, 2, 0), "one of 2 ranks"),
        (torch_data.BatchSampler(ROWS, 2, False), "single indices"),
        (tm.RandomBatchSampler(ROWS), "single indices"),
        (torch_data.RandomSampler(ROWS[:5]), "made for 5 rows"),
        (iter(ROWS), "equally long"),
    ],
)
def test_a_sampler_that_cannot_be_mixed_is_refused(sampler, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.MixDataLoader({"a": ROWS}, sampler={"a": sampler})


def test_a_bundle_holds_torchs_data_sets():
    numbers = torch_data.TensorDataset(torch.arange(20))
    table = tm.DataSet({"x": ["a"]})
    bundle = tm.DataBundle(datasets={"train": numbers, "dev": numbers, "test": table})
    loaders = tm.prepare_torch_dataloader(bundle, 20)
    train, dev = (next(iter(loaders[name]))[0].tolist() for name in ("train", "dev"))
    assert train != dev == sorted(train) == ROWS
    assert "TensorDataset" in repr(bundle) and bundle.get_dataset("dev") is numbers
    for change in (
        lambda: bundle.apply(len, "n"),
        lambda: bundle.set_ignore("x"),
        lambda: bundle.drop(bool, inplace=False),
    ):
        with pytest.raises(tm.TokenmillError, match="'train' is a TensorDataset"):
            change()
    assert table.get_field_names() == ["x"]


def test_no_collate_fn_is_the_frameworks_default():
    rows = [(np.full(2, n), [n, -n]) for n in range(3)]
    arrays, lists = next(iter(tm.TorchDataLoader(rows, collate_fn=None)))
    assert arrays.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert [part.tolist() for part in lists] == [[0, 1, 2], [0, -1, -2]]  # Torch transposes lists.
    assert next(iter(tm.DataLoader(rows, collate_fn=None)))[0].tolist() == arrays.tolist()


def test_threads_that_share_a_pass_get_each_batch_once():
    def slowly(rows):
        with contextlib.suppress(BrokenBarrierError):
            meeting.wait(0.05)  # Lets in any other thread that can get this far.
        return rows

    meeting = Barrier(2)
    batches = iter(tm.DataLoader(ROWS, 2, collate_fn=slowly))
    with ThreadPoolExecutor(3) as pool:
        assert sorted(rows_of(pool.map(rows_of, [batches] * 3))) == ROWS


def test_field_arrays_are_views_of_the_columns():
    data = tm.DataSet({"x": [[1], [2]], "y": [0, 1]})
    assert list(data.field_arrays) == list(data.get_all_fields()) == ["x", "y"]
    data.field_arrays["y"][0] = 5
    data.field_arrays["x"].content = [[3], [4]]
    assert list(data) == [{"x": [3], "y": 5}, {"x": [4], "y": 1}] and data.get_length() == 2
    with pytest.raises(TypeError):
        data.field_arrays["z"] = data["y"]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data["y"].content.__setitem__(0, 5),
        lambda data: data["y"].content.append(5),
        lambda data: random.shuffle(data["y"].content),
        lambda data: data["x"].content[0].append(5),
        lambda data: data["z"].content[0].update(a=5),
        lambda data: data["z"].content[1]["a"].fill(5),
    ],
)
def test_a_change_to_content_raises(change):
    data = tm.DataSet({"x": [[1], [2]], "y": [0, 1], "z": [{"a": 1}, {"a": np.zeros(1)}]})
    with pytest.raises(ValueError, match=r"content is a copy|read-only"):
        change(data)


def test_content_serves_as_a_list_and_its_copies_are_plain():
    data = tm.DataSet({"x": [[1], [2, 3]]})
    content = data["x"].content
    assert json.dumps(content) == "[[1], [2, 3]]"
    assert tm.Collator().set_pad("_single")(content).tolist() == [[1, 0], [2, 3]]
    for twin in copy.deepcopy(content), pickle.loads(pickle.dumps(content)):
        twin[0].append(4)
    data["again"] = content
    assert type(data[0]["again"]) is list and data["again"] == data["x"] == [[1], [2, 3]]
