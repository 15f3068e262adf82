import csv
import datetime
import gzip
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError

FROZEN = Path(__file__).parents[1] / "frozen"
VALUES = [
    "tab\t line\n\u2028 日本 \\ud800 \ud800",
    [None, True, 2**70, -0.0, float("nan"), float("-inf")],
    {"tuple": (1, [2]), 3: {4}, (5,): frozenset({b"\0\xff"})},
    [np.arange(4, dtype=np.uint16).reshape(2, 2).T, np.zeros((0, 2)), np.float32(0.1)],
    [datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2), datetime.time(3, 4)],
    [datetime.timedelta(1, 2, 3), Decimal("0.10")],
]


def sample_dataset():
    data = tm.DataSet({"value": VALUES, "src": [{"ids": [n] * n} for n in range(len(VALUES))]})
    data.set_pad(("src", "ids"), -1, dtype="int32")
    data.set_ignore("value")
    return data


def sample_vocabulary():
    vocab = tm.Vocabulary(max_size=6, min_freq=2, padding=None)
    vocab.update(["late", "rare", np.int64(1), 1, "1", "1", "a\tb\n", "a\tb\n"]).build_vocab()
    return vocab.update(["dev"] * 3, no_create_entry=True)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_saved_data_set_keeps_types_and_settings(tmp_path, frozen):
    sample_dataset().save(tmp_path / "data")
    data = tm.DataSet.load(FROZEN / "dataset-v1.jsonl" if frozen else tmp_path / "data")
    assert repr(data["value"].content) == repr(VALUES)
    batch = data.collator(list(data[:2]))
    assert list(batch) == ["src"] and batch["src"]["ids"].dtype == np.int32
    assert batch["src"]["ids"].tolist() == [[-1], [1]]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_saved_vocabulary_keeps_integers_tabs_and_counts(tmp_path, frozen):
    sample_vocabulary().save(tmp_path / "words")
    vocab = tm.Vocabulary.load(FROZEN / "vocabulary-v1.jsonl" if frozen else tmp_path / "words")
    assert list(vocab.word2idx) == ["<unk>", 1, "1", "a\tb\n", "dev"]
    assert vocab.is_no_create_entry("dev") and not vocab.is_no_create_entry(1)
    vocab.update(["rare", "late"])
    assert (vocab["late"], vocab["rare"], vocab["never"]) == (5, 6, 0)


