"""The share of a build's profile samples that hold the GIL, imports aside. It needs py-spy."""

import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from corpora import corpus_file
from preprocess import GPT2, load_tokenizer

ROUNDS = 5


def samples(folder: Path, *flags: str) -> Counter[str]:
    """By the innermost function."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--format", "raw", "--function"]
    spy += ["--output", folder / "stacks", *flags, "--"]
    build = ["-m", "tokenmill", "preprocess", "--input", corpus_file("code"), "--overwrite"]
    build += ["--tokenizer", folder / "tokenizer", "--output-prefix", folder / "out"]
    subprocess.run([*spy, sys.executable, *build], capture_output=True)
    found: Counter[str] = Counter()
    for line in (folder / "stacks").read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if "_find_and_load" not in stack:
            found[" < ".join(stack.split(";")[:-3:-1])] += int(count)
    return found


def report(folder: Path, *flags: str) -> None:
    shares, held, active = [], Counter[str](), Counter[str]()
    for _ in range(ROUNDS):
        with_gil, without = samples(folder, "--gil", *flags), samples(folder, *flags)
        shares.append(with_gil.total() / without.total())
        held, active = held + with_gil, active + without
    print(f"{statistics.median(shares):.1%} hold the GIL ({min(shares):.1%} to {max(shares):.1%})")
    for title, counts in ("All samples", active), ("With the GIL", held):
        print(title)
        for place, count in counts.most_common(8):
            print(f"  {count / active.total():6.2%}  {place}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        load_tokenizer(GPT2).save(Path(name, "tokenizer"))
        samples(Path(name))  # Fills the page cache, and compiles the kernels.
        report(Path(name))
        # With pauses, many samples that hold the GIL fall next to calls that wait for the disk.
        print("Without pausing the build:", end=" ")
        report(Path(name), "--nonblocking")


if __name__ == "__main__":
    main()
