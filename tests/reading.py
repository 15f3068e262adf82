"""What the readers' tests share."""

from tokenmill.readers import records
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import InputPosition


def rows_of(blocks):
    found = []
    for decoded in (block.decode() for block in blocks):
        found += zip(decoded.lines, *decoded.columns.values(), strict=True)
        found += decoded.bad
    return sorted(found, key=lambda row: row[0])


def read(source, keys=("text",), optional=(), **options):
    inputs = find_inputs(source, ReadOptions(**options))
    return [row for each in inputs for row in rows_of(each.blocks(keys, InputPosition(), optional))]


def assert_cuts_do_not_matter(path, monkeypatch, keys=("text",), **options):
    expected = read(path, keys, **options)
    for size in (1, 37, 200):
        monkeypatch.setattr(records, "BLOCK_BYTES", size)
        (source,) = find_inputs(path, ReadOptions(**options))
        blocks = list(source.blocks(keys, InputPosition()))
        assert rows_of(blocks) == expected
        for done in {1, len(blocks) // 2 + 1, len(blocks)}:
            rest = source.blocks(keys, blocks[done - 1].stop)
            assert rows_of([*blocks[:done], *rest]) == expected
