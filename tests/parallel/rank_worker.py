"""One rank of a launch: runs each case of a JSON file, and prints those that are refused."""

import json
import os
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import tokenmill as tm
from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.core.ranks import AnotherRankError
from tokenmill.runs.folder import RunFolder
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import recorded_experiment


@dataclass(frozen=True, kw_only=True)
class Experts(tm.ModelConfig):
    def build(self):
        return torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(3))


@dataclass(frozen=True, kw_only=True)
class Routed(tm.Task):
    """A row's first id picks one of two layers, so ranks use different ones. The third is idle."""

    model: Experts = Experts()
    corpus: str

    def batches(self):
        return tm.Loader(self.corpus, tm.Causal(8), batch_size=2, world_size=1)

    def metrics(self, model, batch):
        errors = [model[row[0] % 2](row[:, None] / 100) - 1 for row in batch.input_ids]
        return {"loss": torch.stack(errors).square().mean()}


def train_routed(corpus, folder):
    settings = {"train.steps": 8, "train.lr": 0.05, "train.precision": "fp32"}
    tm.run_experiment(Routed(corpus=corpus), folder, settings)


def kill_while_saving(step):
    take = TorchDriver.snapshot

    def write_or_die(write, folder):
        if f"step-{step:08d}" in folder.name and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        write(folder)

    TorchDriver.snapshot = lambda self, copy: partial(write_or_die, take(self, copy=copy))


def upset_rank_1(signal_step, error_step):
    take = TorchDriver.train_step

    def train_step(self, batch, number, lr):
        if number == signal_step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        if number == error_step and os.environ["RANK"] == "1":
            raise DataError("only rank 1 fails.")
        return take(self, batch, number, lr)

    TorchDriver.train_step = train_step
    return take


def run(case):
    if "routed" in case:
        train_routed(case["routed"], case["folder"])
    elif case["name"]:
        tm.run_experiment(case["name"], case["folder"], case["settings"])
    else:  # A stored run, whose corpus lies beside it.
        os.chdir(case["folder"])
        stored = recorded_experiment(RunFolder("run").read_record())
        tm.run_experiment(stored, "run", case["settings"], allow_change=True)


if __name__ == "__main__":
    tm.get_experiment("lm.gpt.Tiny")  # Loads the classes that stored configs name.
    torch.distributed.init_process_group("gloo")
    for case in json.loads(Path(sys.argv[1]).read_text()):
        if "kill" in case:
            kill_while_saving(case["kill"])
        original = upset_rank_1(case.get("signal"), case.get("error"))
        try:
            run(case)
        except AnotherRankError:
            pass
        except (TokenmillError, SystemExit) as error:
            print(f"{Path(case['folder']).name}: {error}", flush=True)
        TorchDriver.train_step = original
