"""Causal batches to torch, in tokens per CPU second, beside its peers and a memory copy.

Usage: python benchmarks/loader.py CORPUS
"""

import importlib.util
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from measure import alternate

import tokenmill as tm

BATCH_SIZE = 32
SEQ_LENGTH = 1024
ROUND_SECONDS = 0.4


def megatron_batches(prefix: Path, cache: str, seq_length: int = SEQ_LENGTH) -> Iterator[object]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About GPU libraries that data loading does not use.
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_length,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=cache,
        # With the resets off, it looks up no id in the tokenizer.
        tokenizer=SimpleNamespace(eod=0, vocab_size=None, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indexed = IndexedDataset(str(prefix))
    documents = np.arange(len(indexed), dtype=np.int32)
    dataset = GPTDataset(indexed, str(prefix), documents, None, Split.train, config)
    while True:
        yield from torch.utils.data.DataLoader(dataset, batch_size=BATCH_SIZE, drop_last=True)


def numpy_batches(prefix: Path) -> Iterator[object]:
    """Random windows, with no epochs, positions or loss mask. Inputs and targets share memory."""
    tokens = np.memmap(f"{prefix}.bin", tm.Corpus(prefix).dtype, "r")
    random = np.random.default_rng(0)
    while True:
        starts = random.integers(len(tokens) - SEQ_LENGTH, size=BATCH_SIZE)
        rows = np.stack([tokens[start : start + SEQ_LENGTH + 1] for start in starts])
        yield inputs_and_targets(rows)


def grain_batches(prefix: Path) -> Iterator[object]:
    """Shuffled epochs of the same rows as ours. Reading threads would only cost it CPU time."""
    import grain

    tokens = np.memmap(f"{prefix}.bin", tm.Corpus(prefix).dtype, "r")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LENGTH + 1)[::SEQ_LENGTH]
    batches = grain.MapDataset.source(rows).shuffle(seed=0).repeat().batch(BATCH_SIZE)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(batches.map(inputs_and_targets).to_iter_dataset(options))


def inputs_and_targets(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.from_numpy(rows.astype(np.int64))
    return ids[:, :-1], ids[:, 1:]


def memory_copies(num_bytes: int) -> Iterator[object]:
    source = np.ones(num_bytes, np.uint8)
    while True:
        yield source.copy()


def rate(batches: Iterator[object], seq_length: int = SEQ_LENGTH) -> Callable[[], float]:
    """A function that measures tokens per second of CPU time, all threads counted."""
    next(batches)  # Indexes are built and caches filled outside the clock.

    def measure() -> float:
        count, start = 0, time.process_time()
        while (seconds := time.process_time() - start) < ROUND_SECONDS:
            for _ in range(10):
                _batch = next(batches)  # Held until the next arrives, as in a training loop.
            count += 10
        return count * BATCH_SIZE * seq_length / seconds

    return measure


def run(corpus_prefix: Path) -> None:
    torch.set_num_threads(1)  # Idle threads spin, which would count against megatron-core.
    loader = tm.Loader(corpus_prefix, tm.Causal(SEQ_LENGTH), batch_size=BATCH_SIZE, backend="torch")
    batch_bytes = sum(tensor.nbytes for tensor in loader.batch_at(1).values())
    with tempfile.TemporaryDirectory() as cache:
        contenders = {
            "tokenmill": loader,
            "NumPy loop": numpy_batches(corpus_prefix),
            "megatron-core": megatron_batches(corpus_prefix, cache),
            "memory copy": memory_copies(batch_bytes),
        }
        if importlib.util.find_spec("grain"):
            contenders["grain"] = grain_batches(corpus_prefix)
        else:
            print("grain is not installed. It needs Python 3.11 or later, and the bench extra.")
        rates = alternate({name: rate(batches) for name, batches in contenders.items()})
    print(f"Causal batches of {BATCH_SIZE} x {SEQ_LENGTH} to torch, tokens per CPU second")
    for name, value in rates.items():
        ratio = "" if name == "tokenmill" else f"   tokenmill: {rates['tokenmill'] / value:.2f}x"
        print(f"  {name:<14}{value / 1e6:8.1f} M{ratio}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run(Path(sys.argv[1]))
