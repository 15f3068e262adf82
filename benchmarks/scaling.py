"""CPU time and peak memory of whole processes, at the usual input and at ten times as much.

The larger input is the start of `code`, cut into documents of six lines. The smaller is every tenth
of those. Resident memory includes mapped pages of files, which the kernel takes back when it needs
them. Own memory leaves those out, and is sampled every 20 ms from Linux's /proc.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from corpora import corpus_file
from preprocess import BERT, GPT2

import tokenmill as tm

SCALES = (1, 10)
LINES_PER_DOCUMENT = 6
TOKENMILL = ["-m", "tokenmill"]
OBJECTIVES = {
    "Causal": lambda: tm.Causal(1024),
    "whole packing": lambda: tm.Causal(1024, packing="whole"),
    "BlankInfilling": lambda: tm.BlankInfilling(512),
}


class Cost(NamedTuple):
    cpu_seconds: float
    resident_bytes: int
    own_bytes: int


def cost_of(arguments: list[object], folder: Path) -> Cost:
    """A child's peak is never below this process's, so all the work here happens in children."""
    command, own_bytes = [sys.executable, *map(str, arguments)], 0
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # Idle threads spin.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if own := re.search(r"RssAnon:\s+(\d+) kB", status):
                own_bytes = max(own_bytes, int(own[1]) * 1024)
            time.sleep(0.02)
        _, status, usage = ended
        if code := os.waitstatus_to_exitcode(status):
            log.seek(0)
            sys.exit(f"{log.read()}\nExit code {code} from: {shlex.join(command)}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, own_bytes)


def short_documents(source: str) -> Iterator[str]:
    with open(source, "rb") as file:
        for record in file:
            lines = json.loads(record)["text"].splitlines(keepends=True)
            for start in range(0, len(lines), LINES_PER_DOCUMENT):
                yield "".join(lines[start : start + LINES_PER_DOCUMENT])


def write_inputs(source: str, documents: str) -> None:
    import pyarrow
    import pyarrow.parquet
    from isal import igzip

    texts = list(islice(short_documents(source), int(documents) * max(SCALES)))
    for scale in SCALES:
        (folder := Path(str(scale))).mkdir()
        some = texts[:: max(SCALES) // scale]
        content = "".join(json.dumps({"text": text}) + "\n" for text in some).encode()
        (folder / "in.jsonl").write_bytes(content)
        (folder / "in.jsonl.gz").write_bytes(igzip.compress(content))
        # A record passes through Python, so a tenth of them takes as long as the other rows.
        (folder / "tenth.jsonl").write_bytes(b"".join(content.splitlines(keepends=True)[::10]))
        table = pyarrow.table({"text": some})
        pyarrow.parquet.write_table(table, folder / "in.parquet", row_group_size=10_000)
    tm.load_tokenizer(GPT2).save("gpt2")
    tm.load_tokenizer(BERT).save("bert")
    # With GPT-2's vocabulary, the embeddings would hide what the loop itself costs.
    small = tm.train_tokenizer("1/in.jsonl", "small", vocab_size=300, max_documents=2000)
    tm.preprocess("1/in.jsonl", "small", small, append_eod=True)


def loader_epoch(objective: str) -> None:
    for _ in tm.Loader("gpt2_text_document", OBJECTIVES[objective](), batch_size=32, epochs=1):
        pass


def record_epoch() -> None:
    def process(line: str) -> tuple[dict[str, object], int]:
        return {"bytes": list(line[:16].encode())}, len(line)

    buckets = {"bucket_upper_bound": [128, 256, 1 << 20], "bucket_batch_limit": [128, 64, 32]}
    for _ in tm.RecordLoader("text:tenth.jsonl", process, repeat_count=1, **buckets):
        pass


def calling(function: object, *arguments: object) -> list[object]:
    """Python's arguments to call a function of this file, with strings."""
    here = str(Path(__file__).resolve().parent)
    load = f"import sys; sys.path.insert(0, {here!r}); import scaling"
    return ["-c", f"{load}; scaling.{function.__name__}(*sys.argv[1:])", *arguments]


def commands(steps: int) -> dict[str, list[object]]:
    """Each runs in the folder of one scale, and may need what an earlier one wrote."""

    def build(source: str, tokenizer: str, prefix: str) -> list[object]:
        flags = ["--input", source, "--tokenizer", f"../{tokenizer}", "--output-prefix", prefix]
        return [*TOKENMILL, "preprocess", *flags, "--append-eod", "--overwrite"]

    def train(steps: int) -> list[object]:
        settings = {"data.train": "../small_text_document", "train.steps": steps}
        settings |= {"data.seq_length": 16, "model.layers": 1, "model.hidden": 16}
        sets = [f"--set={key}={value}" for key, value in settings.items()]
        return [*TOKENMILL, "train", "lm.gpt.Tiny", "--run-dir", "run", *sets]

    corpus = "gpt2_text_document"
    return {
        "preprocess, GPT-2": build("in.jsonl", "gpt2", "gpt2"),
        "preprocess, BERT": build("in.jsonl", "bert", "other"),
        "preprocess, gzip": build("in.jsonl.gz", "gpt2", "other"),
        "preprocess, Parquet": build("in.parquet", "gpt2", "other"),
        "verify": [*TOKENMILL, "verify", corpus],
        "merge": [*TOKENMILL, "merge", corpus, corpus, "--output-prefix", "both", "--overwrite"],
        "inspect": [*TOKENMILL, "inspect", corpus],
        **{f"epoch, {name}": calling(loader_epoch, name) for name in OBJECTIVES},
        "epoch, RecordLoader": calling(record_epoch),
        "train": train(steps),
        "trace its last step": [*TOKENMILL, "trace", "run", "--step", steps],
        "resume for a step": train(steps + 1),
    }


def run(documents: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        cost_of(calling(write_inputs, corpus_file("code").resolve(), documents), root)
        megabytes = (root / "1" / "in.jsonl").stat().st_size / 1e6
        print(f"1x is {documents:,} documents ({megabytes:,.0f} MB), or {steps:,} steps. One run.")
        print(f"{'1x and 10x':<22}{'CPU seconds':>21}{'resident MB':>16}{'own MB':>16}")
        for name, arguments in commands(steps).items():
            if name.startswith(("preprocess", "epoch")):
                cost_of(arguments, root / "1")  # Fills numba's cache.
            usual, large = (cost_of(commands(steps * n)[name], root / str(n)) for n in SCALES)
            growth = large.cpu_seconds / usual.cpu_seconds
            print(
                f"{name:<22}{usual.cpu_seconds:7.2f}{large.cpu_seconds:7.2f}{growth:6.1f}x"
                f"{usual.resident_bytes / 1e6:10,.0f}{large.resident_bytes / 1e6:6,.0f}"
                f"{usual.own_bytes / 1e6:10,.0f}{large.own_bytes / 1e6:6,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=250_000, help="at 1x (default: 250000)")
    parser.add_argument("--steps", type=int, default=800, help="at 1x (default: 800)")
    if sys.platform != "linux":
        parser.error("this reads each process's memory from Linux's /proc")
    run(**vars(parser.parse_args()))
