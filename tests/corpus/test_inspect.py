import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import GOLDEN, lines_run, make_corpus, run_cli, write_corpus

import tokenmill as tm
from tokenmill.corpus.index import index_parts

DOCUMENTS = [[1, 2, 3], [], [4], [5] * 100, [6, 7]]


def test_json_holds_the_counts_and_the_histogram():
    write_corpus("c", DOCUMENTS, vocab_size=10, eod=9)
    facts = json.loads(run_cli("inspect", "c", "--json").stdout)
    keys = ("documents", "sequences", "tokens", "dtype", "vocab_size")
    assert [facts[key] for key in keys] == [5, 4, 106, "uint16", 10]
    assert facts["inputs"] == [{"path": "c.jsonl", "documents": 5}]
    histogram = facts["lengths"].pop("histogram")
    assert facts["lengths"] == {"min": 0, "mean": 21.2, "max": 100}
    filled = [tuple(each.values()) for each in histogram if each["documents"]]
    assert filled == [(0, 0, 1), (1, 1, 1), (2, 3, 2), (64, 127, 1)]
    assert [sample["text"] for sample in facts["samples"]] == ["1 2 3", "4", "6 7"]


def test_a_split_describes_only_its_own_documents():
    facts = write_corpus("c", DOCUMENTS).split("2,2,1")[1].describe()
    assert (facts["documents"], facts["sequences"], facts["lengths"]["min"]) == (2, 2, 1)
    assert facts["inputs"] == [{"path": "c.jsonl", "documents": 2}]


def test_one_document_is_shown_whole_with_its_origin():
    write_corpus("c", DOCUMENTS, vocab_size=10)
    heading, text = run_cli("inspect", "c", "--document", 3).stdout.splitlines()
    assert (heading, text) == ("Document 3: 100 tokens, from c.jsonl:4", " ".join("5" * 100))
    last = json.loads(run_cli("inspect", "c", "--document", -1, "--json").stdout)
    assert (last["document"], last["line"], last["ids"]) == (4, 5, [6, 7])


@pytest.mark.parametrize("number", [5, -6, 10**30])
def test_a_document_that_does_not_exist_is_a_wrong_call(number):
    write_corpus("c", DOCUMENTS)
    result = run_cli("inspect", "c", "--document", number)
    assert result.returncode == 2 and "has 5 documents" in result.stderr


def test_a_bare_pair_shows_ids():
    pair = GOLDEN / "megatron/std/multimodal"
    assert "bare Megatron pair" in run_cli("inspect", pair).stdout
    assert run_cli("inspect", pair, "--document", 0).stdout.endswith("\n1 2 3 70000 70001\n")


def test_a_lost_tokenizer_leaves_ids_and_a_warning():
    write_corpus("c", DOCUMENTS, vocab_size=10)
    shutil.rmtree("c.tokenizer")
    result = run_cli("inspect", "c")
    assert result.returncode == 0 and "c.tokenizer is missing" in result.stderr


def test_an_id_that_cannot_be_decoded_leaves_ids_and_a_warning():
    write_corpus("c", [[1, 12]], vocab_size=10)
    result = run_cli("inspect", "c", "--document", 0)
    assert result.stdout.endswith("\n1 12\n") and "tokenmill verify" in result.stderr


def test_what_the_build_skipped_is_shown():
    corpus = make_corpus(".", ["a", {"id": 1}, {"id": 2}, "b"], on_bad_record="skip")
    skipped = [name for name, count in corpus.describe()["counts"].items() if count == 2]
    assert skipped and f"{skipped[0]}=2" in run_cli("inspect", corpus.path).stdout


@pytest.mark.parametrize("flags", [[], ["--json"], ["--document", 0], ["--document", 0, "--json"]])
def test_text_cannot_steer_the_terminal(flags):
    corpus = make_corpus(".", ["a\x1b[2J\x9b\u202e\rb"])
    shown = run_cli("inspect", corpus.path, *flags).stdout
    assert "[2J" in shown and not set(shown) & set("\x1b\x9b\u202e\r")


def test_the_work_does_not_grow_with_tokens_or_by_a_line_for_each_document():
    def lines(count, length):
        lengths, dtype = np.full(count, length), np.dtype("<u2")
        parts = index_parts(dtype, count, count, lambda: [lengths], [np.ones_like(lengths)])
        Path(f"{length}.idx").write_bytes(b"".join(parts))
        with open(f"{length}.bin", "wb") as file:
            file.truncate(2 * count * length)  # Sparse.
        corpus, facts = tm.Corpus(str(length)), {}
        assert corpus.fingerprint
        work = lines_run(lambda: facts.update(corpus.describe()))
        assert facts["lengths"]["histogram"][-1]["documents"] == count
        return work

    assert lines(60_000, 100_000) < 1.2 * lines(600, 120_000)
