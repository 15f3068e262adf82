"""tar and zip archives, and workbooks: inputs with members."""

import datetime
import gzip
import io
import random
import tarfile
import zipfile
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import as_tar, as_zip, assert_cuts_do_not_matter, documents, read, texts
from support import corpus_bytes, tiny_tokenizer

import tokenmill as tm
from tokenmill.readers import archives, members, records
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import InputPosition

LONG = "deep/" * 30 + "é.txt"
PACKERS = {
    "tar": as_tar,
    "gnu.tgz": lambda files: as_tar(files, "gz", format=tarfile.GNU_FORMAT),
    "zip": as_zip,
}


def as_parquet(*values):
    pq.write_table(pa.table({"text": values}), out := io.BytesIO())
    return out.getvalue()


FILES = {
    "d/a.jsonl.gz": gzip.compress(b'{"text": "one"}\n\n{"text": "two"}\n'),
    "README.md": "About",
    "__MACOSX/d/._a.jsonl.gz": b"\0\5\x16\7",
    "b.parquet": as_parquet("three"),
    "inner.zip": as_zip({"c.csv": "id,text\n1,four\n", "run.log": "x"}),
    "../../outside.txt": "five",
    LONG: "six\nseven",
}
EXPECTED = [
    ("d/a.jsonl.gz", 1, "one"),
    ("d/a.jsonl.gz", 3, "two"),
    ("b.parquet", 1, "three"),
    ("inner.zip::c.csv", 2, "four"),
    ("../../outside.txt", 1, "five"),
    (LONG, 1, "six"),
    (LONG, 2, "seven"),
]


def build(source, tmp_path, name="out", **options):
    return tm.preprocess(source, tmp_path / name, tiny_tokenizer(), **options)


@pytest.mark.parametrize("kind", PACKERS)
def test_origins_name_the_member(saved, tmp_path, monkeypatch, kind):
    path = saved(PACKERS[kind](FILES), f"in/here/a.{kind}")
    built = build(path, tmp_path)
    expected = [(f"a.{kind}::{name}", line, text) for name, line, text in EXPECTED]
    assert documents(built.corpora[0], path.parent) == expected
    assert not list(tmp_path.rglob("outside.txt"))
    summary = "\n".join(built.summary)
    assert all(name in summary for name in ("::README.md", "__MACOSX", "inner.zip::run.log"))
    assert "Read 2 files as text" in summary and "Read 1 file as parquet" in summary
    assert texts(f"file://{path}") == [text for _, _, text in EXPECTED]
    assert_cuts_do_not_matter(path, monkeypatch)


def test_openwebtext_resumes_with_its_origins_and_its_summary(saved, tmp_path, monkeypatch):
    inner = [as_tar({f"{n}-{k}.txt": f"Title\n\n{n} {k}" for k in range(9)}, "xz") for n in (0, 1)]
    path = saved(as_tar({f"owt/{n}_data.xz": each for n, each in enumerate(inner)}), "a.tar")
    whole = build(path, tmp_path, "whole", document_per="file")
    found = documents(whole.corpora[0], tmp_path)
    assert (len(found), found[9]) == (18, ("a.tar::owt/1_data.xz::1-0.txt", 1, "Title\n\n1 0"))
    monkeypatch.setattr(records, "BLOCK_BYTES", 40)
    for stop in (4, 12):

        def interrupt(progress, stop=stop):
            if progress.documents >= stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            build(path, tmp_path, document_per="file", progress=interrupt)
    resumed = build(path, tmp_path, document_per="file")
    assert documents(resumed.corpora[0], tmp_path) == found
    assert corpus_bytes(resumed.corpora[0].path) == corpus_bytes(whole.corpora[0].path)
    assert resumed.summary == whole.summary


def test_a_pattern_chooses_members(saved, tmp_path, caplog):
    path = saved(as_zip({"w/train.txt": "a", "w/test.txt": "b", "w/x.py": "c"}), "a.zip")
    build(path, tmp_path)
    assert "mixes the splits" in caplog.text and "a.zip::*train*" in caplog.text
    chosen = {"*train*": ["a"], "w": ["a", "b"], "*.py": ["c"], "w/test.txt": ["b"]}
    assert {pattern: texts(f"{tmp_path}/*.zip::{pattern}") for pattern in chosen} == chosen
    with pytest.raises(tm.TokenmillError, match=r"nothing that matches dev.*w/train\.txt"):
        read(f"{path}::dev")
    with pytest.raises(tm.TokenmillError, match="has changed"):
        build(f"{path}::*train*", tmp_path)


def test_a_bad_record_names_its_member(saved, tmp_path):
    path = saved(as_tar({"a.jsonl": '{"text": "a"}', "b\x1b.jsonl": '{"text": "a"}\n{}'}), "x.tar")
    calls = [
        lambda: build(path, tmp_path),
        lambda: tm.train_tokenizer(path, vocab_size=300),
        lambda: tm.DataSet.from_file(path, fields=["text"]),
    ]
    for call in calls:
        with pytest.raises(tm.TokenmillError, match=r"x\.tar::b\\x1b\.jsonl, line 2: the key"):
            call()


