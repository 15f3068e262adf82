import copy
import pickle
import threading

import numpy as np
import pytest

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError


def numbers(size=10):
    return tm.DataSet({"n": range(size), "ids": [[n] * (1 + n % 3) for n in range(size)]})


def test_indexing_gives_rows_columns_and_data_sets():
    data = tm.DataSet([{"a": 1, "b": "x"}, {"b": "y", "a": 2}, {"a": 3, "b": "z"}])
    assert data[-1] == {"a": 3, "b": "z"}
    assert data["b"] == data["b"].content == ["x", "y", "z"]
    assert data[1:]["a"] == [2, 3] and data[[2, 0]]["a"] == [3, 1]
    assert "a" in data and "x" not in data
    with pytest.raises(IndexError, match="no row 3: the data set has 3 rows"):
        data[3]
    with pytest.raises(KeyError, match=r"no field 'aa'\. Did you mean a\?"):
        data["aa"]


def test_numpy_integers_are_indices_and_masks_are_not():
    data = numbers()
    assert data[np.int32(4)]["n"] == 4
    assert data[np.array([7, 1])]["n"] == [7, 1]
    for mask in ([True, False], np.array([True, False]), 1.0):
        with pytest.raises(ConfigError, match="whole number"):
            data[mask]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'b' has 2 values and the data set has 1 row"),
        ([{"a": 1}, {"b": 1}], "Row 1 lacks the field 'a' and has the extra field 'b'"),
        ({"a": "text"}, "one value for each row"),
        (["text"], "Row 0 is of type str"),
        ("rows.csv", "from_file"),
    ],
)
def test_malformed_tables_are_refused(data, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.DataSet(data)


def test_nothing_that_goes_in_or_out_is_shared():
    given = [[1], [2]]
    data = tm.DataSet({"ids": given, "deep": [{"a": [1]}, np.array([2])]})
    taken = [data[0]["ids"], data["ids"][0], next(iter(data))["ids"], data[0]["deep"]["a"]]
    for cell in (*given, *taken, *data["ids"], *data.column_values("ids", np.array([0, 1]))):
        cell.append(9)
    data[1]["deep"][0] = 9
    copy.copy(data).append({"ids": [], "deep": None})
    assert data["ids"] == [[1], [2]] and data[0]["deep"] == {"a": [1]} and data[1]["deep"] == [2]


def test_a_handle_that_cannot_be_copied_is_kept():
    lock = threading.Lock()
    assert tm.DataSet({"a": [[lock]]})[0]["a"][0] is lock


def test_a_row_of_a_tensor_is_copied_alone():
    torch = pytest.importorskip("torch")
    data = tm.DataSet({"a": torch.ones(100, 2, requires_grad=True) * 2})
    data[0]["a"].zero_()
    assert data[0]["a"].tolist() == [2, 2] and data[0]["a"].untyped_storage().nbytes() == 8


def test_fields_and_rows_change():
    data = numbers(3).copy_field("n", "m").rename_field("n", "k").add_seq_len("ids")
    data.delete_field("ids").delete_instance(0).append({"k": 5, "m": 6, "seq_len": 7})
    data["m"][0] = -1
    assert [list(row.items()) for row in data[[0, 2]]] == [
        [("k", 1), ("m", -1), ("seq_len", 2)],
        [("k", 5), ("m", 6), ("seq_len", 7)],
    ]
    with pytest.raises(ConfigError, match="'m' exists"):
        data.rename_field("k", "m")
    with pytest.raises(DataError, match="Row 3 lacks the field 'm'"):
        data.append({"k": 1, "seq_len": 1})
    assert len(data) == 3


def test_concat_needs_our_fields():
    data, other = tm.DataSet({"a": [1]}), tm.DataSet({"b": [2], "c": [3]})
    with pytest.raises(KeyError, match="no field 'a' in the other"):
        data.concat(other)
    assert list(data.concat(other, False, {"b": "a"})) == [{"a": 1}, {"a": 2}]
    assert data["a"] == [1] and data.concat(data)["a"] == [1, 1]


def test_the_first_part_of_a_split_is_rounded_down():
    assert [len(part) for part in numbers().split(0.75)] == [7, 3]
    assert len(numbers(100).split(0.29)[0]) == 29
    assert numbers().split(0.3, shuffle=False)[0]["n"] == [0, 1, 2]
    with pytest.raises(DataError, match="none would be"):
        numbers().split(0.05)
    for ratio in (0, 1, "half", {"a": 0.5, "b": 0.4}, {}):
        with pytest.raises(ConfigError, match="ratio"):
            numbers().split(ratio)


def test_a_split_depends_on_its_seed_alone():
    np.random.seed(1)
    assert numbers().split(0.5)[0]["n"] == [2, 9, 4, 1, 5]
    assert numbers().split(0.5, seed=1)[0]["n"] != [2, 9, 4, 1, 5]


def test_named_parts_are_disjoint_and_complete():
    parts = numbers(101).split({"train": 0.7, "dev": 0.2, "test": 0.1})
    assert {name: len(part) for name, part in parts.items()} == {"train": 70, "dev": 20, "test": 11}
    assert sorted(n for part in parts.values() for n in part["n"]) == list(range(101))


def test_parts_inherit_a_copy_of_the_pad_settings():
    data = numbers()
    data.set_pad("ids", -1)
    kept = data.drop(lambda row: row["n"] > 1, inplace=False)
    for part in (kept, data[:2], data[[0, 1]], data.split(0.2, shuffle=False)[0]):
        assert part.collator(list(part))["ids"].tolist() == [[0, -1], [1, 1]]
        part.set_pad("ids", 5)
    assert len(data) == 10 and data.collator.input_fields["ids"]["pad_val"] == -1


def test_settings_follow_their_field(caplog):
    data = numbers(2)
    data.set_pad("ids", -1)
    data.set_ignore("n")
    data.rename_field("ids", "x").rename_field("n", "m")
    assert {k: v.tolist() for k, v in data.collator(list(data)).items()} == {"x": [[0, -1], [1, 1]]}
    assert data.delete_field("x").collator.input_fields == {}
    with pytest.raises(ConfigError, match="Did you mean m"):
        data.set_pad("mm")
    data.set_ignore("mm")
    assert "Did you mean m" in caplog.text


@pytest.mark.parametrize(
    "cells", [["a"], [1, 2.5], [[1.5], []], [[], []], [[[1]]], [1, None], [2**63], [1, [1]], []]
)
def test_only_columns_of_one_numeric_type_are_flat(cells):
    assert tm.DataSet({"a": cells}).flat_column("a") is None


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.append({"n": 1, "ids": []}),
        lambda data: data.delete_instance(1),
        lambda data: data.drop(lambda row: row["n"] == 2),
        lambda data: data.concat(numbers(2)),
        lambda data: data.apply_field(lambda ids: [*ids, 0], "ids", "ids"),
        lambda data: data.apply_more(lambda row: {"n": 0.5}),
        lambda data: data.copy_field("ids", "n"),
        lambda data: data.delete_field("n").rename_field("ids", "n").copy_field("n", "ids"),
        lambda data: data.__setitem__(0, {"n": 7, "ids": [7]}),
        lambda data: data["n"].__setitem__(0, 7),
        lambda data: tm.Vocabulary().update([2]).index_dataset(data, field_name="ids"),
    ],
)
def test_flat_columns_follow_every_change(change):
    data = numbers(4)
    assert data.flat_column("ids").offsets.tolist() == [0, 1, 3, 6, 7]
    assert data.flat_column("n").offsets is None
    change(data)
    for table in (data, pickle.loads(pickle.dumps(data))):
        for name in ("n", "ids"):
            assert table.flat_column(name).cells(np.arange(len(table))) == table[name]


def test_a_table_prints_aligned_and_text_stays_text():
    data = tm.DataSet({"<i>": ["日本語", "\x1b[2J\n<b>"], "ids": [[1, 2], None]})
    assert str(data).splitlines() == [
        "DataSet: 2 rows, 2 fields",
        "  | <i>          | ids",
        "--+--------------+-------",
        "0 | 日本語       | [1, 2]",
        "1 | \\x1b[2J\\n<b> | None",
    ]
    page = data._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "<i>" not in page


def test_a_large_table_prints_its_ends_within_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    lines = str(tm.DataSet({"a": ["word " * 99] * 1000, "b": [[1] * 99] * 1000})).splitlines()
    assert len(lines) == 14 and lines[-1].startswith("999") and max(map(len, lines)) <= 60
    assert str(tm.DataSet()).startswith("DataSet: 0 rows, 0 fields")
