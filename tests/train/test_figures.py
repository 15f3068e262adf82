"""Figures of a run that would mislead, were they logged without more ado."""

import json
import logging
import math
import random
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from support import numbers_tokenizer, write_corpus, write_jsonl

import tokenmill as tm
from tokenmill.core.errors import DataError
from tokenmill.runs.folder import RunFolder
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.task_schedules import Constant
from tokenmill.train.driver import TorchDriver

SMALL = {"data.split": "8,2,0", "data.seq_length": 8, "data.batch_size": 2, "train.steps": 4}
SMALL |= {"model.layers": 1, "model.hidden": 16, "train.eval_batches": 2, "train.precision": "fp32"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "tokenmill")
    draw = random.Random(0)
    write_corpus(tmp_path / "web", [[1, 2] * 10] * 50, vocab_size=50)
    write_corpus(tmp_path / "code", [draw.choices(range(50), k=10) for _ in range(20)], 50)


def train(data, name="lm.gpt.Tiny", run="run", allow_change=False, **more):
    more = {key.replace("__", "."): value for key, value in more.items()}
    tm.run_experiment(name, run, {**SMALL, "data.train": data, **more}, allow_change=allow_change)
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def losses(lines):
    return {line["set"]: line["loss"] for line in lines if "set" in line}


def chats(masks):
    return write_corpus(Path("chat"), [range(len(mask)) for mask in masks], 50, masks=masks).path


def test_steps_without_targets_are_skipped_counted_and_named(caplog):
    data = chats([[0] * 7 + [n < 3] for n in range(30)])
    settings = {"data__split": "1,0,0", "data__packing": "whole", "train__checkpoint_every": 1}
    settings |= {"train__keep_checkpoints": 30, "train__max_skipped_steps": 2}
    train(data, train__steps=7, **settings)
    lines = train(data, train__steps=15, **settings)
    empty = [line["step"] for line in lines if line["loss"] is None]
    assert empty == [line["step"] for line in lines if line.get("no_targets")]
    assert len(empty) >= 12 and all(line["loss"] != 0 for line in lines)
    assert f"step {empty[0]} has no targets, so its update is skipped. See" in caplog.text
    assert f"had no targets: {len(empty)} (step {empty[0]}, {empty[1]}," in caplog.text
    assert not re.search("loss (nan|0.0000)|not finite", caplog.text)
    assert RunFolder("run").checkpoints.steps() == list(range(1, 16))


@pytest.mark.parametrize(
    ("answered", "more", "message"),
    [
        (range(8), {}, "the set valid has no targets"),
        (range(8, 10), {}, r"chat \(train split\) has no targets"),
        ((), {"data__train": "web", "data__test": "chat"}, "the set test has no targets"),
    ],
)
def test_a_corpus_without_targets_is_refused_before_the_first_step(answered, more, message):
    with pytest.raises(DataError, match=message):
        train(chats([[n in answered] * 20 for n in range(10)]), **more)
    assert not Path("run").exists()


@dataclass(frozen=True, kw_only=True)
class Line(tm.ModelConfig):
    def build(self):
        return torch.nn.Linear(1, 1)


@dataclass(frozen=True, kw_only=True)
class ScoredOnNothing(tm.Task):
    model: Line = Line()

    def batches(self):
        return tm.Loader("web", tm.Causal(8), batch_size=2)

    def validation_sets(self):
        return {"valid": lambda: [{"loss_mask": torch.zeros(2, 8)}]}

    def metrics(self, model, batch):
        return {"loss": (model(batch.loss_mask[:, :1]).square().mean(), batch.loss_mask.sum())}


