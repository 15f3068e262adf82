import itertools
import pickle
import random
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.tables.loading.fetching import pin


@pytest.fixture
def table():
    rows = range(10)
    made = tm.DataSet({"ids": [[n] * (n % 3 + 1) for n in rows], "y": rows, "text": ["a", "b"] * 5})
    made.set_pad("ids", -1)
    made.set_ignore("text")
    return made


def labels(loader):
    return [int(label) for batch in loader for label in batch["y"]]


def test_flat_columns_give_what_the_collator_gives_for_rows(table):
    table.add_field("deep", [{"a": [[1.5] * n], "b": str(n)} for n in range(10)])
    loader = tm.DataLoader(table, 4, True, backend="raw")
    assert loader.get_batch_indices() is None
    for batch in loader:
        assert batch == loader.collate_fn([table[row] for row in loader.get_batch_indices()])
        assert batch["y"] == loader.cur_batch_indices
        assert list(batch) == ["ids", "y", "deep"]


def test_the_torch_loader_gives_tensors_and_has_the_documented_defaults(table):
    import torch

    loader = tm.TorchDataLoader(table)
    assert next(iter(loader))["ids"].dtype == torch.int64
    expected = {
        "batch_size": 16,
        "shuffle": False,
        "drop_last": False,
        "batch_sampler": None,
        "num_workers": 0,
        "prefetch_factor": 2,
        "worker_init_fn": None,
        "generator": None,
        "pin_memory": False,
        "persistent_workers": False,
        "timeout": 0,
        "dataset": table,
    }
    assert {name: getattr(loader, name) for name in expected} == expected


def test_the_collator_is_a_copy_and_stays_a_picklable_collator(table):
    loader = tm.DataLoader(table, 2, backend="raw").set_pad("ids", 9).set_ignore("y")
    assert next(iter(loader)) == {"ids": [[0, 9], [1, 1]]}
    assert isinstance(pickle.loads(pickle.dumps(loader.collate_fn)), tm.Collator)
    assert table.collator.input_fields["ids"]["pad_val"] == -1
    assert table.collator.backend == "numpy"


@pytest.mark.parametrize("form", [list, lambda table: table])
def test_a_custom_function_gets_whole_rows_and_cannot_corrupt_them(table, form):
    def extend(rows):
        for row in rows:
            row["ids"].extend([0, 0])
        return rows

    data = form(table)
    loader = tm.DataLoader(data, 1, collate_fn=extend)
    for _ in range(2):
        assert next(iter(loader)) == [{"ids": [0, 0, 0], "y": 0, "text": "a"}]
    assert loader.collate_fn is extend
    with pytest.raises(ConfigError, match="custom collate_fn"):
        loader.set_pad("ids")


def test_changing_a_batch_leaves_the_rows_alone():
    rows = [{"words": ["a"]}]
    next(iter(tm.DataLoader(rows)))["words"][0].append("b")
    assert rows == [{"words": ["a"]}]


def test_errors_name_the_row_of_the_data_set():
    rows = [{"x": 1}] * 7 + [{}]
    with pytest.raises(DataError, match="'x' is missing from row 7"):
        list(tm.DataLoader(rows, 4))


def test_the_seed_chooses_the_shuffle_and_each_pass_differs(table):
    first, same, other = (tm.DataLoader(table, shuffle=True, seed=seed) for seed in (1, 1, 2))
    order = labels(first)
    assert labels(other) != order == labels(same) != labels(first)


def test_samplers_override_shuffle_and_batch_size(table):
    assert labels(tm.DataLoader(table, 2, True, [3, 1, 2], drop_last=True)) == [3, 1]
    loader = tm.DataLoader(table, 1, True, [0], [[4, 5, 6], np.array([7])], backend="raw")
    assert ([batch["y"] for batch in loader], len(loader)) == ([[4, 5, 6], [7]], 2)
    endless = tm.DataLoader(table, 2, sampler=itertools.cycle([1, 2, 3]))
    assert labels(itertools.islice(endless, 3)) == [1, 2, 3] * 2