def test_a_changed_archive_is_not_appended_twice(saved, tmp_path):
    build(saved(as_tar({"a.txt": "a"}), "x.tar"), tmp_path)
    with pytest.raises(tm.TokenmillError, match="holds documents of"):
        build(saved(as_tar({"a.txt": "a", "b.txt": "b"}), "x.tar"), tmp_path, append=True)


def test_links_in_an_archive_are_named_and_joined_archives_are_read(saved, tmp_path):
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(saved("secret", "secret.txt"))
    path = saved(as_tar({"a.txt": "a"}) + link.tobuf() + as_tar({"b.txt": "b"}), "x.tar")
    assert texts(path) == ["a", "b"]
    assert "x.tar::link.txt" in build(path, tmp_path).summary[-1]


@pytest.mark.parametrize("kind", PACKERS)
def test_a_cut_archive_is_never_a_shorter_one(saved, kind):
    content = PACKERS[kind]({"a.txt": "a\n" * 300, "b.txt": "b"})
    end = len(content.rstrip(b"\0")) + 511 if kind == "tar" else len(content) - 1
    for size in {*range(0, end, 16), end}:
        with pytest.raises(tm.TokenmillError):
            read(saved(content[:size], f"a.{kind}"))


@pytest.mark.parametrize("kind", [*PACKERS, "xlsx"])
def test_changed_bytes_raise_only_our_errors(saved, kind):
    rng = random.Random(0)
    content = as_xlsx({"S": [["text"], ["a"]]}) if kind == "xlsx" else PACKERS[kind](FILES)
    for _ in range(300):
        changed = bytearray(content)
        changed[rng.randrange(len(content.rstrip(b"\0")))] ^= rng.randrange(1, 256)
        with suppress(tm.TokenmillError):
            read(saved(changed, f"x.{kind}"))


def test_a_damaged_tar_header_is_not_the_end(saved):
    content = bytearray(as_tar({"a.txt": "a", "b.txt": "b"}, format=tarfile.USTAR_FORMAT))
    content[1024] ^= 1
    with pytest.raises(tm.TokenmillError, match="header of the tar archive is corrupt"):
        read(saved(content))


@pytest.mark.parametrize("kind", PACKERS)
def test_members_and_nesting_have_limits(saved, monkeypatch, kind):
    pack, content = PACKERS[kind], b"text"
    for _ in range(4):
        content = pack({"inner": content})
    assert texts(saved(content)) == ["text"]
    with pytest.raises(tm.TokenmillError, match="limit of 4 archives in one another"):
        read(saved(pack({"inner": content})))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    five = pack(dict.fromkeys("abcde", "text"))
    for content in (pack({"a": five, "b": five}), pack(dict.fromkeys("abcdefghijk", "text"))):
        with pytest.raises(tm.TokenmillError, match="limit of 10 members"):
            read(saved(content))


def test_a_tar_of_too_many_tiny_members_is_refused_before_any_is_read(saved, monkeypatch):
    path = saved(as_tar({f"é{number}.parquet": "damaged" for number in range(2000)}, "gz"))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2000)
    with pytest.raises(tm.TokenmillError, match=r"é0\.parquet"):
        read(path)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1000)
    with pytest.raises(tm.TokenmillError, match="limit of 1,000 members"):
        read(path)


def test_small_members_share_blocks(saved):
    (source,) = find_inputs(saved(as_tar({f"{n}.txt": "a" for n in range(300)})))
    assert len(list(source.blocks(["text"], InputPosition()))) == 1


def test_a_zip_with_a_password_says_so(saved):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(tm.TokenmillError, match="needs a password"):
        read(saved(out.getvalue()))


def as_xlsx(sheets, change=lambda book: None):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(out := io.BytesIO())
    return out.getvalue()


def as_xls(sheets):
    import xlwt

    book = xlwt.Workbook()
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                sheet.write(number, column, cell)
    book.save(out := io.BytesIO())
    return out.getvalue()


def as_ods(sheets):
    import pandas

    with pandas.ExcelWriter(out := io.BytesIO(), engine="odf") as book:
        for name, rows in sheets.items():
            table = pandas.DataFrame([(*row, None, None)[:2] for row in rows], dtype=object)
            table.to_excel(book, sheet_name=name, header=False, index=False)
    return out.getvalue()


@pytest.mark.parametrize("write", [as_xlsx, as_xls, as_ods])
def test_every_sheet_is_read_or_named(saved, tmp_path, monkeypatch, write):
    first = [[], ["My texts"], ["ID", " Text "], [1, "two\nlines"], [], [2, 7], [3, "007"]]
    path = saved(write({"A": first, "Notes": [["By me"]], "B": [["text"], ["é"]], "C": []}), "b")
    built = build(path, tmp_path)
    assert documents(built.corpora[0], tmp_path) == [
        ("b::A", 4, "two\nlines"),
        ("b::A", 6, "7"),
        ("b::A", 7, "007"),
        ("b::B", 2, "é"),
    ]
    assert "without the wanted columns): " in built.summary[-1] and "b::Notes" in built.summary[-1]
    assert texts(f"file://{path}::B") == ["é"]
    with pytest.raises(tm.TokenmillError, match=r"b::A: the key 'body' is missing.*'ID', 'Text'"):
        read(path, ["body"])
    assert_cuts_do_not_matter(path, monkeypatch)


