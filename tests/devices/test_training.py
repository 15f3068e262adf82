import pytest

import tokenmill as tm
from tokenmill.train import torch_driver


def test_a_run_trains_and_is_scored_on_the_device(corpus, device, monkeypatch):
    settings = {"data.train": corpus, "data.split": "8,2,0", "train.steps": 2}
    settings |= {"data.seq_length": 16, "train.precision": "fp32"}
    tm.run_experiment("lm.gpt.Tiny", "host", settings)
    expected = tm.evaluate_run("host")[0].scores["valid"]
    monkeypatch.setattr(torch_driver, "best_device", lambda: device)
    tm.run_experiment("lm.gpt.Tiny", "there", settings)
    assert tm.evaluate_run("there")[0].scores["valid"] == pytest.approx(expected, rel=1e-4)
