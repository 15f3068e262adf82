"""Checkpoints are written while the loop goes on."""

import threading
import time
from concurrent.futures import Future

import pytest
import torch
from support import write_corpus

import tokenmill as tm
from tokenmill.core.errors import StorageError
from tokenmill.parallel import layout
from tokenmill.runs import checkpoints
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.metrics import last_step
from tokenmill.train.driver import TorchDriver

SMALL = {"model.layers": 1, "model.hidden": 16, "data.seq_length": 8, "data.batch_size": 2}
SMALL |= {"train.steps": 6, "train.checkpoint_every": 3, "data.split": "1,0,0"}


@pytest.fixture
def train(tmp_path):
    corpus = write_corpus(tmp_path / "c", [range(50)] * 9, vocab_size=50)

    def run(name):
        tm.run_experiment("lm.gpt.Tiny", tmp_path / name, {**SMALL, "data.train": corpus.path})
        return RunFolder(tmp_path / name).checkpoints

    return run


def test_steps_go_on_during_a_save_and_do_not_reach_its_files(train, monkeypatch):
    expected = tm.load_model(train("plain").folder(3)).state_dict()
    stepped, copies = threading.Event(), []
    take, write, copy = TorchDriver.train_step, layout.write_tensors, layout.on_host

    def step(driver, batch, number, lr):
        update = take(driver, batch, number, lr)
        if number == 5:
            stepped.set()
        return update

    def write_later(*arguments):
        assert stepped.wait(60)
        write(*arguments)

    monkeypatch.setattr(TorchDriver, "train_step", step)
    monkeypatch.setattr(layout, "write_tensors", write_later)
    monkeypatch.setattr(layout, "on_host", lambda tensors: copies.append(1) or copy(tensors))
    saved = train("late")
    torch.testing.assert_close(
        tm.load_model(saved.folder(3)).state_dict(), expected, rtol=0, atol=0
    )
    assert saved.steps() == [3, 6] and saved.position(3).data["step"] == 3
    assert len(copies) == 2  # The weights and the optimizer of step 3. The last save makes none.


def test_a_save_that_fails_ends_the_run_with_its_cause(train, monkeypatch, tmp_path):
    write = layout.write_tensors

    def fail_at_step_3(path, tensors):
        if "00000003" in str(path):
            while last_step(tmp_path / "run/metrics.jsonl") < 4:
                time.sleep(0.01)
            raise StorageError("the disk is full.")
        write(path, tensors)

    monkeypatch.setattr(layout, "write_tensors", fail_at_step_3)
    with pytest.raises(StorageError, match="the disk is full"):
        train("run")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == []
    monkeypatch.undo()  # It has logged steps after the one that it did not save.
    assert train("run").steps() == [3, 6]


@pytest.mark.parametrize("at", ["a step", "the wait for the save"])
def test_a_save_that_ctrl_c_left_behind_keeps_the_folder_until_it_ends(
    train, monkeypatch, tmp_path, at
):
    taken, may_write = [], threading.Event()
    take, write = TorchDriver.train_step, layout.write_tensors

    def step(driver, batch, number, lr):
        taken.append(number)
        if taken == [1, 2, 3, 4, 5] and at == "a step":
            raise KeyboardInterrupt
        return take(driver, batch, number, lr)

    class InterruptedFuture(Future):
        def result(self):
            raise KeyboardInterrupt

    def write_later(*arguments):
        assert may_write.wait(60)
        write(*arguments)

    monkeypatch.setattr(TorchDriver, "train_step", step)
    monkeypatch.setattr(layout, "write_tensors", write_later)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(checkpoints, "Future", InterruptedFuture if at != "a step" else Future)
            train("run")
        refusal = pytest.raises(tm.TokenmillError, match="another process is training")
        with refusal, RunFolder(tmp_path / "run").locked():
            pass
    finally:
        threading.Timer(0.5, may_write.set).start()
    taken[:] = [0]
    assert train("run").steps() == [3, 6]
    assert taken == [0, 4, 5, 6]
