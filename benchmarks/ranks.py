"""What a rank holds: of 100 M weights on four real ranks, and of 7 B on 64 simulated ones.

Memory is the peak resident size of a process, mapped files included. It does not depend on the
machine's load. The 7 B run needs 4 GB of disk in the temporary folder, and some minutes.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

COMMON = {"data.split": "1,0,0", "data.seq_length": 16, "parallel.shard": True}
COMMON |= {"train.activation_checkpointing": True, "train.checkpoint_every": 0}
EMPTY = {"model.layers": 1, "model.hidden": 16, "model.heads": 2, "model.kv_heads": 2}
MEDIUM = {"model.layers": 14, "model.hidden": 768, "model.heads": 12, "model.kv_heads": 12}
LARGE = {"model.layers": 32, "model.hidden": 4096, "model.heads": 32, "model.kv_heads": 32}
LARGE |= {"model.inner": 11008, "model.vocab_size": 32000, "model.tie_embeddings": False}


def peak_bytes() -> int:
    """Since the last call."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def rank(folder: str, settings: dict[str, object], simulated: int) -> None:
    """Train, and print the peak of each phase."""
    from torch import distributed

    from tokenmill.cli.main import main
    from tokenmill.train.driver import TorchDriver

    if simulated:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", rank=0, world_size=simulated, store=FakeStore())
    peaks, take = {}, TorchDriver.train_step

    def step(driver: TorchDriver, *arguments: object) -> object:
        driver._start_weights()
        peaks.setdefault("start", peak_bytes())
        update = take(driver, *arguments)
        assert "skipped" not in update.metrics  # There would be no optimizer state to save.
        peaks["step"] = max(peaks.get("step", 0), peak_bytes())
        peaks["weights"] = sum(weight.numel() for weight in driver.task.parameters())
        return update

    TorchDriver.train_step = step
    keys = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    if code := main(["train", "lm.llama.Tiny", "--run-dir", folder, *keys]):
        sys.exit(code)
    print(json.dumps(peaks | {"save": peak_bytes()}))


def launch(folder: Path, settings: dict[str, object], size: int, *, real: bool) -> dict[str, int]:
    """The highest peaks of all ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    plan = json.dumps(
        [str(folder), {**COMMON, "data.batch_size": size, **settings}, size * (not real)]
    )
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, "--rank", plan],
            env=os.environ | meeting | {"WORLD_SIZE": str(size), "RANK": str(number)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(size if real else 1)
    ]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("".join(errors for _, errors in outputs))
    peaks = [json.loads(printed.splitlines()[-1]) for printed, _ in outputs]
    return {phase: max(each[phase] for each in peaks) for phase in peaks[0]}


def pause(folder: Path, data: dict[str, object]) -> None:
    """The pause at a checkpoint that goes to S3 with 50 ms of latency, beside a bare copy."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from flaky_proxy import FlakyProxy
    from s3_server import S3Server

    import tokenmill as tm
    from tokenmill.runs.checkpoints import BackgroundSave
    from tokenmill.train import run
    from tokenmill.train.driver import TorchDriver
    from tokenmill.train.hooks import SaveCheckpoint

    seconds: dict[str, list[float]] = {"pause": [], "copy": [], "save and upload": []}

    def timed(name: str, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object, **options: object) -> object:
            started = time.perf_counter()
            result = function(*arguments, **options)
            seconds[name].append(time.perf_counter() - started)
            return result

        return call

    start, saves = BackgroundSave.start, []
    BackgroundSave.start = lambda self, save: (saves.append(self), start(self, save))
    hook = timed("pause", SaveCheckpoint.__call__)
    # A real run's checkpoints lie far apart, so the last one is let finish first.
    SaveCheckpoint.__call__ = lambda self, step: ([x.wait() for x in saves], hook(self, step))
    TorchDriver.snapshot = timed("copy", TorchDriver.snapshot)
    run._store = timed("save and upload", run._store)
    settings = data | MEDIUM | {"model.layers": 2, "train.steps": 6, "train.checkpoint_every": 1}
    settings |= {"data.split": "1,0,0", "data.seq_length": 16, "data.batch_size": 4}
    (folder / "s3").mkdir()
    with S3Server(folder / "s3").running() as server:
        os.environ |= server.environment | {"TOKENMILL_CACHE": str(folder / "cache")}
        url, target = server.url(), server.environment["AWS_ENDPOINT_URL"]
        with FlakyProxy(target, delay=0.05, failure_rate=0).running():
            tm.run_experiment("lm.llama.Tiny", f"{url}/run", settings)
    medians = (f"{name} {statistics.median(each[:5]):.3f} s" for name, each in seconds.items())
    print("A checkpoint of 14 M weights, median of 5:", ", ".join(medians))


def highest(peaks: dict[str, int]) -> int:
    return max(peaks["start"], peaks["step"], peaks["save"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", metavar="100M|7B|pause", default=["100M", "7B", "pause"]
    )
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        return rank(*json.loads(args.rank))
    import tokenmill as tm

    with tempfile.TemporaryDirectory() as name:
        folder, texts = Path(name), [f"The wheel turns {n} times." for n in range(2000)]
        tokenizer = tm.train_tokenizer(iter(texts), vocab_size=300)
        data = {"data.train": tm.preprocess(iter(texts), folder / "c", tokenizer).corpora[0].path}
        if "100M" in args.sizes:
            empty = highest(
                launch(folder / "empty", data | EMPTY | {"train.steps": 3}, 4, real=True)
            )
            for label, steps in (("fresh", 3), ("resumed", 6)):
                peaks = launch(
                    folder / "medium", data | MEDIUM | {"train.steps": steps}, 4, real=True
                )
                ratio = (highest(peaks) - empty) / (16 * peaks["weights"] / 4)
                print(
                    f"{peaks['weights']:,} weights on 4 ranks, {label}: {ratio:.2f} shares", peaks
                )
        for label, steps in (("fresh", 1), ("resumed", 2)) if "7B" in args.sizes else ():
            settings = data | LARGE | {"train.steps": steps, "train.precision": "bf16"}
            settings["data.seq_length"] = 2  # A CPU without bf16 takes a minute for each token.
            peaks = launch(folder / "large", settings, 64, real=False)
            sizes = ", ".join(
                f"{key} {peaks[key] / 2**30:.2f}" for key in ("start", "step", "save")
            )
            print(f"{peaks['weights']:,} weights on 64 simulated ranks, {label}, in GiB: {sizes}")
        if "pause" in args.sizes:
            pause(folder, data)
    return None


if __name__ == "__main__":
    main()