def test_code_is_never_saved(tmp_path, caplog):
    with pytest.raises(DataError, match="Field 'a', row 1: a value of type object"):
        tm.DataSet({"a": [1, [object()]]}).save(tmp_path / "data")
    assert not list(tmp_path.iterdir())
    data = tm.DataSet({"a": [1]})
    data.set_pad("a", pad_fn=sum)
    data.save(tmp_path / "data")
    assert "pad_fn of 'a'" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: pickle.dumps([1]), "not a data set"),
        (lambda content: content[:-5], "line 7 is damaged"),
        (lambda content: b"".join(content.splitlines(True)[:-1]), "5 rows of 6"),
        (lambda content: content.replace(b'"version":1', b'"version":2'), "Upgrade"),
        (lambda content: content.replace(b"<u2", b"O"), "line 5 is damaged"),
        (lambda content: content.replace(b"decimal", b"eval"), "line 7 is damaged"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    (tmp_path / "data").write_bytes(damage((FROZEN / "dataset-v1.jsonl").read_bytes()))
    with pytest.raises(DataError, match=message):
        tm.DataSet.load(tmp_path / "data")


def test_files_of_any_format_give_cells_as_typed(tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\nNA\t007\n")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "b", "ids": [1]}\n'))
    pq.write_table(pa.table({"text": ["c"], "label": [1]}), tmp_path / "c.parquet")
    paths = sorted(tmp_path.iterdir())
    assert list(tm.DataSet.from_file(paths)) == [
        {"text": "NA", "label": "007", "ids": None},
        {"text": "b", "label": None, "ids": [1]},
        {"text": "c", "label": 1, "ids": None},
    ]
    assert tm.DataSet.from_file(paths, ["text"]).get_field_names() == ["text"]
    with pytest.raises(DataError, match=r"b\.jsonl\.gz, line 1: the key 'label' is missing"):
        tm.DataSet.from_file(paths, ["label"])
    with pytest.raises(ConfigError, match="Did you mean delimiter"):
        tm.DataSet.from_file(paths, delimeter=";")


def test_a_bad_record_names_its_line(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\nb,c,2\n")
    with pytest.raises(DataError, match=r"a\.csv, line 3: the row has 3 cells"):
        tm.DataSet.from_file(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("text,label\né,1\n", encoding="cp1252")
    with pytest.raises(DataError, match=r"line 2: .*[( ]encoding="):  # Not the command's flag.
        tm.DataSet.from_file(tmp_path / "a.csv")


def test_stray_quotes_do_not_join_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n" opens\t1\nok\t0\ncloses "\t1\n')
    with pytest.raises(ConfigError, match='quoting="none"'):
        tm.DataSet.from_file(tmp_path / "a.tsv")
    data = tm.DataSet.from_file(tmp_path / "a.tsv", quoting="none")
    assert data["text"] == ['" opens', "ok", 'closes "']


def test_what_spreadsheets_leave_is_dropped_or_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label ,\na,x,\nTotal,,\n")
    data = tm.DataSet.from_file(path)
    assert data.get_field_names() == ["text", "label "]
    with pytest.raises(ConfigError, match="'label ', with its spaces"):
        data["label"]
    with pytest.raises(DataError, match="row 1: A value is missing"):
        tm.Vocabulary().from_dataset(data, field_name="label ")
    for content in "", "text,label\n":
        path.write_text(content)
        with pytest.raises(DataError, match=r"a\.csv holds no records"):
            tm.DataSet.from_file(path)


def test_a_later_vocabulary_is_refused(tmp_path):
    content = (FROZEN / "vocabulary-v1.jsonl").read_bytes()
    (tmp_path / "words").write_bytes(content.replace(b'"version":1', b'"version":2'))
    with pytest.raises(DataError, match=r"has version 2.*Upgrade"):
        tm.Vocabulary.load(tmp_path / "words")


def test_csv_keeps_text_as_text(tmp_path):
    texts = ['a,"b"\nc', "=1+1", "-1", "-rf"]
    data, path = tm.DataSet({"text": texts, "n": [-1, 0, 1, None]}), tmp_path / "a.csv"
    data.to_csv(path)
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["text", "n"], [texts[0], "-1"], ["'=1+1", "0"], ["-1", "1"], ["'-rf", ""]]
    data.to_csv(path, escape_formulas=False)
    assert tm.DataSet.from_file(path)["text"] == texts


def test_pandas_in_and_out(tmp_path):
    frame = pd.DataFrame({"n": [1, 2], "x": [0.5, None], "ids": [[1], []]}, index=[7, 9])
    frame["day"] = [pd.Timestamp("2020-01-02")] * 2  # In the unit that this pandas infers.
    data = tm.DataSet.from_pandas(frame)
    assert type(data[0]["n"]) is int and np.isnan(data[1]["x"])
    pd.testing.assert_frame_equal(data.to_pandas(), frame.reset_index(drop=True))
    for shared in (frame, data.to_pandas()):
        shared["ids"].iloc[0].append(9)
    assert data["ids"] == [[1], []]
    data.save(tmp_path / "data")
    assert tm.DataSet.load(tmp_path / "data")["day"] == data["day"]
    assert tm.DataSet({"id": [2**60 + 1, None]}).to_pandas()["id"][0] == 2**60 + 1
    with pytest.raises(DataError, match="2 columns are named 'n'"):
        tm.DataSet.from_pandas(frame[["n", "n"]])


def test_hugging_face_in_and_out():
    import datasets

    rows = [{"text": "a", "ids": [1, 2]}, {"text": None, "ids": []}]
    split = datasets.Dataset.from_list(rows)
    for form in (split, split.with_format("numpy"), split.to_iterable_dataset()):
        assert list(tm.DataSet.from_datasets(form)) == rows
    assert list(tm.DataSet.from_datasets(split.select([1, 0]))) == rows[::-1]
    splits = datasets.DatasetDict(train=split)
    assert tm.DataBundle.from_datasets(splits).get_dataset("train").to_datasets().to_list() == rows
    with pytest.raises(ConfigError, match="one split"):
        tm.DataSet.from_datasets(splits)
    with pytest.raises(DataError, match="the field 'b'"):
        tm.DataSet({"a": [1, 2], "b": [1, [2]]}).to_datasets()
