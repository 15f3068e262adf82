import json
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ray_cluster import free_port
from safetensors.torch import load_file
from support import FROZEN, run_cli

import tokenmill as tm
from tokenmill.core.config import from_data, to_data


@dataclass(frozen=True, kw_only=True)
class Scale(tm.ModelConfig):
    def build(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model


class Doubling(tm.RecordTask):
    """Fits y = 2x, with a loss for each value."""

    def process(self, record):
        x = tm.decode_example(record)["x"]
        return {"src": {"x": x}, "paddings": [0] * len(x)}, len(x)

    def metrics(self, model, batch):
        x = batch.src.x[batch.paddings == 0].float()[:, None]
        return {"loss": ((model(x) - 2 * x).square().mean(), len(x))}


def doubling(cls=Doubling, **train):
    data = tm.RecordData(
        train="tfrecord:a@2",
        valid="tfrecord:b",
        bucket_upper_bound=[4, 8],
        bucket_batch_limit=[4, 2],
    )
    settings = {"steps": 20, "lr": 0.2, "precision": "fp32", "checkpoint_every": 5} | train
    return cls(data=data, model=Scale(), train=tm.TrainConfig(**settings))


def losses(run, key="loss"):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line.get(key, 0) for line in lines if "lr" in line]


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(0)
    rows = [{"x": [draw.random() for _ in range(draw.randint(1, 9))]} for _ in range(60)]
    tm.write_tfrecords("a@2", rows[:41])
    tm.write_tfrecords("b", rows[41:])
    return rows


def test_a_broken_run_goes_on_with_its_half_filled_buckets(records):
    class Failing(Doubling):
        calls = iter(range(10**6))

        def metrics(self, model, batch):
            if next(self.calls) == 12:
                raise InterruptedError
            return super().metrics(model, batch)

    tm.run_experiment(doubling(), "whole")
    with pytest.raises(OSError):
        tm.run_experiment(doubling(Failing), "broken")
    tm.run_experiment(doubling(Failing), "broken")
    assert losses("broken") == losses("whole")
    weight = tm.load_model("whole").weight.item()
    assert weight == pytest.approx(2, abs=0.3)
    valid = np.concatenate([row["x"] for row in records[41:] if len(row["x"]) <= 8])
    expected = np.mean(((weight - 2) * valid) ** 2)
    found = json.loads(run_cli("eval", "whole", "--on", "valid", "--json").stdout)
    assert found["scores"]["valid"]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_the_gradient_is_that_of_the_weighted_mean(micro_batch_size):
    task = doubling(steps=1, micro_batch_size=micro_batch_size)
    tm.run_experiment(task, "run")
    batch = next(iter(task.batches()))
    square = np.mean(batch.src.x[batch.paddings == 0] ** 2)
    assert losses("run") == [pytest.approx(4 * square)]
    assert losses("run", "grad_norm") == [pytest.approx(4 * square)]
    assert "weight_ratio" not in Path("run/metrics.jsonl").read_text()