def test_a_set_of_ones_own_without_targets_is_an_error():
    with pytest.raises(DataError, match="the set valid has no targets"):
        tm.run_experiment(ScoredOnNothing(), "run", {"train.steps": 1})


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"data__packing": "whole"}, "2 of the 6 conversations for training are cut: they are"),
        ({}, "3 of the 6 conversations for training are cut where a row ends, and 2 are longer"),
        ({"data__order": "megatron"}, "2 of the 6 conversations for training are longer"),
        ({"name": "lm.lstm.Tiny"}, "2 of the 6 conversations for training are cut"),
    ],
)
def test_the_run_says_how_many_conversations_are_cut(caplog, more, said):
    data = chats([[0, 0] + [1] * (size - 2) for size in (4, 6, 20, 2, 8, 12)])
    train(data, data__split="1,0,0", **more)
    assert said in caplog.text and "raise data.seq_length to 20" in caplog.text
    caplog.clear()
    train(data, run="long", data__split="1,0,0", data__packing="whole", data__seq_length=20)
    assert "conversations" not in caplog.text


@pytest.mark.parametrize(
    ("data", "more", "share"),
    [
        ("99 web 1 code", {}, 0.99),
        ("web code", {}, 1000 / 1200),
        ("1 web 0 code", {}, 1),
        ("web", {"data__valid": "1 web 3 code"}, 0.25),
    ],
)
def test_valid_weighs_its_corpora_as_the_mixture_does_and_eval_agrees(data, more, share):
    found = losses(train(data, train__lr=0.05, **more))
    assert found["valid/code"] - found["valid/web"] > 0.1
    mean = share * found["valid/web"] + (1 - share) * found["valid/code"]
    assert found["valid"] == pytest.approx(mean)
    assert RunFolder("run").checkpoints.position(4).best.score == found["valid"]
    scores = tm.evaluate_run("run")[0].scores["valid"]
    assert scores.pop("bits_per_byte") > 0
    assert scores == pytest.approx({"loss": mean, "perplexity": math.exp(mean)})


def test_valid_weighs_tasks_by_their_schedule():
    config = replace(tm.get_experiment("multitask.gpt.Tiny"), task_schedule=Constant())
    first, second = config.tasks
    more = {
        "task_schedule__weights": {first: 9, second: 1},
        f"tasks__{second}__data__train": "code",
    }
    found = losses(train("web", config, **more))
    mean = 0.9 * found[f"valid/{first}"] + 0.1 * found[f"valid/{second}"]
    assert found["valid"] == pytest.approx(mean)


def test_a_best_and_a_score_that_were_weighed_by_tokens_are_not_kept(monkeypatch, caplog):
    prepare = LanguageModeling.prepare
    with monkeypatch.context() as patch:
        patch.setattr(LanguageModeling, "prepare", lambda x: replace(prepare(x), set_weights={}))
        old = losses(train("1 web 99 code", train__lr=0.05))
        assert tm.evaluate_run("run")[0].scores["valid"]["loss"] == old["valid"]
    mean = 0.01 * old["valid/web"] + 0.99 * old["valid/code"]
    assert tm.evaluate_run("run")[0].scores["valid"]["loss"] == pytest.approx(mean)
    new = losses(train("1 web 99 code", train__lr=0.05, train__steps=5))
    assert new["valid"] > old["valid"]
    assert RunFolder("run").checkpoints.position(5).best.step == 5
    assert "The best score, of step 4, was measured in another way" in caplog.text


def test_eval_keeps_no_score_of_a_set_that_a_resume_replaced():
    train("web")
    before = tm.evaluate_run("run")[0].scores
    train("web", allow_change=True, data__valid="code", train__steps=5)
    after = tm.evaluate_run("run", step=4)[0].scores
    shutil.rmtree("run/eval")
    assert before != after == tm.evaluate_run("run", step=4)[0].scores


