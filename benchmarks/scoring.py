"""Scoring beside lm-evaluation-harness at its best batch size, by CPU seconds on one thread.

Usage: python benchmarks/scoring.py [NAME=FILE...]    (hellaswag and arc_easy, from the hub)

Both get the requests of the same questions, drawn evenly from the set. Loading is not timed.
"""

import sys
import time
from functools import partial

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from measure import alternate

from tokenmill.core.allocator import keep_freed_memory
from tokenmill.evaluate.benchmark_files import hub_files, named_files, read_rows
from tokenmill.evaluate.benchmark_sets import SETS
from tokenmill.evaluate.model_scores import LoadedScorer
from tokenmill.models import products

MODEL = "openai-community/gpt2"
QUESTIONS = {"hellaswag": 12, "arc_easy": 40}
BATCH_SIZES = (1, 4, 16)


def timed(function, results: dict, name: str) -> float:
    start = time.process_time()
    results[name] = function()
    return time.process_time() - start


def with_torchs_products(function):
    """As on a CPU where oneDNN gains nothing."""
    chosen, products._onednn_is_faster = products._onednn_is_faster, lambda: False
    try:
        return function()
    finally:
        products._onednn_is_faster = chosen


def compare(name: str, file: str | None, ours: LoadedScorer, theirs: HFLM) -> None:
    benchmark = SETS[name]
    rows = [row for _, row in read_rows(file or hub_files(name, benchmark, benchmark.split))]
    drawn = rows[:: len(rows) // QUESTIONS[name]][: QUESTIONS[name]]
    pairs = [pair for row in drawn for pair in benchmark.question(row).choices]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]

    def harness(size: int) -> list:
        theirs.batch_size_per_gpu = size
        return theirs.loglikelihood(requests, disable_tqdm=True)

    results = {}
    best = min(BATCH_SIZES, key=lambda size: timed(partial(harness, size), results, "harness"))
    contenders = {
        "harness": partial(harness, best),
        "tokenmill": partial(ours.pairs, pairs),
        "with torch's default products": partial(with_torchs_products, partial(ours.pairs, pairs)),
    }
    seconds = alternate({x: partial(timed, f, results, x) for x, f in contenders.items()})
    both = list(zip(results["harness"], results["tokenmill"], strict=True))
    assert all(a[1] == b[1] for a, b in both)
    gap = max(abs(a[0] - b[0]) for a, b in both)
    print(f"{name}, {len(drawn)} questions, the harness at batch {best}, at most {gap:.1e} apart")
    for each, value in seconds.items():
        print(f"  {each:<30}{value:6.2f} s  {seconds['harness'] / value:.2f}x", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory(largest_bytes=32 << 20, total_bytes=256 << 20)  # As the command; for both.
    scorers = LoadedScorer(MODEL, None, "cpu", None), HFLM(MODEL, device="cpu", dtype="float32")
    for name, file in named_files(sys.argv[1:] or list(QUESTIONS)).items():
        compare(name, file, *scorers)
