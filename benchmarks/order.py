"""A mixture's speed beside megatron-core, the start of a long run, and the shuffle's quality.

Usage: python benchmarks/order.py CORPUS
"""

import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch
from loader import BATCH_SIZE, SEQ_LENGTH, megatron_batches, rate
from measure import alternate

import tokenmill as tm
from tokenmill.order.stream import StreamOrder

RUN_TOKENS = 10**12
SHUFFLED_TOKENS = 2**32  # 32 windows.
FIRST_BATCH = """
import sys
import tokenmill as tm

first, second, _ = tm.Corpus(sys.argv[1]).split("1,1,0")
next(tm.Loader({{first: 3, second: 1}}, tm.{}({}), batch_size={}, num_samples={}))
"""


def speed(prefix: Path, data: dict[tm.Corpus, float]) -> None:
    torch.set_num_threads(1)
    loader = tm.Loader(data, tm.Causal(SEQ_LENGTH), batch_size=BATCH_SIZE, backend="torch")
    with tempfile.TemporaryDirectory() as cache:
        rates = alternate({"ours": rate(loader), "peer": rate(megatron_batches(prefix, cache))})
    print(
        f"Causal, a mixture of two: {rates['ours'] / 1e6:.0f} M tokens per CPU second, "
        f"{rates['ours'] / rates['peer']:.1f}x megatron-core's {rates['peer'] / 1e6:.1f} M"
    )


def start(data: dict[tm.Corpus, float], packing: str) -> None:
    def first_batch(state: dict | None) -> tuple[float, tm.Loader]:
        begun = time.perf_counter()
        loader = tm.Loader(
            data,
            tm.Causal(SEQ_LENGTH, packing=packing),
            batch_size=BATCH_SIZE,
            num_samples=RUN_TOKENS // SEQ_LENGTH,
        )
        if state:
            loader.load_state_dict(state)
        next(loader)
        return time.perf_counter() - begun, loader

    # The state that a loader would save one step before the run's last.
    late = first_batch(None)[1]._plan.state(RUN_TOKENS // SEQ_LENGTH // BATCH_SIZE - 1)
    for name, state in ("first batch", None), ("resume at the end", late):
        seconds = statistics.median(first_batch(state)[0] for _ in range(5))
        tracemalloc.start()
        first_batch(state)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"10^12 tokens, {packing}, {name}: {seconds * 1e3:.1f} ms, {peak / 1e6:.1f} MB")


def fresh_start(prefix: Path) -> None:
    """From a process's launch to its exit after one NumPy batch, with the kernels cached."""

    def seconds(program: str) -> float:
        begun = time.perf_counter()
        subprocess.run([sys.executable, "-c", program, prefix], check=True)
        return time.perf_counter() - begun

    contenders = {}
    for name, length in ("Causal", SEQ_LENGTH), ("BlankInfilling", 512):
        program = FIRST_BATCH.format(name, length, BATCH_SIZE, RUN_TOKENS // length)
        contenders[name] = partial(seconds, program)
        contenders[name]()  # Fills the cache of kernels.
    for name, median in alternate(contenders).items():
        print(f"10^12 tokens, {name}, first batch of a fresh process: {median:.2f} s")


def quality() -> None:
    """A corpus sorted into 64 equal topics: how evenly do stretches of an epoch draw on them?"""
    order = StreamOrder(num_tokens=SHUFFLED_TOKENS + 1, seq_length=SEQ_LENGTH, seed=0)
    size = order.samples_per_epoch
    series = {
        "tokenmill": order.pieces(range(size)).starts // SEQ_LENGTH,
        "full permutation": np.random.default_rng(0).permutation(size),
    }
    for name, rows in series.items():
        figures = [f"rank correlation {np.corrcoef(np.arange(size), rows)[0, 1]:+.3f}"]
        for stretch in 32, 1024, 32768:
            cells = np.arange(size) // stretch * 64 + rows * 64 // size
            shares = np.bincount(cells, minlength=size // stretch * 64).reshape(-1, 64) / stretch
            bits = -(shares * np.log2(np.maximum(shares, 1e-12))).sum(axis=1).mean()
            figures.append(f"{bits:.3f} bits of topic in {stretch} rows")
        print(f"{name}: {', '.join(figures)}")


def run(prefix: Path) -> None:
    first, second, _ = tm.Corpus(prefix).split("1,1,0")
    data = {first: 3.0, second: 1.0}
    speed(prefix, data)
    for packing in "stream", "whole":
        start(data, packing)
    fresh_start(prefix)
    quality()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run(Path(sys.argv[1]))