def test_torchs_distributed_sampler_follows_the_epoch_and_resumes(table):
    from torch.utils.data import DistributedSampler

    def make(size):
        return tm.DataLoader(
            table, size, sampler=DistributedSampler(table, 2, 1), rank=1, world_size=2
        )

    unbroken, first, second = make(2), make(2), make(3)
    orders = [labels(unbroken), labels(unbroken)]
    first.set_epoch(1)
    head = labels(itertools.islice(first, 1))
    second.load_state_dict(first.state_dict())
    assert orders[0] != orders[1] == head + labels(second)
    for epoch in 5, 7:  # An epoch set on the sampler itself stands.
        unbroken.sampler.set_epoch(epoch)
        assert (labels(unbroken), unbroken.sampler.epoch) == (list(unbroken.sampler), epoch)
    with pytest.raises(DataError, match="on 2 ranks"):
        tm.DataLoader(table, sampler=DistributedSampler(table, 3, 1)).load_state_dict(
            first.state_dict()
        )


def test_a_custom_sampler_that_does_not_repeat_itself_cannot_resume(table):
    def make(seed):
        return tm.DataLoader(table, 4, sampler=iter(random.Random(seed).sample(range(10), 10)))

    first, same, other = make(0), make(0), make(1)
    head = labels(itertools.islice(first, 1))
    same.load_state_dict(first.state_dict())
    assert head + labels(same) == labels(make(0))
    other.load_state_dict(first.state_dict())
    with pytest.raises(DataError, match="does not repeat"):
        list(other)


def test_endless_runs_on_but_does_not_hang_on_nothing(table):
    assert labels(itertools.islice(tm.DataLoader(table, endless=True), 2)) == [*range(10)] * 2
    with pytest.raises(DataError, match="no batch"):
        list(tm.DataLoader(table, drop_last=True, endless=True))


def test_an_abandoned_pass_raises_but_an_evaluation_twin_disturbs_nothing(table):
    loader = tm.DataLoader(table, 4)
    old = iter(loader)
    next(old)
    assert labels(loader.for_evaluation()) == [*range(10)]
    assert next(old)["y"].tolist() == [4, 5, 6, 7]
    list(loader)
    with pytest.raises(ConfigError, match="abandoned"):
        next(old)


def test_rows_added_later_are_not_missed(table):
    own, given = tm.DataLoader(table), tm.DataLoader(table, sampler=tm.RandomSampler(table))
    table.append({"ids": [1], "y": 10, "text": ""})
    assert labels(own) == [*range(11)]
    with pytest.raises(DataError, match="made for 10 rows"):
        list(given)
    with pytest.raises(DataError, match="from 11 rows to 10 during a pass"):
        for _ in own:
            table.delete_instance(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"backend": "troch"}, "Did you mean torch"),
        ({"backend": "troch", "collate_fn": list}, "Did you mean torch"),
        ({"collate_fn": None}, "collate_fn is None"),
        ({"sampler": [10]}, "index 10"),
        ({"sampler": [0.5]}, "whole numbers"),
        ({"sampler": [[0]]}, "Pass it as batch_sampler"),
        ({"batch_sampler": [0]}, "Pass it as sampler"),
        ({"timeout": -1}, "timeout is -1"),
        ({"pin_memory": True}, "pins torch tensors"),
        ({"multiprocessing_context": "spwan"}, "Did you mean spawn"),
    ],
)
def test_bad_arguments_are_named(table, options, message):
    with pytest.raises(tm.TokenmillError, match=message):
        list(tm.DataLoader(table, **options))


def test_what_would_have_no_effect_is_refused(table):
    with pytest.raises(ConfigError, match="shuffle is fixed"):
        tm.DataLoader(table).shuffle = True
    with pytest.raises(ConfigError, match="makes torch batches"):
        tm.TorchDataLoader(table, backend="numpy")


def test_what_has_no_numbered_rows_is_refused(table):
    for given, remedy in [
        ({"y": [1, 2]}, "DataSet first"),
        (tm.DataBundle(datasets={"train": table}), "prepare_dataloader"),
        (table.to_pandas(), "from_pandas"),
    ]:
        with pytest.raises(ConfigError, match=remedy):
            tm.DataLoader(given)


