"""No shape of input makes a block that takes much memory when it is decoded."""

import json
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import as_tar

from tokenmill.readers import columnar, records
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import InputPosition

COUNT = 3000
LONG = "long " * 2000
SHORT_RECORDS = {
    "a.jsonl": '{"text":"a"}\n' * COUNT,
    "array.json": json.dumps(["a"] * COUNT),
    "objects.json": '{"text":"a"}' * COUNT,
    "line.txt": "a\n" * COUNT,
    "returns.txt": "a\r" * COUNT,
    "paragraph.txt": "a\n\n" * COUNT,
    "endoftext.txt": "a<|endoftext|>" * COUNT,
    "a.csv": "text\n" + "a\n" * COUNT,
    "a.tar": as_tar({f"{number}.txt": "a\n" * 30 for number in range(COUNT // 30)}),
}


def decoded(source, **options):
    (found,) = find_inputs(source, ReadOptions(**options))
    return [block.decode().columns["text"] for block in found.blocks(["text"], InputPosition())]


@pytest.mark.parametrize("name", [*SHORT_RECORDS, "table", "iterable"])
def test_a_block_has_a_bounded_number_of_records(saved, monkeypatch, name):
    monkeypatch.setattr(records, "BLOCK_RECORDS", 100)
    others = {"table": pa.table({"text": ["a"] * COUNT}), "iterable": iter(["a"] * COUNT)}
    source = others[name] if name in others else saved(SHORT_RECORDS[name], name)
    unit = name.removesuffix(".txt")
    blocks = decoded(source, document_per=unit if unit in ("paragraph", "endoftext") else None)
    assert list(chain(*blocks)) == ["a"] * COUNT
    assert max(map(len, blocks)) <= 200


def repeated(before, count=1500):
    indices = pa.array([0] * before + [1] * count, pa.int32())
    return pa.DictionaryArray.from_arrays(indices, ["a", LONG])


def in_lists(values):
    return pa.ListArray.from_arrays(list(range(len(values) + 1)), values)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (repeated(0), {}),
        (repeated(9000), {}),
        (in_lists(repeated(9000)), {}),
        ([LONG] * 1500, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_parquet_is_read_in_batches_of_a_bounded_size(tmp_path, monkeypatch, column, options):
    monkeypatch.setattr(records, "BLOCK_BYTES", 10_000)
    table = pa.table({"text": column})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False, **options)
    with open(tmp_path / "a.parquet", "rb") as file:
        batches = list(columnar._parquet_batches(file, pq.ParquetFile(file), [0], ["text"]))
    assert [row for batch in batches for row in batch.to_pylist()] == table.to_pylist()
    assert max(batch.nbytes for batch in batches) < 40 * records.BLOCK_BYTES


@pytest.mark.parametrize(
    "column",
    [
        repeated(10, 90),
        in_lists(repeated(10, 90)),
        pa.StructArray.from_arrays([repeated(10, 90)], ["inner"]),
        pa.concat_arrays([pa.array([LONG], pa.string_view())] * 100),
    ],
    ids=lambda column: str(column.type),
)
def test_values_that_rows_share_count_for_each_of_them(monkeypatch, column):
    monkeypatch.setattr(records, "BLOCK_BYTES", 30_000)
    blocks = decoded(pa.table({"text": column}))
    assert list(chain(*blocks)) == column.to_pylist()
    assert len(blocks) < 50 and max(len(str(block)) for block in blocks) < 3 * records.BLOCK_BYTES


def test_blocks_grow_far_into_a_file_and_lose_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 1000)
    texts = [
        f"{number} " + "x" * (number * 37 % 90 + 5000 * (number % 400 == 0))
        for number in range(1500)
    ]
    (path := tmp_path / "in.txt").write_text("\n".join(texts))
    blocks = list(find_inputs(path)[0].blocks(["text"], InputPosition()))
    assert [text for block in blocks for text in block.decode().columns["text"]] == texts
    assert blocks[8].num_bytes <= 1000 < 2500 < blocks[-3].num_bytes <= 3000
