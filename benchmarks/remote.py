"""Object stores: SeaweedFS on loopback (after `make test-tools`), on the same cores.

    python benchmarks/remote.py CORPUS     Causal batches, with a cold and a warm cache
    python benchmarks/remote.py --builds   Builds from S3 beside builds from a disk
    python benchmarks/remote.py --bytes    Bytes fetched, over the bytes needed

The last two go through a proxy that adds 30 ms to each request and fails one in fifty.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from corpora import corpus_file
from measure import alternate
from preprocess import GPT2, Contender

import tokenmill as tm
from tokenmill.core import remote
from tokenmill.corpus.chunk_cache import chunk_cache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from flaky_proxy import FlakyProxy
from hub_server import REPO, HubServer
from s3_server import S3Server

BATCH_SIZE = 32
SEQ_LENGTH = 1024
WINDOW_BYTES = 256 << 20  # Of `Causal`'s order, with 16-bit ids.


@contextmanager
def store() -> Iterator[S3Server]:
    with tempfile.TemporaryDirectory() as folder, S3Server(folder).running() as server:
        yield server


def behind_proxy(server: S3Server) -> FlakyProxy:
    return FlakyProxy(server.environment["AWS_ENDPOINT_URL"])


def batches(path: str) -> None:
    """Each round opens the corpus anew and reads one epoch, by the wall clock.

    A warm round finds the chunks on disk, and maps and checks them again.
    """
    local = tm.Corpus(path)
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

    with store() as server:
        url = tm.merge(local, f"{server.url()}/corpus").path
        epoch("compiling", local.path)
        places = {"local": local.path, "S3, cold": url, "S3, warm": url}
        rates = alternate({name: partial(epoch, name, place) for name, place in places.items()})
    print(f"{local.num_tokens:,} tokens, batches of {BATCH_SIZE} x {SEQ_LENGTH}, median of 5")
    for name, rate in rates.items():
        wait = statistics.median(first_batch[name])
        print(
            f"{name:9} {rate / 1e6:7.1f} M tokens/s  {rate / rates['local']:.2f}x local  "
            f"first batch after {wait:.3f} s"
        )


def builds(names: list[str], rounds: int) -> None:
    """Whole processes, start-up included, which write to the local disk."""

    def command(source: object, folder: Path) -> list[object]:
        options = ["--tokenizer", GPT2, "--append-eod", "--output-prefix", folder / "out"]
        return [sys.executable, "-m", "tokenmill", "preprocess", "--input", source, *options]

    print(f"GPT-2, median of {rounds}")
    with store() as server:
        for path in map(corpus_file, names):
            remote.upload(path, url := f"{server.url()}/{path.name}")
            disk, far = (Contender(partial(command, source)) for source in (path, url))
            with behind_proxy(server).running() as proxy:
                seconds = alternate({"disk": disk.seconds, "S3": far.seconds}, rounds)
            if len(disk.digests | far.digests) > 1:
                sys.exit(f"The builds of {path.name} have different ids.")
            print(
                f"{path.name:18} disk {seconds['disk']:5.2f} s  S3 {seconds['S3']:5.2f} s  "
                f"{seconds['disk'] / seconds['S3']:.2f}x  ({len(proxy.exchanges) / rounds:.0f} "
                f"requests a build; {proxy.failures} failed in all)"
            )


def report(what: str, proxy: FlakyProxy, needed: int, work: Callable[[], object]) -> None:
    proxy.exchanges.clear()
    work()
    fetched, requests = proxy.fetched_bytes(), len(proxy.exchanges)
    print(f"{what:44} {fetched:13,} of {needed:13,}  {fetched / needed:.3f}  {requests} requests")


def input_bytes(server: S3Server) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(corpus_file("prose-parquet"))
    wide = table.append_column("html", table["text"])
    pq.write_table(wide, sink := pa.BufferOutputStream(), row_group_size=1000)
    paths = map(corpus_file, ("prose-gzip", "prose-parquet"))
    files = {path.name: path.read_bytes() for path in paths}
    files["two-columns.parquet"] = sink.getvalue().to_pybytes()

    def bytes_needed(name: str) -> int:
        """Of Parquet, the footer and the column of texts."""
        if not name.endswith(".parquet"):
            return len(files[name])
        footer = pq.read_metadata(pa.BufferReader(files[name]))
        text = footer.schema.names.index("text")
        columns = (footer.row_group(n).column(text) for n in range(footer.num_row_groups))
        return footer.serialized_size + sum(each.total_compressed_size for each in columns)

    def build(url: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            tm.preprocess(url, Path(folder, "out"), GPT2)

    folder, hub = server.url(), HubServer()
    for name, content in files.items():
        remote.write(f"{folder}/{name}", content)
    with behind_proxy(server).running() as proxy:
        for name in files:
            report(f"s3:// {name}", proxy, bytes_needed(name), partial(build, f"{folder}/{name}"))
    hub.push(files)
    with FlakyProxy(hub.url).running() as proxy, hub.running(proxy.url):
        for name in files:
            report(f"hf:// {name}", proxy, bytes_needed(name), partial(build, f"{REPO}/{name}"))


def batch_bytes(server: S3Server, local: tm.Corpus) -> None:
    """One epoch of copies of `local` that fill five windows, with a cache of two."""
    copies = -(-5 * WINDOW_BYTES // (2 * local.num_tokens))
    whole = tm.merge([local] * copies, server.folder / "copies")
    url = tm.merge(whole, f"{server.url()}/copies").path
    os.environ["TOKENMILL_CACHE_GB"] = str(2 * WINDOW_BYTES / 1e9)

    def epoch() -> None:
        shutil.rmtree(chunk_cache().folder, ignore_errors=True)
        chunk_cache.cache_clear()
        objective = tm.Causal(SEQ_LENGTH)
        loaders = [tm.Loader(each, objective, batch_size=256, epochs=1) for each in (url, whole)]
        for ours, theirs in zip(*loaders, strict=True):
            if (ours.input_ids != theirs.input_ids).any():
                sys.exit("The batches differ.")

    with behind_proxy(server).running() as proxy:
        what = f"Causal, {2 * whole.num_tokens / WINDOW_BYTES:.1f} windows, a cache of 2"
        report(what, proxy, 2 * whole.num_tokens, epoch)


def run_bytes(server: S3Server, local: tm.Corpus) -> None:
    """A run with three checkpoints, read on a machine that has nothing of it."""
    settings = {"data.train": local.path, "train.steps": 3, "train.checkpoint_every": 1}
    settings |= {"train.keep_checkpoints": 3, "train.warmup_steps": 0, "data.split": "1,0,0"}
    tm.run_experiment("lm.gpt.Tiny", url := server.url(), settings)
    sizes = {name: each.size for name, each in remote.listing(url, deep=True).items()}
    weights = sum(n for name, n in sizes.items() if "00000003/model." in name)
    logs = sum(sizes[name] for name in ("config.json", "data.json", "metrics.jsonl"))
    print(f"The run has {sum(sizes.values()):,} bytes.")
    with behind_proxy(server).running() as proxy:
        for what, needed, work in (
            ("load_model", weights, partial(tm.load_model, url)),
            ("trace", logs, partial(tm.trace, url, 2)),
        ):
            shutil.rmtree(remote.working_path(url), ignore_errors=True)
            report(what, proxy, needed, work)


def fetched_bytes() -> None:
    with store() as server:
        input_bytes(server)
        built = tm.preprocess(corpus_file("prose"), server.folder / "prose", GPT2, append_eod=True)
        run_bytes(server, built.corpora[0])
        batch_bytes(server, built.corpora[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    chosen = parser.add_mutually_exclusive_group(required=True)
    chosen.add_argument("corpus", nargs="?")
    chosen.add_argument("--builds", nargs="*", metavar="NAME", help="names in corpora.py")
    chosen.add_argument("--bytes", action="store_true")
    parser.add_argument("--rounds", type=int, default=5, help="of --builds")
    args = parser.parse_args()
    if args.corpus:
        batches(args.corpus)
    elif args.bytes:
        fetched_bytes()
    else:
        builds(args.builds or ["code500-gzip", "code500-parquet"], args.rounds)


if __name__ == "__main__":
    main()
