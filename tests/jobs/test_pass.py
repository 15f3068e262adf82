"""A pass whose job is not tokenizing."""

from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from support import write_jsonl

from tokenmill.jobs.journal import Bookmark, Journal
from tokenmill.jobs.passes import Pass, _numbered
from tokenmill.jobs.receipts import SpanTask
from tokenmill.jobs.spans import spans_of
from tokenmill.jobs.storage import SharedDisk
from tokenmill.readers import records
from tokenmill.readers.inputs import find_inputs


class Seen(Bookmark, frozen=True):
    lines: list[int]


class Nothing(msgspec.Struct):
    pass


def run(paths, journal, stop_after):
    inputs = find_inputs(paths)
    _, entry = journal.load(Nothing, Seen) or (None, Seen([]))
    lines = list(entry.lines)

    def report(*_):
        if len(lines) > stop_after:
            raise KeyboardInterrupt

    sink = SimpleNamespace(open=lambda: None, finish=lambda: None, close=lambda: None)
    sink.add = lambda done: lines.extend(done.result.lines)
    sink.snapshot = lambda: (Seen(list(lines)), [])
    sink.worth_keeping, sink.report = lambda: True, report
    sink.resumable = lambda hurried: True
    journal.begin(Nothing())
    stamps = [each.stamp() for each in inputs]
    reading = Pass(inputs, stamps, records.Wanted(("text",)), "fail", journal, entry)
    reading.run(reading.on_threads(lambda block: block.decode(), 2, "decoded"), sink)
    return len(entry.lines), lines


def test_an_interrupted_pass_gives_each_line_once(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 256)
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", ["text"] * 200) for name in "ab"]
    with closing(Journal(str(tmp_path / "out"))) as journal:
        with pytest.raises(KeyboardInterrupt):
            run(paths, journal, 250)
        kept, lines = run(paths, journal, 10_000)
    assert 250 < kept < 400
    assert lines == [*range(1, 201)] * 2


def test_no_span_is_numbered_after_one_that_cannot_be_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 5000)
    path = tmp_path / "in.txt"
    path.write_text(("a" * 99 + "\n") * 3000 + "b" * 20_000 + "\n" + "c\n" * 200_000)
    (source,), wanted, errors = find_inputs(path), records.Wanted(("text",)), []
    tasks = (
        (0, SpanTask(source, None, span, wanted, SharedDisk(), str(tmp_path / "none")))
        for span in spans_of(source, wanted, None, 140_000)
    )
    cluster = SimpleNamespace(in_order=lambda function, calls: (function(*each) for each in calls))
    assert [task.lines_before for _, task in _numbered(cluster, tasks, errors)] == [0, 1400, 2800]
    assert "longer than the limit" in str(errors[0])
