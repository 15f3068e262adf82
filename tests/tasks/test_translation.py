import json
import random

import numpy as np
import pytest
import torch
from support import run_cli

import tokenmill as tm
from tokenmill.models.layers import ANY_LENGTH, Stack
from tokenmill.models.sequence_layers import (
    AttentionLayer,
    Embedding,
    LSTMLayer,
    Softmax,
    Surroundings,
    through,
)
from tokenmill.tasks.translation import _scores

WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
SMALL = {"model.encoder[0].width": 32, "model.encoder[2].units": 16, "model.decoder[0].width": 32}
SMALL |= {"model.decoder[2].units": 32, "model.decoder[3].hidden": 16, "train.precision": "fp32"}
SMALL |= {"model.decoder[5].outputs": 32, "data.vocab_size": 300, "train.lr": 0.01}
SMALL |= {"data.bucket_upper_bound": [6, 16], "data.bucket_batch_limit": [32, 32]}


def phrases(count, seed):
    draw = random.Random(seed)
    return [draw.sample(list(WORDS), k=draw.randint(4, 5)) for _ in range(count)]


def parallel(folder, name, count, seed=0):
    chosen = phrases(count, seed)
    (folder / f"{name}.en").write_text("".join(" ".join(x) + "\n" for x in chosen))
    (folder / f"{name}.de").write_text("".join(" ".join(map(WORDS.get, x)) + "\n" for x in chosen))
    return f"{name}.en {name}.de"


def test_text_is_learned_decoded_by_beams_and_scored_by_bleu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets = {
        "data.train": parallel(tmp_path, "train", 400),
        "data.test": parallel(tmp_path, "test", 20, 1),
    }
    tm.run_experiment("mt.lstm.Tiny", "run", SMALL | sets | {"train.steps": 500})
    monkeypatch.chdir(tmp_path.parent)
    (result,) = tm.evaluate_run(tmp_path / "run", sets="test", decode=True)
    assert result.scores["test"]["bleu"] > 90 and result.scores["test"]["loss"] < 0.5
    assert [source for source, _ in result.outputs] == list(map(" ".join, phrases(20, 1)))
    done = run_cli("eval", tmp_path / "run", "--on", "test", "--decode", "--coverage-penalty", "0")
    assert "bleu" in done.stdout and "--json prints all 20" in done.stdout
    exported = tm.export(tmp_path / "run", tmp_path / "export")
    assert tm.generate(exported, "two five one four") == "zwei fünf eins vier"


def test_frames_are_transcribed_by_the_same_experiment(tmp_path):
    noise = np.random.default_rng(0)
    sounds = dict(zip(WORDS, noise.normal(size=(5, 8)), strict=True))

    def utterance(words):
        frames = np.concatenate([[sounds[word]] * noise.integers(1, 4) for word in words])
        frames += noise.normal(0, 0.2, frames.shape)
        return tm.encode_example({"source": frames.ravel().tolist(), "target": [" ".join(words)]})

    given = SMALL | {"model.frame_width": 8}
    for name, count in ("train", 400), ("valid", 20):
        tm.write_tfrecords(tmp_path / name, (utterance(x[2:]) for x in phrases(count, count)))
        given[f"data.{name}"] = f"tfrecord:{tmp_path / name}"
    rates = []
    for steps in 1, 400:
        tm.run_experiment("mt.lstm.Tiny", tmp_path / f"run{steps}", given | {"train.steps": steps})
        rates.append(
            tm.evaluate_run(tmp_path / f"run{steps}", decode=True)[0].scores["valid"]["wer"]
        )
    assert rates[0] > 0.8 and rates[1] < 0.1
    with pytest.raises(tm.TokenmillError, match="record 1: its source is not frames of 7"):
        tm.get_experiment("mt.lstm.Tiny", given | {"model.frame_width": 7}).prepare()


def test_the_word_error_rate_counts_edits_over_the_references_words():
    scores = _scores(["a x c", "d e f g"], ["a b c", "e f"])
    assert scores["wer"] == 3 / 5


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    given = SMALL | {"data.train": parallel(tmp_path, "train", 99), "train.decay_steps": 6}
    for folder, steps in ("whole", 6), ("run", 3), ("run", 6):
        tm.run_experiment("mt.lstm.Tiny", folder, given | {"train.steps": steps})
    whole, resumed = (
        [json.loads(line).get("loss") for line in (tmp_path / x / "metrics.jsonl").open()]
        for x in ("whole", "run")
    )
    assert whole == resumed and len(whole) >= 6


def test_files_as_users_save_them_stay_in_line_or_are_refused(tmp_path):
    def job(train):
        return tm.get_experiment(
            "mt.lstm.Tiny", SMALL | {"data.train": train, "data.test": train}
        ).prepare()

    def batch(train):
        return {key: x.tolist() for key, x in next(job(train).test_sets["test"]()).items()}

    (tmp_path / "a b.en").write_bytes("\ufeffone\r\n\r\ntwo\u2028five".encode())
    (tmp_path / "a[1].de").write_text("eins\nnull\nzwei\n", encoding="utf-16")
    (tmp_path / "both.tsv").write_text("one\teins\n\tnull\ntwo\u2028five\tzwei\n")
    assert batch(f"'{tmp_path}/a b.en' {tmp_path}/a[1].de") == batch(f"{tmp_path}/both.tsv")
    assert len(batch(f"{tmp_path}/both.tsv")["ids"]) == 2  # The pair with an empty side goes.
    (tmp_path / "sheet.tsv").write_text('en\tde\n"say ""one"""\teins\n')
    header, quotes = job(f"{tmp_path}/sheet.tsv").warnings()[:2]
    assert "line 1 looks like a header" in header and "line 2 has a cell in quotes" in quotes
    assert "Parameters: " in tm.describe_run("mt.lstm.Tiny")
    (tmp_path / "short.de").write_text("eins\nzwei\n")
    with pytest.raises(tm.TokenmillError, match=r"has 3 lines and .* has 2"):
        job(f"{tmp_path}/a[1].de {tmp_path}/short.de")
    with pytest.raises(tm.TokenmillError, match=r"short\.de, line 1: it has 0 tabs"):
        job(f"{tmp_path}/short.de")


@pytest.mark.parametrize("score", ["additive", "dot"])
def test_padding_changes_nothing_in_a_stack_of_the_layers(score):
    layers = (
        Embedding(name="e", width=4, vocab_size=9),
        LSTMLayer(name="l", units=3, bidirectional=True),
    )
    layers += AttentionLayer(name="a", hidden=5, score=score), Softmax(name="s", classes=7)
    stack, shape = Stack(name="all", layers=layers).build((ANY_LENGTH,), "all")
    ids = torch.tensor([[1, 2, 3, 8, 8]])
    padded = through(stack, ids, Surroundings(ids < 8))
    assert shape == (ANY_LENGTH, 7)
    torch.testing.assert_close(padded[:, :3], stack(ids[:, :3]))
    torch.testing.assert_close(padded.exp().sum(2), torch.ones(1, 5))


def test_label_smoothing_is_torchs():
    layer, _ = Softmax(name="s", classes=7, label_smoothing=0.2).build((ANY_LENGTH, 4), "s")
    inputs, targets = torch.randn(1, 3, 4), torch.tensor([[1, 5, 2]])
    ours = layer.summed_loss(inputs, targets, torch.tensor([[1.0, 1, 0]]), torch.arange(2))
    logits = layer(inputs)[0, :2]
    wanted = torch.nn.functional.cross_entropy(logits, targets[0, :2], label_smoothing=0.2) * 2
    torch.testing.assert_close(ours, wanted)
