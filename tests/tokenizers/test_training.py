import json

import pytest
from support import GOLDEN, make_corpus, run_cli, write_jsonl

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError

PROSE = GOLDEN / "megatron/input/prose.jsonl"
KINDS = ["bpe", "wordpiece", "unigram", "sentencepiece", "sentencepiece-bpe"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_tokenizer_builds_a_corpus(kind, tmp_path):
    result = run_cli(
        *("train-tokenizer", "--input", PROSE, "--output", tmp_path / "t", "--kind", kind),
        *("--vocab-size", 300, "--lowercase", "--special-tokens", "<turn>"),
    )
    assert result.returncode == 0, result.stderr
    tokenizer = tm.load_tokenizer(tmp_path / "t")
    assert tokenizer.vocab_size <= 300
    assert tokenizer.token_to_id("<turn>") in tokenizer.encode("the<turn>")
    corpus = make_corpus(tmp_path, ["The the THE"], tokenizer=tmp_path / "t")
    assert corpus[0][-1] == tokenizer.special_ids["eod"]
    assert tokenizer.decode(corpus[0][:-1]) == "the the the"
    assert len(corpus[0]) < len("the the the")


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_record_is_named_or_skipped(kind, tmp_path, caplog):
    source = write_jsonl(tmp_path / "in.jsonl", ["one two", {"text": ["three"]}, {"text": 4}, {}])
    with pytest.raises(DataError, match=r"in\.jsonl, line 3: 'text' is neither"):
        tm.train_tokenizer(source, tmp_path / "t", kind=kind, vocab_size=300)
    assert not list((tmp_path / "t").iterdir())
    tm.train_tokenizer(source, kind=kind, vocab_size=300, max_documents=2)
    tokenizer = tm.train_tokenizer(source, kind=kind, vocab_size=300, on_bad_record="skip")
    assert tokenizer.decode(tokenizer.encode("three")) == "three"
    assert "line 4" in caplog.text and "Bad records skipped: 2" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_too_small_a_vocabulary_is_refused(kind):
    with pytest.raises(ConfigError, match=r"vocab.size") as refusal:
        tm.train_tokenizer(PROSE, kind=kind, vocab_size=10)
    assert "character_coverage" not in str(refusal.value)  # The library's flag, and not ours.


def test_sentencepiece_learns_from_a_long_line(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["水车转个不停。" * 1000])
    tokenizer = tm.train_tokenizer(source, kind="sentencepiece-bpe", vocab_size=40)
    assert tokenizer.decode(tokenizer.encode("水车")) == "水车"


def test_a_tokenizer_is_replaced_only_on_request(tmp_path):
    tm.train_tokenizer(PROSE, tmp_path, vocab_size=300)
    with pytest.raises(ConfigError, match="--overwrite"):
        tm.train_tokenizer(PROSE, tmp_path, vocab_size=300)
    new = tm.train_tokenizer(PROSE, tmp_path, vocab_size=99, kind="sentencepiece", overwrite=True)
    assert tm.load_tokenizer(tmp_path).fingerprint == new.fingerprint


def test_blank_input_is_refused(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": " "}))
    with pytest.raises(DataError, match="no text in the input"):
        tm.train_tokenizer(tmp_path / "in.jsonl", vocab_size=300)