def test_cells_become_text_and_a_lone_sheet_needs_no_name(saved, tmp_path):
    cells = [0.1 + 0.2, True, datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)]
    path = saved(as_xlsx({"S": [["text"], *([cell] for cell in cells)]}), "a.xlsx")
    shown = ["0.3", "TRUE", "2024-02-01", "2024-02-01 09:30:00"]
    found = documents(build(path, tmp_path).corpora[0], tmp_path)
    assert found == [("a.xlsx", line, text) for line, text in enumerate(shown, 2)]


def as_csv(sheets):
    return "".join(",".join(map(str, row)) + "\n" for row in sheets["S"])


NEWS = [[3, "Rain", "It fell."], [2, "Sun", "It shone."], [3, "Snow", "It lay."]]


@pytest.mark.parametrize(("write", "name"), [(as_csv, "a.csv"), (as_xlsx, "a.xlsx")])
@pytest.mark.parametrize(
    ("rows", "keys", "warning"),
    [
        (NEWS, ["3"], "'3' is taken for a column's name in line 1, not for its number"),
        (NEWS, ["2"], "'2' is taken for a column's name in line 2"),
        (NEWS, ["sun"], "line 2 is taken for the header, and what is above it for a title"),
        ([["one"], ["text"], ["two"]], ["text"], "line 2 is taken for the header"),
        ([["text"], ["hello", "you"], ["bye", "now"]], None, "If 'text' is the one column"),
        ([["My news"], ["id", "text"], [1, "a"]], ["text"], None),
        ([["", 0, 1], [0, "a", "b"]], ["1"], None),  # As pandas writes unnamed columns.
        ([["place", 2024], ["Cork", "wet"]], ["2024"], None),
    ],
)
def test_data_is_not_taken_for_a_header_without_a_word(
    saved, caplog, write, name, rows, keys, warning
):
    read(saved(write({"S": rows}), name), keys)
    assert warning in caplog.text if warning else not caplog.text


def test_hidden_sheets_and_far_cells(saved):
    sheets = {"A": [["text"], ["a"]], "Old": [["text"], ["old"]]}
    path = saved(as_xlsx(sheets, lambda book: setattr(book["Old"], "sheet_state", "hidden")))
    assert (texts(path), texts(f"{path}::Old")) == (["a"], ["old"])
    far = as_xlsx(sheets, lambda book: book["A"].cell(1_048_576, 16_384, "stray"))
    with pytest.raises(tm.TokenmillError, match="1,048,576 rows and 16,384 columns"):
        read(saved(far))


def test_formulas_without_a_result_are_named(saved, tmp_path):
    path = saved(as_xlsx({"S": [["text"], ["a"], ['=A2&"b"']]}), "a.xlsx")
    assert "formulas without a stored result" in build(path, tmp_path).summary[-1]


def test_text_files_read_by_line_name_the_flag_once(saved, tmp_path):
    paths = [saved(as_tar({"a.txt": "a\nb\n", "b.txt": "c\nd\n"}), f"{n}.tar") for n in (0, 1)]
    assert "\n".join(build(paths, tmp_path).summary).count("pass --document-per file") == 1
    assert "pass" not in "".join(build(paths, tmp_path, "b", document_per="line").summary)


def test_members_outside_a_pattern_stay_closed(saved, monkeypatch):
    inner = as_tar(dict.fromkeys("abcdef", "text"), "xz")
    files = {"d/0.xz": inner, "d/1.xz": inner, "d/2.xz": inner[:40], "cut.jsonl.gz": b""}
    path = saved(as_tar(files | {"d/README.md": "About"}))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 11)
    assert len(texts(f"{path}::d/1*")) == 6
    assert texts(f"{path}::d/0.xz::a") == ["text"]
    path = saved(as_tar({"cut.jsonl.gz": b"", "d/README.md": "About"}))
    assert texts(f"{path}::*/README.md") == ["About"]


@pytest.mark.parametrize("kind", PACKERS)
def test_nested_members_are_counted_ahead(saved, monkeypatch, kind):
    pack = PACKERS[kind]
    path = saved(pack({name: pack({f"{n}.txt": f"{n}" for n in range(9)}) for name in "abc"}))
    monkeypatch.setattr(members, "_MEMBERS_SAMPLED", 3)
    monkeypatch.setattr(records, "BLOCK_BYTES", 1)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 30)
    assert texts(path) == list("012345678") * 3
    monkeypatch.setattr(archives, "MAX_MEMBERS", 29)
    monkeypatch.setattr(archives, "refuse_crowded_tar", lambda top: None)
    (source,) = find_inputs(path)
    blocks = []
    with pytest.raises(tm.TokenmillError, match="limit of 29 members"):
        blocks.extend(source.blocks(["text"], InputPosition()))
    assert len(blocks) == 1