@pytest.mark.parametrize("more", [{}, {"data__order": "megatron"}, {"name": "lm.xl.Tiny"}])
def test_a_split_of_several_inputs_is_named_and_a_key_shuffles_it(monkeypatch, caplog, more):
    for n, name in enumerate("abc"):  # Each document has its own id.
        write_jsonl(f"{name}.jsonl", [f"{20 * n + line} " * 6 for line in range(20)])
    corpus = tm.preprocess("*.jsonl", "all", numbers_tokenizer(60)).corpora[0]
    train(corpus.path, run="tail", **more)
    assert re.search(
        r"validation, .* 1 of the 3 inputs of all_text_document \(\S*c.jsonl\)", caplog.text
    )
    caplog.clear()
    trained, scored = [], set()
    step, evaluate = TorchDriver.train_step, TorchDriver.evaluate

    def stepping(self, batch, *rest):
        trained.append(batch["input_ids"].tolist())
        return step(self, batch, *rest)

    def scoring(self, batch):
        scored.update(batch["input_ids"].flatten().tolist())
        return evaluate(self, batch)

    monkeypatch.setattr(TorchDriver, "train_step", stepping)
    monkeypatch.setattr(TorchDriver, "evaluate", scoring)
    train(corpus.path, data__shuffle_split=True, train__steps=18, train__eval_batches=4, **more)
    assert "last documents" not in caplog.text
    assert {token // 20 for token in scored} == {0, 1, 2}
    assert not scored & {token for rows in trained for row in rows for token in row}
    for number, rows in enumerate(trained, 1):
        for row, pieces in zip(rows, tm.trace("run", number), strict=True):
            assert [x.document for x in pieces for _ in range(x.start, x.stop)][:8] == row
            assert all(corpus.origin(x.document) == tm.Origin(x.path, x.line) for x in pieces)


def test_scores_on_text_that_was_trained_on_and_on_a_sample_are_named(caplog):
    train("web", data__valid="web")
    assert "data.valid has a corpus of data.train" in caplog.text
    assert "The scores of valid are of a sample, 4 rows" in caplog.text
    caplog.clear()
    train("code", run="other", train__eval_batches=9)
    assert not re.search("sample,|trains on|has trained on", caplog.text)
    train("code", run="other", allow_change=True, data__shuffle_split=True, train__steps=5)
    assert "may now hold documents that the run has trained on" in caplog.text


@pytest.mark.parametrize("more", [{}, {"train__warmup_ratio": 0.2}, {"train__schedule": "wsd"}])
def test_more_steps_name_both_rates_and_the_keys_that_keep_the_schedule(caplog, more):
    more = {"train__lr": 3e-3, "train__warmup_steps": None, **more}
    train("web", train__steps=20, **more)
    shutil.copytree("run", "kept", symlinks=True)
    rate = next(x["lr"] for x in train("web", train__steps=40, **more) if x["step"] == 21)
    assert f"from 3.00e-04 at step 20 to {rate:.2e} at the next" in caplog.text
    flags = shlex.split(re.search("old schedule, add (.*) --allow-change", caplog.text)[1])
    caplog.clear()
    more |= dict(flag.replace(".", "__").split("=") for flag in flags[1::2])
    lines = train("web", run="kept", allow_change=True, train__steps=40, **more)
    assert [x["lr"] for x in lines if "lr" in x][19:] == pytest.approx([3e-4] * 21)
    assert "learning rate goes" not in caplog.text


@pytest.mark.parametrize("name", ["lm.gpt.Tiny", "lm.lstm.Tiny"])
def test_a_run_says_how_often_it_reads_each_corpus(caplog, name):
    """The training splits have 800 and 160 tokens, and get 1 and 3 rows of 8 in a step."""
    for steps in 10, 20:
        caplog.clear()
        train("1 web 3 code", name, data__batch_size=4, train__steps=steps)
        ahead, done = re.findall(r"Passes over the .*: code (.*), web (.*)\.", caplog.text)
        wanted = [steps * 24 / 160, steps * 8 / 800]
        assert list(map(float, ahead)) == pytest.approx(wanted, rel=0.06)
        assert list(map(float, done)) == pytest.approx(wanted, rel=0.12)
