"""The collator, and an epoch of a data set, beside fastNLP 1.0.

Usage: python benchmarks/collate.py [FOLDER]

fastNLP needs an old rich and setuptools, so pip puts it into FOLDER, outside the environment.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from measure import alternate

import tokenmill as tm

BATCH_SIZE = 32
NUM_ROWS = 200 * BATCH_SIZE
FIELDS = ("input_ids", "token_type_ids", "attention_mask")
MIN_SECONDS = 0.4
PEER = "fastNLP==1.0.1 rich==11.2.0 setuptools<80 prettytable wcwidth commonmark colorama"

Epoch = Callable[[], Iterable[dict]]


def import_fastnlp(folder: Path) -> ModuleType:
    if not (folder / "fastNLP").exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(folder), *PEER.split()]
        subprocess.run([sys.executable, "-m", *install], check=True)
    sys.path.insert(0, str(folder))
    # Hidden, or it would import every framework that is installed.
    sys.modules.update(dict.fromkeys(["paddle", "jittor", "oneflow"]))
    return import_module("fastNLP")


def make_columns() -> dict[str, list[list[int]]]:
    generator = np.random.default_rng(0)
    lengths = generator.integers(10, 61, NUM_ROWS)
    bounds = zip(FIELDS, [(1, 30_000), (0, 2), (1, 2)], strict=True)
    return {name: [generator.integers(*ends, n).tolist() for n in lengths] for name, ends in bounds}


def rate(epoch: Epoch) -> Callable[[], float]:
    def measure() -> float:
        start, samples = time.process_time(), 0
        while (seconds := time.process_time() - start) < MIN_SECONDS:
            samples += sum(len(batch["input_ids"]) for batch in epoch())
        return samples / seconds

    return measure


def compare(work: str, ours: Epoch, peer: Epoch, target: float) -> None:
    totals = [sum(int(b[name].sum()) for b in epoch() for name in FIELDS) for epoch in (ours, peer)]
    if totals[0] != totals[1]:
        sys.exit(f"{work}: the batches differ. Their sums are {totals}.")
    rates = alternate({"ours": rate(ours), "peer": rate(peer)})
    print(
        f"{work}: {rates['ours']:,.0f} samples per CPU second, fastNLP {rates['peer']:,.0f}: "
        f"{rates['ours'] / rates['peer']:.1f}x (target {target}x)",
        flush=True,
    )


def main() -> None:
    torch.set_num_threads(1)
    peer = import_fastnlp(Path(sys.argv[1] if sys.argv[1:] else Path(sys.prefix, "fastnlp")))
    columns = make_columns()
    rows = [dict(zip(FIELDS, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    batches = [rows[start : start + BATCH_SIZE] for start in range(0, NUM_ROWS, BATCH_SIZE)]

    def collated(library: ModuleType, backend: str) -> Epoch:
        collator = library.Collator(backend)
        return lambda: map(collator, batches)

    def loaded(library: ModuleType, **options: None) -> Epoch:
        dataset = library.DataSet(columns)
        return library.TorchDataLoader(dataset, BATCH_SIZE, shuffle=True, **options).__iter__

    for backend, target in ("torch", 4), ("numpy", 1.2):
        compare(f"Collator to {backend}", collated(tm, backend), collated(peer, backend), target)
    peer_epoch = loaded(peer, prefetch_factor=None)  # Today's torch refuses fastNLP's default.
    compare("A shuffled epoch through the torch loader", loaded(tm), peer_epoch, 10)


if __name__ == "__main__":
    main()
