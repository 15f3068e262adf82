"""What becomes of each kind of line."""

import json
import os
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_corpus, numbers_tokenizer, run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.core import utf8
from tokenmill.prepare.framing import Framing
from tokenmill.readers import jsonl, records
from tokenmill.tokenizers.base import Encoded


def build(folder, content, **options):
    (folder / "in.jsonl").write_bytes(content)
    return tm.preprocess(folder / "in.jsonl", folder / "out", tiny_tokenizer(), **options).corpora


def texts(corpus):
    return [corpus.tokenizer.decode(ids) for ids in corpus]


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (b'\xef\xbb\xbf{"text":"a"}\n{"text":"b"}', [1, 2]),
        (b'{"text":"a"}\n\n   \n{"text":"b"}\n\n', [1, 4]),
        (b'{"text":"a"}\r\n\r\n\xef\xbb\xbf{"text":"b"}\r\n', [1, 3]),
        (b'{"score":NaN,"text":"a"}\n{"id":"\\ud83d","text":"x","text":"b"}\n', [1, 2]),
    ],
)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, content, numbers):
    (corpus,) = build(tmp_path, content)
    assert texts(corpus) == ["a", "b"]
    path = str(tmp_path / "in.jsonl")
    assert [corpus.origin(0), corpus.origin(1)] == [(path, number) for number in numbers]


