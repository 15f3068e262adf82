"""Every later release must read these samples. Never rebuild them."""

import json
import shutil

import pytest
from support import FROZEN, numbers_tokenizer

import tokenmill as tm
from tokenmill.readers.inputs import FileInput
from tokenmill.runs.mirror import fetch_run


def test_version_1_opens_and_verifies():
    corpus = tm.Corpus(FROZEN / "corpus-v1" / "sample_text_document")
    assert "all 5,399 bytes of 5 files match" in " ".join(corpus.verify())
    assert corpus[0].tolist() == [364, 283, 325, 14, 0]
    texts = [corpus.tokenizer.decode(document) for document in corpus]
    assert texts == ["The mill turns.<|endoftext|>", "", "Grüße, 世界<|endoftext|>"]
    assert [corpus.origin(n) for n in range(3)] == [("input.jsonl", line) for line in (1, 2, 5)]
    assert (corpus.vocab_size, corpus.special_ids) == (391, {"bos": 0, "eos": 0, "eod": 0})
    assert corpus.describe()["counts"] == {"empty_documents": 1, "skipped_records": 1}
    assert corpus.fingerprint == "685cce37437a1e97d43f785dbb20d4b7"
    assert corpus.tokenizer.fingerprint == "c3643077bcfe763a5992438076e1dbf5"


def test_version_1_with_shards_and_an_append_opens_and_verifies():
    corpus = tm.Corpus(FROZEN / "corpus-v1-shards" / "sample_text_document")
    corpus.verify()
    assert [ids.tolist() for ids in corpus] == [[1, 2, 9], [], [3, 9], [4, 5, 6, 9], [7, 9]]
    assert (corpus.describe()["shards"], corpus.origin(4)) == (3, ("b.jsonl", 1))


def test_version_1_with_a_loss_mask_opens_and_verifies():
    corpus = tm.Corpus(FROZEN / "corpus-v1-mask" / "sample_text_document")
    corpus.verify()
    assert [ids.tolist() for ids in corpus] == [[1, 2, 3, 9], [4, 5, 9]]
    assert [corpus.loss_mask(n).tolist() for n in (0, 1)] == [[0, 0, 1, 1], [1, 1, 1]]


def set_keys(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def test_a_journal_of_version_1_is_continued_and_a_later_one_is_refused(tmp_path):
    folder = shutil.copytree(FROZEN / "journal-v1", tmp_path / "copy")
    source, partial = folder / "input.jsonl", folder / "sample.partial"
    source.write_text(source.read_text().replace("1 2", "8 8"))  # Seen if it is read again.
    stamped = {"path": str(source), "stamp": FileInput(str(source)).stamp()}
    set_keys(partial / "call", inputs=[stamped])
    call = source, folder / "sample", numbers_tokenizer(10, eod=9)
    set_keys(partial / "journal", version=2, writers="another layout")
    with pytest.raises(tm.TokenmillError, match=r"version 2.*Upgrade"):
        tm.preprocess(*call, append_eod=True)
    shutil.copy(FROZEN / "journal-v1/sample.partial/journal", partial)
    (corpus,) = tm.preprocess(*call, append_eod=True).corpora
    corpus.verify()
    assert [ids.tolist() for ids in corpus] == [[1, 2, 9], [3, 9], [4, 5, 6, 9], [7, 9]]


@pytest.mark.parametrize("sample", ["mirror-v1", "mirror-v2"])
def test_a_mirror_is_fetched_and_a_later_version_is_refused(tmp_path, monkeypatch, sample):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(FROZEN / sample, tmp_path / "run")
    local = fetch_run(f"file://{folder}")
    assert (local / "best/state.json").read_text() == '{"step": 2}\n'
    assert json.loads((local / "metrics.jsonl").read_text()) == {"step": 2, "loss": 1.5}
    set_keys(folder / "mirror.json", version=3)
    with pytest.raises(tm.TokenmillError, match=r"(?i)upgrade tokenmill"):
        fetch_run(f"file://{folder}")
