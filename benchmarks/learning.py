"""Shows that each Tiny experiment learns: its validation loss beside the unigram entropy.

Usage: python benchmarks/learning.py [FAMILY...]

The entropy is that of the experiment's own validation targets, the least that any model of token
frequencies can score on them. For GLM they include the frequent end-of-piece token.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from corpora import corpus_file

import tokenmill as tm
from tokenmill.core.overrides import override
from tokenmill.experiments.registry import get_experiment

FAMILIES = ("gpt", "llama", "xl", "lstm", "glm")
VOCAB_SIZE = 4096


def entropy(ids: np.ndarray) -> float:
    shares = np.unique(ids, return_counts=True)[1] / len(ids)
    return float(-(shares * np.log(shares)).sum())


def run(families: tuple[str, ...] = FAMILIES) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prose, work = corpus_file("prose"), Path(folder)
        tm.train_tokenizer(prose, work / "bpe", vocab_size=VOCAB_SIZE, max_documents=2000)
        (corpus,) = tm.preprocess(prose, work / "prose", work / "bpe", append_eod=True).corpora
        whole = entropy(np.concatenate(list(corpus)))
        print(f"prose.jsonl, a BPE of {VOCAB_SIZE:,}, unigram entropy {whole:.2f}", flush=True)
        for family in families:
            name, settings = f"lm.{family}.Tiny", {"data.train": corpus.path}
            tm.run_experiment(name, work / family, settings)
            lines = map(json.loads, (work / family / "metrics.jsonl").read_text().splitlines())
            last = [line for line in lines if line.get("set") == "valid"][-1]
            batches = override(get_experiment(name), settings).prepare().eval_sets["valid"]()
            targets = np.concatenate(
                [batch["targets"][batch["loss_mask"] > 0] for batch in batches]
            )
            print(
                f"  {name:<14} step {last['step']}: validation loss {last['loss']:.2f}, "
                f"entropy of its targets {entropy(targets):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    run(tuple(sys.argv[1:]) or FAMILIES)
