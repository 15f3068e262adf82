"""The lm.* experiments: every family learns, resumes, is scored, and starts from other weights."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from support import make_corpus, run_cli, write_corpus

import tokenmill as tm
from tokenmill.core.ranks import Ranks
from tokenmill.objectives.cloze import Cloze
from tokenmill.runs.checksums import write_checksums

SMALL = {"data.split": "8,1,1", "data.seq_length": 40, "data.batch_size": 4, "model.hidden": 32}
SMALL |= {"model.layers": 1, "train.precision": "fp32", "train.eval_batches": 2}
SENTENCES = ["the mill stands by the river.", "its wheel turns all day!", "who brings the grain?"]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("corpora"), random.Random(0)
    texts = [" ".join(draw.choices(SENTENCES, k=6)) for _ in range(100)]
    pairs = [{"q": f"is {n} even? ", "text": "no" if n % 2 else "yes"} for n in range(60)]
    return {
        "web": make_corpus(folder, texts, "web").path,
        "held": make_corpus(folder, texts[:9], "held").path,
        "parity": make_corpus(folder, pairs, "parity", prompt_key="q").path,
        "few": make_corpus(folder, pairs[:20], "few", prompt_key="q").path,
    }


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train(name, folder, corpus, steps, allow_change=False, **more):
    settings = {**SMALL, "data.train": corpus, "train.steps": steps, **more}
    tm.run_experiment(f"lm.{name}", folder, settings, allow_change=allow_change)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(lines):
    return [line["loss"] for line in lines if "lr" in line]


def scores(lines):
    return {line["set"]: line for line in lines if "set" in line}


@pytest.mark.parametrize("family", ["gpt", "llama", "xl", "lstm", "glm"])
def test_each_family_learns_more_than_the_tokens_frequencies(tmp_path, corpora, family):
    steps = 250 if family == "glm" else 50
    found = scores(train(f"{family}.Tiny", tmp_path, corpora["web"], steps, **{"train.lr": 0.01}))
    counts = np.bincount(np.concatenate(list(tm.Corpus(corpora["web"]))))
    shares = counts[counts > 0] / counts.sum()
    assert found["valid"]["loss"] < -(shares * np.log(shares)).sum()
    assert found["test"]["step"] == steps


@pytest.mark.parametrize("family", ["xl", "lstm"])
def test_memory_is_carried_past_evaluations_and_resumed_at_any_micro_batch(
    tmp_path, corpora, family
):
    name, flat = f"{family}.Tiny", {"train.schedule": "constant", "train.warmup_steps": 0}
    whole = losses(train(name, tmp_path / "whole", corpora["web"], 6, **flat))
    train(name, tmp_path / "cut", corpora["web"], 3, **flat, **{"train.eval_every": 1})
    more = {**flat, "train.micro_batch_size": 3}
    assert losses(train(name, tmp_path / "cut", corpora["web"], 6, **more)) == pytest.approx(
        whole, abs=1e-5
    )

    train(name, tmp_path / "forgetful", corpora["web"], 3, **flat)
    saved = tmp_path / "forgetful/checkpoints/step-00000003"
    for file in "task.safetensors", "checksums.json":
        (saved / file).unlink()
    write_checksums(saved, Ranks())
    forgetful = losses(train(name, tmp_path / "forgetful", corpora["web"], 4, **flat))
    assert abs(forgetful[3] - whole[3]) > 1e-5


def test_megatrons_order_resumes_but_refuses_another_number_of_steps(tmp_path, corpora):
    keys = {"data.order": "megatron", "train.checkpoint_every": 1}
    whole = losses(train("gpt.Tiny", tmp_path, corpora["web"], 2, **keys))
    shutil.rmtree(tmp_path / "checkpoints/step-00000002")
    with pytest.raises(tm.TokenmillError, match=r"was 8 and is now 12.*model\.init_from"):
        train("gpt.Tiny", tmp_path, corpora["web"], 3, allow_change=True, **keys)
    assert losses(train("gpt.Tiny", tmp_path, corpora["web"], 2, **keys)) == whole


def test_sets_of_their_own_have_their_own_shape_and_free_the_splits(tmp_path, corpora):
    own = {"data.valid": corpora["held"], "data.test": f"{corpora['held']} {corpora['few']}"}
    own |= {"data.eval_seq_length": 64, "data.eval_batch_size": 2}
    found = scores(train("gpt.Tiny", tmp_path, corpora["web"], 2, **own))
    assert found.keys() == {"valid", "test", "test/held_text_document", "test/few_text_document"}
    assert tm.load_model(tmp_path).config.max_positions == 64
    read = {
        piece.document for step in range(1, 40) for row in tm.trace(tmp_path, step) for piece in row
    }
    assert max(read) > 90


def test_glm_mixes_in_supervised_steps_and_scores_each_mode_and_task(tmp_path, corpora):
    mixed = {"data.supervised": f"{corpora['parity']} {corpora['few']}", "train.eval_batches": 6}
    mixed |= {"data.supervised_share": 0.25, "data.supervised_batch_size": 10}
    mixed |= {"train.schedule": "constant", "train.warmup_steps": 0}
    whole = train("glm.TinyMixed", tmp_path / "whole", corpora["web"], 9, **mixed)
    train("glm.TinyMixed", tmp_path / "cut", corpora["web"], 5, **mixed)
    assert losses(train("glm.TinyMixed", tmp_path / "cut", corpora["web"], 9, **mixed)) == losses(
        whole
    )
    found = scores(whole)
    assert {"loss/token", "loss/sentence", "loss/generation"} <= found["valid"].keys()
    assert {"supervised/parity_text_document", "supervised/few_text_document"} <= found.keys()
    paths = [[row[0].corpus.path for row in tm.trace(tmp_path / "cut", n)] for n in range(1, 10)]
    assert [len(rows) for rows in paths] == [4, 4, 4, 10, 4, 4, 4, 10, 4]
    assert (paths[3] + paths[7]).count(corpora["parity"]) == round(20 / (1 + (20 / 60) ** 0.8))

    rest = {key: value for key, value in mixed.items() if key != "data.supervised"}
    train("glm.TinyMixed", tmp_path / "cut", corpora["web"], 12, allow_change=True, **rest)
    assert [len(tm.trace(tmp_path / "cut", step)) for step in (8, 12)] == [10, 4]


@pytest.mark.parametrize(
    ("tokens", "mask", "inputs", "blank"),
    [
        ([5, 6, 7, 8], [0, 0, 1, 1], [1, 5, 6, 2, 3, 7], 3),
        ([2, 6, 7, 8], [0, 0, 1, 1], [1, 2, 6, 3, 7], 1),
        ([9, 9, 5, 6, 7, 8], [0, 0, 0, 0, 1, 1], [1, 5, 6, 2, 3, 7], 3),
    ],
)
def test_a_supervised_row_is_a_prompt_with_one_blank(tmp_path, tokens, mask, inputs, blank):
    corpus = write_corpus(tmp_path / "c", [tokens], vocab_size=10, masks=[mask])
    objective = Cloze(seq_length=6, cls_id=1, mask_id=2, sop_id=3)
    batch, sep = next(tm.Loader(corpus, objective, batch_size=1)), len(inputs) - 2
    assert (batch.input_ids.tolist(), batch.sep.tolist()) == ([inputs], [sep])
    assert batch.targets[batch.loss_mask > 0].tolist() == [7, 8]
    assert batch.position_ids[0].tolist() == [[*range(sep), blank, blank], [0] * sep + [1, 2]]


@pytest.mark.parametrize("family", ["gpt", "glm", "lstm"])
def test_fine_tuning_takes_the_weights_and_the_shape_and_starts_at_step_1(
    tmp_path, corpora, family
):
    name, first = f"lm.{family}.Tiny", tmp_path / "first"
    before = losses(train(f"{family}.Tiny", first, corpora["web"], 30, **{"train.lr": 0.01}))
    settings = {
        "data.train": corpora["web"],
        "data.seq_length": 40,
        "train.steps": 1,
        "train.lr": 0,
        "model.heads": 4,
    }
    tm.run_experiment(name, tmp_path / "next", {**settings, "model.init_from": first})
    line = json.loads((tmp_path / "next/metrics.jsonl").read_text().splitlines()[0])
    assert (line["step"], line["loss"] < before[0] - 1) == (1, True)
    old, new = (tm.load_model(folder).state_dict() for folder in (first, tmp_path / "next"))
    assert all(torch.equal(old[key], new[key]) for key in old)


def test_a_checkpoint_that_does_not_fit_is_refused_before_the_first_step(tmp_path, corpora):
    train("gpt.Tiny", tmp_path / "first", corpora["web"], 1)
    other = write_corpus(tmp_path / "other", [range(99)] * 40, vocab_size=99).path
    for name, setting, named in [
        ("gpt", "model.heads=2", "another shape: model.heads=4, not 2"),
        ("gpt", "data.seq_length=41", "beyond model.max_positions=40"),
        ("gpt", f"data.train={other}", "another tokenizer"),
        ("llama", "seed=0", "is a gpt model"),
    ]:
        settings = [f"data.train={corpora['web']}", f"model.init_from={tmp_path}/first"]
        flags = [f"--set={each}" for each in (*settings, "data.seq_length=40", setting)]
        result = run_cli("train", f"lm.{name}.Tiny", "--run-dir", tmp_path / "next", *flags)
        assert (result.returncode, named in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "next" / "metrics.jsonl").exists()


EVERY_KEY = {"seed": 1, "data.split": "8,2,0", "data.seq_length": 16, "data.batch_size": 4}
EVERY_KEY |= {"model.layers": 2, "model.hidden": 16, "model.heads": 2, "model.dropout": 0.1}
EVERY_KEY |= {"train.micro_batch_size": 3, "train.log_every": 1, "train.eval_every": 3}
EVERY_KEY |= {"train.checkpoint_every": 2, "train.eval_batches": 1}


@pytest.mark.parametrize(
    ("family", "precision"),
    [("gpt", "fp32"), ("llama", "bf16"), ("glm", "fp16"), ("xl", "bf16"), ("lstm", "fp32")],
)
def test_each_family_takes_every_common_key_and_resumes_bit_for_bit(
    tmp_path, corpora, family, precision
):
    name, mixture = f"{family}.Tiny", f"3 {corpora['web']} 1 {corpora['held']}"
    keys = {**EVERY_KEY, "train.precision": precision}
    whole = losses(train(name, tmp_path, mixture, 4, **keys))
    shutil.rmtree(tmp_path / "checkpoints/step-00000004")
    shutil.rmtree(tmp_path / "checkpoints/step-00000003")
    keys["train.activation_checkpointing"] = True
    assert losses(train(name, tmp_path, mixture, 4, **keys)) == whole
    paths = [row[0].corpus.path for row in tm.trace(tmp_path, 4)]
    assert sorted(paths) == [corpora["held"]] + [corpora["web"]] * 3


def test_mixed_streams_keep_their_rows(tmp_path, corpora):
    web, held = corpora["web"], corpora["held"]
    train("xl.Tiny", tmp_path, f"2 {web} 1 {held}", 1, **EVERY_KEY)
    first, second = (tm.trace(tmp_path, step) for step in (1, 2))
    assert [row[0].corpus.path for row in second] == [web, web, web, held]
    for before, after in zip(first, second, strict=True):
        assert (after[0].document, after[0].start) == (before[-1].document, before[-1].stop - 1)
    for mixture, message in [
        (f"99 {web} 1 {held}", r"gives them \[4, 0\]"),
        (f"1 {web} 1 {held}", "batch_size was 3"),
        (web, "batch_size was 3"),
    ]:
        with pytest.raises(tm.TokenmillError, match=message):
            train("xl.Tiny", tmp_path, mixture, 2, allow_change=True, **EVERY_KEY)


@pytest.mark.parametrize("family", ["gpt", "llama", "xl", "lstm", "glm"])
def test_every_matrix_inherits_the_models_init(tmp_path, corpora, family):
    init = {"model.init.method": "constant", "model.init.scale": 0.25, "train.lr": 0}
    train(f"{family}.Tiny", tmp_path, corpora["web"], 1, **init)
    weights = tm.load_model(tmp_path).state_dict()
    matrices = [x for name, x in weights.items() if x.ndim > 1 and "bias" not in name]
    assert len(matrices) > 2 and all((x == 0.25).all() for x in matrices)
