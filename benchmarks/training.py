"""Tokens per second of `tokenmill train`, beside transformers' GPT-2 in a plain loop."""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from corpora import corpus_file
from measure import alternate
from preprocess import GPT2, run_process

LAYERS, HIDDEN, HEADS, ROWS, LENGTH = 4, 256, 4, 8, 256
WARM_UP = 2  # Steps that allocate the optimizer's state and settle the allocator.
# Timed steps in a round. GLM gets more, since its cost varies with the blanks of each batch.
STEPS = {"lm.gpt.Tiny": 2, "lm.glm.Tiny": 8, "transformers": 2}
TOKENMILL = [sys.executable, "-m", "tokenmill"]
SETTINGS = {
    "model.layers": LAYERS,
    "model.hidden": HIDDEN,
    "model.heads": HEADS,
    "model.dropout": 0,
    "data.batch_size": ROWS,
    "data.seq_length": LENGTH,
    "train.precision": "fp32",
    "train.eval_batches": 1,
}


def run(corpus: str | None = None, rounds: int = 5) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peaks: dict[str, int] = {}
    seeds = itertools.count()

    def ours(experiment: str) -> float:
        rate, peak = train(experiment, prefix, next(seeds))
        peaks[experiment] = max(peak, peaks.get(experiment, 0))
        return rate

    def theirs() -> float:
        rate, peaks["transformers"] = peer.submit(peer_round, prefix).result()
        return rate

    # The peer's process sleeps between its turns, which spares it the imports and the warm-up.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
    ):
        prefix = corpus or small_corpus(Path(folder))
        contenders = {name: partial(ours, name) for name in STEPS} | {"transformers": theirs}
        rates = alternate(contenders, rounds)
    for name, rate in rates.items():
        print(
            f"{name:14}{rate:8,.0f} tokens/s{rate / rates['transformers']:6.2f}x"
            f"{peaks[name] / 1e6:8,.0f} MB at the peak"
        )


def small_corpus(folder: Path) -> str:
    with open(corpus_file("prose"), "rb") as source:
        (folder / "prose.jsonl").write_bytes(b"".join(source.readlines(8_000_000)))
    flags = ["--input", f"{folder}/prose.jsonl", "--tokenizer", GPT2, "--append-eod"]
    run_process([*TOKENMILL, "preprocess", *flags, "--output-prefix", f"{folder}/prose"])
    return f"{folder}/prose_text_document"


def train(experiment: str, corpus: str, seed: int) -> tuple[float, int]:
    """The rate that metrics.jsonl logs after the warm-up, and the process's peak memory."""
    steps = WARM_UP + STEPS[experiment]
    settings = {**SETTINGS, "data.train": corpus, "train.steps": steps, "seed": seed}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run_process([*TOKENMILL, "train", experiment, "--run-dir", folder, *flags])
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    rates = [line["tokens_per_second"] for line in lines if "tokens_per_second" in line]
    return statistics.harmonic_mean(rates[WARM_UP:]), peak


def peer_round(corpus: str) -> tuple[float, int]:
    step = peer_step(corpus)
    rate = statistics.harmonic_mean([step() for _ in range(STEPS["transformers"])])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rate, peak * (1 if sys.platform == "darwin" else 1024)


@cache
def peer_step(corpus: str):
    """A warmed-up function that takes one step and returns its tokens per second."""
    import numpy as np
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": LAYERS, "n_embd": HIDDEN, "n_head": HEADS, "n_positions": LENGTH}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = np.fromfile(f"{corpus}.bin", np.uint16, count=64 * ROWS * LENGTH).astype(np.int64)
    batches = itertools.cycle(torch.from_numpy(tokens).view(-1, ROWS, LENGTH))

    def step() -> float:
        batch, start = next(batches), time.perf_counter()
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return batch.numel() / (time.perf_counter() - start)

    for _ in range(WARM_UP):
        step()
    return step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="a corpus of GPT-2's tokens (default: 8 MB of prose)")
    parser.add_argument("--rounds", type=int, default=5)
    run(**vars(parser.parse_args()))
