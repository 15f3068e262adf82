"""Runs on mixtures: changed weights, validation for each source, and traces."""

import json
import shutil

import pytest
import torch
from support import run_cli, write_corpus

import tokenmill as tm
from tokenmill.train.driver import TorchDriver

SMALL = {"data.split": "9,1,0", "data.seq_length": 8, "data.batch_size": 4, "model.hidden": 16}
SMALL |= {"model.layers": 1, "model.max_positions": 16, "train.checkpoint_every": 3}


@pytest.fixture
def fed(tmp_path, monkeypatch):
    """Three corpora in which every id occurs once, and the batches that runs then train on."""
    monkeypatch.chdir(tmp_path)
    for base, name in enumerate(("web", "code", "books")):
        starts = range(1000 * base, 1000 * (base + 1), 20)
        write_corpus(tmp_path / name, [range(at, at + 20) for at in starts], vocab_size=3000)
    batches, real = {}, TorchDriver.train_step

    def watched(self, batch, step, lr):
        if step == 8 and 8 not in batches:
            batches[8] = None
            raise KeyboardInterrupt
        batches[step] = batch
        return real(self, batch, step, lr)

    monkeypatch.setattr(TorchDriver, "train_step", watched)
    return batches


def train(mixture, steps=12, allow_change=False, **more):
    settings = {**SMALL, "data.train": mixture, "train.steps": steps, **more}
    tm.run_experiment("lm.gpt.Tiny", "run", settings, allow_change=allow_change)


def traced_ids(step):
    rows = json.loads(run_cli("trace", "run", "--step", step, "--json").stdout)
    for piece in (piece for row in rows for piece in row):
        assert piece["line"] == piece["document"] + 1
    read = lambda p: tm.Corpus(p["corpus"])[p["document"]][p["start"] : p["stop"]]  # noqa: E731
    return [[int(token) for piece in row for token in read(piece)] for row in rows]


def test_an_interrupted_run_takes_new_weights_and_every_step_is_traced(fed, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("3 web 1 code")
    with pytest.raises(tm.TokenmillError, match=r'"3 web 1 code" -> "1 web 3 books"[^$]*--allow'):
        train("1 web 3 books")
    train("1 web 3 books", allow_change=True, **{"data.seq_length": 16})

    targets = [token for batch in fed.values() for token in batch["targets"].flatten().tolist()]
    assert len(targets) == len(set(targets)) == 6 * 4 * 8 + 6 * 4 * 16
    assert sum(token >= 2000 for token in targets) == 18 * 16
    for step, batch in fed.items():
        rows = torch.cat([batch["input_ids"], batch["targets"][:, -1:]], dim=1)
        assert traced_ids(step) == rows.tolist()
    assert f"{tmp_path}/web.jsonl:" in run_cli("trace", "run", "--step", 1).stdout

    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    scores = {line["set"]: line["loss"] for line in lines if "set" in line}
    assert scores.keys() == {"valid/web", "valid/books", "valid"}
    assert scores["valid"] == pytest.approx((scores["valid/web"] + 3 * scores["valid/books"]) / 4)


def test_a_trace_follows_a_moved_corpus_and_refuses_a_replaced_one(fed, tmp_path):
    train("web", steps=3)
    before = traced_ids(2)
    (tmp_path / "moved").mkdir()
    for file in tmp_path.glob("web.*"):
        shutil.move(file, tmp_path / "moved")
    train("moved/web", steps=4)
    assert traced_ids(2) == before
    assert "has reached step 4" in run_cli("trace", "run", "--step", 9).stderr
    write_corpus(tmp_path / "moved/web", [range(99)] * 20, vocab_size=3000)
    result = run_cli("trace", "run", "--step", 2)
    assert (result.returncode, "no longer the corpus" in result.stderr) == (1, True)
    assert run_cli("trace", "nowhere", "--step", 2).returncode == 1


def test_a_packed_document_does_not_see_its_neighbour(fed):
    train("web", steps=2, **{"data.packing": "whole"})
    assert "segment_ids" in fed[1]
    model, ids = tm.load_model("run"), torch.arange(8)[None]
    places = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2]])}
    isolated = {**places, "segment_ids": torch.tensor([[1, 1, 1, 2, 2, 3, 3, 3]])}
    other = ids.where(ids != 1, 99)
    assert torch.equal(model(ids, **isolated)[:, 3:], model(other, **isolated)[:, 3:])
    assert not torch.equal(model(ids, **places)[:, 3:], model(other, **places)[:, 3:])
    assert torch.allclose(model(ids, **isolated)[:, 3:5], model(ids[:, 3:5]), atol=1e-6)
