"""The quality rules beside datatrove: equal reasons, equal cleaned text, and CPU seconds.

Usage: python benchmarks/rules.py [FILE...] [--megabytes N] [--rounds N] [--seed N]

Each FILE is JSON Lines with a "text" key, perhaps gzipped. The default is the corpus prose. Both
sides get the same random sample of the distinct texts, which are already in memory.
"""

import argparse
import gzip
import json
import random
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

from corpora import corpus_file
from datatrove.data import Document
from datatrove.pipeline import filters
from measure import alternate

from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.rules.quality import DEFAULTS, RULE_SETS, Quality

PEERS = {
    "gopher-repetition": filters.GopherRepetitionFilter(),
    "gopher-quality": filters.GopherQualityFilter(),
    "c4": filters.C4QualityFilter(filter_no_terminal_punct=False),
    "fineweb-quality": filters.FineWebQualityFilter(),
}
Outcome = tuple[str | None, str | None]  # The reason of a document that goes, or else its text.


def sample(paths: list[Path], megabytes: float, seed: int) -> list[str]:
    texts = {}
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
            texts.update(dict.fromkeys(json.loads(line)["text"] for line in lines))
    chosen, size = [], 0
    for text in random.Random(seed).sample(list(texts), len(texts)):
        if size < megabytes * 1e6:
            chosen.append(text)
            size += len(text.encode())
    return chosen


def peer_outcome(sets: tuple[str, ...], text: str) -> Outcome:
    document = Document(text, "0")
    for name in sets:
        if (verdict := PEERS[name].filter(document)) is not True:
            return verdict[1], None
    return None, document.text


def compare(sets: tuple[str, ...], texts: list[str], rounds: int) -> dict[str, float]:
    quality, utf8 = Quality(sets, DEFAULTS), Utf8Texts.of(texts)
    measures, cleaned = quality.measure(utf8)
    ours = [
        (quality.reasons[verdict - 1], None) if verdict else (None, text)
        for verdict, text in zip(quality.judge(measures).tolist(), cleaned, strict=True)
    ]
    theirs: list[Outcome] = []

    def seconds(work, times: int) -> float:
        spent = []
        for _ in range(times):
            begun = time.process_time()
            work()
            spent.append(time.process_time() - begun)
        return statistics.mean(spent)

    def run_peer() -> None:
        theirs[:] = [peer_outcome(sets, text) for text in texts]

    def run_ours() -> None:
        quality.judge(quality.measure(utf8)[0])

    contenders = {"ours": partial(seconds, run_ours, 5), "peer": partial(seconds, run_peer, 1)}
    spent = {
        name: each / utf8.sizes.sum() * 1e6 for name, each in alternate(contenders, rounds).items()
    }
    equal = sum(one == other for one, other in zip(ours, theirs, strict=True))
    report("the chain" if len(sets) > 1 else sets[0], spent, f", {equal} of {len(texts)} equal")
    return spent


def report(title: str, spent: dict[str, float], more: str = "") -> None:
    print(
        f"{title}: {spent['ours'] * 1e3:.1f} CPU ms per MB, {spent['peer'] / spent['ours']:.0f}x "
        f"datatrove's {spent['peer']:.2f} s{more}"
    )


def run(texts: list[str], rounds: int) -> None:
    warnings.simplefilter("ignore", RuntimeWarning)  # datatrove's means of no words.
    for name in RULE_SETS:
        peer_outcome((name,), "Loads the tokenizer.")
    alone = [compare((name,), texts, rounds) for name in RULE_SETS]
    chain = compare(RULE_SETS, texts, rounds)
    # datatrove's chain stops at a document's first reason. Ours measures everything.
    peer = sum(each["peer"] for each in alone)
    report("all four on every document", {"ours": chain["ours"], "peer": peer})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--megabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    run(sample(flags.files or [corpus_file("prose")], flags.megabytes, flags.seed), flags.rounds)
