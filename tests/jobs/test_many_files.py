"""A build from many files, which are joined when small and read at once when slow."""

import gzip
import json
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import as_tar, documents
from support import tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.jobs import passes, spans
from tokenmill.jobs.overflow import Overflow
from tokenmill.readers import records
from tokenmill.readers.inputs import FileInput


def build(folder, name="out", **options):
    return tm.preprocess(folder / "in", folder / name, tiny_tokenizer(), **options).corpora[0]


def test_small_files_share_blocks_and_keep_their_origins(tmp_path):
    (tmp_path / "in").mkdir()
    expected, blocks = [], []
    for number in range(300):
        write_jsonl(tmp_path / f"in/{number:03}.jsonl", [f"text {number}"] * (number % 3))
        expected += [(f"{number:03}.jsonl", at + 1, f"text {number}") for at in range(number % 3)]
    (tmp_path / "in/100a.tar").write_bytes(as_tar({"b.jsonl": '\n{"text": "packed"}'}))
    pq.write_table(pa.table({"text": ["column"]}), tmp_path / "in/200a.parquet")
    expected += [("100a.tar::b.jsonl", 2, "packed"), ("200a.parquet", 1, "column")]
    corpus = build(tmp_path, progress=blocks.append)
    assert documents(corpus, tmp_path / "in") == sorted(expected)
    assert len(blocks) < 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": 1}', r"in/17\.jsonl, line 2: "),
        (b"%PDF-1", r"17\.jsonl is a PDF"),
    ],
)
def test_a_fault_in_one_small_file_names_it(tmp_path, content, message):
    (tmp_path / "in").mkdir()
    for number in range(10, 30):
        write_jsonl(tmp_path / f"in/{number}.jsonl", ["text"])
    (tmp_path / "in/17.jsonl").write_bytes(content)
    (tmp_path / "in/19.jsonl").write_bytes(b"%PDF-1")
    with pytest.raises(tm.TokenmillError, match=message):
        build(tmp_path)


def test_files_that_were_read_ahead_of_their_turn_give_the_same_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 300)
    (tmp_path / "in").mkdir()
    for number in range(4):
        lines = (json.dumps({"text": f"file {number}, line {at}"}) + "\n" for at in range(900))
        (tmp_path / f"in/{number}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    whole = build(tmp_path, "whole", workers=1)

    overflowed, put, blocks = threading.Event(), Overflow.put, FileInput.blocks

    def slow(self, *arguments):
        assert not self.name.endswith("0.jsonl.gz") or overflowed.wait(60)
        return blocks(self, *arguments)

    def interrupt(progress):
        if progress.documents > 1500:
            raise KeyboardInterrupt

    real = passes.in_order
    monkeypatch.setattr(passes, "in_order", lambda f, sources, _, *rest: real(f, sources, 6, *rest))
    monkeypatch.setattr(Overflow, "put", lambda *given: overflowed.set() or put(*given))
    monkeypatch.setattr(FileInput, "blocks", slow)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, progress=interrupt)
    assert build(tmp_path).store.manifest == whole.store.manifest


@pytest.mark.parametrize("stop_after", [0, 300, 450, 999])
def test_a_large_parquet_file_is_read_in_spans_and_resumed(tmp_path, monkeypatch, stop_after):
    (tmp_path / "in").mkdir()
    table = pa.table({"text": [f"row {number}" for number in range(1000)]})
    pq.write_table(table, tmp_path / "in/a.parquet", row_group_size=100)
    whole, read, blocks_of = build(tmp_path, "whole"), [], spans.blocks_of
    monkeypatch.setattr(records, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(spans, "SPAN_BYTES", 3000)
    monkeypatch.setattr(spans, "blocks_of", lambda *given: read.append(given) or blocks_of(*given))

    def interrupt(progress):
        if progress.documents > stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, progress=interrupt)
    assert build(tmp_path).store.manifest == whole.store.manifest
    assert len(read) > 2
