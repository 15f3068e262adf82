"""Causal batches from S3 on loopback, with a cold and a warm cache, beside the local corpus.

Usage: python benchmarks/remote.py CORPUS (after `make test-tools`)

Each round opens the corpus anew and reads one epoch, by the wall clock. The server runs on the
same cores. A warm round finds the chunks on disk, and maps and checks them again.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import alternate

import tokenmill as tm
from tokenmill.corpus.chunk_cache import chunk_cache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from s3_server import S3Server

BATCH_SIZE = 32
SEQ_LENGTH = 1024


def main() -> None:
    local = tm.Corpus(sys.argv[1])
    first_batch: dict[str, list[float]] = {}

    def epoch(name: str, path: str) -> float:
        if name == "S3, cold":
            shutil.rmtree(chunk_cache().folder, ignore_errors=True)
        chunk_cache.cache_clear()
        started = time.perf_counter()
        loader = tm.Loader(path, tm.Causal(SEQ_LENGTH), batch_size=BATCH_SIZE, epochs=1)
        next(loader)
        first_batch.setdefault(name, []).append(time.perf_counter() - started)
        steps = 1 + sum(1 for _ in loader)
        return steps * BATCH_SIZE * SEQ_LENGTH / (time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder, S3Server(folder).running() as server:
        url = tm.merge(local, f"{server.url()}/corpus").path
        epoch("compiling", local.path)
        places = {"local": local.path, "S3, cold": url, "S3, warm": url}
        rates = alternate({n: lambda n=n, p=p: epoch(n, p) for n, p in places.items()})
    print(f"{local.num_tokens:,} tokens, batches of {BATCH_SIZE} x {SEQ_LENGTH}, median of 5")
    for name, rate in rates.items():
        wait = statistics.median(first_batch[name])
        print(
            f"{name:9} {rate / 1e6:7.1f} M tokens/s  {rate / rates['local']:.2f}x local  "
            f"first batch after {wait:.3f} s"
        )


if __name__ == "__main__":
    main()
