"""A build on Ray beside one on threads, on the same cores, and what it costs the driver.

Each build is a process of its own, timed from the call of `preprocess`. On Ray the driver has
connected and Ray has started its worker processes by then, which is timed apart; they still have
to import tokenmill and make their engines.
Output goes to the temporary folder, so TMPDIR chooses the disk.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from corpora import CORPORA, corpus_file
from measure import alternate

import tokenmill as tm
from tokenmill.cli.tuning import tune_for_building

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ray_cluster import ENVIRONMENT, ray_cluster


def start_workers() -> None:
    """Ray starts new worker processes for every job, when its first tasks come."""
    import ray

    @ray.remote
    def process() -> int:
        time.sleep(0.1)
        return os.getpid()

    cpus = int(ray.cluster_resources()["CPU"])
    while len(set(ray.get([process.remote() for _ in range(cpus)]))) < cpus:
        pass


def build(source: str, tokenizer: str, prefix: str, address: str | None = None) -> None:
    """Print the figures of one build in this process."""
    from tokenmill.jobs.connection import connect

    loaded = tm.load_tokenizer(tokenizer)
    started = time.perf_counter()
    with connect(address, None) if address else nullcontext():
        if address:
            start_workers()
        wall, cpu = time.perf_counter(), time.process_time()
        tm.preprocess(source, prefix, loaded, ray_address=address)
        figures = {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    figures["start"] = wall - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(figures | {"peak": peak * (1 if sys.platform == "darwin" else 1024)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="code", help="a name in corpora.py, or a file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--build", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.build:
        tune_for_building(None)  # As the command does, before NumPy loads.
        return build(*args.build)
    from preprocess import GPT2, file_digest

    os.environ.update(ENVIRONMENT)
    source = corpus_file(args.corpus) if args.corpus in CORPORA else Path(args.corpus)
    runs: dict[str, list[dict[str, float]]] = {"threads": [], "Ray": []}
    digests = set()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()

    def seconds(name: str, *address: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, "--build", source, saved, f"{folder}/c", *address]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            runs[name].append(json.loads(output.splitlines()[-1]))
            ends = ("bin", "idx", "origins", "json")
            digests.add(tuple(file_digest(Path(folder, f"c_text_document.{e}")) for e in ends))
        return runs[name][-1]["seconds"]

    with tempfile.TemporaryDirectory() as saved, ray_cluster([cores]) as address:
        tm.load_tokenizer(GPT2).save(saved)
        contenders = {
            "threads": partial(seconds, "threads"),
            "Ray": partial(seconds, "Ray", address),
        }
        medians = alternate(contenders, args.rounds)
    if len(digests) != 1:
        sys.exit("The builds wrote different bytes.")
    gigabytes = source.stat().st_size / 1e9
    for name, figures in runs.items():
        cpu = statistics.median(run["cpu"] for run in figures)
        peak = max(run["peak"] for run in figures) / 1e6
        print(
            f"{name}: {medians[name]:.2f} s, {gigabytes * 1e3 / medians[name]:.0f} MB/s; calling "
            f"process: {cpu / gigabytes:.2f} CPU s per GB, peak {peak:.0f} MB at {gigabytes:.2f} GB"
        )
    print(f"Ray runs at {medians['threads'] / medians['Ray']:.2f}x of threads, with equal bytes.")
    whole = statistics.median(run["start"] + run["seconds"] for run in runs["Ray"])
    print(f"With connecting and starting Ray's workers: {medians['threads'] / whole:.2f}x.")
    return None


if __name__ == "__main__":
    main()
