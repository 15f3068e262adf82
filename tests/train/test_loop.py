"""The loop and its hooks, on a driver without a framework whose losses are written in advance."""

import errno
import itertools
import json
import logging
import math
import os
import pty
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass

import pytest

import tokenmill as tm
from tokenmill.cli.terminal import show_logs
from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.core.files import read_json, write_json
from tokenmill.runs.figures import Weight
from tokenmill.runs.folder import RunFolder
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.loop import Update
from tokenmill.train.settings import TrainConfig


class ScriptedDriver:
    during_step = during_load = staticmethod(lambda step: None)

    def __init__(self, config):
        self.config, self.step, self.observed = config, 0, []

    def train_step(self, batch, step, lr):
        self.step = step
        self.during_step(step)
        loss = math.nan if step in self.config.broken else 9.0 if step in self.config.high else 2.0
        return Update({"loss": loss} | ({"skipped": 1} if math.isnan(loss) else {}), {"tokens": 8})

    def before_evaluation(self):
        pass

    def evaluate(self, batch):
        loss, tokens = abs(self.step - self.config.best_at) + batch["extra"], batch["tokens"]
        sums = (loss * tokens, tokens)
        return {"loss": sums, "log_perplexity": sums, "loss/never": (0, 0)}

    def observe(self, step, name, scores):
        self.observed.append([step, name])

    def weights(self):
        layers = [Weight(f"layers.{index}.w", (30, 40), True) for index in range(3)]
        return [Weight("table", (5,), False), *layers]

    def snapshot(self, copy):
        state = [self.step, list(self.observed)]
        return lambda folder: write_json(folder / "driver.json", state)

    def load(self, folder):
        self.during_load(folder)
        self.step, self.observed = read_json(folder / "driver.json")

    load_weights = load


class NoBatches:
    def __iter__(self):
        return itertools.repeat({})

    def state_dict(self):
        return {}

    def load_state_dict(self, state, *, allow_change=False):
        pass


@dataclass(frozen=True, kw_only=True)
class Scripted(Experiment):
    best_at: int = 4
    broken: tuple[int, ...] = ()
    high: tuple[int, ...] = ()

    def prepare(self):
        return Job(
            config=self,
            driver=ScriptedDriver(self),
            batches=NoBatches(),
            eval_sets={
                "valid/a": lambda: [{"extra": 0, "tokens": 3}],
                "valid/b": lambda: [{"extra": 1.1, "tokens": 30}],
            },
            test_sets={"test": lambda: [{"extra": 0.5, "tokens": 1}]},
            fingerprints={},
            tokenizer=None,
            special_ids={},
            summary="a script",
        )


@pytest.fixture
def run(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    return RunFolder(tmp_path / "run")


def train(run, script=(), allow_change=False, **settings):
    config = TrainConfig(**{"steps": 12, "eval_every": 2, "keep_checkpoints": 1, **settings})
    tm.run_experiment(Scripted(train=config, **dict(script)), run.path, allow_change=allow_change)


def logged(run, name=None):
    lines = map(json.loads, run.metrics.read_text().splitlines())
    return {line.pop("step"): line for line in lines if line.pop("set", None) == name}


def signal_at(monkeypatch, number, *signals):
    def send(step):
        for each in signals if step == number else ():
            signal.raise_signal(each)

    monkeypatch.setattr(ScriptedDriver, "during_step", staticmethod(send))


def test_sets_are_weighted_by_tokens_and_the_test_set_is_scored_once(run, caplog):
    train(run)
    assert logged(run, "valid")[4] == pytest.approx({"loss": 1, "perplexity": math.e})
    assert list(logged(run, "test")) == [12]
    observed = read_json(run.newest_checkpoint() / "driver.json")[1]
    assert observed == [[n, s] for n in range(2, 13, 2) for s in ("valid/a", "valid/b", "valid")]
    table = [line.split() for line in run.parameters.read_text().splitlines()]
    assert table[1:] == [
        ["table", "5", "1", "5", "frozen"],
        ["layers.*.w", "30", "x", "40", "3", "3,600"],
        ["total", "4", "3,605"],
        ["trained", "3", "3,600"],
    ]
    assert "        9 |           o\n" in caplog.text and "|*********" in caplog.text


def test_the_best_checkpoint_outlives_retention_and_a_resume(run):
    train(run, steps=8, checkpoint_every=3)
    train(run, checkpoint_every=3)
    assert run.checkpoints.steps() == [4, 12]
    assert (run.path / "best").resolve() == run.checkpoints.folder(4)
    train(run, steps=14, best_mode="max", allow_change=True)
    assert run.checkpoints.steps() == [14]


def test_a_rerun_ends_the_last_save_that_a_full_disk_broke(run, monkeypatch):
    train(run, {"best_at": 12}, steps=10)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TokenmillError, match="best: the disk is"):
        patch.setattr(type(run.path), "symlink_to", full)
        train(run, {"best_at": 12})
    assert run.checkpoints.steps() == [10, 12]
    (run.checkpoints.root / ".step-00000008.partial").mkdir()  # As after a kill while removing it.
    train(run, {"best_at": 12})
    assert list(run.checkpoints.root.iterdir()) == [(run.path / "best").resolve()]
    assert run.checkpoints.steps() == [12]


