"""CPU time to a validation loss: `lm.fast.Tiny` beside `lm.gpt.Tiny`, and what each part pays.

Usage: python benchmarks/recipe.py [short] [long] [other] [ablation] [pace]

All have 4 layers of 128, steps of 16 x 128 tokens and a BPE of 4,096, and anneal to their own
length. `other` is on text that nothing was tuned on. Losses repeat exactly, so only `pace`, the CPU
time of a step on one thread, needs a quiet machine.
"""

import math
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from corpora import corpus_file
from measure import alternate
from torch import nn

import tokenmill as tm
from tokenmill.models.fast import FastConfig, FastDecoder
from tokenmill.train.evaluation import score_sets
from tokenmill.train.schedules import learning_rate

SHAPE = {"model.layers": 4, "model.hidden": 128, "data.seq_length": 128, "data.batch_size": 16}
SHAPE |= {"train.eval_batches": 64, "data.split": "95,5,0", "data.shuffle_split": True}
RATES = (1e-3, 2e-3, 4e-3)
FIRST_LENGTHS = {400: 66, 2000: 560}
TEXT_BYTES = 40_000_000


def build_corpus(name: str, folder: Path) -> str:
    with corpus_file(name).open("rb") as file:
        size = corpus_file(name).stat().st_size
        (folder / "text.jsonl").write_bytes(b"".join(islice(file, 0, None, size // TEXT_BYTES)))
    tm.train_tokenizer(folder / "text.jsonl", folder / "bpe", vocab_size=4096, max_documents=2000)
    built = tm.preprocess(folder / "text.jsonl", folder / name, folder / "bpe", append_eod=True)
    return built.corpora[0].path


def prepared(name: str, corpus: str, steps: int, settings: dict):
    torch.set_num_threads(1)
    job = tm.get_experiment(name, SHAPE | {"data.train": corpus, "train.steps": steps})
    return tm.override(job, settings).prepare()


def take_steps(job, steps: int) -> float:
    """The CPU seconds of each."""
    start = time.process_time()
    for step, batch in zip(range(1, steps + 1), job.batches, strict=False):
        job.driver.train_step(batch, step, learning_rate(job.config.train, step))
    return (time.process_time() - start) / steps


def final_loss(name: str, corpus: str, steps: int, settings: dict) -> float:
    take_steps(job := prepared(name, corpus, steps, settings), steps)
    return dict(score_sets(job.driver, job.eval_sets, {}))["valid"]["loss"]


def race(corpus: str, steps: int, seeds: range) -> None:
    """The first seed chooses the baseline's rate. The recipe's length grows by a sixth until a run
    reaches the baseline's loss.
    """
    length, rates = FIRST_LENGTHS[steps], RATES
    for seed in seeds:
        runs = {
            rate: final_loss("lm.gpt.Tiny", corpus, steps, {"seed": seed, "train.lr": rate})
            for rate in rates
        }
        goal, rates = min(runs.values()), [min(runs, key=runs.get)]
        while (loss := final_loss("lm.fast.Tiny", corpus, length, {"seed": seed})) > goal:
            length = math.ceil(length * 7 / 6)
        losses = ", ".join(f"{each:.3f} at {rate:g}" for rate, each in runs.items())
        print(
            f"  seed {seed}: {steps} steps of lm.gpt.Tiny give {losses}; {length} of lm.fast.Tiny "
            f"give {loss:.3f}",
            flush=True,
        )


@dataclass(frozen=True, kw_only=True)
class VariantConfig(FastConfig):
    change: str = ""

    def build(self) -> FastDecoder:
        model = super().build()
        CHANGES[self.change](model)
        return model


def _without_head_norms(model: FastDecoder) -> None:
    for block in model.blocks:
        block.attention.norm = nn.Identity()


def _with_gelu(model: FastDecoder) -> None:
    for block in model.blocks:
        old = block.feed_forward
        block.feed_forward = nn.Sequential(old.input, nn.GELU(), old.output)


def _with_drawn_outputs(model: FastDecoder) -> None:
    for block in model.blocks:
        for layer in block.attention.output, block.feed_forward.output:
            nn.init.normal_(layer.weight, std=(2 * len(model.blocks) * layer.in_features) ** -0.5)


def _with_value_embeddings(model: FastDecoder) -> None:
    """Every second layer adds an embedding of its own to its values."""
    model.values = nn.ModuleList(
        nn.Embedding(*model.tokens.weight.shape) for _ in model.blocks[::2]
    )
    seen = {}
    model.tokens.register_forward_pre_hook(lambda _, inputs: seen.update(ids=inputs[0]))
    for block, table in zip(model.blocks[1::2], model.values, strict=True):
        block.attention.value.register_forward_hook(
            lambda _, __, values, table=table: values + table(seen["ids"]).to(values.dtype)
        )


def _with_residual_scalars(model: FastDecoder) -> None:
    """Each block starts from a learned mixture of its input and the first block's."""
    model.gains = nn.Parameter(torch.ones(len(model.blocks)))
    model.shortcuts = nn.Parameter(torch.full([len(model.blocks)], 0.1))
    seen = {}

    def mixed(number: int, states: torch.Tensor) -> torch.Tensor:
        seen["first"] = seen["first"] if number else states
        return model.gains[number] * states + model.shortcuts[number] * seen["first"]

    for number, block in enumerate(model.blocks):
        block.register_forward_pre_hook(lambda _, x, n=number: (mixed(n, x[0]), *x[1:]))


CHANGES = {
    "No norms on queries and keys": _without_head_norms,
    "GELU": _with_gelu,
    "Output matrices drawn at random": _with_drawn_outputs,
    "With value embeddings": _with_value_embeddings,
    "With residual scalars": _with_residual_scalars,
}
VARIANTS = {
    "The recipe": {},
    "AdamW for Muon": {"train.optimizer": "adamw", "train.lr": 0.002},
    "One rate for all weights": {"train.groups": {}},
    "A warm-up and a cosine": {"train.schedule": "cosine", "train.decay_ratio": None}
    | {"train.warmup_steps": None, "train.min_lr_ratio": 0.1},
    **{name: {"model": VariantConfig(layers=4, hidden=128, change=name)} for name in CHANGES},
}
VARIANTS["With value embeddings"]["train.groups.embedding.pattern"] = r"^(tokens|values)\."


def ablation(corpus: str, steps: int = 400) -> None:
    for name, settings in VARIANTS.items():
        loss = final_loss("lm.fast.Tiny", corpus, steps, settings)
        print(f"  {name:<32} {loss:.3f} after {steps} steps", flush=True)


def pace(corpus: str) -> None:
    jobs = {"lm.gpt.Tiny": prepared("lm.gpt.Tiny", corpus, 400, {})}
    jobs |= {name: prepared("lm.fast.Tiny", corpus, 400, x) for name, x in VARIANTS.items()}
    seconds = alternate({name: partial(take_steps, job, 3) for name, job in jobs.items()})
    for name, each in seconds.items():
        print(f"  {name:<32} {each * 1000:.0f} ms, {each / seconds['lm.gpt.Tiny']:.2f}x")


PARTS = {
    "short": ("prose", lambda corpus: race(corpus, 400, range(3))),
    "long": ("prose", lambda corpus: race(corpus, 2000, range(1))),
    "other": ("code", lambda corpus: race(corpus, 400, range(1))),
    "ablation": ("prose", ablation),
    "pace": ("prose", pace),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            text, measure = PARTS[part]
            print(f"{part}, on {text}", flush=True)
            measure(build_corpus(text, Path(scratch)))
