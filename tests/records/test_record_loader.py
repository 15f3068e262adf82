import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import pytest
from support import shared_file, tiny_tokenizer

import tokenmill as tm
from tokenmill.records.buckets import fitted_bounds

FROZEN = Path(__file__).parents[1] / "frozen" / "record-loader-v1.json"
ONCE = {"require_sequential_order": True, "repeat_count": 1}
MIXTURE = [("iota:23", 3), ("iota:7", 1)]


def numbered(record):
    length = int(record) % 11 - 1  # -1 and 9 are dropped.
    return {"n": int(record), "ids": [1] * length}, length


def loader(pattern="iota:50", processor=numbered, bounds=(4, 8), limits=(3, 2), **options):
    return tm.RecordLoader(
        pattern, processor, bucket_upper_bound=bounds, bucket_batch_limit=limits, **options
    )


def take(batches, count=None):
    return [batch.transform(np.ndarray.tolist) for batch in islice(batches, count)]


def keys_of(keys, **options):
    batches = loader(f"iota:{len(keys)}", lambda n: ({}, keys[int(n)]), **ONCE | options)
    return [batch.bucket_keys.tolist() for batch in batches], batches.counts()


def test_lingvos_worked_example():
    batches, counts = keys_of([4, 5, 9, 1, 8, 2, 3])
    assert batches == [[5, 8], [4, 1, 2], [3]]
    assert counts == [{"records": 7, "read": 7, "dropped_by_processor": 0, "dropped_too_long": 1}]


def test_partial_buckets_wait_across_epochs_and_leave_in_bucket_order():
    assert keys_of([5, 0], repeat_count=3)[0] == [[5, 5], [0, 0, 0], [5]]
    assert keys_of([5, 0])[0] == [[0], [5]]


def test_flushing_counts_accepted_records_alone():
    batches, [counts] = keys_of([5, -1, 9, 1, 2, 3, 4], flush_every_n=3)
    assert batches == [[1, 2], [5], [3, 4]]
    assert counts["dropped_by_processor"] == counts["dropped_too_long"] == 1


def test_adjusted_bounds_part_the_lengths_seen():
    keys, buckets = [1, 4, 1, 1, 4, 4], {"bounds": [4, 5], "limits": [3, 3]}
    assert keys_of(keys, **buckets)[0] == [[1, 4, 1], [1, 4, 4]]
    assert keys_of(keys, bucket_adjust_every_n=2, **buckets)[0] == [[1, 1, 1], [4, 4, 4]]


def test_fitted_bounds_pad_least():
    draw = random.Random(0)
    for _ in range(100):
        keys, count = draw.choices(range(10), k=draw.randint(1, 20)), draw.randint(1, 4)

        def size(bounds, keys=keys):
            return sum(min(bound for bound in bounds if bound >= key) for key in keys)

        fitted = fitted_bounds(Counter(keys), count, 9)
        assert (len(fitted), fitted[-1], fitted) == (count, 9, sorted(fitted))
        assert size(fitted) == min(size([*some, 9]) for some in combinations(range(9), count - 1))


def test_each_epoch_is_a_new_seeded_permutation():
    def order(seed):
        batches = loader("iota:20", lambda n: ({"n": int(n)}, 0), [0], [20], seed=seed)
        return [batch.n for batch in take(batches, 2)]

    first, second = order(0)
    assert sorted(first) == sorted(second) == list(range(20))
    assert [first, second] == order(0)
    assert len({tuple(each) for each in (first, second, *order(1))}) == 4


@pytest.mark.parametrize("within", [False, True])
def test_weights_are_shares_whatever_the_sizes(within):
    def process(record, source_id):
        return {"origin": source_id}, 1

    sources = [("iota:2", 0.75), ("iota:9", 0), ("iota:999", 0.25)]
    batches = take(loader(sources, process, [1], [4], use_within_batch_mixing=within), 20)
    assert all(batch.origin == batch.source_id for batch in batches)
    assert Counter(source for batch in batches for source in batch.source_id) == {0: 60, 2: 20}
    assert {len(set(batch.source_id)) for batch in batches} == {2 if within else 1}