BAD_LINES = [
    (b'{"text":', "not valid JSON"),
    (b'{"text":"a"}{"text":"b"}', "not valid JSON"),
    (b'{"text":null}', "'text' is null"),
    (b'{"text":3}', "'text' is a number"),
    (b'{"text":["a",null]}', "an item of 'text' is null"),
    (b'{"id":3}', "'text' is missing (--json-keys can name those it has: 'id')"),
    (b'{"text":"x\\ud83d y"}', "lone surrogate, U+D83D"),
    (b'{"text":["\\udc00"]}', "lone surrogate, U+DC00"),
    (b'{"text":"caf\xe9"}', "not UTF-8"),
    (b'"text"', "not an object"),
    pytest.param(b'{"text":"a","x":' + b"[" * 10**6 + b"]" * 10**6 + b"}", "nested", id="deep"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES)
def test_a_bad_line_stops_the_build_or_is_skipped_and_counted(tmp_path, small_blocks, line, cause):
    good = b'{"text":"ok"}\n'
    (tmp_path / "in.jsonl").write_bytes(good * 99 + b"\n" + line + b"\n" + good * 50)
    tiny_tokenizer().save(tmp_path / "tokenizer")
    command = ["preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out"]
    command += ["--tokenizer", tmp_path / "tokenizer"]
    failed = run_cli(*command)
    assert failed.returncode == 1
    assert "in.jsonl, line 101: " in failed.stderr
    assert cause in failed.stderr
    assert not list(tmp_path.glob("out_*"))

    skipped = run_cli(*command, "--on-bad-record", "skip")
    assert "Continuing" in skipped.stderr
    assert "line 101" in skipped.stderr
    assert "bad records skipped: 1\n" in skipped.stdout
    corpus = tm.Corpus(tmp_path / "out_text_document")
    assert texts(corpus) == ["ok"] * 149
    assert corpus.origin(99).line == 102


def test_a_record_that_is_bad_for_one_key_leaves_every_corpus(tmp_path):
    content = b'{"a":"1","b\\"":"2"}\n{"a":"3","b\\"":null}\n{"a":"5","b\\"":"6"}\n'
    corpora = build(tmp_path, content, json_keys=["a", 'b"'], on_bad_record="skip")
    assert list(map(texts, corpora)) == [["1", "5"], ["2", "6"]]


def test_presplit_lines_are_sequences(tmp_path):
    corpus = make_corpus(tmp_path, ["a b\r\n\n c\n", "\n"], presplit_sentences=True)
    assert (corpus.name, texts(corpus)) == ("corpus_text_sentence", ["a b c<|endoftext|>", ""])
    assert corpus.describe()["sequences"] == 2


def test_empty_text_is_a_counted_document_without_tokens(tmp_path):
    corpus = make_corpus(tmp_path, ["", "ok", ""])
    assert texts(corpus) == ["", "ok<|endoftext|>", ""]
    assert corpus.store.manifest.counts == {"empty_documents": 2}


@pytest.mark.parametrize("content", [b"", b"\n \n", b'{"id":1}\n'])
def test_no_documents_is_an_error_that_leaves_nothing(tmp_path, content):
    with pytest.raises(tm.TokenmillError, match=r"no documents in .*in\.jsonl"):
        build(tmp_path, content, on_bad_record="skip")
    assert os.listdir(tmp_path) == ["in.jsonl"]


def test_a_line_longer_than_a_block_is_one_document(tmp_path, small_blocks):
    long = " ".join(f"word{number} é" for number in range(3000))
    corpus = make_corpus(tmp_path, ["a", long, "b"], append_eod=False)
    assert [ids.tolist() for ids in corpus] == tiny_tokenizer().encode_batch(["a", long, "b"])


def test_a_line_past_the_limit_is_refused(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(tm.TokenmillError, match="line 2: the line is longer than the limit"):
        make_corpus(tmp_path, ["a", "x" * 1000, "b"])


def test_several_inputs_keep_their_order_and_their_origins(tmp_path):
    files = [write_jsonl(tmp_path / name, [name, name]) for name in ("b", "a")]
    (corpus,) = tm.preprocess(files, tmp_path / "new/out", tiny_tokenizer()).corpora
    assert texts(corpus) == ["b", "b", "a", "a"]
    assert corpus.origin(3) == (str(files[1]), 2)


def test_a_pipe_is_read_once_and_is_never_up_to_date(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=['{"text":"a"}'], daemon=True).start()
    assert texts(tm.preprocess(pipe, tmp_path / "out", tiny_tokenizer()).corpora[0]) == ["a"]
    with pytest.raises(tm.TokenmillError, match="stream"):
        tm.preprocess(pipe, tmp_path / "out", tiny_tokenizer())


def test_ids_past_16_bits_read_back_unchanged(tmp_path):
    corpus = make_corpus(tmp_path, ["65599 7"], tokenizer=numbers_tokenizer(65601, eod=65600))
    assert corpus[0].tolist() == [65599, 7, 65600]


def test_an_end_token_that_does_not_exist_is_asked_for_before_reading(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["1 2"])
    with pytest.raises(tm.TokenmillError, match="--eod-token"):
        tm.preprocess(source, tmp_path / "out", numbers_tokenizer(5), append_eod=True)
    corpus = make_corpus(tmp_path, ["1 2"], tokenizer=numbers_tokenizer(5), eod_token="4")
    assert (corpus[0].tolist(), corpus.special_ids["eod"]) == ([1, 2, 4], 4)


@pytest.mark.parametrize(
    ("name", "bos", "expected"),
    [
        ("FacebookAI/roberta-base", False, [3592, 2]),
        ("FacebookAI/roberta-base", True, [0, 3592, 2]),
        ("google-t5/t5-small", False, [7102, 1]),
    ],
)
def test_begin_and_end_tokens_are_set_apart_and_appear_once(tmp_path, name, bos, expected):
    corpus = make_corpus(tmp_path, ["hi"], tokenizer=name, prepend_bos=bos)
    assert corpus[0].tolist() == expected
    options = json.loads((tmp_path / "corpus_text_document.json").read_text())["build"]["options"]
    assert (options["append_eod"], options.get("prepend_bos", False)) == (True, bos)


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), max_size=5),
    st.sampled_from([None, 20]),
    st.sampled_from([[], [21], [21, 22]]),
    st.sampled_from([[], [23], [23, 24]]),
    st.sampled_from([None, 25]),
    st.sampled_from([0, utf8.KERNEL_BYTES]),
)
def test_framing_equals_the_plain_rule(documents, bos, before, after, eod, kernel_bytes):
    expected = [[before + s + after for s in each if before + s + after] for each in documents]
    for sequences in filter(None, expected):
        sequences[0] = [bos] * (bos is not None) + sequences[0]
        sequences[-1] = sequences[-1] + [eod] * (eod is not None)
    with mock.patch.object(utf8, "KERNEL_BYTES", kernel_bytes):
        found = Framing(np.dtype("<u2"), bos, before, after, eod).documents(
            Encoded.from_lists([ids for each in documents for ids in each]),
            np.array(list(map(len, documents)), np.int64),
            np.arange(len(documents)),
        )
    flat = [ids for each in expected for ids in each]
    assert found.tokens.tolist() == [token for ids in flat for token in ids]
    assert found.lengths.tolist() == list(map(len, flat))
    assert found.sequence_counts.tolist() == list(map(len, expected))


