"""Every format against its real writer, in any compression, wherever blocks are cut."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import assert_cuts_do_not_matter, read
from support import corpus_bytes, shared_file, tiny_tokenizer

import tokenmill as tm
from tokenmill.readers import example, records, tfrecord
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import InputPosition

TEXTS = ["007", 'a "b", c;\td', "two\nlines", "汉字 é", "ends\\", '\\"}],[{', "null", " x "] * 5
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
PACKERS = {"": bytes, "gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress}
PACKERS["xz"] = lambda content: lzma.compress(content, preset=0)


def sized(number, content):
    size, length = len(content), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def as_example(row):
    pairs = (
        sized(1, k.encode()) + sized(2, sized(1, sized(1, v.encode()))) for k, v in row.items()
    )
    return sized(1, b"".join(sized(1, pair) for pair in pairs))


def framed(content):
    parts = (struct.pack("<Q", len(content)), content)
    return b"".join(part + struct.pack("<I", tfrecord.masked_crc(part)) for part in parts)


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue().encode()


def as_arrow(rows, new_writer, **options):
    table, out = pa.Table.from_pylist(rows), io.BytesIO()
    with new_writer(out, table.schema, **options) as writer:
        writer.write_table(table, 7)
    return out.getvalue()


WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "array": lambda rows: json.dumps(rows).encode(),
    "keyed": lambda rows: json.dumps({"v": [1], "RECORDS": rows, "n": {}}, indent=1).encode(),
    "objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, delimiter="\t", lineterminator="\n"),
    "parquet": lambda rows: as_arrow(rows, pq.ParquetWriter, write_page_checksum=True),
    "arrow": lambda rows: as_arrow(rows, pa.ipc.new_file),
    "arrows": lambda rows: as_arrow(rows, pa.ipc.new_stream),
    "tfrecord": lambda rows: b"".join(framed(as_example(row)) for row in rows),
}


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_is_known_by_content_and_resumes_anywhere(saved, monkeypatch, kind, packer):
    content, pack = WRITERS[kind](ROWS), PACKERS[packer]
    path = saved(pack(content[:5]) + pack(b"") + pack(content[5:]))
    assert [text for _, text in read(path)] == TEXTS
    assert_cuts_do_not_matter(path, monkeypatch)


@pytest.mark.parametrize("kind", WRITERS)
def test_optional_keys_and_all_keys(saved, kind):
    path = saved(WRITERS[kind](ROWS))
    assert read(path, optional=["id", "label"])[0][1:] == ("007", "0", None)
    assert read(path, keys=None)[0][1:] == ("0", "007")


def test_a_mixed_folder_gives_the_corpus_of_one_clean_file(saved, tmp_path):
    for kind, write in WRITERS.items():
        saved(gzip.compress(write(ROWS)), f"in/a.{kind}.gz")
    clean = saved(WRITERS["jsonl"](ROWS * len(WRITERS)))
    built = [
        corpus_bytes(tm.preprocess(source, tmp_path / name, tiny_tokenizer()).corpora[0].path)
        for name, source in {"a": tmp_path / "in", "b": clean, "c": iter(TEXTS * 10)}.items()
    ]
    assert len({(each["bin"], each["idx"]) for each in built}) == 1


@pytest.mark.parametrize("packer", list(PACKERS)[1:])
def test_damaged_compression_names_the_file_and_the_last_good_line(saved, tmp_path, packer):
    member = PACKERS[packer](WRITERS["jsonl"](ROWS))
    for damaged in (member[:20], b"\1" + member[1:], member[:1]):
        path = saved(member + damaged, "x.jsonl")
        with pytest.raises(tm.TokenmillError, match=r"x\.jsonl: .*last good line is 40\."):
            tm.preprocess(path, tmp_path / "out", tiny_tokenizer(), on_bad_record="skip")
    for size in range(6, len(member)):
        with pytest.raises(tm.TokenmillError):
            read(saved(member[:size], f"x.jsonl.{packer}"))
    assert len(read(saved(member + b"\0" * 8 + member + b"\0" * 4))) == 80


@pytest.mark.parametrize("kind", ["array", "keyed", "parquet", "arrow", "arrows"])
def test_a_cut_file_is_never_a_shorter_one(saved, kind):
    content = WRITERS[kind](ROWS)
    for size in [*range(100, len(content), 53), len(content) - 8, len(content) - 1]:
        with pytest.raises(tm.TokenmillError):
            read(saved(content[:size]))


@pytest.mark.parametrize("kind", WRITERS)
def test_changed_bytes_raise_only_our_errors(saved, kind):
    content, rng = WRITERS[kind](ROWS[:8]), random.Random(0)
    for _ in range(150):
        changed = bytearray(content)
        changed[rng.randrange(len(content))] ^= rng.randrange(1, 256)
        path = saved(changed, f"x.{kind}")
        with (
            pytest.raises(tm.TokenmillError) if kind == "tfrecord" else suppress(tm.TokenmillError)
        ):
            read(path)


def test_no_changed_byte_of_a_parquet_footer_aborts_the_process(saved):
    content = WRITERS["parquet"](ROWS[:8])
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    refused = 0
    for place in range(footer, len(content)):
        for bit in (1, 2):
            changed = bytearray(content)
            changed[place] ^= bit
            try:
                read(saved(changed, "x.parquet"))
            except tm.TokenmillError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", '{"text":"é"}\n\n{"text":"b"}\n', [1, 3]),
        ("a.json", '[\n{"text":"é"},\n\n"b"\n]\n', [2, 4]),
        ("a.csv", "My texts, 2024\n\nID; Text \n1;é\n;\n\n2;b", [4, 7]),
        ("a.txt", "é\n \nb\n", [1, 3]),
    ],
)
def test_files_as_people_save_them(saved, monkeypatch, encoding, end, name, content, lines):
    path = saved(content.replace("\n", end).encode(encoding), name)
    assert read(path) == list(zip(lines, "éb", strict=True))
    assert_cuts_do_not_matter(path, monkeypatch)


@pytest.mark.parametrize(
    ("content", "name", "flag", "options"),
    [
        ("id,text\n1,é\n".encode("cp1252"), "a.csv", "--encoding", {"encoding": "cp1252"}),
        ("id:text\n1:é\n", "a.csv", "--delimiter", {"delimiter": ":"}),
        ('{"a":[{"text":"x"}],"b":[{"text":"é"}]}', "a", "--records-key", {"records_key": "b"}),
        ('{"text":"x","b":[{"text":"é"}]}', "a", "--records-key", {"records_key": "b"}),
        ('{"text":"é","b":[{"text":"x"}]}', "a", "--records-key", {"records_key": ""}),
        ("é\n", "a.csv", "--input-format", {"input_format": "text"}),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(saved, tmp_path, content, name, flag, options):
    path = saved(content, name)
    with pytest.raises(tm.TokenmillError, match=flag):
        tm.preprocess(path, tmp_path / "out", tiny_tokenizer())
    assert [text for _, text in read(path, **options)] == ["é"]


def test_a_quote_in_unquoted_tsv_swallows_no_rows(saved, monkeypatch):
    path = saved('text\tlabel\n"whole"\t1\n" opens\t1\n""\t\ncloses "\t1\n', "a.tsv")
    with pytest.raises(tm.TokenmillError, match=r"line 3: a quote joins 3 lines.*--quoting none"):
        read(path)
    assert read(path, quoting="none") == [
        (2, '"whole"'),
        (3, '" opens'),
        (4, '""'),
        (5, 'closes "'),
    ]
    assert read(path, quoting="csv") == [(2, "whole"), (3, ' opens\t1\n"\t\ncloses ')]
    assert_cuts_do_not_matter(path, monkeypatch, quoting="none")


def test_a_guessed_title_is_reported(saved, caplog):
    assert read(saved("id,text\n1,a\n", "a.csv"), keys=None) == [(2, "1", "a")]
    assert read(saved("sep=;\ntext\na,b\n", "a.csv")) == [(3, "a,b")]
    assert not caplog.text
    read(saved("text\nhello, you\nbye, now\n", "a.csv"), keys=None)
    assert "line 2 is taken for the header" in caplog.text and "'text'" in caplog.text


def test_csv_rows_keep_their_lines_and_bad_ones_are_named(saved):
    found = read(saved('id,text\n1,"a\nb"\n2,5" disk\n3,x,y\n4,"q"r\n5,\n6,"open\n7,z\n', "a.csv"))
    assert [row for row in found if type(row) is tuple] == [(2, "a\nb"), (4, '5" disk'), (7, "")]
    assert [row.line for row in found if type(row) is not tuple] == [5, 6, 8]
    assert read(saved("text\na\ntext; b\n", "a.csv")) == [(2, "a"), (3, "text; b")]
    assert read(saved('id\ttext\n1\t"Hi," he said\n', "a.tsv")) == [(2, '"Hi," he said')]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text('a",;\\\n\r []{}é', max_size=6), min_size=1, max_size=6))
def test_any_text_survives_the_writers_of_csv_and_json(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    for kind in ("csv", "array", "keyed", "objects"):
        path.write_bytes(WRITERS[kind]([{"id": "1", "text": text} for text in texts]))
        assert [text for _, text in read(path)] == texts


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [(2, "[1] a"), (3, "b"), (6, "c")]),
        ("paragraph", [(2, "[1] a\nb"), (6, "c")]),
        ("file", [(1, "\n[1] a\nb\n \n\nc\n")]),
    ],
)
def test_plain_text_by_line_paragraph_or_file(saved, monkeypatch, unit, expected):
    path = saved("\r\n[1] a\r\nb\r\n \r\n\r\nc\r\n")
    assert read(path, ["body"], document_per=unit) == expected
    assert_cuts_do_not_matter(path, monkeypatch, document_per=unit)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_record_past_the_limit_is_refused(saved, monkeypatch, kind):
    path = saved(WRITERS[kind]([ROWS[0], {"id": "1", "text": "x" * 100_000}, ROWS[1]]))
    monkeypatch.setattr(records, "BLOCK_BYTES", 512)
    assert len(read(path)[1][1]) == 100_000
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 90_000)
    with pytest.raises(tm.TokenmillError, match="longer than the limit"):
        read(path)


@pytest.mark.parametrize("start", [b'id,text\n1,"', b'[{"text":"a"},\n{"text":"'])
def test_refusing_a_record_holds_it_once(saved, monkeypatch, start):
    path = saved(start + b"word " * (14 << 20))
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 64 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(tm.TokenmillError, match=r"line 2: .* longer than the limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


def test_broken_or_endlessly_nested_arrays_stop_the_reading(saved):
    with pytest.raises(tm.TokenmillError, match="nested deeper"):
        read(saved("[" * 10**6, "a.json"))
    with pytest.raises(tm.TokenmillError, match="line 2: this is not valid JSON"):
        read(saved('[{"text":"a"},\n{"text":"b"} {"text":"c"}]'))
    with pytest.raises(tm.TokenmillError, match="more follows"):
        read(saved('[{"text":"a"}][{"text":"b"}]'))


def test_parquet_keeps_nested_values_and_reads_one_row_group_in_bounded_blocks(
    tmp_path, monkeypatch
):
    chat = [{"role": "user", "content": "hi"}]
    rows = [{"text": f"{n:0100}", "chat": chat, "unused": "x" * 9999} for n in range(500)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a")
    assert read(tmp_path / "a", ["chat"])[499] == (500, chat)
    monkeypatch.setattr(records, "BLOCK_BYTES", 5000)
    blocks = find_inputs(tmp_path / "a")[0].blocks(["text"], InputPosition())
    assert max(block.num_bytes for block in blocks) < 9999


def test_lingvos_files_read_as_tensorflow_wrote_them():
    folder = shared_file("golden/lingvo")
    (source,) = find_inputs(f"tfrecord:{folder}/examples.tfrecord")
    (found,) = [block.decode() for block in source.blocks(None, InputPosition())]
    expected = json.loads((folder / "examples.json").read_text())
    assert found.columns == {
        key: [next(iter(row[key].values())) for row in expected] for key in expected[0]
    }
    causes = [cause for _, cause in read(folder / "en_fr.tfrecord")]
    assert ["not a tf.Example" in cause for cause in causes] == [True, True]


def test_example_takes_packed_and_unpacked_numbers_and_survives_fuzzing():
    assert tfrecord.masked_crc(b"123456789") == 0xC78AB0E5
    packed = bytes.fromhex("0a0e0a0c0a01611207 1a050a0301ac02")
    assert example.values(example.features(packed)["a"]) == [1, 300]
    unpacked = sized(3, b"\x08\x01\x10\x07\x08" + b"\xff" * 9 + b"\x01")
    assert example.values(memoryview(unpacked)) == [1, -1]
    rng = random.Random(0)
    for _ in range(5000):
        changed = bytearray(packed + as_example(ROWS[1]))
        changed[rng.randrange(len(changed))] = rng.randrange(256)
        with suppress(tm.TokenmillError):
            list(map(example.values, example.features(bytes(changed)).values()))


def test_folders_globs_and_shards_have_a_fixed_order(saved, tmp_path, caplog):
    for name in ("d/b-00001-of-00002", "d/b-00000-of-00002", "d/a/z", "d/.hidden", "d/README.md"):
        saved(name[2:], name)
    shards = [(1, "b-00000-of-00002"), (1, "b-00001-of-00002")]
    assert read(tmp_path / "d") == [(1, "a/z"), *shards]
    assert ".hidden" in caplog.text and "README.md" in caplog.text
    for pattern in ("{}/d/b*", "{}/d/b@2", "text:{}/d/b@*"):
        assert read(pattern.format(tmp_path)) == shards
    (tmp_path / "d" / shards[0][1]).unlink()
    with pytest.raises(tm.TokenmillError, match="b-00000-of-00002 is missing"):
        read(f"{tmp_path}/d/b@2")
    with pytest.raises(tm.TokenmillError, match="no file matches"):
        read(f"{tmp_path}/*.csv")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_stdin(kind):
    code = (
        "from tokenmill.readers import inputs, records\n"
        "for block in inputs.find_inputs('-')[0].blocks(['text'], records.InputPosition()):\n"
        "    print(block.decode().columns['text'][0])"
    )
    content = gzip.compress(WRITERS[kind](ROWS))
    assert subprocess.check_output([sys.executable, "-c", code], input=content) == b"007\n"


def test_python_data_is_never_mistaken_for_paths(saved):
    def one_dict():
        row = {}
        for row["text"] in TEXTS:
            yield row

    for data in (iter(TEXTS), ROWS, one_dict(), pa.Table.from_pylist(ROWS)):
        assert read(data) == list(enumerate(TEXTS, 1))
    assert "lone surrogate" in read(iter(["\ud800"]))[0].cause
    with pytest.raises(tm.TokenmillError, match=r"iter\(texts\)"):
        read(["a text " * 999])
    with pytest.raises(tm.TokenmillError, match="a text or the file"):
        read(iter([str(saved("a"))]))


def test_a_hugging_face_data_set_keeps_its_order_and_resumes(monkeypatch, tmp_path):
    import datasets

    data = datasets.Dataset.from_list(ROWS).shuffle(seed=0)
    data.save_to_disk(str(tmp_path / "saved"))
    for source in (data, data.to_iterable_dataset(), data.to_pandas(), tmp_path / "saved"):
        assert read(source) == list(enumerate(data["text"], 1))
    assert_cuts_do_not_matter(data, monkeypatch)


def test_a_frame_of_an_older_pandas_is_read_as_a_table(monkeypatch):
    import pandas

    monkeypatch.delattr(pandas.DataFrame, "__arrow_c_stream__")
    frame = pandas.DataFrame({"text": ["the mill", "turns"]})
    corpus = tm.corpus_from_texts(frame, tiny_tokenizer())
    assert [corpus.tokenizer.decode(ids) for ids in corpus] == ["the mill", "turns"]
