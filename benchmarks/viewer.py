"""How soon the viewer shows things, from the click to the screen in Chromium, by the wall clock.

Usage: python benchmarks/viewer.py [FOLDER]

Each of five rounds starts a new viewer and a new browser page. The run has a million made-up lines
of metrics, and a step of 512 rows of 1,024 tokens from `code`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from corpora import corpus_file
from playwright.sync_api import sync_playwright
from preprocess import GPT2

import tokenmill as tm
from tokenmill.runs.data_history import record_phase
from tokenmill.runs.folder import RunFolder
from tokenmill.train.experiment import record_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from browser import launch

STEPS, SPIKES = 1_000_000, (1234, 500_001, 999_990)
CORPUS = "corpus?corpus=code_text_document"


def make_run(folder: Path) -> None:
    built = tm.preprocess(corpus_file("code"), folder / "code", GPT2, append_eod=True)
    tm.Index(corpus := built.corpora[0])
    given = {"data.train": corpus.path, "data.batch_size": 512, "data.seq_length": 1024}
    config, run = tm.get_experiment("lm.gpt.Tiny", given), RunFolder(folder / "run")
    job = config.prepare()
    run.path.mkdir()
    run.write_record(record_of(config, job))
    record_phase(run.data_history, job.batch_spec, 1, job.batches.state_dict())
    noise = np.random.default_rng(0).normal(1, 0.004, (STEPS, 5))
    noise[np.array(SPIKES) - 1, 0] = 1.3
    with run.metrics.open("w") as file:
        for step, (loss, *others) in enumerate(noise.tolist(), 1):
            line = {"step": step, "loss": loss * (2 + 8 / step**0.3)}
            line |= zip(("grad_norm", "lr", "tokens_per_second", "data_wait"), others, strict=True)
            print(json.dumps(line | {"tokens": step << 19, "seconds": step * 0.37}), file=file)


def one_round(folder: Path, chromium, number: int) -> dict[str, float]:
    command = [sys.executable, "-m", "tokenmill", "view", ".", "--port", "0", "--no-browser"]
    viewer = subprocess.Popen(command, cwd=folder, stdout=-1, stderr=-3, text=True)
    address, page, seconds = viewer.stdout.readline().strip(), chromium.new_page(), {}
    time.sleep(1)  # A browser takes that long to start.

    def timed(name: str, view: str, shown: str) -> None:
        start = time.perf_counter()
        page.goto(f"{address}#/{view}", wait_until="commit")
        page.wait_for_function(f"() => {shown}", polling=10)
        seconds[name] = time.perf_counter() - start
        page.wait_for_function("() => drawing.then(() => !document.querySelector('.loading'))")

    def has(selector: str, text: str = "") -> str:
        return f"document.querySelector('{selector}') && main.textContent.includes('{text}')"

    timed("The curves of a million steps", "runs?run=run", has("#loss .js-line"))
    assert set(SPIKES) <= set(page.evaluate("document.querySelector('#loss').data[0].customdata"))
    for name, step in ("The first step opened", 1000 + number), ("A step's rows", 777_000 + number):
        timed(name, f"step?run=run&step={step}", has(".row", f"{step:,}"))
    timed("A page of documents", f"{CORPUS}&page={900 + number}", has(".edges"))
    for name, text in ("The first search", "spin_lock_irq"), ("A search", "unsigned long flags;"):
        timed(name, f"{CORPUS}&text={text}", has("mark", text))
    page.close()
    viewer.terminate()
    viewer.wait()
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        kept = Path(sys.argv[1] if sys.argv[1:] else scratch)  # A folder to use again.
        if not (kept / "run").exists():
            make_run(kept)
        found, chromium = defaultdict(list), launch(playwright)
        for number in range(5):
            for name, value in one_round(kept, chromium, number).items():
                found[name].append(value)
    for name, values in found.items():
        print(
            f"{name:<32}{statistics.median(values):5.2f} s ({min(values):.2f} to {max(values):.2f})"
        )
