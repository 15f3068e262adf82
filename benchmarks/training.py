"""Tokens per second of `tokenmill train`, beside the same models in a plain loop."""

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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from corpora import corpus_file
from measure import alternate
from preprocess import GPT2, run_process

import tokenmill as tm

LAYERS, HIDDEN, HEADS, ROWS, LENGTH = 4, 256, 4, 8, 256
SPLIT = "949,50,1"
WARM_UP = 2  # Steps that allocate the optimizer's state and settle the allocator.
STEPS = 3  # Timed steps in a round.
PEERS = {"lm.gpt.Tiny": "transformers", "lm.glm.Tiny": "plain GLM"}
TOKENMILL = [sys.executable, "-m", "tokenmill"]
SETTINGS = {
    "model.layers": LAYERS,
    "model.hidden": HIDDEN,
    "model.heads": HEADS,
    "model.dropout": 0,
    "data.batch_size": ROWS,
    "data.seq_length": LENGTH,
    "data.split": SPLIT,
    "train.precision": "fp32",
    "train.eval_batches": 1,
}


def run(corpus: str | None = None, rounds: int = 5, names: list[str] | None = None) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        prefix = corpus or small_corpus(Path(folder))
        for experiment in names or PEERS:
            compare(experiment, prefix, rounds)


def compare(experiment: str, corpus: str, rounds: int) -> None:
    peer_name = PEERS[experiment]
    peaks = {experiment: 0, peer_name: 0}
    seeds = {name: itertools.count() for name in peaks}  # A round has one seed on both sides.

    def measured(name: str, measure: Callable[[int], tuple[float, int]]) -> float:
        rate, peak = measure(next(seeds[name]))
        peaks[name] = max(peak, peaks[name])
        return rate

    # The peer's process sleeps between its turns, which spares it the imports and the warm-up.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        measures = {
            experiment: partial(train, experiment, corpus),
            peer_name: lambda seed: peer.submit(peer_round, peer_name, corpus, seed).result(),
        }
        rates = alternate({n: partial(measured, n, each) for n, each in measures.items()}, rounds)
    for name, rate in rates.items():
        print(
            f"{name:14}{rate:8,.0f} tokens/s{rate / rates[peer_name]:6.2f}x"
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
    steps = WARM_UP + STEPS
    settings = {**SETTINGS, "data.train": corpus, "train.steps": steps, "seed": seed}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run_process([*TOKENMILL, "train", experiment, "--run-dir", folder, *flags])
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    rates = [line["tokens_per_second"] for line in lines if "tokens_per_second" in line]
    return statistics.harmonic_mean(rates[WARM_UP:]), peak


def peer_round(name: str, corpus: str, seed: int) -> tuple[float, int]:
    """The peer's rate on the batches that `train` timed with this seed."""
    step, loader = peer_step(name, corpus), batches(name, corpus, seed)
    rates = [step(loader.batch_at(WARM_UP + 1 + number)) for number in range(STEPS)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.harmonic_mean(rates), peak * (1 if sys.platform == "darwin" else 1024)


def batches(name: str, corpus: str, seed: int) -> tm.Loader:
    objective = tm.Causal(LENGTH) if name == "transformers" else tm.BlankInfilling(LENGTH)
    split = tm.Corpus(corpus).split(SPLIT, allow_empty=["test"])[0]
    return tm.Loader(split, objective, batch_size=ROWS, seed=seed, backend="torch")


@cache
def peer_step(name: str, corpus: str) -> Callable[[tm.NestedMap], float]:
    """A warmed-up function that takes one step and returns its tokens per second."""
    import torch

    if name == "transformers":
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": LAYERS, "n_embd": HIDDEN, "n_head": HEADS, "n_positions": LENGTH}
        config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        model = GPT2LMHeadModel(config).train()
        model.loss_type = "ForCausalLM"
    else:
        from plain_glm import PlainGLM

        vocab_size = tm.BlankInfilling(LENGTH).tokenizer(tm.Corpus(corpus)).vocab_size
        model = PlainGLM(vocab_size, LENGTH, LAYERS, HIDDEN, HEADS)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(batch: tm.NestedMap) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        if name == "transformers":
            loss = model(batch.input_ids, labels=batch.input_ids).loss
            tokens = batch.input_ids.numel()
        else:  # As in metrics.jsonl, padding is not counted.
            loss, tokens = model(batch), batch.sep.sum() + batch.position_ids[:, 1].count_nonzero()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return int(tokens) / (time.perf_counter() - start)

    for batch in itertools.islice(batches(name, corpus, 0), WARM_UP):
        step(batch)
    return step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="a corpus of GPT-2's tokens (default: 8 MB of prose)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", dest="names", action="append", choices=list(PEERS))
    run(**vars(parser.parse_args()))
