"""`tokenmill curate` with near duplicates: beside rensa, on planted pairs, and as the input grows.

Usage: python benchmarks/curate.py [speed] [recall] [memory]

`memory` needs 15 GB in the temporary folder, and some minutes.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from corpora import corpus_file
from measure import alternate

RENSA = """
import json, re, sys
from rensa import RMinHash, RMinHashLSH

index, dropped = RMinHashLSH(0.75, 112, 14), 0
for number, line in enumerate(open(sys.argv[1], "rb")):
    words = re.findall(r"\\w+", json.loads(line)["text"].lower())
    signature = RMinHash(112, 1)
    signature.update([" ".join(words[at : at + 5]) for at in range(len(words) - 4)])
    if index.query(signature):
        dropped += 1
    else:
        index.insert(number, signature)
"""


def usage_of(*command: object) -> tuple[float, float]:
    """CPU seconds and peak resident MB of a whole process."""
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def curated(source: Path, *flags: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return usage_of("-m", "tokenmill", "curate", "--input", source, "--output", folder, *flags)


def speed() -> None:
    source = corpus_file("prose")
    timers = {
        "tokenmill": lambda: curated(source)[0],
        "with --rules fineweb": lambda: curated(source, "--rules", "fineweb")[0],
        "rensa": lambda: usage_of("-c", RENSA, source)[0],
    }
    curated(source, "--rules", "fineweb")  # Compiles the kernels.
    seconds = alternate(timers)
    for name, value in seconds.items():
        rate, ratio = source.stat().st_size / 1e6 / value, seconds["rensa"] / value
        print(f"{name:<21}{value:6.2f} CPU s{rate:7.1f} MB per CPU s{ratio:6.2f}x", flush=True)


def recall() -> None:
    """Copies of real documents, with words replaced at random places."""
    import tokenmill as tm

    def grams(words: list[str]) -> set[tuple[str, ...]]:
        return set(zip(*(words[n:] for n in range(5)), strict=False))

    draw = random.Random(0)
    with corpus_file("prose").open("rb") as file:
        texts = (json.loads(line)["text"].lower().split() for line in file)
        words = (
            [word for word in text if word.isascii() and word.isalpha()][:2000] for text in texts
        )
        originals = [text for text in words if len(text) >= 60][:20_000]
    with tempfile.TemporaryDirectory() as folder:
        copies = {
            drop.line for drop in tm.curate(map(" ".join, originals), f"{folder}/a").dropped()
        }
        originals = [text for line, text in enumerate(originals, 1) if line not in copies]
        planted = []
        for text in originals:
            share = draw.random() ** 2 / 8
            planted.append(
                [
                    f"x{draw.random()}"[:12].replace(".", "") if draw.random() < share else w
                    for w in text
                ]
            )
        found = {
            drop.line
            for drop in tm.curate(map(" ".join, originals + planted), f"{folder}/b").dropped()
        }
    pairs = zip(map(grams, originals), map(grams, planted), strict=True)
    similarities = [len(one & other) / len(one | other) for one, other in pairs]
    for low, high in (0.9, 1), (0.8, 0.9), (0.7, 0.8), (0.6, 0.7), (0.5, 0.6), (0, 0.5):
        lines = [n for n, s in enumerate(similarities, len(originals) + 1) if low < s <= high]
        dropped = len(found.intersection(lines))
        print(f"Similarity {low} to {high}: {dropped:,} of {len(lines):,} dropped")


def memory() -> None:
    def report(name: str, source: Path, *flags: str) -> None:
        print("{:<44}{:7.1f} CPU s{:6.0f} MB".format(name, *curated(source, *flags)), flush=True)

    report("code", corpus_file("code"))
    report("code, with --rules fineweb", corpus_file("code"), "--rules", "fineweb")
    with tempfile.TemporaryDirectory() as folder:
        source, same = Path(folder, "in.jsonl"), " ".join(f"w{n}" for n in range(60))
        for count in 2_000_000, 20_000_000:
            with source.open("w") as file:  # One in ten is a copy.
                seeds = (n // 10 if n % 10 == 0 else n for n in range(count))
                file.writelines(
                    f'{{"text":"the {n} mill {n % 977} turns {n % 31} and {n * 7} stops"}}\n'
                    for n in seeds
                )
            report(f"{count:,} short documents", source)
        for count in 100_000, 1_000_000:
            with source.open("w") as file:
                file.writelines(f'{{"text":"{same} {n}"}}\n' for n in range(count))
            report(f"{count:,} near copies of one document", source)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, memory, recall)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
