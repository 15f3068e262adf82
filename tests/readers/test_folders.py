"""What counts as data in a folder, and what names, links and special files mean."""

import gzip
import json
import os
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read, texts
from support import run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.readers import compression, records, tfrecord
from tokenmill.readers.example import encode_example
from tokenmill.readers.inputs import find_inputs

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
ONE = '{"text": "one"}\n'


def test_a_saved_data_set_is_the_files_that_its_state_lists(tmp_path, caplog):
    import datasets

    folder = tmp_path / "saved"
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(folder, num_shards=2)
    saved = datasets.load_from_disk(folder)
    saved.map(lambda row: {"text": "mapped"})
    saved.map(lambda row: {"text": "named"}, cache_file_name=str(folder / "mine.arrow"))
    for name in (folder, f"{folder}/*", f"{folder}/*.arrow", f"{tmp_path}/**", f"file://{folder}"):
        assert texts(name) == ["a", "b"]
    assert "cache-" in caplog.text and "mine.arrow" in caplog.text
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(tm.TokenmillError, match=r"00001-of-00002\.arrow is missing"):
        read(folder)


def test_splits_are_not_mixed_without_a_word(tmp_path, saved, caplog):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("big", "small")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    for name in (tmp_path / "both", f"file://{tmp_path}/both"):
        with pytest.raises(tm.TokenmillError, match=r"splits big, small.*both/big"):
            read(name)
    assert texts(tmp_path / "both/small") == ["small"]
    for name in ("train-00000-of-00001", "test-00000-of-00001", "latest"):
        saved(ONE, f"hub/data/{name}.jsonl")
    assert len(read(tmp_path / "hub")) == 3
    assert "mixes the splits test" in caplog.text and "hub/data/train-*.jsonl" in caplog.text
    for split in ("train", "validation"):
        saved(ONE, f"c4/c4-{split}.00000-of-01024.json")
    read(tmp_path / "c4")
    assert "c4/c4-train.*.json" in caplog.text


def test_a_hub_snapshot_gives_its_data_and_names_the_rest(tmp_path, saved, caplog):
    others = ["notes.py", "CITATION.cff", "dataset_infos.json", "run.log", "card.md", "logo.png"]
    for name in others:
        saved("not data\n", f"hub/{name}")
    saved(ONE, "hub/data/a.jsonl")
    for name in (tmp_path / "hub", f"{tmp_path}/hub/*", f"file://{tmp_path}/hub"):
        caplog.clear()
        assert texts(name) == ["one"]
        assert all(other in caplog.text for other in others)
    assert texts(tmp_path / "hub/notes.py") == texts(f"{tmp_path}/hub/*.log") == ["not data"]


def test_the_hubs_cache_is_read_by_snapshot(tmp_path, saved, caplog):
    blob = saved(ONE, "cache/blobs/0a1b")
    saved("https://a.example/x.gz", "cache/snapshots/f00/urls/v1.txt")
    (tmp_path / "cache/snapshots/f00/a.jsonl").symlink_to(blob)
    with pytest.raises(tm.TokenmillError, match=r"Name one folder in .*cache/snapshots"):
        read(tmp_path / "cache")
    assert texts(tmp_path / "cache/snapshots/f00") == texts(f"{tmp_path}/cache/s*/**/*") == ["one"]
    assert "urls/v1.txt" in caplog.text and "another name" not in caplog.text


def test_code_is_data_where_it_is_alone_or_asked_for(tmp_path, saved):
    saved("pass\n", "code/a.py")
    assert texts(tmp_path / "code") == ["pass"]
    saved("notes\n", "code/b.txt")
    assert texts(tmp_path / "code") == ["notes"]
    assert texts(tmp_path / "code", document_per="file") == ["pass\n", "notes\n"]


