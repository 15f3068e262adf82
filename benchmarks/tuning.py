"""What tuning and translation reach on public data, in one run each.

Usage: python benchmarks/tuning.py [continued] [cloze] [translation]

`cloze` needs SST-2 in BENCH_SST2, a folder with stsa.binary.{train,dev}.txt.gz.
`translation` needs Multi30k in BENCH_MULTI30K, a folder with files such as train.en.gz.
"""

import gzip
import json
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from corpora import corpus_file

import tokenmill as tm
from tokenmill.train.evaluation import score_sets

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"


def prose(folder: Path, tokenizer: str) -> str:
    with corpus_file("prose").open("rb") as file:
        (folder / "text.jsonl").write_bytes(b"".join(islice(file, 0, None, 8)))
    built = tm.preprocess(folder / "text.jsonl", folder / "prose", tokenizer, overwrite=True)
    return built.corpora[0].path


def continued(folder: Path) -> None:
    given = {"data.seq_length": 128, "data.batch_size": 4, "data.shuffle_split": True}
    given |= {"train.steps": 30, "train.eval_batches": 8, "data.split": "95,5,0"}
    for name, model in ("Masked", BERT), ("Seq2Seq", T5):
        own = {"model.init_from": model, "data.train": prose(folder, model)}
        config = tm.get_experiment(f"lm.hf.{name}", given | own)
        job = config.prepare()
        before = dict(score_sets(job.driver, job.eval_sets, {}))["valid"]["loss"]
        del job
        tm.run_experiment(config, folder / name)
        lines = map(json.loads, (folder / name / "metrics.jsonl").open())
        after = [line["loss"] for line in lines if line.get("set") == "valid"][-1]
        print(f"{model}: validation loss {before:.3f}, and {after:.3f} after 30 steps", flush=True)


def cloze(folder: Path) -> None:
    given = {"data.pattern": "{sentence} It was [MASK].", "data.words": {"0": "bad", "1": "good"}}
    for key, name in ("train", "train"), ("valid", "dev"):
        path = Path(os.environ["BENCH_SST2"], f"stsa.binary.{name}.txt.gz")
        lines = gzip.decompress(path.read_bytes()).decode().splitlines()
        rows = (json.dumps({"label": line[0], "sentence": line[2:]}) for line in lines)
        (table := folder / f"{name}.jsonl").write_text("\n".join(rows))
        given[f"data.{key}"] = table
    pretraining = {"data.train": prose(folder, BERT), "train.steps": 1000, "train.eval_every": 0}
    tm.run_experiment("lm.glm.Tiny", folder / "glm", pretraining)
    tm.run_experiment("tune.glm.Cloze", folder / "sst", given | {"model.init_from": folder / "glm"})
    for step in "best", None:
        (result,) = tm.evaluate_run(folder / "sst", step=step)
        print(f"SST-2, the {step or 'last'} step, {result.step}: {result.scores}", flush=True)


def translation(folder: Path) -> None:
    names = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
    stems = {key: Path(os.environ["BENCH_MULTI30K"], name) for key, name in names.items()}
    given = {f"data.{key}": f"{stem}.en.gz {stem}.de.gz" for key, stem in stems.items()}
    start = time.monotonic()
    tm.run_experiment("mt.lstm.Tiny", folder / "mt", given)
    minutes = (time.monotonic() - start) / 60
    (result,) = tm.evaluate_run(folder / "mt", sets="test", decode=True)
    print(f"Multi30k after {minutes:.0f} minutes: {result.scores}", flush=True)


PARTS = {continued: None, cloze: "BENCH_SST2", translation: "BENCH_MULTI30K"}

if __name__ == "__main__":
    for part, needs in PARTS.items():
        if part.__name__ not in (sys.argv[1:] or [part.__name__]):
            continue
        if needs and needs not in os.environ:
            print(f"{part.__name__} is left out: set {needs}.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
