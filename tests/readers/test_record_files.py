import gzip
import json
import pickle

import numpy as np
import pytest
from support import shared_file

import tokenmill as tm


def test_an_example_has_the_documented_bytes():
    assert tm.encode_example({"a": [1, 300]}).hex() == "0a0e0a0c0a016112071a050a0301ac02"


def test_values_survive_encoding():
    given = {"n": [-1, 2**63 - 1, -(2**63)], "x": np.float32([0.5, -2]), "s": "é", "none": []}
    assert tm.decode_example(tm.encode_example(given)) == {
        **given,
        "x": [0.5, -2.0],
        "s": ["é".encode()],
    }


@pytest.mark.parametrize("value", [2**63, 1e300, [[1], [2]], [1, "a"], None, "\ud800", np.eye(2)])
def test_what_a_feature_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, value):
    tm.write_tfrecords(tmp_path / "a", [b"old"])
    with pytest.raises(tm.TokenmillError, match="record 2: the feature 'f'"):
        tm.write_tfrecords(tmp_path / "a", [b"new", {"f": value}])
    assert list(tm.RecordFiles(f"tfrecord:{tmp_path}/a")) == [b"old"]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_lingvos_files_are_read_and_written_again_byte_for_byte(tmp_path):
    framing = shared_file("golden/lingvo/en_fr.tfrecord")
    records = tm.RecordFiles(f"tfrecord:{framing}")
    assert list(map(len, records)) == [56, 52]
    tm.write_tfrecords(tmp_path / "a", records)
    assert (tmp_path / "a").read_bytes() == framing.read_bytes()

    path = shared_file("golden/lingvo/examples.tfrecord")
    examples = tm.RecordFiles(f"tfrecord:{path}", decode=tm.decode_example)
    assert list(examples) == [
        {
            name: [value.encode() for value in values] if kind == "bytes" else values
            for name, feature in example.items()
            for kind, values in feature.items()
        }
        for example in json.loads(shared_file("golden/lingvo/examples.json").read_text())
    ]
    tm.write_tfrecords(tmp_path / "b", examples)
    assert (tmp_path / "b").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("kind", "end"), [("tfrecord", ""), ("tfrecord_gzip", ".gz")])
def test_shards_take_the_records_in_turn(tmp_path, kind, end):
    paths = tm.write_tfrecords(tmp_path / f"new/a@3{end}", (bytes([n]) for n in range(5)))
    assert paths[2] == f"{tmp_path}/new/a-00002-of-00003{end}"
    first = tmp_path / f"new/a-00000-of-00003{end}"
    assert first.read_bytes().startswith(b"\x1f\x8b") == bool(end)
    for count in "3*":
        records = tm.RecordFiles(f"{kind}:{tmp_path}/new/a@{count}{end}")
        assert b"".join(records) == b"".join(pickle.loads(pickle.dumps(records))) == b"\0\3\1\4\2"
    assert (records[-1], records.place(3)) == (b"\2", f"{paths[1]}, record 2")
    with pytest.raises(IndexError):
        records[5]


def test_record_files_are_a_data_set_for_the_data_loader(tmp_path):
    tm.write_tfrecords(tmp_path / "a.gz", ({"ids": [n] * n} for n in range(1, 4)))
    records = tm.RecordFiles(f"tfrecord_gzip:{tmp_path}/a.gz", decode=tm.decode_example)
    batches = tm.DataLoader(records, batch_size=2, shuffle=False, backend="numpy")
    assert [batch["ids"].tolist() for batch in batches] == [[[1, 0], [2, 2]], [[3, 3, 3]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_a_record_without_its_end(tmp_path, encoding):
    content = "one\r\n\n twö \nlast".encode(encoding)
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "b").write_bytes(b"")
    (tmp_path / "c").write_bytes(gzip.compress(content))
    records = tm.RecordFiles([f"text:{tmp_path}/a,{tmp_path}/[bc]", "iota:2"])
    assert list(records) == ["one", "", " twö ", "last"] * 2 + ["0", "1"]


def test_damage_anywhere_names_the_file_and_the_offset(tmp_path):
    path = tmp_path / "a"
    tm.write_tfrecords(path, [b"abcd"] * 3)
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(20, 40))
    for content in (*flipped, *(whole[:at] for at in range(21, 40))):
        path.write_bytes(content)
        with pytest.raises(tm.TokenmillError, match=f"{path}: .*record 2, at byte 20"):
            tm.RecordFiles(f"tfrecord:{path}")
    path.write_bytes(gzip.compress(whole)[:-3])
    with pytest.raises(tm.TokenmillError, match=rf"{path}: the gzip data is cut short .* byte \d"):
        tm.RecordFiles(f"tfrecord_gzip:{path}")


def test_bad_text_and_a_changed_file_are_refused(tmp_path):
    (tmp_path / "a").write_bytes(b"good\nb\xffd\n")
    records = tm.RecordFiles(f"text:{tmp_path}/a")
    with pytest.raises(tm.TokenmillError, match="a, line 2: byte 2 of it is not UTF-8"):
        records[1]
    (tmp_path / "a").write_bytes(b"other\n")
    with pytest.raises(tm.TokenmillError, match="has changed"):
        records[0]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a/b:c", "has no type"),
        ("tfrecords:a", "Did you mean tfrecord"),
        ("iota:x", "iota:100"),
        ("text:no-such-*", "no file matches"),
    ],
)
def test_bad_patterns_are_explained(pattern, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.RecordFiles(pattern)
