"""Jobs of `tokenmill train`. All but a run's last checkpoint are saved in the background."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

from jobs import Job, digests, require_equal, succeed, write_records
from processes import Command, Fault

import tokenmill as tm
from tokenmill.core import remote

# The experiment, its ranks, and its own settings.
KINDS = {
    "GPT": ("lm.gpt.Tiny", 1, {}),
    "GLM": ("lm.glm.TinyMixed", 1, {}),
    "Transformer-XL": ("lm.xl.Tiny", 1, {}),
    "GPT on two ranks": ("lm.gpt.Tiny", 2, {}),
    "whole packing": ("lm.gpt.Tiny", 1, {"data.packing": "whole", "data.prefetch": 2}),
    "GPT with FSDP2": ("lm.gpt.Tiny", 2, {"parallel.shard": "true"}),
    "LSTM": ("lm.lstm.Tiny", 1, {}),
    "tensor-parallel Transformer-XL": ("lm.xl.Tiny", 2, {"parallel.tensor": 2}),
}
_TIMINGS = ("tokens_per_second", "data_wait", "seconds")


class Training(Job):
    commits = r"/checkpoints|best"

    def __init__(self, folder: Path, number: int, draw: random.Random, tokenizer: Path) -> None:
        super().__init__(folder)
        self.kind = list(KINDS)[number % len(KINDS)]
        name, ranks, own = KINDS[self.kind]

        def corpus(name: str) -> str:  # Small, so that a run passes the ends of epochs.
            source = write_records(folder / f"{name}.jsonl", draw, 25_000)
            return tm.preprocess(source, folder / name, tokenizer, append_eod=True).corpora[0].path

        mixed = draw.random() < 0.5
        self.kind += ", on a mixture" * mixed
        self.steps = draw.randint(40, 60) // ranks
        settings = {
            "data.train": f"3 {corpus('web')} 1 {corpus('code')}" if mixed else corpus("web"),
            "data.split": "6,2,2",
            "data.seq_length": 48,
            "data.batch_size": 4,
            "model.hidden": 32,
            "model.layers": 1,
            "model.dropout": 0.1,
            "train.precision": "fp32",
            "train.steps": self.steps,
            "train.eval_batches": 2,
            "train.eval_every": draw.randint(7, 15),
            "train.checkpoint_every": draw.randint(4, 12),
            "train.keep_checkpoints": draw.randint(1, 3),
            **own,
        }
        arguments = ["train", name, "--run-dir", str(self.out)]
        arguments += [f"--set={key}={value}" for key, value in settings.items()]
        self.command = Command(arguments, self.disk, ranks, forked=True)
        self._from_scratch = number % 8 == 1

    def reset(self) -> None:
        super().reset()
        self._newest = ""

    def run_unbroken(self) -> None:
        """A first run keeps every checkpoint. Now and then it is no fork, and shares no state."""
        self.reset()
        keep_all = [*self.command.arguments, "--set=train.keep_checkpoints=1000"]
        succeed(replace(self.command, arguments=keep_all, forked=not self._from_scratch))
        self.checkpoints = self._checkpoints()
        super().run_unbroken()
        self.check_remains()
        steps = [line["step"] for line in self._metrics() if "set" not in line]
        if steps != list(range(1, self.steps + 1)):
            raise Fault(f"the unbroken run logged the steps {steps}")

    def _checkpoints(self) -> dict[str, dict]:
        return {path.name: digests(path) for path in self.out.glob("checkpoints/step-*")}

    def _metrics(self) -> list[dict]:
        try:
            return list(map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines()))
        except ValueError as error:
            raise Fault(f"metrics.jsonl has a broken line: {error}") from None

    def result(self) -> dict:
        files = digests(self.out)
        result = {k: x for k, x in files.items() if not k.startswith(("events.", "metrics."))}
        for number, line in enumerate(self._metrics(), 1):
            result[f"metrics.jsonl:{number}"] = {k: x for k, x in line.items() if k not in _TIMINGS}
        return result

    def progress(self) -> float:
        try:
            return (self.out / "metrics.jsonl").read_bytes().count(b'"lr"') / self.steps
        except FileNotFoundError:
            return 0.0

    def place(self, operations: list[str], exact: bool) -> str:
        at_checkpoint = operations and "/checkpoints" in operations[-1]
        unfinished = any(self.out.glob("checkpoints/.step-*"))
        return "during a save" if at_checkpoint and (exact or unfinished) else "elsewhere"

    def check_remains(self) -> None:
        found = self._checkpoints()
        for name, files in found.items():
            require_equal(files, self.checkpoints.get(name, {}), name)
        if (newest := max(found, default="")) < self._newest:
            raise Fault(f"the checkpoint {self._newest} is lost")
        self._newest = newest
        if (best := self.out / "best").is_symlink() and not best.exists():
            raise Fault("the link to the best checkpoint leads nowhere")


class MirroredTraining(Training):
    """A run at a URL, whose checkpoints are saved and then uploaded while the loop goes on."""

    commits = r"/store/"

    def __init__(self, folder: Path, number: int, draw: random.Random, tokenizer: Path) -> None:
        super().__init__(folder, number, draw, tokenizer)
        self.kind += ", at a URL"
        self.store, cache = self.disk / "store", {"TOKENMILL_CACHE": str(self.disk / "cache")}
        url = f"file://{self.store}/run"
        arguments = [url if word == str(self.out) else word for word in self.command.arguments]
        self.command = replace(self.command, arguments=arguments, variables=tuple(cache.items()))
        with mock.patch.dict(os.environ, cache):
            self.out = remote.working_path(url)

    def reset(self) -> None:
        shutil.rmtree(self.store, ignore_errors=True)
        super().reset()
        self.store.mkdir()

    def _uploaded(self) -> dict[str, str]:
        """The digests of the checkpoints' files that the last commit lists."""
        commit = self.store / "run/mirror.json"
        listed = json.loads(commit.read_text())["files"] if commit.exists() else ()
        found = digests(commit.parent)
        return {name: found.get(name) for name in listed if name.startswith("checkpoints/")}

    def result(self) -> dict:
        local = {name: x for name, x in super().result().items() if not name.startswith(".")}
        return local | {f"uploaded {name}": x for name, x in self._uploaded().items()}

    def place(self, operations: list[str], exact: bool) -> str:
        uploading = operations and "/store/" in operations[-1]
        return "during an upload" if uploading else super().place(operations, exact)

    def check_remains(self) -> None:
        super().check_remains()
        for name, digest in self._uploaded().items():
            _, step, within = name.split("/", 2)
            if digest != self.checkpoints[step][within]:
                raise Fault(f"the URL lists {name}, which is not whole there")