def test_another_end_token_in_the_tokenizers_config_is_another_call(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["1 2"])
    tm.preprocess(source, tmp_path / "out", numbers_tokenizer(5, eod=3), append_eod=True)
    with pytest.raises(tm.TokenmillError, match="special tokens or the template"):
        tm.preprocess(source, tmp_path / "out", numbers_tokenizer(5, eod=4), append_eod=True)


def test_files_that_only_share_the_prefix_are_left_alone(tmp_path):
    (tmp_path / "corpus.lock").write_text("mine")
    make_corpus(tmp_path, ["a"])
    assert (tmp_path / "corpus.lock").read_text() == "mine"


def test_a_corpus_is_never_its_own_input(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", ["a"])
    tm.preprocess(tmp_path, tmp_path / "out", tiny_tokenizer())
    with pytest.raises(tm.TokenmillError, match="outside the input folder"):
        tm.preprocess(tmp_path, tmp_path / "out", tiny_tokenizer(), overwrite=True)


def test_a_path_that_is_not_utf8_is_refused(tmp_path):
    source = write_jsonl(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), ["a"])
    with pytest.raises(tm.TokenmillError, match="not UTF-8"):
        tm.preprocess(source, tmp_path / "out", tiny_tokenizer())


def test_a_text_that_the_tokenizer_refuses_is_a_bad_record(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["1 2", "three", "4"])
    command = ["preprocess", "--input", source, "--output-prefix", tmp_path / "out"]
    command += ["--tokenizer-type", "NullTokenizer", "--vocab-size", "9"]
    assert "in.jsonl, line 2: " in run_cli(*command).stderr
    assert "skipped: 1" in run_cli(*command, "--on-bad-record", "skip").stdout
    assert [ids.tolist() for ids in tm.Corpus(tmp_path / "out_text_document")] == [[1, 2], [4]]


def test_nothing_is_written_beside_the_input(tmp_path):
    (tmp_path / "in").mkdir()
    source = write_jsonl(tmp_path / "in/a.jsonl", ["1 2"])
    command = ["preprocess", "--input", source, "--output-prefix", tmp_path / "out"]
    command += ["--tokenizer-type", "NullTokenizer", "--vocab-size", "9", "--partitions", "2"]
    assert run_cli(*command, "--presplit-sentences").returncode == 0
    assert os.listdir(tmp_path / "in") == ["a.jsonl"]


@pytest.mark.parametrize("where", [[], ["meta.score >= 1", "title != t3"]])
def test_a_corpus_is_the_same_whether_or_not_its_texts_stay_bytes(tmp_path, monkeypatch, where):
    rows = [
        {
            "text": "é \n" * (n % 9),
            "title": f"t{n % 7}",
            "meta": {"score": n % 3 if n % 50 else "x"},
        }
        for n in range(400)
    ]
    rows[33]["title"] = "\ud800"
    del rows[77]["text"]
    source, built = write_jsonl(tmp_path / "in.jsonl", rows), []
    options = {"json_keys": ["text", "title"], "where": where, "on_bad_record": "skip"}
    for least in (1 << 30, 0):
        monkeypatch.setattr(utf8, "KERNEL_BYTES", least)
        if not least:
            monkeypatch.delattr(jsonl, "json_records")
        tm.preprocess(source, tmp_path / f"{least}/a", tiny_tokenizer(), append_eod=True, **options)
        built.append({x.name: x.read_bytes() for x in tmp_path.glob(f"{least}/*") if x.is_file()})
    assert built[0] == built[1] and len(built[0]) >= 8
