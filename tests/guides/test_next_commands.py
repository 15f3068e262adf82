"""The command that a summary suggests works as it is printed."""

import shlex

import pytest
from support import run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm


def suggestion(result):
    assert result.returncode == 0, result.stderr
    return shlex.split(result.stdout.partition("Next: tokenmill ")[2])


def test_the_build_after_training_a_tokenizer_reads_the_input_in_the_same_way(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = "id:body\n1:un café\n2:a:b\n3:du thé\n"
    (tmp_path / "my notes.csv").write_text(rows, encoding="cp1252")
    flags = ["--input", "my notes.csv", "--json-keys", "body", "--on-bad-record", "skip"]
    flags += ["--encoding", "cp1252", "--delimiter", ":", "--output", "tok", "--vocab-size", 300]

    built = run_cli(*suggestion(run_cli("train-tokenizer", *flags)))

    assert built.returncode == 0, built.stderr
    corpus = tm.Corpus("corpus_body_document")
    assert [corpus.tokenizer.decode(ids[:-1]) for ids in corpus] == ["un café", "du thé"]


@pytest.mark.parametrize(("kind", "experiment"), [("", "lm.fast.Tiny"), ("glm:", "lm.glm.Tiny")])
def test_the_experiment_after_a_build_suits_the_tokenizer(kind, experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save("tok")
    write_jsonl("a.jsonl", ["one text"])
    flags = ["--input", "a.jsonl", "--output-prefix", "a", "--tokenizer", f"{kind}tok"]

    assert suggestion(run_cli("preprocess", *flags))[:2] == ["train", experiment]
