import json
import shutil
from dataclasses import replace

import pytest
import torch
from support import FROZEN

from tokenmill import evaluate_run, load_model, run_experiment, trace
from tokenmill.core.config import to_data
from tokenmill.core.files import read_json
from tokenmill.decoding.generation import generate
from tokenmill.experiments.registry import get_experiment
from tokenmill.runs.folder import RunFolder
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.token_prediction import PredictTokens
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import changes_between, recorded_experiment

RUN = RunFolder(FROZEN / "run-v1")  # Trained to count from 1 to 9.


def test_a_stored_run_still_generates():
    assert generate(RUN.path, "3 4", temperature=0) == "3 4 5 6 7 8 9"


def test_a_stored_checkpoint_loads_and_saves_unchanged(tmp_path):
    driver = TorchDriver(
        PredictTokens(load_model(RUN.path), "count"), get_experiment("lm.gpt.Tiny")
    )
    assert RUN.checkpoints.position(60).step == 60
    driver.load(RUN.checkpoints.folder(60))
    driver.save(tmp_path)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (tmp_path / name).read_bytes() == (RUN.newest_checkpoint() / name).read_bytes()
    assert RUN.read_record().config["train"]["lr"] == pytest.approx(0.03)


def test_a_stored_config_is_rebuilt_and_keys_added_since_are_no_change():
    old = RUN.read_record()
    assert isinstance(recorded_experiment(old), LanguageModeling)
    assert changes_between(old, replace(old, config=to_data(recorded_experiment(old)))) == {}


def test_a_stored_run_keeps_its_evaluations_and_is_traced_and_resumed(tmp_path, monkeypatch):
    """Three steps of Transformer-XL in fp16, with averaged weights, beside its corpus."""
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1-resumable", tmp_path / "copy"))
    run = RunFolder("run")
    decoding = {"prompts": "3 4", "max_new_tokens": 2, "temperature": 0}
    assert evaluate_run(run.path, follow=True, **decoding) == []  # All is done already.
    assert evaluate_run(run.path)[0].scores["valid"]["loss"] == 2.253414847634055
    shutil.rmtree(run.evaluations)
    assert evaluate_run(run.path)[0].scores["valid"]["loss"] == pytest.approx(2.253415, abs=1e-3)
    assert [(x.path, x.line, x.start) for x in trace(run.path, 3)[0]] == [("count.jsonl", 2, 2)]

    old = run.checkpoints.position(3)
    run_experiment(recorded_experiment(run.read_record()), run.path, {"train.steps": 4})
    new, line = run.checkpoints.position(4), json.loads(run.metrics.read_text().splitlines()[4])
    assert (line["step"], line["loss_scale"]) == (4, 2048)
    assert read_json(run.newest_checkpoint() / "loss_scale.json")["scale"] == 4096
    assert new.health.recent[""] == (*old.health.recent[""], line["loss"])
    assert new.data["sources"][0]["samples"] == 8


def test_a_stored_lora_run_finds_its_moved_base_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v2-tuning", tmp_path / "project"))
    logits = load_model("lora")(torch.tensor([[1, 2, 3]])).flatten()[-3:]
    assert logits.tolist() == pytest.approx([-1.6301, -0.1241, -0.9125], abs=1e-4)
    get_experiment("lm.hf.Causal")  # Loads the classes that the config names.
    stored = recorded_experiment(RunFolder("lora").read_record())
    run_experiment(stored, "lora", {"train.steps": 3})
    assert RunFolder("lora").checkpoints.steps() == [2, 3]


def test_a_stored_run_on_a_users_own_loader_is_traced(monkeypatch):
    monkeypatch.chdir(FROZEN / "run-v2-tuning")
    firsts = [[(row[0].document, row[0].start) for row in trace("own", step)] for step in (1, 2)]
    assert firsts == [[(7, 2), (3, 0)], [(4, 4), (1, 2)]]
