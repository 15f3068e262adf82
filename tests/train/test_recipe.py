"""Muon and groups of weights, the fast model, branches, epochs, skipped steps and totals."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from support import FROZEN, make_corpus, run_cli

import tokenmill as tm
from tokenmill.models.storage import read_tensors
from tokenmill.parallel.layout import Layout
from tokenmill.train.muon import Muon

RNG = random.Random(0)
WORDS = ["the", "mill", "stands", "by", "a", "rivière.", "its", "wheel", "turns!"]
TEXTS = [" ".join(RNG.choices(WORDS, k=RNG.randint(5, 40))) for _ in range(100)]
SMALL = {"data.split": "8,2", "data.seq_length": 16, "data.batch_size": 4, "model.hidden": 16}
SMALL |= {"train.precision": "fp32", "train.checkpoint_every": 4, "train.keep_checkpoints": 9}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("recipe"), TEXTS)


@pytest.fixture
def train(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(folder, settings=(), name="lm.fast.Tiny", **options):
        length = {} if "train.epochs" in settings else {"train.steps": 12}
        settings = SMALL | {"data.train": corpus.path} | length | dict(settings)
        tm.run_experiment(name, folder, settings, **options)
        return lines(folder)

    return train


def lines(folder, of=None):
    with open(f"{folder}/metrics.jsonl") as file:
        return [line for line in map(json.loads, file) if line.get("set") == of]


def column(rows, name="loss"):
    return [row.get(name) for row in rows]


def weights(folder, step):
    return tm.load_model(f"{folder}/checkpoints/step-{step:08}").state_dict()


@pytest.mark.parametrize("shape", [(8, 8), (24, 8), (8, 24)])
def test_muon_follows_torchs(shape):
    torch.manual_seed(0)
    start = torch.randn(2, *shape)
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.2}
    optimizers = [
        Muon([{"params": ours, **settings}], 0.9, Layout(), torch.float32),
        torch.optim.Muon(theirs, momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
    ]
    for gradients in torch.randn(4, 2, *shape):
        for optimizer, own in zip(optimizers, (ours, theirs), strict=True):
            for weight, gradient in zip(own, gradients, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
    moved, wanted = (torch.stack(each) - start * 0.98**4 for each in (ours, theirs))
    assert (moved - wanted).norm() < 0.05 * wanted.norm()  # torch's computes in bf16.


def test_each_group_has_its_optimizer_and_its_rate(train):
    groups = {"still": {"pattern": "^positions", "lr": 0}}
    groups["table"] = {"pattern": "^tokens", "optimizer": "sgd", "lr": 0.5}
    settings = {"train.optimizer": "muon", "train.groups": groups, "train.checkpoint_every": 1}
    settings |= {"train.schedule": "constant", "train.steps": 2, "train.warmup_steps": 0}
    train("run", settings, "lm.gpt.Tiny")
    slots = read_tensors(Path("run/checkpoints/step-00000002/optimizer.safetensors"))
    assert {"blocks.0.attention.query.weight/momentum", "norm.weight/exp_avg"} <= slots.keys()
    assert "blocks.0.attention.query.bias/exp_avg" in slots
    before, after = weights("run", 1), weights("run", 2)
    assert torch.equal(before["positions.weight"], after["positions.weight"])
    step = before["tokens.weight"] - after["tokens.weight"]
    torch.testing.assert_close(step, 0.5 * slots["tokens.weight/momentum_buffer"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.groups.head.pattern": "tokens"}, "in train.groups.embedding and in"),
        ({"train.groups.head.pattern": "hed"}, "matches no weight"),
        ({"train.groups.head.pattern": "("}, "regular expression"),
        ({"train.groups.head.lr": -1}, "0 or more"),
        ({"train.lr": 0}, "follows its schedule"),
        ({"train.epochs": 1, "train.steps": 5}, "both set"),
        ({"data.skip_steps": [0]}, "steps from 1"),
        ({"model.heads": 3}, "a multiple of 6"),
    ],
)
def test_wrong_settings_are_refused(settings, message, train):
    with pytest.raises(tm.TokenmillError, match=message):
        train("run", settings)


def test_the_recipe_learns_and_resumes_exactly_with_its_totals(train):
    whole = train("run")
    assert whole[-1]["loss"] < whole[0]["loss"] - 1
    assert column(whole, "lr")[3:6] == pytest.approx(
        [whole[0]["lr"] * x / 72 for x in (72, 70, 60)]
    )
    for step in 8, 12:
        shutil.rmtree(f"run/checkpoints/step-{step:08}")
    again = train("run")
    assert column(again) == column(whole)
    assert column(again, "tokens") == [64 * step for step in range(1, 13)]
    assert column(again, "seconds") == sorted(set(column(again, "seconds")))


def test_a_run_of_the_first_release_gets_no_wrong_totals(tmp_path):
    from tokenmill.runs.metrics import MetricsFile

    shutil.copy(FROZEN / "run-v1" / "metrics.jsonl", tmp_path)
    file = MetricsFile(tmp_path / "metrics.jsonl", 1)
    assert file.totals_after({"tokens": 5, "seconds": 1.0}) == {}
    file.close()


def test_the_depth_sets_the_rest_and_transformers_loads_the_export(train):
    import transformers

    train("run", {"model.hidden": None, "model.layers": 3})
    model = tm.load_model("run")
    assert (model.config.hidden, model.config.heads, model.config.inner) == (192, 3, 768)
    ids, folder = torch.randint(300, (2, 16)), tm.export("run", "export")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=1e-4)
    theirs.save_pretrained("saved")
    assert torch.equal(tm.load_model("saved")(ids), model(ids))
    assert train("on", {"model.hidden": None, "model.init_from": "export"})[0]["loss"] < 4


def test_a_branch_goes_on_with_the_optimizer_and_the_data_and_stands_alone(train):
    first = train("first")
    branch = ["train", "--from", "first", "--step", 4, "--run-dir"]
    assert run_cli(*branch, "same").returncode == 0
    assert column(lines("same")) == column(lines("first")) == column(first)
    assert column(lines("same"), "tokens") == column(first, "tokens")

    anneal = ["--set", "train.steps=7", "--set", "train.switch_linear=true"]
    assert run_cli(*branch, "short", *anneal).returncode == 0
    rates = column(lines("short"), "lr")
    assert rates[3:] == pytest.approx([rates[3] * x / 3 for x in (3, 2, 1, 0)])
    for step in 2, 6:
        assert repr(tm.trace("short", step)) == repr(tm.trace("first", step))
    shutil.rmtree("first/checkpoints/step-00000004")
    shutil.rmtree("short/checkpoints/step-00000007")
    assert run_cli(*branch, "short", *anneal).returncode == 0
    assert column(lines("short"), "lr") == rates

    for flags, message in [
        ([*branch, "late"], "one of 8, 12"),
        ([*branch, "first"], "both first"),
        (["train", "--from", "first", "--run-dir", "done"], "Raise it"),
        (["train", "--from", "absent", "--run-dir", "x"], "not a run folder"),
        (["train", "lm.fast.Tiny", "--step", 4, "--run-dir", "x"], "need --from"),
    ]:
        assert message in run_cli(*flags).stderr


@pytest.mark.parametrize("more", [{}, {"data.packing": "whole"}, {"data.order": "megatron"}])
def test_epochs_set_the_length(more, train, corpus):
    objective = tm.Causal(16, more.get("data.packing", "stream"))
    rows = tm.Loader(corpus.split("8,2")[0], objective, batch_size=1).samples_per_epoch
    settings = {"train.epochs": 0.1, **more}
    assert len(train("run", settings)) == len(train("run", settings)) == math.ceil(rows / 40)
    config = tm.get_experiment("lm.gpt.Tiny", {"train.epochs": 2})
    assert tm.override(config, {"train.steps": 3}).train.epochs is None
    assert run_cli("experiments", "lm.gpt.Tiny", "--set", "train.epochs=2").returncode == 0


def test_a_skipped_step_updates_nothing_and_moves_no_other_batch(train):
    plain = train("run", {"train.checkpoint_every": 1, "train.steps": 7})
    shutil.copytree("run", "skips")
    for step in range(5, 8):
        shutil.rmtree(f"skips/checkpoints/step-{step:08}")
    settings = {"train.checkpoint_every": 1, "train.steps": 7, "data.skip_steps": "5"}
    found = train("skips", settings, allow_change=True)
    assert column(found)[:5] == [*column(plain)[:4], None] and found[4]["passed_over"] == 1
    assert all(map(torch.equal, weights("skips", 4).values(), weights("skips", 5).values()))
    assert column(found, "tokens")[3:] == [256, 256, 320, 384]
    assert repr(tm.trace("skips", 6)) == repr(tm.trace("run", 6))


def test_validation_gives_the_bits_per_byte_of_all_but_special_tokens(train, corpus):
    train("run", {"train.eval_batches": 999})
    model, valid = tm.load_model("run"), corpus.split("8,2")[1]
    bits = size = 0
    for batch in tm.Loader(valid, tm.Causal(16), batch_size=4, epochs=1, backend="torch"):
        text = (batch.targets != 0) & (batch.loss_mask != 0)
        losses = -model(batch.input_ids).log_softmax(2).gather(2, batch.targets[..., None])
        bits += losses[text].sum().item() / math.log(2)
        spell = corpus.tokenizer.reference().id_to_token  # A character for each byte.
        size += sum(len(spell(n)) for n in batch.targets[text].tolist())
    assert lines("run", "valid")[-1]["bits_per_byte"] == pytest.approx(bits / size, rel=1e-4)
