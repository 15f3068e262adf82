"""Tuning SmolLM2-135M on conversations beside TRL's SFTTrainer: tokens with loss per CPU second.

Usage: python benchmarks/chats.py [FILE]    (JSON Lines of GSM8K's questions and answers)

Each contender is a process with one thread, and they take their steps in turns. All pack whole
conversations into rows of 1,024 tokens, take one row a step, compute in bf16 and, as both do by
default, recompute each layer in the backward pass. The tokens of a step are the mean over each
one's own packed rows.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import alternate

import tokenmill as tm
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.rows import placed_rows

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
CONTENDERS = ("tokenmill", "TRL")


def report(started: float, tokens: float) -> None:
    """Then waits for the next turn."""
    rate = tokens / (time.process_time() - started)
    print("step", rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def ours(folder: Path, way: str) -> None:
    corpus = tm.Corpus(folder / "chats_messages_document")
    given = {"data.train": corpus.path, "model.init_from": MODEL, "data.split": "1,0,0"}
    given |= {"data.batch_size": 1, "train.precision": "bf16", "train.device": "cpu"}
    job = tm.get_experiment(f"tune.chat.{way}", given).prepare()
    rows = job.config.data.objective(LENGTH).report(corpus)["rows"]
    tokens = sum(int(corpus.loss_mask(n).sum()) for n in range(len(corpus))) / rows
    started = time.process_time()
    for step, batch in enumerate(job.batches, 1):
        job.driver.train_step(batch, step, 1e-5)
        report(started, tokens)
        started = time.process_time()


def theirs(folder: Path, way: str) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        started = 0.0

        def on_step_end(self, *_, **__):
            report(self.started, tokens)
            self.started = time.process_time()

    talks = [json.loads(line)["messages"] for line in (folder / "chats.jsonl").open()]
    rows = datasets.Dataset.from_list([{"prompt": x[:1], "completion": x[1:]} for x in talks])
    settings = trl.SFTConfig(
        folder / "trl",
        packing=True,
        max_length=LENGTH,
        per_device_train_batch_size=1,
        bf16=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        MODEL,
        settings,
        train_dataset=rows,
        peft_config=lora if way == "LoRA" else None,
        callbacks=[Turns()],
    )
    packed = [trainer.data_collator([row])["labels"] for row in trainer.train_dataset]
    tokens = sum(int((labels != -100).sum()) for labels in packed) / len(packed)
    trainer.train()


def race(folder: Path, way: str) -> None:
    peaks, workers = {}, {}

    def turn(name: str) -> float:
        if name in workers:
            print(file=workers[name].stdin, flush=True)
        else:
            command = [sys.executable, __file__, "--as", name, way, folder]
            workers[name] = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        line = next(x for x in workers[name].stdout if x.startswith("step "))
        rate, peaks[name] = map(float, line.split()[1:])
        return rate

    contenders = {name: partial(turn, name) for name in CONTENDERS}
    alternate(contenders, rounds=1)  # To warm up.
    rates = alternate(contenders)
    for name, worker in workers.items():
        worker.communicate()
        ratio = rates["tokenmill"] / rates[name]
        print(f"{way:<5}{name:<25}{rates[name]:6.1f} /s {ratio:5.2f}x {peaks[name]:6,.0f} MB")


def main(file: str | None = None) -> None:
    from huggingface_hub import hf_hub_download

    name = "main/test-00000-of-00001.parquet"
    file = file or hf_hub_download("openai/gsm8k", name, repo_type="dataset")

    with tempfile.TemporaryDirectory() as scratch:
        with open(chats := Path(scratch, "chats.jsonl"), "w") as output:
            for _, row in placed_rows(file, ReadOptions()):
                turns = {"user": row["question"], "assistant": row["answer"]}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                print(json.dumps({"messages": messages}), file=output)
        tm.preprocess(chats, Path(scratch, "chats"), MODEL, chat=True)
        for way in "Full", "LoRA":
            race(Path(scratch), way)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as"]:
        import torch

        torch.set_num_threads(1)
        who, way, folder = sys.argv[2:]
        (ours if who == "tokenmill" else theirs)(Path(folder), way)
    else:
        main(*sys.argv[1:])