def test_pinning_reaches_every_part_of_a_batch():
    class Custom:
        def pin_memory(self):
            return "pinned"

    pair = namedtuple("pair", "left right")
    assert pin({"a": [pair(Custom(), "text")]}) == {"a": [pair("pinned", "text")]}


def test_pin_memory_works_with_or_without_cuda(table):
    import torch

    batch = next(iter(tm.TorchDataLoader(table, pin_memory=True)))
    assert batch["y"].is_pinned() == torch.cuda.is_available()


def test_workers_import_no_framework():
    code = """import sys, tokenmill as tm
assert len(list(tm.DataLoader(tm.DataSet({"x": [1, 2]}), 1, True, num_workers=1))) == 2
assert not {"torch", "paddle", "jax"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("shuffle", "expected"),
    [
        (None, {"train", "en_train2"}),
        (True, {"train", "en_train2"}),
        (False, set()),
        (["dev"], {"dev"}),
    ],
)
def test_only_training_splits_shuffle_unless_others_are_named(table, shuffle, expected):
    bundle = dict.fromkeys(["train", "en_train2", "dev", "pretrain_dev"], table)
    loaders = tm.prepare_dataloader(bundle, shuffle=shuffle)
    assert {name for name in bundle if labels(loaders[name]) != [*range(10)]} == expected


@pytest.mark.parametrize("backend", ["torch", "paddle", "jittor", "oneflow"])
def test_prepare_keeps_drop_last_for_training_and_returns_every_loader(table, backend):
    bundle = tm.DataBundle(datasets={"train": table, "dev": table})
    prepare = getattr(tm, f"prepare_{backend}_dataloader")
    loaders = prepare(bundle, 4, drop_last=True, non_train_batch_size=3)
    assert {name: len(loader) for name, loader in loaders.items()} == {"train": 2, "dev": 4}
    assert type(loaders["dev"]) is getattr(tm, f"{backend.title()}DataLoader")
    assert loaders["dev"].collate_fn.backend == backend
    assert len(tm.prepare_dataloader(table, 4, backend=backend, drop_last=True)) == 2
    assert not prepare(table).shuffle


def test_prepare_refuses_a_shared_sampler(table):
    splits = {"train": table, "dev": table}
    with pytest.raises(ConfigError, match="cannot serve"):
        tm.prepare_dataloader(splits, sampler=[0])
    loaders = tm.prepare_dataloader(splits, sampler={"train": [2]}, non_train_sampler=[3])
    assert list(map(labels, loaders.values())) == [[2], [3]]


SETS = {"a": [0, 1, 2], "b": [10, 11, 12, 13, 14, 15]}


@pytest.mark.parametrize(
    ("mode", "ratio", "expected"),
    [
        ("sequential", None, [[0, 1], [2], [10, 11], [12, 13], [14, 15]]),
        ("polling", None, [[0, 1], [10, 11], [2], [12, 13], [14, 15]]),
        ("mix", None, [[10, 0], [11, 12], [1, 13], [14, 2], [15]]),
        ("polling", "truncate_to_least", [[0, 1], [10, 11], [2], [12]]),
        ("polling", "pad_to_most", [[0, 1], [10, 11], [2, 0], [12, 13], [1, 2], [14, 15]]),
        ("sequential", {"a": 1.5, "b": 0.5}, [[0, 1], [2, 0], [10, 11], [12]]),
    ],
)
def test_mixing_modes_and_ratios(mode, ratio, expected):
    loader = tm.MixDataLoader(SETS, mode, batch_size=2, ds_ratio=ratio, backend="raw")
    assert (list(loader), len(loader)) == (expected, len(expected))


def test_mixed_sets_keep_their_own_collators(table):
    other = table[:2]
    other.set_pad("ids", 7)
    sets = {"a": table[:2], "b": other}
    loader = tm.MixDataLoader(sets, backend="raw", num_workers=1)
    assert [batch["ids"][0] for batch in loader] == [[0, -1], [0, 7]]
    assert list(tm.MixDataLoader(sets, collate_fn={"a": len, "b": type})) == [2, list]
    with pytest.raises(ConfigError, match="collated differently"):
        tm.MixDataLoader(sets, "mix")
