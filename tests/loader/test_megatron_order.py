import json
from itertools import islice

import numpy as np
import pytest
from support import FROZEN, GOLDEN, write_corpus

import tokenmill as tm

FOLDER = GOLDEN / "megatron"
A, B = (str(FOLDER / "std" / f"corpus_{name}_text_document") for name in "ab")


def cases(name):
    return json.loads((FOLDER / f"{name}.json").read_text())["cases"]


def megatron(data=A, seq_length=8, batch_size=4, **options):
    options = {"seed": 1234, "num_samples": 100, **options}
    return tm.Loader(
        data, tm.Causal(seq_length), batch_size=batch_size, order="megatron", **options
    )


def rows(batches):
    return [row for b in batches for row in np.hstack([b.input_ids, b.targets[:, -1:]]).tolist()]


@pytest.mark.parametrize("case", cases("gpt_samples") + cases("blend"), ids=lambda c: c["name"])
def test_samples_are_megatrons(case):
    for number, expected in enumerate(case["splits"].values()):
        if expected is None:
            continue
        paths = case.get("corpora") or [case["corpus"]]
        data = [tm.Corpus(FOLDER / path).split(case["split"])[number] for path in paths]
        if case.get("weights"):
            data = dict(zip(data, case["weights"], strict=True))
        count = case["num_samples"][number]
        loader = megatron(data, case["seq_length"], 1, seed=case["seed"], num_samples=count)
        assert rows(loader) == expected["samples"]


@pytest.mark.parametrize("case", [case for case in cases("gpt_samples") if case["options"]])
def test_loss_positions_and_attention_are_megatrons(case):
    expected, length = case["splits"]["train"], case["seq_length"]
    objective = tm.Causal(length, eod_id=50256, create_attention_mask=True, **case["options"])
    options = {"batch_size": expected["length"], "seed": case["seed"], "order": "megatron"}
    batch = next(tm.Loader(FOLDER / case["corpus"], objective, **options))
    batch["attend_from"] = batch.attention_mask[:, 0].argmin(axis=2)
    for key in expected.keys() & {"loss_mask", "position_ids", "cu_seqlens", "attend_from"}:
        assert batch[key].tolist() == expected[key], key


@pytest.mark.parametrize("case", cases("sampler"), ids=lambda case: case["kind"])
def test_ranks_get_what_megatrons_samplers_give(tmp_path, case):
    corpus = write_corpus(tmp_path / "c", [range(case["total"] + 1)])
    items = rows(megatron(corpus, 1, 1, num_samples=None))
    for rank, expected in enumerate(case["batches_by_rank"]):
        loader = megatron(
            *(corpus, 1, case["micro_batch"] * case["world"]),
            num_samples=None,
            sampler=case["kind"].removesuffix("_sharded"),
            rank=rank,
            world_size=case["world"],
        )
        loader.load_state_dict({"consumed_samples": case["consumed"]})
        batches = loader if case["kind"] == "single" else islice(loader, len(expected))
        assert [[items.index(row) for row in rows([batch])] for batch in batches] == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore")