def test_fields_are_padded_to_the_longest_in_the_batch_or_to_the_last_bound():
    def process(record):
        size = int(record) + 1
        source = {"frames": np.ones((2, size)), "paddings": [0.0] * size}
        return {"src": source, "ids": [7] * size, "pair": [1, 2], "text": record}, size

    options = ONCE | {
        "padding_axis": {"src.frames": 1, "pair": None},
        "padding_value": {"src.frames": -1},
    }
    [batch] = loader("iota:2", process, **options)
    assert batch.src.frames[0].tolist() == [[1, -1], [1, -1]]
    assert batch.src.paddings.tolist() == [[0, 1], [0, 0]]
    assert (batch.ids.tolist(), batch.text) == ([[7, 0], [7, 7]], ["0", "1"])
    [batch] = loader("iota:2", process, pad_to_max_seq_length=True, **options)
    assert batch.src.frames[0].tolist() == [[1] + [-1] * 7] * 2
    assert (batch.src.paddings.sum(), batch.ids.shape, batch.pair.shape) == (13, (2, 8), (2, 2))
    with pytest.raises(tm.TokenmillError, match=r"record 2: the field 'src.frames' is 2 long"):
        list(loader("iota:2", process, pad_to_max_seq_length=1, **options))
    with pytest.raises(tm.TokenmillError, match=r"record 1: .* shape \[2, 1\]"):
        list(loader("iota:2", process, padding_axis={"src.frames": 0}, **ONCE))


def test_a_tokenizer_gives_ids_labels_and_paddings(tmp_path):
    texts, tokenizer = ["a longer line", "", "short"], tiny_tokenizer()
    (tmp_path / "a").write_text("\n".join(texts))
    [batch] = take(loader(f"text:{tmp_path}/a", tokenizer, [99], [3], **ONCE))
    expected = tm.ids_labels_paddings(tokenizer, texts, 99, pad_to_max_length=False)
    assert batch.pop("bucket_keys") == (1 - expected.paddings).sum(1).tolist()
    assert [batch] == take([expected])


def test_lingvos_translation_records_make_a_batch():
    def process(record):
        example = tm.decode_example(record)
        return example, len(example["source_id"])

    [batch] = loader(f"tfrecord:{shared_file('golden/lingvo/examples.tfrecord')}", process, **ONCE)
    assert batch.source_id[0, :3].tolist() == [48, 3338, 2]


def test_what_the_hook_returns_reaches_the_backend():
    import torch

    def hook(batch):
        return batch.ids, {"twice": 2 * batch.n}

    ids, more = next(iter(loader(batch_hook=hook, backend="torch", **ONCE)))
    assert torch.equal(more["twice"], torch.tensor([2, 4, 6]))
    assert torch.equal(ids, torch.tensor([[0, 0], [1, 0], [1, 1]]))


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_count": 2},
        {"flush_every_n": 4, "bucket_adjust_every_n": 7},
        {"pattern": MIXTURE, "flush_every_n": 5},
        {"pattern": MIXTURE, "use_within_batch_mixing": True, "bucket_adjust_every_n": 3},
    ],
)
def test_a_resume_after_any_batch_changes_nothing(options):
    whole = loader(**options)
    expected, state = take(whole, 40), loader(**options).state_dict()
    for batch in expected:
        resumed = loader(**options)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert take(resumed, 1) == [batch]
        state = resumed.state_dict()
    assert state == whole.state_dict()


def test_a_frozen_state_resumes():
    frozen = json.loads(FROZEN.read_text())
    resumed = loader(MIXTURE, flush_every_n=8, bucket_adjust_every_n=10)
    resumed.load_state_dict(frozen["state"])
    assert [batch.n for batch in take(resumed, 8)] == frozen["next"]


