"""A run that is no longer where it was, or is misspelt."""

import huggingface_hub
import pytest
from support import write_jsonl

import tokenmill as tm


def test_a_project_that_was_moved_is_still_traced(tmp_path, monkeypatch):
    (old := tmp_path / "old").mkdir()
    monkeypatch.chdir(old)
    write_jsonl(old / "in.jsonl", [{"text": f"line {n} " * 9} for n in range(40)])
    tm.preprocess("in.jsonl", "web", tm.train_tokenizer("in.jsonl", vocab_size=260))
    keys = {"data.train": "web_text_document", "data.split": "1", "data.seq_length": 8}
    tm.run_experiment("lm.gpt.Tiny", "run", keys | {"train.steps": 1, "model.layers": 1})

    def places():
        return [(x.path, x.line, x.start) for row in tm.trace("run", 1) for x in row]

    before = places()
    monkeypatch.chdir(old.rename(tmp_path / "new"))
    assert places() == before
    (tmp_path / "new/web_text_document.idx").unlink()
    with pytest.raises(tm.TokenmillError, match="old/web_text_document"):
        places()


def test_a_misspelt_run_gets_its_neighbour_suggested(tmp_path, monkeypatch):
    def absent(*_):
        raise OSError("no such model")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", absent)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/tiny").mkdir(parents=True)
    with pytest.raises(tm.TokenmillError, match="Did you mean runs/tiny"):
        tm.load_model("runs/tin")
