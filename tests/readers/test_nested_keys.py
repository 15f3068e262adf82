"""Keys such as `translation.en`, in every format that nests."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import assert_cuts_do_not_matter, read
from support import run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm

ROWS = [
    {"translation": {"en": "the mill", "fr": "le moulin"}, "meta": {"site": {"a.b": 1}}},
    {"translation": {"en": "turns", "fr": "tourne"}, "meta": None},
]


def as_file(name, write):
    def make(folder):
        write(folder / name)
        return folder / name

    return make


def as_dataset(folder):
    import datasets

    return datasets.Dataset.from_list(ROWS)


def as_csv(path):
    import pandas

    pandas.DataFrame(ROWS).map(json.dumps).to_csv(path, index=False)


SOURCES = {
    "jsonl": as_file("a.jsonl", lambda path: write_jsonl(path, ROWS)),
    "json": as_file("a.json", lambda path: path.write_text(json.dumps({"rows": ROWS}))),
    "parquet": as_file("a.parquet", lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path)),
    "csv": as_file("a.csv", as_csv),
    "python": lambda folder: ROWS,
    "dataset": as_dataset,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_required_and_optional_keys_may_be_nested(tmp_path, kind):
    source = SOURCES[kind](tmp_path)
    found = read(source, ["translation.en"], ["meta.site.a.b", "translation.de", "no.such"])
    assert [row[1:] for row in found] == [("the mill", 1, None, None), ("turns", None, None, None)]
    with pytest.raises(tm.TokenmillError, match=r"'translation\.de' is missing.*'translation\.fr'"):
        tm.preprocess(source, tmp_path / "out", tiny_tokenizer(), json_keys="translation.de")


def test_a_key_with_a_dot_in_its_name_wins(saved):
    rows = [{"a": {"b": "inner"}, "a.b": "top"}, {"a": {"b": "inner"}, "a.b": None}]
    path = write_jsonl(saved(""), [*rows, {"a": {"b": "inner"}}])
    assert read(path, ["a.b"]) == [(1, "top"), (2, None), (3, "inner")]
    assert (
        read(rows, ["a.b"]) == read(pa.Table.from_pylist(rows), ["a.b"]) == [(1, "top"), (2, None)]
    )


def test_a_key_reaches_into_an_arrow_map():
    cells = pa.array([[("url", "u")], [("id", "1")]], pa.map_(pa.string(), pa.string()))
    good, bad = read(pa.table({"meta": cells}), ["meta.url"])
    assert good == (1, "u") and "'meta.url' is missing" in bad.cause


def test_the_records_key_may_be_nested(saved, monkeypatch):
    rows = [{"text": "a"}, {"text": "b"}]
    content = json.dumps({"n": [{"text": "x"}], "data": {"v": 1, "rows": rows, "w": {}}, "z": 1})
    assert read(saved(content), records_key="data.rows") == [(1, "a"), (2, "b")]
    with pytest.raises(tm.TokenmillError, match=r"Did you mean data\.rows"):
        read(saved(content), records_key="data.row")
    with pytest.raises(tm.TokenmillError, match="cut short"):
        read(saved(content.removesuffix(', "z": 1}')), records_key="data.rows")
    assert_cuts_do_not_matter(saved(content), monkeypatch, records_key="data.rows")
    dotted = saved(json.dumps({"data": {"rows": rows}, "data.rows": [{"text": "top"}]}))
    monkeypatch.undo()
    assert read(dotted, records_key="data.rows") == [(1, "top")]


def test_nested_keys_build_a_corpus_and_train_a_tokenizer(tmp_path):
    path, tokenizer = SOURCES["parquet"](tmp_path), tiny_tokenizer()
    keys = {"json_keys": "translation.fr", "prompt_key": "translation.en"}
    (corpus,) = tm.preprocess(path, tmp_path / "out", tokenizer, **keys).corpora
    assert corpus.path.endswith("out_translation.fr_document")
    assert tokenizer.decode(corpus[1][corpus.loss_mask(1) == 1]).strip() == "tourne"
    assert run_cli("verify", corpus.path).returncode == 0
    learned = tm.train_tokenizer(path, vocab_size=300, json_keys="translation.fr")
    assert len(learned.encode("tourne")) == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_one_record_of_json_lines_is_read_as_two_would_be(saved, indent):
    record = json.dumps({"title": "T", "comments": [{"text": "Nice."}]}, indent=indent)
    (bad,) = read(saved(record + "\n", "a.jsonl"))
    assert "the key 'text' is missing" in bad.cause
    assert [text for _, text in read(saved(record, "a.jsonl"), records_key="comments")] == ["Nice."]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "python"])
def test_a_number_picks_an_item_of_a_list(saved, kind):
    import pandas

    rows = [{"choices": [{"m": {"text": text}} for text in texts]} for texts in ("ab", "c", "")]
    source = {
        "jsonl": write_jsonl(saved("", "a.jsonl"), rows),
        "parquet": saved(pandas.DataFrame(rows).to_parquet(), "a.parquet"),
        "csv": saved(pandas.DataFrame(rows).map(json.dumps).to_csv(index=False), "a.csv"),
        "python": rows,
    }[kind]
    *good, bad = read(source, ["choices.0.m.text", "choices.-1.m.text"], ["choices.1.m.text"])
    assert [row[1:] for row in good] == [("a", "b", "b"), ("c", "c", None)]
    assert "'choices' is an empty list" in bad.cause
    assert "a list of 2, whose first item is 'choices.0'" in read(source, ["choices.m"])[0].cause
    assert "'choices.0.m.text'" in read(source, ["choices.0.m.body"])[0].cause
