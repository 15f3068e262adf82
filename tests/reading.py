"""What the readers' tests share."""

import io
import tarfile
import zipfile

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


def texts(source, **options):
    return [text for _, text in read(source, **options)]


def documents(corpus, folder):
    """Each text, after its origin's path in `folder` and its line."""
    origins = map(corpus.origin, range(len(corpus)))
    return [
        (origin.path.removeprefix(f"{folder}/"), origin.line, corpus.tokenizer.decode(ids))
        for origin, ids in zip(origins, corpus, strict=True)
    ]


def as_tar(files, compression="", **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=f"w:{compression}", **options) as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def as_zip(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()