def test_random_blends_of_sentences_equal_megatron_cores(tmp_path, monkeypatch, seed):
    builder = pytest.importorskip("megatron.core.datasets.blended_megatron_dataset_builder")
    from types import SimpleNamespace

    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # It asks without a group.
    random = np.random.default_rng(seed)
    paths = [A, str(FOLDER / "std" / "sent_gpt2_text_sentence"), B]
    weights, length = random.uniform(0.1, 3, 3).tolist(), int(random.integers(2, 12))
    sizes = random.integers(50, 400, 2).tolist()
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=length,
        blend=(paths, weights),
        split="7,3",
        path_to_cache=str(tmp_path),
        tokenizer=SimpleNamespace(eod=50256, vocab_size=50257, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    built = builder.BlendedMegatronDatasetBuilder(GPTDataset, [*sizes, 0], lambda: True, config)
    for number, theirs in enumerate(built.build()[:2]):
        parts = [tm.Corpus(path).split("7,3")[number] for path in paths]
        data = dict(zip(parts, weights, strict=True))
        items = map(theirs.__getitem__, range(len(theirs)))
        expected = [[*item["tokens"].tolist(), int(item["labels"][-1])] for item in items]
        assert rows(megatron(data, length, 1, seed=seed, num_samples=sizes[number])) == expected


def test_a_state_resumes_on_other_ranks_and_batch_sizes_and_traces():
    whole = rows(megatron({A: 3, B: 1}, batch_size=1))
    first = megatron({A: 3, B: 1})
    assert rows(islice(first, 5)) == whole[:20]
    assert [row["samples"] for row in first.report()] == [15, 5]
    state = json.loads(json.dumps(first.state_dict()))
    assert state == json.loads((FROZEN / "loader-megatron-v1.json").read_text())
    for rank in range(3):
        later = megatron({A: 3, B: 1}, batch_size=6, rank=rank, world_size=3)
        later.load_state_dict(state)
        assert rows([next(later)]) == whole[20 + 2 * rank :][:2]
        later.load_state_dict(later.state_dict())
        traced = [
            [token for p in row for token in p.corpus[p.document][p.start : p.stop].tolist()]
            for row in later.trace(6)
        ]
        assert traced == whole[20 + 2 * rank :][:2]


def test_a_job_with_a_batch_size_ramp_moves_over():
    loader = megatron()
    loader.load_state_dict({"consumed_samples": 11, "step": 5})
    assert rows([next(loader)]) == rows(megatron(batch_size=1))[11:15]
    assert loader.step == 6
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(tm.TokenmillError, match="ran in Megatron"):
        loader.trace(5)


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ({}, {"num_samples": 200}, "num_samples was 100 and is now 200 .*another order"),
        ({}, {"data": B}, "data was"),
        (
            {"sampler": "cyclic"},
            {"sampler": "cyclic", "world_size": 2, "rank": 0},
            "1 and is now 2",
        ),
    ],
)
def test_a_change_is_refused(saved, now, message):
    with pytest.raises(tm.TokenmillError, match=message):
        megatron(**now).load_state_dict(megatron(**saved).state_dict(), allow_change=True)


def test_states_of_other_orders_and_damaged_ones_are_refused():
    plain, state = tm.Loader(A, tm.Causal(8), batch_size=4), megatron().state_dict()
    scattered = tm.Loader(A, tm.Causal(8), batch_size=4, scatter=1)
    for loader, wrong, message in [
        (plain, state, 'saved with order="megatron", and this loader has the default order'),
        (megatron(), plain.state_dict(), "saved with the default order"),
        (megatron(), scattered.state_dict(), "saved with scatter"),
        (plain, {"consumed_samples": 8}, 'needs order="megatron"'),
        (megatron(), {**state, "version": 2}, "version 2.*Upgrade"),
        (scattered, {**scattered.state_dict(), "version": 2}, "version 2.*Upgrade"),
        (megatron(), {**state, "step": 3}, "do not add up"),
        (megatron(), {"consumed_samples": -1}, "0 or more"),
        (megatron(), {"consumed_samples": 10**6}, "this order has"),
    ]:
        with pytest.raises(tm.TokenmillError, match=message):
            loader.load_state_dict(wrong)


@pytest.mark.parametrize("options", [{}, {"order": "megatron", "num_samples": 8}])
def test_a_corpus_rewritten_in_place_is_read_anew_and_nothing_is_cached(tmp_path, options):
    def loader():
        return tm.Loader(tmp_path / "c", tm.Causal(4), batch_size=8, **options)

    write_corpus(tmp_path / "c", [[1] * 20, [1] * 21])
    files, old = set(tmp_path.rglob("*")), loader()
    assert set(next(old).input_ids.flat) == {1}
    assert set(tmp_path.rglob("*")) == files
    write_corpus(tmp_path / "c", [[2] * 11, [2] * 30])
    assert set(next(loader()).input_ids.flat) == {2}
    with pytest.raises(tm.TokenmillError, match="does not fit this loader"):
        loader().load_state_dict(old.state_dict())


def test_a_split_without_a_sequence_is_named_and_not_repeated_for_ever(tmp_path):
    # 7% of ten documents is one, but 7% of their six sequences is none.
    corpus = write_corpus(tmp_path / "c", [[1] * 9] * 5 + [[]] * 4 + [[1] * 9])
    with pytest.raises(tm.TokenmillError, match=r"validation split.* 0 tokens in 0 sequences"):
        megatron(corpus.split("93,7")[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {A: 1, B: 1}, "num_samples": None}, "needs num_samples"),
        ({"sampler": "cyclc"}, "Did you mean cyclic"),
        ({"epochs": 2}, "epochs"),
        ({"scatter": 1}, "scatter"),
        ({"batch_size": 1000}, "not full"),
        ({"seq_length": 9999, "num_samples": None}, "needs 10000"),
    ],
)
def test_what_megatron_cannot_do_is_refused(options, message):
    with pytest.raises(tm.TokenmillError, match=message):
        megatron(**options)
