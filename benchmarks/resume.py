"""What a kill costs: `tokenmill preprocess` gets SIGKILL at 70% of its time, and is run again."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from corpora import CORPORA, corpus_file
from preprocess import GPT2, file_digest, run_process

KILLED_AT = 0.7


def run(corpus: str = "code", tokenizer: str = GPT2, rounds: int = 5) -> None:
    source = corpus_file(corpus) if corpus in CORPORA else corpus
    pairs = [whole_and_rerun(str(source), tokenizer) for _ in range(rounds)]
    whole, rerun = (statistics.median(column) for column in zip(*pairs, strict=True))
    shares = sorted(again / first for first, again in pairs)
    print(
        f"{corpus}: a whole build takes {whole:.2f} s, and the rerun after a kill at "
        f"{KILLED_AT:.0%} of that {rerun:.2f} s: {statistics.median(shares):.0%} "
        f"({shares[0]:.0%} to {shares[-1]:.0%} in {rounds} rounds), to the same bytes."
    )


def whole_and_rerun(source: str, tokenizer: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "out")
        flags = ["--input", source, "--tokenizer", tokenizer, "--output-prefix", f"{folder}/c"]
        command = [sys.executable, "-m", "tokenmill", "preprocess", "--append-eod", *flags]
        whole, _ = run_process(command)
        expected = digests(folder)
        shutil.rmtree(folder)
        with suppress(subprocess.TimeoutExpired):  # A timeout sends SIGKILL.
            subprocess.run(command, capture_output=True, timeout=KILLED_AT * whole)
            sys.exit("The build ended before its kill. Measure on a quiet machine.")
        rerun, _ = run_process(command)
        if digests(folder) != expected:
            sys.exit("The resumed build's files differ from the whole build's.")
    return whole, rerun


def digests(folder: Path) -> dict[Path, str]:
    return {path: file_digest(path) for path in folder.rglob("*") if path.is_file()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="code", help="a name in corpora.py, or a file")
    parser.add_argument("--tokenizer", default=GPT2)
    parser.add_argument("--rounds", type=int, default=5)
    run(**vars(parser.parse_args()))