def test_the_summary_says_how_each_file_was_read(tmp_path, saved, caplog):
    files = {"a.jsonl": ONE, "b.jsonl": ONE, "c.csv": "text\nx\n", "d.log": "x", "e.txt": ""}
    for name, content in (files | {"f.html": "<p>A page.</p>"}).items():
        saved(content, f"in/{name}")
    tiny_tokenizer().save(tmp_path / "tokenizer")
    flags = "--output-prefix", tmp_path / "cli", "--tokenizer", tmp_path / "tokenizer"
    printed = run_cli("preprocess", "--input", tmp_path / "in", *flags).stdout
    with caplog.at_level("INFO", "tokenmill"):
        caplog.clear()
        tm.preprocess(tmp_path / "in", tmp_path / "python", tiny_tokenizer())
    for said in (printed, caplog.text):
        assert "Read 2 files as jsonl." in said
        assert f"Read 1 file as csv: {tmp_path}/in/c.csv." in said
        assert "Read 1 file as html" in said and "Read 1 file as empty" in said
        assert "Left out 1 (code, settings or logs" in said and "d.log" in said


@pytest.mark.parametrize("name", ["a.parquet", "a.txt", "a.jsonl.gz", "a.tar", "a"])
def test_a_git_lfs_pointer_is_refused_under_any_name(saved, name):
    path = saved(POINTER, name)
    for call in (read, lambda path: read(f"text:{path}"), lambda x: tm.RecordFiles(f"text:{x}")):
        with pytest.raises(tm.TokenmillError, match="Git LFS pointer"):
            call(path)


@pytest.mark.parametrize(
    "suffix", ["parquet", "arrow", "tfrecord", "txt.gz", "zip", "tar.xz", "xlsx", "warc", "pdf"]
)
@pytest.mark.parametrize("content", ["Entry not found here.\n", "<!DOCTYPE html><p>Log in</p>"])
def test_a_binary_suffix_with_other_content_is_an_error(saved, suffix, content):
    path = saved(content, f"a.{suffix}")
    with pytest.raises(tm.TokenmillError, match=r"is not a \.\w+ file: it starts with"):
        read(path)
    assert texts(path, input_format="text") == [content.strip()]


def test_records_that_a_browser_unpacked_are_read_but_its_error_page_is_not(saved):
    assert texts(saved(ONE, "a.jsonl.gz")) == ["one"]
    with pytest.raises(tm.TokenmillError, match=r"not a \.csv file"):
        read(saved("<html><body>404</body></html>", "a.csv"))


def test_tfrecords_in_zlib(saved):
    records = [tfrecord.frame(encode_example({"text": text})) for text in "ab"]
    path = saved(zlib.compress(b"".join(records)))
    assert read(path) == [(1, "a"), (2, "b")]
    assert len(tm.RecordFiles(f"tfrecord:{path}")) == 2
    assert read(saved(zlib.compress(b""), "empty.tfrecord")) == []
    assert texts(saved("x^2 is a square\n")) == ["x^2 is a square"]
    with pytest.raises(tm.TokenmillError, match="zlib data is cut short"):
        read(saved(zlib.compress(b"".join(records))[:-2]))


@pytest.mark.parametrize("extra", [6, 9000])
def test_a_gzip_header_may_straddle_a_read(saved, monkeypatch, extra):
    plain = gzip.compress(ONE.encode())
    header = plain[:3] + b"\x1e" + plain[4:10] + struct.pack("<H", extra) + b"x" * extra
    header += b"name\0comment\0"
    member = header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + plain[10:]
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 1 << 14)
    for before in range(40):
        padding = bytes((1 << 14) - len(plain) - before)
        assert texts(saved(plain + padding + member)) == ["one", "one"]


@pytest.mark.parametrize("name", ["a.csv", "a"])
def test_a_wide_header_is_read_up_to_its_limit(saved, name):
    names = ",".join(f"column{number}" for number in range(9000))
    assert read(saved(f"text,{names}\nhello{',1' * 9000}\n", name)) == [(2, "hello")]
    if name == "a.csv":
        assert read(saved(f"{names},text\n{'1,' * 9000}hello\n", name)) == [(2, "hello")]
        with pytest.raises(tm.TokenmillError, match="header is longer than the limit of 8 MiB"):
            read(saved("text," + "x" * (8 << 20) + "\na,b\n", name))


def test_a_quoted_cell_may_follow_spaces(saved):
    rows = ['id, "text"', '1, "a, ""b"""', '2,  "c\nd"', '3, "Hi" he said', '4,"e, "', "5, f"]
    found = texts(saved("\n".join(rows), "a.csv"))
    assert found == ['a, "b"', "c\nd", '"Hi" he said', "e, ", "f"]
    assert texts(saved('id,text\n1, "a"\n2, b\n', "a.csv")) == ["a", " b"]
    assert texts(saved('id\ttext\n1\t "a"\n', "a.tsv")) == [' "a"']