def test_two_ranks_take_the_steps_of_one_process_and_refuse_a_loader_that_splits():
    Path("main.py").write_text(
        f"import sys; sys.path += {sys.path!r} + [{str(Path(__file__).parent)!r}]\n"
        "from test_own_tasks import *\n"
        "from tokenmill.core.ranks import joined\n"
        "class Split(Doubling):\n"
        "    def batches(self):\n"
        "        options = {'bucket_upper_bound': [9], 'bucket_batch_limit': [2]}\n"
        "        return tm.RecordLoader(self.data.train, self.process, **options)\n"
        "with joined():\n"
        "    tm.run_experiment(doubling(), 'two')\n"
        "    tm.run_experiment(doubling(Split), 'split')\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run([*launch, *local, "main.py"], capture_output=True, text=True)
    assert "Give the loader world_size=1" in done.stderr
    tm.run_experiment(doubling(), "one")
    assert losses("two") == pytest.approx(losses("one"), rel=1e-3)


def test_records_are_known_by_content_and_a_mixture_must_be_allowed():
    tm.run_experiment(doubling(steps=2), "run")
    shutil.copy("b", "moved")
    tm.run_experiment(doubling(steps=3), "run", {"data.valid": "tfrecord:moved"})
    mixed = {"input.file_pattern": "3 tfrecord:a@2 1 tfrecord:b"}
    with pytest.raises(tm.TokenmillError, match=r"data\.train \(its content\)"):
        tm.run_experiment(doubling(steps=9), "run", mixed)
    tm.run_experiment(doubling(steps=9), "run", mixed, allow_change=True)
    state = json.loads(Path("run/checkpoints/step-00000009/state.json").read_text())["data"]
    assert state["settings"]["weights"] == [3, 1]
    tm.write_tfrecords("b", [{"x": [1.0]}])
    with pytest.raises(tm.TokenmillError, match="no longer the data"):
        tm.evaluate_run("run")


ONE = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("methods", "changes", "message"),
    [
        ({"metrics": lambda *_: ONE}, {}, 'returns no "loss"'),
        ({"metrics": lambda *_: {"loss": ONE.repeat(3)}}, {}, r"the shape \[3\]"),
        ({"metrics": lambda *_: {"loss": ONE, "step": ONE}}, {}, "which the log uses"),
        ({"metrics": lambda *_: {"loss": ONE, "penalty": ONE}}, {}, "which the log uses"),
        ({"metrics": lambda *_: {"loss": ONE.item()}}, {}, "has no gradient"),
        ({"metrics": lambda *_: {"loss": (ONE, -3)}}, {}, "the weight -3"),
        (
            {"metrics": lambda *_: {"loss": ONE, "a": (ONE, torch.nan)}},
            {},
            "the weight nan",
        ),
        ({"metrics": lambda *_: {"loss": ONE, "a": "x"}}, {}, "gives 'a' as 'x'"),
        ({"process": lambda *_: ({"text": "a"}, 1)}, {}, "text of a batch is no array"),
        ({"batches": lambda _: [{}]}, {}, "position cannot be saved"),
        ({"batches": lambda x: x.validation_sets()["valid"].loader}, {}, "has ended"),
        ({"test_sets": lambda _: {"test": []}}, {}, "is no function"),
        ({"test_sets": lambda _: {"test": list}}, {}, "test has no batch"),
        ({}, {"data.train": None}, r"data\.train is not set"),
        ({}, {"data.train": "3 tfrecord:b 1"}, "a weight before each"),
    ],
)
def test_mistakes_are_explained(methods, changes, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.run_experiment(doubling(type("Wrong", (Doubling,), methods)), "run", changes)


def test_a_class_is_stored_by_name_and_two_of_one_name_are_refused():
    task = doubling()
    assert to_data(task)["kind"] == "Doubling"
    assert from_data(tm.Experiment, to_data(task)) == task
    twins = [type("Twin", (Scale,), {"__module__": module}) for module in "ab"]
    with pytest.raises(tm.TokenmillError, match="a class in a and b"):
        from_data(tm.Experiment, to_data(replace(task, model=twins[0]())))


def test_own_fields_are_keys_and_must_be_plain_data():
    @dataclass(frozen=True, kw_only=True)
    class Layered(Scale):
        widths: list[int]
        activation: Callable | None = None

    task = replace(doubling(steps=1), model=Layered(widths=[1]))
    tm.run_experiment(task, "run", ["model.widths=[4, 5]", "model.widths[1]=6"])
    assert tm.load_model("run").config.widths == [4, 6]
    with pytest.raises(tm.TokenmillError, match=r"loaded back.*model\.activation"):
        tm.run_experiment(replace(task, model=Layered(widths=[], activation=abs)), "other")


def test_a_stored_run_of_two_tasks_is_traced_scored_and_resumed(tmp_path, monkeypatch):
    """A GPT on a corpus and a `Doubling` on records took turns for four steps."""
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1-tasks", tmp_path / "copy"))
    assert [(x.path, x.line, x.start) for x in tm.trace("run", 3)[0]] == [("count.jsonl", 27, 0)]
    scores = tm.evaluate_run("run")[0].scores
    assert scores["valid/double"]["loss"] == pytest.approx(0.544349, rel=1e-4)
    config = json.loads(Path("run/config.json").read_text())["config"]
    tm.run_experiment(from_data(tm.Experiment, config), "run", {"train.steps": 6})
    assert losses("run")[4:] == pytest.approx([2.29769, 0.53993], rel=1e-3)
    optimizer = load_file("run/checkpoints/step-00000006/task-double/optimizer.safetensors")
    assert optimizer["weight/step"] == 3


def test_a_micro_batch_without_weight_leaves_the_others_their_gradient():
    class Masked(Doubling):
        def metrics(self, model, batch):
            x = batch.src.x.float()
            counted = (batch.paddings == 0) & (x[:, :1] > 0.5)
            errors = (model(x[..., None])[..., 0] - 2 * x).square()
            return {"loss": ((errors * counted).sum() / counted.sum(), counted.sum())}

    tm.run_experiment(doubling(Masked, steps=8), "whole")
    tm.run_experiment(doubling(Masked, steps=8, micro_batch_size=1), "split")
    assert losses("split", "grad_norm") == pytest.approx(losses("whole", "grad_norm"), rel=1e-4)
    assert any(losses("split", "grad_norm"))


def test_a_step_without_weight_has_no_gradient_and_moves_nothing():
    class Empty(Doubling):
        def metrics(self, model, batch):
            return {"loss": (model(torch.ones(0, 1)).mean(), 0)}

        def validation_sets(self):
            return {}

        test_sets = validation_sets

    task = replace(doubling(Empty, steps=2, l2=0.1), model=Tangled())
    tm.run_experiment(task, "run")
    tm.run_experiment(task, "still", {"train.lr": 0})
    assert (losses("run"), losses("run", "no_targets")) == ([None, None], [1, 1])
    assert torch.equal(tm.load_model("run")[1].weight, tm.load_model("still")[1].weight)


def test_a_change_is_allowed_with_a_loader_that_knows_of_none():
    class OnTable(Doubling):
        def batches(self):
            rows = [{"src": {"x": [n / 9]}, "paddings": [0]} for n in range(9)]
            return tm.DataLoader(rows, batch_size=2, endless=True, world_size=1)

    tm.run_experiment(doubling(OnTable, steps=3), "run")
    tm.run_experiment(doubling(OnTable, steps=4, lr=0.1), "run", allow_change=True)
    assert len(losses("run")) == 4


def test_activation_checkpointing_says_where_it_would_do_nothing(caplog):
    tm.run_experiment(doubling(steps=1, activation_checkpointing=True), "run")
    assert "no effect on the model of Doubling" in caplog.text


@dataclass(frozen=True, kw_only=True)
class Tangled(tm.ModelConfig):
    """Two layers share a weight, whose memory is transposed, as with `channels_last`."""

    def build(self):
        layers = [torch.nn.Linear(a, b) for a, b in [(1, 4), (4, 4), (4, 4), (4, 1)]]
        layers[1].weight = layers[2].weight = torch.nn.Parameter(torch.randn(4, 4).T)
        return torch.nn.Sequential(*layers)


def test_tied_and_strided_weights_are_saved_and_resumed():
    task = replace(doubling(steps=8, lr=0.02), model=Tangled())
    tm.run_experiment(task, "run")
    whole = losses("run")
    shutil.rmtree("run/checkpoints/step-00000008")
    tm.run_experiment(task, "run")
    assert losses("run") == pytest.approx(whole, rel=1e-5)
    model = tm.load_model(tm.export("run", "exported"))
    assert model[1].weight is model[2].weight


def test_a_section_may_be_a_dict():
    task = doubling()
    assert replace(task, theta={"ema_decay": 0.9}) == tm.override(task, ["theta.ema_decay=0.9"])
    both = {"tasks": {"a": task, "b": task}, "train": {"steps": 2}}
    turns = tm.MultiTask(**both, task_schedule={"kind": "round_robin"})
    assert turns == tm.override(tm.MultiTask(**both), ["task_schedule.kind=round_robin"])
    with pytest.raises(tm.TokenmillError, match=r"no key parallel\.shards"):
        replace(task, parallel={"shards": True})
