import csv
import random

import pytest
import torch
from support import make_corpus, write_jsonl
from tiny_transformers import sentences

import tokenmill as tm
from tokenmill.runs.folder import RunFolder

WORDS = {"0": "wheel turns", "1": "a", "2": "river"}


def rows(count, seed):
    labels = random.Random(seed).choices(range(3), k=count)
    texts = sentences(count, seed)
    return [
        {"text": f"{x[:12]} {'xyz'[n]}", "label": n} for x, n in zip(texts, labels, strict=True)
    ]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("cloze")
    small = {"model.hidden": 32, "model.layers": 1, "data.seq_length": 48, "train.steps": 5}
    corpus = {"data.train": make_corpus(root, sentences(200)).path, "data.split": "1,0,0"}
    tm.run_experiment("lm.glm.Tiny", root / "glm", small | corpus)
    with open(root / "train.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["text", "label"], *(x.values() for x in rows(200, 0))])
    return {
        "model.init_from": root / "glm",
        "data.train": root / "train.csv",
        "data.valid": write_jsonl(root / "valid.jsonl", rows(40, 1)),
        "data.pattern": "{text}: [MASK].",
        "data.words": WORDS,
        "train.precision": "fp32",
    }


def test_a_label_scores_the_log_probability_of_its_words_in_the_blank(given):
    job = tm.get_experiment("tune.glm.Cloze", given).prepare()
    tokenizer, ids, task = job.tokenizer, job.tokenizer.special_ids, job.driver.task.eval()
    scores = task.label_scores(next(job.eval_sets["valid"]()))
    for row, own in zip(rows(40, 1)[:5], scores, strict=False):
        head = [ids["cls"], *tokenizer.encode(row["text"] + ":")]
        part_a = [*head, ids["mask"], *tokenizer.encode("."), ids["eos"]]
        for words, score in zip(WORDS.values(), own, strict=True):
            answer, sep = tokenizer.encode(" " + words), len(part_a)
            positions = [
                [*range(sep), *[len(head)] * len(answer)],
                [0] * sep + [*range(1, len(answer) + 1)],
            ]
            inputs = torch.tensor([[*part_a, ids["sop"], *answer[:-1]]])
            logits = task.model(inputs, position_ids=torch.tensor([positions]), sep=sep)[0, sep:]
            torch.testing.assert_close(
                score, logits.log_softmax(1)[range(len(answer)), answer].sum()
            )


def test_accuracy_rises_and_the_best_checkpoint_is_kept_by_it(given, tmp_path):
    more = {"train.epochs": 20, "train.lr": 0.01, "train.eval_every": 20, "model.dropout": 0}
    tm.run_experiment("tune.glm.Cloze", tmp_path, given | more)
    checkpoints = RunFolder(tmp_path).checkpoints
    best = checkpoints.position(checkpoints.steps()[-1]).best
    (result,) = tm.evaluate_run(tmp_path, step="best")
    assert result.step == best.step and result.scores["valid"]["accuracy"] == best.score > 0.95
    assert tm.generate(tmp_path, "the y: [MASK].", max_new_tokens=1).endswith(".")


def test_long_texts_are_cut_and_counted_and_a_spelled_blank_stays_text(given, tmp_path):
    odd = [{"text": "the mill " * 99, "label": 1.0}, {"text": "[MASK] {text}", "label": "2"}]
    table = write_jsonl(tmp_path / "odd.jsonl", [*odd, {"text": " ", "label": 0}])
    job = tm.get_experiment("tune.glm.Cloze", given | {"data.valid": table}).prepare()
    batch = next(job.eval_sets["valid"]())
    assert (batch["input_ids"] == job.special_ids["mask"]).sum(1).tolist() == [1, 1, 1]
    assert batch["labels"].tolist() == [1, 2, 0]
    assert job.warnings() == [
        "1 of the 3 rows of data.valid were cut to fit 48 tokens.",
        "1 of the 3 rows of data.valid have an empty text.",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.words": {"0": "a", "1": "river"}}, r"train\.csv.*\d+: the label '2' has no words"),
        ({"data.words": WORDS | {"2": " "}}, "the label 2 has no words"),
        ({"data.words": WORDS | {"2": "a"}}, "labels 1 and 2 have the same words"),
        ({"data.pattern": "{text}"}, "exactly one"),
        ({"data.pattern": "{texts} [MASK]"}, "no column 'texts'. Did you mean text"),
        ({"data.seq_length": 49}, "at most the model's 48"),
    ],
)
def test_what_cannot_work_is_refused(given, change, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.get_experiment("tune.glm.Cloze", given | change).prepare()


def test_a_dry_run_sizes_the_pretrained_model(given):
    count = sum(weight.numel() for weight in tm.load_model(given["model.init_from"]).parameters())
    assert f"Parameters: {count:,}" in tm.describe_run("tune.glm.Cloze", given)