def test_no_walk_follows_links_round_and_round(tmp_path, saved, caplog):
    saved(ONE, "data/v1/a.jsonl")
    (tmp_path / "data/latest").symlink_to("v1")
    names = [tmp_path / "data", f"{tmp_path}/data/**", f"{tmp_path}/data/**/*.jsonl"]
    assert [texts(name) for name in names] == [["one"]] * 3
    assert "read under another name" in caplog.text
    for target in (".", ".."):
        (link := tmp_path / "data/v1/back").symlink_to(target)
        for name in names:
            with pytest.raises(tm.TokenmillError, match="back links back"):
                read(name)
        link.unlink()


def test_links_and_pipes_mean_what_they_mean_to_the_system(tmp_path, saved, caplog):
    write_jsonl(saved("", "far/x.jsonl"), ["far"])
    write_jsonl(saved("", "near/x.jsonl"), ["near"])
    (tmp_path / "far/inner").mkdir()
    (tmp_path / "near/link").symlink_to("../far/inner")
    assert texts(f"{tmp_path}/near/link/../x.jsonl") == ["far"]
    os.mkfifo(tmp_path / "near/pipe.jsonl")
    (tmp_path / "near/piped.jsonl").symlink_to("pipe.jsonl")
    for name in (tmp_path / "near", f"{tmp_path}/near/*.jsonl"):
        assert texts(name) == ["near"]
    assert "piped.jsonl" in caplog.text
    (tmp_path / "near/y.jsonl").symlink_to("x.jsonl")
    assert texts(tmp_path / "near") == ["near", "near"] and "read twice" in caplog.text
    (tmp_path / "near/z.jsonl").symlink_to("gone")
    for name in (tmp_path / "near", f"{tmp_path}/near/*.jsonl", tmp_path / "near/z.jsonl"):
        with pytest.raises(tm.TokenmillError, match=r"z\.jsonl is a link to gone"):
            read(name)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_input_that_is_swapped_and_put_back_gives_its_own_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(records, "BLOCK_BYTES", 100)  # Or the files would share one block.

    def write(name, text):
        if kind == "jsonl":
            (tmp_path / name).write_text(json.dumps({"text": text}))
        else:
            pq.write_table(pa.table({"text": [text]}), tmp_path / name)
        return tmp_path / name

    first, own, other = write("a", "first"), write("b", "RIGHT"), write("other", "WRONG")

    def swap(_):
        if other.exists():
            own.rename(tmp_path / "kept")
            other.rename(own)

    call = [first] * 12 + [own], tmp_path / "out", tiny_tokenizer()
    with pytest.raises(tm.TokenmillError, match="b changed during the build"):
        tm.preprocess(*call, progress=swap, workers=1)
    (tmp_path / "kept").replace(own)
    (corpus,) = tm.preprocess(*call).corpora
    assert [corpus.tokenizer.decode(ids) for ids in corpus] == ["first"] * 12 + ["RIGHT"]


@pytest.mark.parametrize(
    ("names", "warned"),
    [
        (["data/2024/0.jsonl", "sample/10BT/0.jsonl"], True),
        (["a.jsonl", "a.jsonl.gz"], True),
        (["json/train.jsonl", "parquet/train.parquet"], True),
        (["a.warc.gz", "a.warc.wet.gz"], True),
        (["wiki.tar.gz", "wiki/en/a.txt"], True),
        (["sample/a.jsonl", "sample/b.jsonl"], False),
        (["en/train.jsonl", "de/train.jsonl", "train.en", "train.de", "sample-0.jsonl"], False),
    ],
)
def test_names_that_suggest_repeats_get_a_warning(tmp_path, saved, caplog, names, warned):
    for name in names:
        saved(ONE, f"sample/{name}")
    assert len(find_inputs(tmp_path / "sample")) == len(names)
    assert ("may repeat the documents" in caplog.text) == warned


def test_backups_and_build_files_are_not_data(tmp_path, saved, caplog):
    for name in ("a.jsonl", "a.jsonl.bak", "a.jsonl~", "a.jsonl.tmp", "Makefile", "NOTICES.txt"):
        saved(ONE, name)
    assert texts(tmp_path) == ["one"]
    assert "Left out 5" in caplog.text
