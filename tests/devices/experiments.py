"""Small runs of every kind, and how to read their numbers."""

import json
import random
import struct
from dataclasses import dataclass
from pathlib import Path

import tiny_transformers as tiny
import torch
from support import make_corpus

import tokenmill as tm

TRAIN = {"train.steps": 4, "train.decay_steps": 4, "train.warmup_steps": 0, "train.lr": 3e-3}
TRAIN |= {"train.precision": "fp32", "train.micro_batch_size": 2, "train.checkpoint_every": 2}
TRAIN |= {"train.eval_batches": 2, "train.epsilon": 1e-4}  # Or Adam magnifies rounding errors.
TEXT = {"data.split": "8,1,1", "data.seq_length": 40, "data.batch_size": 4}
TEXT |= {"model.hidden": 64, "model.layers": 1, "model.init_std": 0.1}
GROUPED = {"model.kv_heads": 2, "model.qk_norm": True, "model.tie_embeddings": False}

CASES = {
    "gpt": ("lm.gpt.Tiny", {}),
    "gpt-isolated": ("lm.gpt.Tiny", {"data.isolate_documents": True}),
    "gpt-answers": ("lm.gpt.Tiny", {"data.train": "{pairs}", "data.packing": "whole"}),
    "llama": ("lm.llama.Tiny", GROUPED),
    "llama-packed": ("lm.llama.Tiny", {**GROUPED, "data.packing": "whole"}),
    "fast": ("lm.fast.Tiny", {}),
    "xl": ("lm.xl.Tiny", {}),
    "xl-mixture": (
        "lm.xl.Tiny",
        {"data.train": "3 {web} 1 {pairs}", "data.valid": "{web}", "data.test": "{web}"},
    ),
    "lstm": ("lm.lstm.Tiny", {}),
    "glm": ("lm.glm.TinyMixed", {}),
    "glm-supervised": ("lm.glm.Tiny", {"data.supervised": "{pairs}", "data.supervised_share": 0.5}),
    "averages": ("lm.gpt.Tiny", {"theta.ema_decay": 0.9}),
    "recomputed": ("lm.llama.Tiny", {"train.activation_checkpointing": True}),
    "penalties": ("lm.gpt.Tiny", {"train.optimizer": "sgd", "train.l1": 1e-3, "train.l2": 0.1}),
    "frozen": ("lm.gpt.Tiny", {"train.freeze": "positions"}),
    "adafactor": ("lm.gpt.Tiny", {"train.optimizer": "adafactor", "train.freeze": "key.bias"}),
    "checked": ("lm.gpt.Tiny", {"checks.numerics": True}),
    "tasks": ("multitask.gpt.Tiny", {}),
    "images": ("image.mnist.LeNet5", {}),
    "own": (None, {}),
    "hf-llama": ("tune.chat.LoRA", {"data.train": "{pairs}"}),
    "hf-bert": ("lm.hf.Masked", {"data.train": "{Masked}"}),
    "hf-t5": ("lm.hf.Seq2Seq", {"data.train": "{Seq2Seq}"}),
}


@dataclass(frozen=True, kw_only=True)
class Lookup(tm.ModelConfig):
    def build(self):
        return torch.nn.Sequential(torch.nn.Embedding(512, 8), torch.nn.Linear(8, 512))


@dataclass(frozen=True, kw_only=True)
class SomeRows(tm.Task):
    """Only rows that start with a multiple of 3 count, so some losses are 0/0."""

    model: Lookup = Lookup()
    corpus: str

    def batches(self):
        return tm.Loader(self.corpus, tm.Causal(16), batch_size=4, world_size=1)

    def validation_sets(self):
        return {"valid": lambda: [self.batches().batch_at(step) for step in (50, 51, 52)]}

    def metrics(self, model, batch):
        counted = (batch.input_ids[:, :1] % 3 == 0) * batch.loss_mask
        logits = model(batch.input_ids)
        losses = -logits.log_softmax(2).gather(2, batch.targets[..., None])[..., 0]
        right = (logits.argmax(2) == batch.targets).float().mean()
        return {"loss": ((losses * counted).sum() / counted.sum(), counted.sum()), "right": right}


def make_corpora(folder):
    """`web` has documents of 3 to 400 tokens, and `pairs` has prompts with answers."""
    draw = random.Random(0)
    words = ["the", "mill", "stands", "by", "a", "river.", "its", "wheel", "turns!"]
    sizes = draw.choices([1, 4, 9, 20, 50, 130], k=300)
    texts = [" ".join(draw.choices(words, k=size)) for size in sizes]
    pairs = [{"q": f"is {n} even? ", "text": "no" if n % 2 else "yes"} for n in range(60)]
    kinds = {"Masked": "bert", "Seq2Seq": "t5"}
    return {
        **{x: make_corpus(folder, texts, x, tiny.tokenizer_of(x)).path for x in kinds},
        **{f"hf-{x}": tiny.saved_model(folder, x) for x in ("llama", *kinds.values())},
        "web": make_corpus(folder, texts, "web").path,
        "pairs": make_corpus(folder, pairs, "pairs", prompt_key="q").path,
    }


def config(case, corpora, **more):
    """Each key of `more` has `__` for its dot."""
    name, own = CASES[case]
    more = {key.replace("__", "."): value for key, value in more.items()}
    if case == "own":
        return tm.override(SomeRows(corpus=str(corpora["web"])), TRAIN | more)
    if case == "images":
        return tm.get_experiment(name, TRAIN | _images() | more)
    settings = TRAIN | TEXT | {"data.train": "{web}"} | own | more
    if case.startswith("hf-"):
        settings = {key: x for key, x in settings.items() if not key.startswith("model.")}
        settings["model.init_from"] = corpora[case]
    named = {k: x.format(**corpora) if isinstance(x, str) else x for k, x in settings.items()}
    return tm.get_experiment(name, named)


def _images():
    draw = random.Random(0)
    for part, count in (("train", 40), ("t10k", 9)):
        images = struct.pack(">4I", 0x803, count, 8, 8) + draw.randbytes(count * 64)
        labels = struct.pack(">2I", 0x801, count) + bytes(n % 8 for n in range(count))
        Path(f"{part}-images-idx3-ubyte").write_bytes(images)
        Path(f"{part}-labels-idx1-ubyte").write_bytes(labels)
    shapes = {"model.input_shape": [1, 8, 8], "model.layers[2].outputs": 16}
    return {"data.train": ".", "data.batch_size": 8, **shapes}


def train(case, corpora, folder, **more):
    tm.run_experiment(config(case, corpora, **more), folder)
    return numbers(folder)


def lines(folder):
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def numbers(folder):
    """All that a run has logged of its losses and gradients."""
    return {
        (line["step"], line.get("set"), key): value
        for line in lines(folder)
        for key, value in line.items()
        if key.startswith(("loss", "grad_norm", "penalty", "skipped")) and value is not None
    }
