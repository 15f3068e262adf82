"""A run with relative paths is scored from any folder, and only the command changes folders."""

import os
from pathlib import Path

import pytest
from devices.experiments import TRAIN, Lookup, config, make_corpora, numbers
from support import run_cli

import tokenmill as tm


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    (home := tmp_path / "my project").mkdir()
    monkeypatch.chdir(home)
    return {name: Path(path).name for name, path in make_corpora(home).items()}


def scored_from_above(monkeypatch):
    expected = numbers("run")[4, "valid", "loss"]
    monkeypatch.chdir("..")
    with monkeypatch.context() as patch:
        patch.delattr(os, "chdir")
        found = tm.evaluate_run("my project/run")[0].scores["valid"]["loss"]
    return found == pytest.approx(expected)


@pytest.mark.parametrize("case", ["gpt", "xl-mixture", "glm-supervised", "tasks", "images"])
def test_a_built_in_experiment(case, corpora, monkeypatch):
    tm.run_experiment(config(case, corpora), "run")
    assert scored_from_above(monkeypatch)


def test_the_model_that_a_run_started_from_is_not_read(corpora, monkeypatch):
    tm.run_experiment(config("gpt", corpora), "first")
    tm.run_experiment(config("gpt", corpora, model__init_from="first"), "run")
    Path("first").rename("gone")
    assert scored_from_above(monkeypatch)


class OnRecords(tm.RecordTask):
    def process(self, record):
        return {"x": tm.decode_example(record)["x"]}, 1

    def metrics(self, model, batch):
        return {"loss": model(batch.x).square().mean()}


def test_record_files(corpora, monkeypatch):
    for name in "a@2", "b":
        tm.write_tfrecords(name, [{"x": [n]} for n in range(9)])
    patterns = {"train": "3 tfrecord:a@2 1 tfrecord:b,a-*", "valid": "tfrecord:b,a@2"}
    data = tm.RecordData(**patterns, bucket_upper_bound=[1], bucket_batch_limit=[2])
    tm.run_experiment(OnRecords(data=data, model=Lookup()), "run", TRAIN)
    assert scored_from_above(monkeypatch)


class Scaled(OnRecords):
    def metrics(self, model, batch):
        return {"loss": super().metrics(model, batch)["loss"] * int(Path("scale").read_text())}


def test_a_score_from_another_folder_is_warned_of_and_not_reused(corpora, monkeypatch, caplog):
    tm.write_tfrecords("a", [{"x": [n]} for n in range(9)])
    Path("scale").write_text("1")
    Path("../scale").write_text("100")
    patterns = {"train": "tfrecord:a", "valid": "tfrecord:a"}
    data = tm.RecordData(**patterns, bucket_upper_bound=[1], bucket_batch_limit=[2])
    tm.run_experiment(Scaled(data=data, model=Lookup()), "run", TRAIN)
    assert not scored_from_above(monkeypatch)
    assert "Scaled was trained from" in caplog.text
    monkeypatch.chdir("my project")
    found = tm.evaluate_run("run")[0].scores["valid"]["loss"]
    assert found == pytest.approx(numbers("run")[4, "valid", "loss"])


def test_the_command_finds_the_paths_of_ones_own_task(corpora, monkeypatch, caplog):
    tm.run_experiment(config("own", corpora), "run")
    monkeypatch.chdir("..")
    with pytest.raises(tm.TokenmillError):
        tm.evaluate_run("my project/run")
    assert "evaluate it from there" in caplog.text
    assert "step 4  valid loss" in run_cli("eval", "my project/run").stdout
