"""The kernels that keep texts as bytes give what decoding in Python gives."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import as_tar

from tokenmill.core import utf8
from tokenmill.core.native import NativeKernel
from tokenmill.readers import lines, records
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import InputPosition

LETTERS = 'ab "\\/\n\t\r\b\f\0\x1f\x7f\x80é\u07ff\u0800中\ud7ff\ue000\uffff😀\U0010ffff'
NAMES = ["text", "id", "meta", "url", "meta.url", "tex", "texts", "", "文"]
SPOILERS = [
    *(bytes([byte]) for byte in b'{}[]",:\\ \t\r\x0b\x0c\0\x1a\x1f01-+.eEut\x80\xc0\xe0\xff'),
    *rb"\ud800 \udc00 \ud83d\u0041 \u12 \u00G0 \uD83D\uDE00 \x NaN -Infinity 1e999 nul".split(),
    *(b"\xed\xa0\x80", b"\xe0\x9f\xbf", b"\xf4\x90\x80\x80", b"\xef\xbb\xbf", b"9" * 5000, b""),
    *(b'"text":"again",', b'"te\\u0078t":1,', b'"meta":{},', b'"meta.url":"rival",'),
    b'"deep":' + b"[" * 70 + b"]" * 70 + b",",
]


@pytest.fixture(autouse=True)
def kernels_for_any_size(monkeypatch):
    monkeypatch.setattr(utf8, "KERNEL_BYTES", 0)


def some_text(rng):
    parts = (rng.choice(LETTERS) * rng.choice([1, 1, 1, 2, 13, 63]) for _ in range(99))
    return "".join(next(parts) for _ in range(rng.choice([0, 1, 3, 12])))


def some_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind == 3:
        return [some_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 4:
        return {rng.choice(NAMES): some_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return rng.choice([None, True, False, 0, -12, 2**70, 0.5, -1e-30]) if kind else some_text(rng)


def some_line(rng):
    record = {"text": some_text(rng), "文": some_text(rng), "id": some_value(rng, 3)}
    record |= {"meta": {"text": some_value(rng), "url": some_text(rng)}, "tex": some_value(rng)}
    items = rng.sample(list(record.items()), len(record))
    separators = rng.choice([(",", ":"), (", ", ": "), ("\t, ", " :  ")])
    line = json.dumps(dict(items), ensure_ascii=rng.random() < 0.5, separators=separators).encode()
    for _ in range(rng.choice([0, 1, 1, 2])):
        marks = [at for at, byte in enumerate(line) if byte in b"{}[],:0"]
        at = (
            rng.choice(marks) + rng.randrange(2) if rng.random() < 0.6 else rng.randrange(len(line))
        )
        line = line[:at] + rng.choice(SPOILERS) + line[at + rng.randrange(2) :]
    return line + rng.choice([b"\n", b"\n", b"\r\n", b" \n\n"])


def compared(path, texts, others=(), **options):
    """How many blocks, rows and bad records stayed bytes, each checked against `decode`."""
    (source,), counts = find_inputs(path, ReadOptions(**options)), Counter()
    for block in source.blocks([*texts, *others], InputPosition()):
        if (quick := block.decode_texts(texts)) is None:
            counts["left"] += 1
            continue
        slow = block.decode()
        columns = {key: list(values) for key, values in (quick.texts | quick.columns).items()}
        assert (quick.lines.tolist(), quick.bad) == (slow.lines, slow.bad)
        assert repr(sorted(columns.items())) == repr(sorted(slow.columns.items()))
        counts.update(rows=len(quick.lines), bad=len(quick.bad))
    return counts


@pytest.mark.parametrize(
    ("texts", "others"), [(("text",), ()), (("文", "text"), ("id",)), (("meta.url",), ())]
)
def test_json_lines_sound_or_spoiled_are_read_as_python_reads_them(
    saved, monkeypatch, texts, others
):
    rng = random.Random(0)
    path = saved(b"".join([b"\n{}\n", *(some_line(rng) for _ in range(4000))]).rstrip())
    for count in (1, 3):
        monkeypatch.setattr(records, "BLOCK_RECORDS", count)
        counts = compared(path, texts, others, input_format="jsonl")
        assert counts["rows"] > 500 and counts["bad"] > 500 and counts["left"]


@pytest.mark.parametrize("escaped", [False, True])
def test_every_code_point_is_taken_by_the_kernel(saved, escaped):
    letters = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    texts = [letters[at : at + 1001] for at in range(0, len(letters), 1001)]
    content = "".join(json.dumps({"text": text}, ensure_ascii=escaped) + "\n" for text in texts)
    assert compared(saved(content), ("text",)) == Counter(rows=len(texts))


def test_utf8_is_judged_as_python_judges_it_at_any_place_in_a_chunk():
    count_invalid = NativeKernel("tokenmill.readers.kernels", "count_invalid")
    edges = b"\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    rng, verdicts = random.Random(0), Counter()
    for _ in range(30_000):
        letter = bytearray(rng.choice(LETTERS[12:]).encode() + rng.choice([b"", b"\x80", b"z"]))
        letter[rng.randrange(len(letter))] = rng.choice(edges)
        text = b"a" * rng.randrange(59, 66) + letter[: rng.randrange(1, 8)]
        data = np.frombuffer(text + b"\x80" * utf8.PADDING, np.uint8)
        invalid = text.decode(errors="ignore").encode() != text
        assert count_invalid(data, np.array([0]), np.array([len(text)])) == invalid
        verdicts[invalid] += 1
    assert min(verdicts.values()) > 3000


@pytest.mark.parametrize("lone_returns", [False, True])
def test_line_ends_are_found_as_numpy_finds_them(monkeypatch, lone_returns):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(records, "BLOCK_RECORDS", 40)
    for _ in range(500):
        data = rng.choice(np.frombuffer(b"\n\raaa", np.uint8), 200 + lines.MARGIN)
        start, stop = sorted(rng.integers(0, 200, 2).tolist())
        found = []
        for least in (0, 1000):
            monkeypatch.setattr(utf8, "KERNEL_BYTES", least)
            found.append(lines._first_ends(data, start, stop, lone_returns).tolist())
        assert found[0] == found[1]


@pytest.mark.parametrize("in_archive", [False, True])
def test_lines_of_plain_text_are_read_as_python_reads_them(saved, monkeypatch, in_archive):
    rng = random.Random(0)
    parts = [b"word", b" ", b"\t\x0b\x0c", b"\n", b"\r", b"\r\n", b"\x1c", "中\x85".encode()] * 9
    content = b"".join(rng.choices([*parts, b"\xe4\xb8"], k=9000))
    monkeypatch.setattr(records, "BLOCK_BYTES", 100)
    path = saved(as_tar({"a.txt": content}), "a.tar") if in_archive else saved(content, "a.txt")
    counts = compared(path, ("text",), input_format="text")
    assert counts["rows"] > 1000 and counts["bad"] > 50


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.binary(), pa.string_view(), pa.dictionary("i4", "str")],
    ids=str,
)
def test_columns_are_read_as_python_reads_them(tmp_path, monkeypatch, kind):
    rng = random.Random(0)
    texts = [some_text(rng) for _ in range(600)]
    column = pa.array([*texts[:300], None, *texts[301:]]).cast(kind)
    meta = pa.StructArray.from_arrays([pa.array(texts[::-1])], ["url"])
    table = pa.table({"text": column, "meta": meta, "id": range(600)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=250)
    monkeypatch.setattr(records, "BLOCK_BYTES", 5000)
    for source in (tmp_path / "a.parquet", table):
        counts = compared(source, ("text", "meta.url"), ("id",))
        assert counts["rows"] > 500 and counts["left"] == 1


def test_a_column_that_is_not_utf8_is_left_to_python():
    table = pa.table({"text": pa.array([b"ok", b"\xe4\xb8", b"\xad"]).view(pa.string())})
    assert compared(table, ("text",)) == Counter(left=1)