def test_a_rerun_sends_the_last_checkpoint_that_did_not_reach_the_url(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    url, config = f"memory://bucket/{tmp_path.name}", Scripted(train=TrainConfig(steps=3))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remote, "upload", interrupt)
        tm.run_experiment(config, url)
    tm.run_experiment(config, url)
    assert "checkpoints/step-00000003/state.json" in remote.listing(url, deep=True)


def test_a_finished_run_loses_no_checkpoint_to_other_settings(run):
    train(run, keep_checkpoints=2, checkpoint_every=3)
    train(run, keep_checkpoints=1, keep_best=False, best_mode="max", allow_change=True)
    assert run.checkpoints.steps() == [4, 9, 12]
    assert (run.path / "best").resolve() == run.checkpoints.folder(4)


def test_early_stopping_counts_across_a_resume(run, monkeypatch, caplog):
    signal_at(monkeypatch, 7, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(run, steps=50, early_stop_steps=6)
    assert run.checkpoints.steps() == [4, 7]
    train(run, steps=50, early_stop_steps=6)
    assert max(logged(run)) == 10 and list(logged(run, "test")) == [10]
    train(run, steps=50, early_stop_steps=6)
    assert "stopped early at step 10" in caplog.text
    assert [result.step for result in tm.evaluate_run(run.path, follow=True)] == [4, 10]
    train(run, steps=50, early_stop_steps=10)
    assert max(logged(run)) == 14


@pytest.mark.parametrize(("presses", "saved"), [(1, [3]), (2, [])])
def test_the_first_ctrl_c_saves_and_the_second_does_not_wait(run, monkeypatch, presses, saved):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_at(monkeypatch, 3, *[signal.SIGINT] * presses)
    with pytest.raises(KeyboardInterrupt):
        train(run, keep_best=False)
    assert run.checkpoints.steps() == saved
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_checkpoints_come_by_the_clock(run, monkeypatch):
    now = [0]
    monkeypatch.setattr(ScriptedDriver, "during_step", staticmethod(now.append))
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    train(run, checkpoint_seconds=5, keep_checkpoints=9, keep_best=False)
    assert run.checkpoints.steps() == [5, 10, 12]


def test_switch_linear_starts_at_the_current_rate_and_is_saved(run, monkeypatch):
    with pytest.raises(ConfigError, match="this run has none"):
        train(run, switch_linear=True)
    schedule = {"lr": 1.0, "warmup_steps": 2, "schedule": "linear", "decay_steps": 11}
    train(run, steps=4, **schedule)
    signal_at(monkeypatch, 6, signal.SIGTERM)
    with pytest.raises(SystemExit):
        train(run, steps=8, switch_linear=True, allow_change=True, **schedule)
    train(run, steps=8, switch_linear=True, **schedule)
    rates = [line["lr"] for line in logged(run).values()]
    assert rates == pytest.approx([0.5, 1, 0.9, 0.8, 0.62, 0.44, 0.26, 0.08])


def test_bad_steps_are_named_and_counted(run, caplog):
    train(run, {"broken": (3, 4, 9), "high": (30, 31)}, steps=40)
    assert [r.getMessage() for r in caplog.records if r.levelname == "WARNING"] == [
        "the loss of step 3 is not finite, so its update is skipped.",
        "the loss of step 9 is not finite, so its update is skipped.",
        "the loss spikes at step 30, to 9 from about 2.",
    ]
    assert "not finite: 3." in caplog.text
    assert logged(run)[3]["loss"] is None


@pytest.mark.parametrize("fault", ["broken", "high"])
def test_bad_steps_that_persist_stop_the_run_even_across_a_resume(run, monkeypatch, fault):
    script = {fault: tuple(range(25, 99))}
    settings = {"steps": 99, "max_skipped_steps": 5, "max_spike_steps": 5}
    signal_at(monkeypatch, 27, signal.SIGTERM)
    with pytest.raises(SystemExit):
        train(run, script, **settings)
    with pytest.raises(TokenmillError, match=r"diverged at step 25: .* for 5 steps in a row"):
        train(run, script, **settings)


def test_a_terminal_gets_a_live_line_that_is_gone_at_the_end(run, monkeypatch):
    reader, writer = pty.openpty()
    with monkeypatch.context() as patch, open(writer, "w") as terminal:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", terminal)
        show_logs()
        train(run, steps=2, eval_every=0)
        shown = b""
        while b"Saved" not in shown:
            shown += os.read(reader, 1 << 16)
    show_logs()
    os.close(reader)
    _, live, *_, rest = shown.decode().split("\r\x1b[K")
    assert live.startswith("step 1/2  loss 2.0000") and "tokens/s  data wait" in live
    assert "Saved" in rest


def test_a_follower_waits_for_the_run_and_skips_what_it_did(run, caplog):
    results = []
    follower = threading.Thread(
        target=lambda: results.extend(tm.evaluate_run(run.path, follow=True, timeout=20))
    )
    follower.start()
    while follower.is_alive() and "Waiting" not in caplog.text:
        time.sleep(0.01)
    train(run, checkpoint_every=4, keep_checkpoints=9)
    metrics = run.metrics.read_bytes()
    follower.join()
    assert [result.step for result in results] == [2, 4, 8, 12]
    assert all(r.scores["valid"] == logged(run, "valid")[r.step] for r in results)
    assert run.metrics.read_bytes() == metrics
    train(run, steps=14, keep_checkpoints=9)
    assert [result.step for result in tm.evaluate_run(run.path, follow=True)] == [14]
    assert tm.evaluate_run(run.path, step="best") == [results[1]]
    assert list(tm.evaluate_run(run.path, sets="valid/b")[0].scores) == ["valid/b"]


def test_a_checkpoint_removed_under_the_follower_is_passed_over(run, monkeypatch, caplog):
    train(run)

    def remove(folder):
        if folder == run.checkpoints.folder(4):
            shutil.rmtree(folder)

    monkeypatch.setattr(ScriptedDriver, "during_load", staticmethod(remove))
    assert [result.step for result in tm.evaluate_run(run.path, follow=True)] == [12]
    assert "step 4 was removed" in caplog.text


def test_what_cannot_be_evaluated_is_refused(run):
    with pytest.raises(TokenmillError, match="no new checkpoint"):
        tm.evaluate_run(run.path, follow=True, timeout=0.01)
    with pytest.raises(TokenmillError, match="not a run folder"):
        tm.evaluate_run(run.path)
    train(run)
    for options, message in [
        ({"sets": "tset"}, "Did you mean test"),
        ({"step": 5}, "Choose from: 4, 12"),
        ({"decode": True}, "Give --prompt"),
        ({"top_k": 3}, "Add --decode"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tm.evaluate_run(run.path, **options)
    config = run.path / "config.json"
    config.write_text(config.read_text().replace("Scripted", "NotImported"))
    with pytest.raises(ConfigError, match="--import"):
        tm.evaluate_run(run.path)
