"""One rank of a launch: runs each case of a JSON file, and prints those that are refused."""

import json
import os
import signal
import sys
from pathlib import Path

import tokenmill as tm
from tokenmill.core.errors import TokenmillError
from tokenmill.parallel.ranks import AnotherRankError
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.torch_driver import TorchDriver


def kill_while_saving(step):
    write = TorchDriver.save

    def save(self, folder):
        if f"step-{step:08d}" in folder.name and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        write(self, folder)

    TorchDriver.save = save


def signal_at(step):
    take = TorchDriver.train_step

    def train_step(self, batch, number, lr):
        if number == step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return take(self, batch, number, lr)

    TorchDriver.train_step = train_step
    return take


def run(case):
    if case["name"]:
        tm.run_experiment(case["name"], case["folder"], case["settings"])
    else:  # A stored run, whose corpus lies beside it.
        os.chdir(case["folder"])
        stored = RunFolder("run").read_record().experiment()
        tm.run_experiment(stored, "run", case["settings"], allow_change=True)


if __name__ == "__main__":
    import torch.distributed

    tm.get_experiment("lm.gpt.Tiny")  # Loads the classes that stored configs name.
    torch.distributed.init_process_group("gloo")
    for case in json.loads(Path(sys.argv[1]).read_text()):
        if "kill" in case:
            kill_while_saving(case["kill"])
        original = signal_at(case.get("signal"))
        try:
            run(case)
        except AnotherRankError:
            pass
        except (TokenmillError, SystemExit) as error:
            print(f"{Path(case['folder']).name}: {error}", flush=True)
        TorchDriver.train_step = original