def test_ranks_share_each_batch_and_another_number_of_them_resumes():
    first = loader(repeat_count=1, rank=0, world_size=1)
    seen = [n for batch in take(first, 4) for n in batch.n]
    ranks = [loader(repeat_count=1, rank=rank, world_size=3) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(first.state_dict())
    steps = list(zip(*map(list, ranks), strict=True))
    assert all(len({batch.ids.shape[1] for batch in step}) == 1 for step in steps)
    assert {len(batch.n) for batch in steps[0]} in ({2}, {3})
    seen += [n for step in steps for batch in step for n in batch.n]
    assert sorted(seen) == [n for n in range(50) if 0 < n % 11 < 10]
    assert ranks[0].state_dict() == ranks[2].state_dict()


def test_a_change_must_be_allowed_and_loses_no_example():
    first = loader(repeat_count=1)
    seen = [n for batch in take(first, 4) for n in batch.n]
    other = loader(bounds=[2, 5, 8], limits=[1, 4, 2], repeat_count=1)
    with pytest.raises(tm.TokenmillError, match=r"bucket_upper_bound was \[4, 8\]"):
        other.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict(), allow_change=True)
    seen += [n for batch in other for n in batch.n]
    assert sorted(seen) == [n for n in range(50) if 0 < n % 11 < 10]


def test_sources_are_known_by_their_content():
    first, other = loader(MIXTURE), loader([("iota:5", 1), ("iota:23", 1)])
    take(first, 6)
    with pytest.raises(tm.TokenmillError, match="other records"):
        other.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict(), allow_change=True)
    assert [each["read"] for each in other.counts()] == [0, first.counts()[0]["read"]]


def test_damaged_states_and_a_changed_processor_are_refused():
    first = loader(**ONCE)
    take(first, 2)
    state = first.state_dict()
    far = [{**state["buckets"][0], "waiting": [[0, 50, 1]]}]
    for change in {"format": "x"}, {"version": 2}, {"mixed": -1}, {"buckets": []}, {"buckets": far}:
        with pytest.raises(tm.TokenmillError, match="state"):
            loader(**ONCE).load_state_dict(state | change)
    with pytest.raises(tm.TokenmillError, match="record 5 had the key 3, and now has 1"):
        loader(processor=lambda record: ({}, 1), **ONCE).load_state_dict(state)


def test_a_finished_pass_starts_again_but_its_state_does_not():
    once, resumed = loader(**ONCE), loader(**ONCE)
    assert take(once) == take(once) != []
    resumed.load_state_dict(once.state_dict())
    assert take(resumed) == []


def test_a_processors_error_names_the_line_and_skips_nothing(tmp_path):
    (tmp_path / "a").write_text("1\nx\n3\n")
    batches = loader(f"text:{tmp_path}/a", **ONCE)
    for _ in range(2):
        with pytest.raises(tm.TokenmillError, match="a, line 2: the processor raised ValueError"):
            list(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": [8, 4]}, "ascending"),
        ({"limits": [1]}, "a limit for each"),
        ({"limits": [1, 0]}, r"bucket_batch_limit\[1\] is 0"),
        ({"pattern": [("iota:3", -1)]}, "a weight of 0 or more"),
        ({"pattern": MIXTURE, "repeat_count": 1}, "repeat for ever"),
        ({"pattern": "iota:0"}, "no record in"),
        ({"processor": lambda record: ({}, 9)}, "Every record of iota:50 is dropped"),
        ({"processor": lambda record: ({}, 1.0)}, "an integer bucket key"),
        ({"processor": lambda record: ({record: 1}, 1)}, r"missing from row 1 \(iota:50, record"),
        ({"processor": lambda record: ({"bucket_keys": 1}, 1)}, "another name"),
        ({"padding_value": {"id": 1}}, "Did you mean ids"),
        ({"padding_axis": {"ids": 1}}, "has 1 axes"),
        ({"batch_hook": lambda batch: None}, "Return the batch"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(tm.TokenmillError, match=message):
        take(loader(**options), 1)


def test_a_processor_may_fill_the_same_example_again():
    example = {"n": np.zeros(1, int), "nested": {"ids": [0]}}

    def refill(record):
        example["n"][0] = example["nested"]["ids"][0] = int(record)
        return example, 1

    [batch] = loader("iota:3", refill, **ONCE)
    assert batch.n.tolist() == batch.nested.ids.tolist() == [[0], [1], [2]]


def test_threads_that_share_a_loader_get_each_batch_once():
    def slowly(record):
        time.sleep(0.001)  # Lets the other threads run.
        return numbered(record)

    shared = loader(processor=slowly)
    with ThreadPoolExecutor(3) as pool:
        batches = [batch for part in pool.map(take, [shared] * 3, [6] * 3) for batch in part]
    assert sorted(batches, key=str) == sorted(take(loader(), 18), key=str)
