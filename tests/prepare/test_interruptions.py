"""Kills, failures, reruns and rival builds."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from support import corpus_bytes, numbers_tokenizer, run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.corpus.summed import GrowingFile
from tokenmill.prepare import build as building
from tokenmill.prepare.blocks import BlockTokenizer
from tokenmill.readers import records
from tokenmill.tokenizers.words.engine import WordsEngine

# Builds in blocks of 1 KB, and is killed when it has read the given share of the input.
KILLED_BUILD = """
import os, signal, sys, time
import tokenmill as tm
from tokenmill.jobs import journal
from tokenmill.readers import records
records.BLOCK_BYTES, journal._INTERVAL_SECONDS = 1024, 0
def watch(progress):
    print(progress.bytes_read / progress.total_bytes, flush=True)
    time.sleep(0.002)
    if progress.bytes_read > float(sys.argv[1]) * progress.total_bytes:
        os.kill(os.getpid(), signal.SIGKILL)
tm.preprocess("in.jsonl", "out", "tokenizer", json_keys=["text", "title"], progress=watch)
"""


@pytest.fixture
def source(tmp_path):
    draw = random.Random(0)
    words = ["the", "mill", "grinds", "naïve", "文本", "42", "\n"]
    rows = [" ".join(draw.choices(words, k=draw.randrange(40))) for _ in range(800)]
    tiny_tokenizer().save(tmp_path / "tokenizer")
    return write_jsonl(tmp_path / "in.jsonl", [{"text": row, "title": row[:9]} for row in rows])


def build(source, name="out", **options):
    options = {"json_keys": ["text", "title"], "tokenizer": source.parent / "tokenizer", **options}
    return tm.preprocess(source, source.parent / name, **options)


def contents(built):
    return [(corpus_bytes(c.path), c.store.manifest.counts, c.fingerprint) for c in built.corpora]


def kill_at(source, share):
    """The share of the input at which the killed build began."""
    command = [sys.executable, "-c", KILLED_BUILD, str(share)]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return float(result.stdout.split()[0])


def interrupt(progress):
    if progress.bytes_read > progress.total_bytes / 2:
        raise KeyboardInterrupt


def test_three_kills_inside_one_file_end_in_an_unbroken_builds_bytes(source):
    starts = [kill_at(source, share) for share in (0.3, 0.6, 0.9)]
    assert starts[0] < 0.05 < starts[2]
    with pytest.raises(tm.TokenmillError, match="no corpus"):
        tm.Corpus(source.parent / "out_text_document")
    assert contents(build(source)) == contents(build(source, "whole", workers=1))
    assert not list(source.parent.glob("*.partial")) + list(source.parent.glob("*lock"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tokenizer": numbers_tokenizer(9)}, "the tokenizer has changed"),
        ({"append_eod": True}, "--append-eod was not set and is now True"),
        ({}, r"in\.jsonl has changed"),
    ],
)
def test_an_interrupted_build_refuses_another_call(source, small_blocks, change, named):
    with pytest.raises(KeyboardInterrupt):
        build(source, progress=interrupt)
    if not change:
        before = source.stat()
        source.write_bytes(source.read_bytes().replace(b"mill", b"milk"))
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(tm.TokenmillError, match=f"interrupted build.*{named}.*--overwrite"):
        build(source, **change)
    again = build(source, overwrite=True, **change)
    assert contents(again) == contents(build(source, "whole", **change))


def test_a_repaired_input_is_built_without_further_flags(source, small_blocks):
    good = source.read_bytes()
    source.write_bytes(good + b"{")
    with pytest.raises(tm.TokenmillError, match="line 801"):
        build(source)
    source.write_bytes(good)
    assert len(build(source).corpora[0]) == 800


def test_a_finished_corpus_is_replaced_only_on_request(source):
    first = contents(build(source))
    assert build(source, workers=1, engine="reference").engine is None
    with pytest.raises(tm.TokenmillError, match=r"exists, and --append-eod .*--overwrite"):
        build(source, append_eod=True)
    assert contents(build(source)) == first
    assert contents(build(source, append_eod=True, overwrite=True)) != first


@pytest.mark.parametrize("end", ["bin", "idx", "json"])
def test_somebody_elses_file_is_not_replaced(source, end):
    other = source.parent / f"out_title_document.{end}"
    other.write_text("{}")
    with pytest.raises(tm.TokenmillError, match="did not write it"):
        build(source)
    assert other.read_text() == "{}"


def test_a_failed_overwrite_leaves_the_older_corpus(source, small_blocks):
    built = build(source)
    before = contents(built)
    source.write_bytes(source.read_bytes() + b"{")
    with pytest.raises(tm.TokenmillError, match="line 801"):
        build(source, overwrite=True)
    assert contents(built) == before
    tm.Corpus(built.corpora[0].path).verify()


def test_a_rerun_completes_a_broken_swap(source, monkeypatch):
    build(source)
    real = os.replace

    def stop_before_the_second_index(old, new):
        if str(new).endswith("title_document.idx"):
            raise KeyboardInterrupt
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stop_before_the_second_index)
        build(source, append_eod=True, overwrite=True)
    with pytest.raises(tm.TokenmillError, match="run it again"):
        tm.Corpus(source.parent / "out_title_document")
    monkeypatch.setattr(building, "Staging", None)  # Nothing is tokenized twice.
    again = contents(build(source, append_eod=True, overwrite=True))
    monkeypatch.undo()
    assert again == contents(build(source, "whole", append_eod=True))


def test_two_builds_on_one_prefix_cannot_mix(source):
    refusals = []

    def rival(_):
        with pytest.raises(tm.TokenmillError, match="Another build") as refusal:
            build(source, overwrite=True)
        refusals.append(refusal)

    assert len(build(source, progress=rival).corpora[0]) == 800
    assert refusals


def test_an_input_that_changes_under_the_build_is_an_error(source, small_blocks):
    with pytest.raises(tm.TokenmillError, match="changed during the build"):
        build(source, progress=lambda _: os.utime(source, ns=(0, 0)))


def test_a_full_disk_is_explained_and_the_rerun_goes_on(source):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000));"
    code = f"{limit} from tokenmill.cli.main import run; run()"
    flags = "--input in.jsonl --output-prefix out --tokenizer tokenizer --json-keys text title"
    command = [sys.executable, "-c", code, "preprocess", *flags.split()]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "file size limit" in result.stderr
    assert contents(build(source)) == contents(build(source, "whole"))


def test_a_worker_that_raises_ends_the_build_and_its_threads(source, small_blocks, monkeypatch):
    real = BlockTokenizer.__call__

    def fragile(self, block):
        if block.stop.lines > 400:
            raise MemoryError("in a worker")
        return real(self, block)

    monkeypatch.setattr(BlockTokenizer, "__call__", fragile)
    before = set(threading.enumerate())
    with pytest.raises(tm.TokenmillError, match=r"worker .*in\.jsonl .* out of memory"):
        build(source, workers=4)
    assert not list(source.parent.glob("out_*"))
    assert not [each for each in {*threading.enumerate()} - before if "tokenmill" in each.name]


def test_an_engine_that_differs_is_replaced_by_the_reference(source, monkeypatch, caplog):
    monkeypatch.setattr("tokenmill.tokenizers.words.engine._WORTH_LOADING_BYTES", 0)
    right = build(source, "right")
    assert right.engine != "reference"
    real = WordsEngine.encode
    monkeypatch.setattr(
        WordsEngine, "encode", lambda self, texts: real(self, [t.upper() for t in texts])
    )
    built = build(source)
    assert (built.engine, contents(built)) == ("reference", contents(right))
    assert "Starting over on the reference" in caplog.text


def test_sigterm_keeps_every_block_that_was_written(source):
    script = KILLED_BUILD.replace("SIGKILL", "SIGTERM").replace("= 1024, 0", "= 1024, 1000")
    command = [sys.executable, "-c", script, "0.5"]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")
    assert kill_at(source, 0) > float(result.stdout.split()[-1]) > 0.5
    assert contents(build(source)) == contents(build(source, "whole"))


@pytest.mark.parametrize(
    ("error", "cause"), [(MemoryError(), "ran out of memory"), (SystemError("odd"), "odd")]
)
def test_a_dying_worker_is_named_without_a_traceback(source, monkeypatch, error, cause):
    def die(*_):
        raise error

    monkeypatch.setattr(BlockTokenizer, "__call__", die)
    monkeypatch.chdir(source.parent)
    result = run_cli("preprocess", "--input=in.jsonl", "--output-prefix=o", "--tokenizer=tokenizer")
    assert result.returncode == 1
    assert result.stderr.startswith("error: The worker that tokenized in.jsonl")
    assert cause in result.stderr


def test_a_build_holds_nothing_for_each_document(source, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 8192)

    def held_at_the_end(documents):
        """No block is under way then, so the threads' timing plays no part."""
        write_jsonl(source, ["the mill"] * documents)
        sizes = []

        def measure(progress):
            if progress.bytes_read == progress.total_bytes:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])

        tracemalloc.start()
        try:
            build(source, f"n{documents}", json_keys="text", workers=1, progress=measure)
        finally:
            tracemalloc.stop()
        return sizes[0]

    held_at_the_end(1000)
    few, many = held_at_the_end(16_000), held_at_the_end(62_000)
    assert many < few + 13 * (62_000 - 16_000)


def test_a_slow_disk_holds_the_workers_back(source, monkeypatch):
    write, tokenize, begun, at_the_stall = GrowingFile.write, BlockTokenizer.__call__, [], []

    def stalling(*args):
        if begun and not at_the_stall:
            time.sleep(1)
            at_the_stall.append(len(begun))
        return write(*args)

    monkeypatch.setattr(records, "BLOCK_BYTES", 512)
    monkeypatch.setattr(GrowingFile, "write", stalling)
    monkeypatch.setattr(BlockTokenizer, "__call__", lambda *a: begun.append(1) or tokenize(*a))
    build(source, workers=4)
    assert at_the_stall[0] < len(begun) / 3
