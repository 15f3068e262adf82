"""Each objective's batches to torch, in tokens per CPU second, beside megatron-core's GPTDataset.

Padding is not counted as tokens. Usage: python benchmarks/objectives.py CORPUS [NAME...]
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from loader import BATCH_SIZE, megatron_batches, rate
from measure import alternate

import tokenmill as tm

_SAMPLED_STEPS = 50

# Each is given the first id after the vocabulary, for the tokens that the corpus may lack.
OBJECTIVES: dict[str, Callable[[int], Any]] = {
    "whole": lambda free: tm.Causal(1024, "whole", isolate_documents=True),
    "isolated": lambda free: tm.Causal(1024, isolate_documents=True),
    "BlankInfilling": lambda free: tm.BlankInfilling(512),
    "MaskedLM": lambda free: tm.MaskedLM(512, cls_id=free, sep_id=free + 1, mask_id=free + 2),
    "SpanCorruption": lambda free: tm.SpanCorruption(
        512, bos_id=free, sentinel_ids=range(free + 1, free + 101)
    ),
}


def compare(name: str, prefix: Path) -> None:
    corpus = tm.Corpus(prefix)
    objective = OBJECTIVES[name](corpus.vocab_size or 2**20)
    length = objective.seq_length
    loader = tm.Loader(corpus, objective, batch_size=BATCH_SIZE, backend="torch")
    rows = [row for step in range(_SAMPLED_STEPS) for row in loader.trace(step + 1)]
    sizes = [min(sum(piece.stop - piece.start for piece in row), length) for row in rows]
    filled = sum(sizes) / len(sizes) / length
    with tempfile.TemporaryDirectory() as cache:
        peer = megatron_batches(prefix, cache, length)
        ours, theirs = alternate(
            {"ours": rate(loader, length), "peer": rate(peer, length)}
        ).values()
    ours *= filled
    figures = f"{ours / 1e6:10.1f} M{theirs / 1e6:14.1f} M{ours / theirs:7.1f}x{filled:8.1%}"
    print(f"{name:<16}{length:>6}{figures}")


def run(prefix: Path, names: list[str]) -> None:
    torch.set_num_threads(1)  # Idle threads spin, which would count against megatron-core.
    print(f"{'objective':<16}length   tokenmill   megatron-core   ratio  filled")
    for name in names or OBJECTIVES:
        compare(name, prefix)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(OBJECTIVES):
        sys.exit(f"{__doc__}NAME is one of: {', '.join(OBJECTIVES)}")
    run(Path(sys.argv[1]), sys.argv[2:])
