"""The pages of the manual that build on each other's files, in one folder as a reader has them."""

import re

from guide_runner import ROOT, run_page
from support import write_jsonl

import tokenmill as tm

TESTED_APART = {"clean-a-crawl", "fine-tune-a-chat-model"}
WITHOUT_COMMANDS = {"README", "glossary"}
SHORT_EVALUATION = "train.eval_batches : 1\n"


def first_model(run):
    few = "train.steps=8 --set train.eval_batches=1"
    smaller = {"/*.py lib": "/[c-h]*.py lib", "train.steps=600": few, "--step 42": "--step 4"}
    _, learned, built, inspected, previewed, trained, sample, traced = run(smaller)
    assert "bpe with 2,048 tokens" in learned
    assert "code_text_document: " in built and "Tokens per document" in inspected
    assert "48 wide, 48 with loss" in previewed
    assert "Training 917,504 parameters" in trained and "step 8/8  valid loss" in trained
    assert sample.startswith("def read(self")
    assert re.search(r"step 4, row 7\n  .*lib/\w+\.py:\d+", traced)


def pretrain(run):
    smaller = {"steps : 300\n": f"steps : 6\n{SHORT_EVALUATION}", "every : 100": "every : 2"}
    *_, trained, branched, exported = run(smaller | {"--step 200": "--step 4"})
    for output in trained, branched:
        assert "6/6  valid/web_text_document" in output and "valid/code_text_document" in output
    assert "Branching from step 4 of runs/base" in branched
    assert exported.split() == ["base-model"]


def hunt_a_spike(run):
    """With this weight, the first row of the notes comes in step 15."""
    smaller = {"999": "119", "125": "15", "steps : 200\n": f"steps : 16\n{SHORT_EVALUATION}"}
    _, _, traced, skipped = run(smaller | {"every : 100": "every : 14", "--step 100": "--step 14"})
    assert "under the checkpoint of step 14" in traced
    origins = re.findall(r"row \d: loss .*\n  (\S+):\d+", traced)
    assert [path.endswith("notes.jsonl") for path in origins] == [True, False]
    assert "Step 15 is in data.skip_steps" in skipped


def score(run):
    _, scored, pairs = run()
    assert re.search(r"text +loss .* bits_per_byte", scored)
    assert re.search(r"lambada +acc .* count 2\b", scored)
    assert re.search(r"mine +acc .* acc_norm .* count 3\b", scored)
    assert re.search(r"' table'\) -[\d.]+ False", pairs)


def search(run):
    in_corpus, in_run, sample, spans, leaks, counts = run()
    assert re.search(r"lib/codecs.py:\d+", in_corpus) and "«raise StopIteration»" in in_corpus
    assert "train split" in in_run
    assert "raise ValueError(" in sample
    assert "«self.__class__.__name__»" in spans
    assert "of 3 items" in leaks and "in its corpora" in leaks
    assert "' ValueError'" in counts


def scale_up(run):
    smaller = {"train.steps=20": "train.steps=2 --set train.eval_batches=1", "500000": "100000"}
    sized, trained, verified, appended = run(smaller)
    assert "Parameters: 9,691,451,392" in sized and "64 ranks (64 sharded)" in sized
    assert "On 2 ranks: 2 sharded" in trained and "Saved runs/two" in trained
    assert "sharded_text_document: OK" in verified
    before, after = (re.search(r"document: ([\d,]+) doc", x)[1] for x in (verified, appended))
    assert int(after.replace(",", "")) == int(before.replace(",", "")) + 1


def use_only_the_loader(run):
    keys, trained, validated, resumed, mixed = run()
    assert "input_ids (8, 128) int64" in keys
    assert "step 20, loss" in trained
    assert "positions and" in validated
    assert re.search(r"step 21 \(2, 128\) True\n.*lib/\w+\.py:\d+", resumed)
    assert mixed.endswith("web 500\ncode 300\n")


PAGES = {
    check.__name__.replace("_", "-"): check
    for check in (first_model, pretrain, hunt_a_spike, score, search, scale_up, use_only_the_loader)
}


def test_every_page_of_the_manual_has_a_test():
    found = {page.stem for page in ROOT.glob("docs/manual/*.md")}
    assert found == {*PAGES, *TESTED_APART, *WITHOUT_COMMANDS}


def test_a_reader_gets_from_the_first_model_to_the_last_page(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    texts = [f"Mill {n} grinds {n * 7} sacks while the river runs. " * 6 for n in range(400)]
    write_jsonl(tmp_path / "web.jsonl", texts)
    write_jsonl(tmp_path / "held_out.jsonl", texts[-2:])
    write_jsonl(tmp_path / "lambada.jsonl", ["The wheel turns the stone", "Flour comes out below"])
    for name, check in PAGES.items():
        check(lambda smaller=None, name=name: run_page(f"docs/manual/{name}.md", tmp_path, smaller))
    assert tm.Corpus(tmp_path / "sharded_text_document").describe()["shards"] > 1
