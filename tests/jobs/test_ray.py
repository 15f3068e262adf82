import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import tokenizer_zoo as zoo
from crawl import prose
from ray_cluster import ENVIRONMENT, free_port, ray_cluster
from reading import as_tar, as_zip
from s3_server import WEED, s3, s3_server  # noqa: F401
from support import TOKENMILL, corpus_bytes, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.stores import s3_request
from tokenmill.core.uploads import Upload
from tokenmill.jobs import connection, readiness, spans
from tokenmill.jobs.connection import connect
from tokenmill.prepare.cluster import assembly, driver
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.records import Wanted

os.environ.update(ENVIRONMENT)
pytest.importorskip("ray")
STEP = spans.LEAST_SPAN_BYTES


@pytest.fixture(scope="module")
def address(request):
    if WEED.exists():
        request.getfixturevalue("s3_server")  # First, so that the nodes get its address and keys.
    with ray_cluster() as address, connect(address, None):
        yield address


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", STEP)
    monkeypatch.setattr(assembly, "_RANGE_BYTES", 1 << 20)


def texts(count, seed=0):
    rng = random.Random(seed)
    words = ["the", "mill", "grinds", "été", "水车", "slowly,", "42"]
    return [" ".join(rng.choices(words, k=rng.choice([0, 3, 40, 90]))) for _ in range(count)]


def files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def assert_as_local(address, folder, inputs, **options):
    for name, where in (("local", None), ("ray", address)):
        tm.preprocess(inputs, folder / name / "c", tiny_tokenizer(), ray_address=where, **options)
    local, ray = files(folder / "local"), files(folder / "ray")
    assert sorted(ray) == sorted(local)
    assert [name for name in local if local[name] != ray[name]] == []


def test_archives_give_the_origins_and_the_summary_of_a_local_build(address, tmp_path):
    large = write_jsonl(tmp_path / "large.jsonl", texts(2000))
    inner = as_zip({"a.txt": "one\ntwo", "b.html": "<p>three</p>", "README": "about"})
    members = {"large.jsonl": large.read_bytes(), "inner.zip": inner, "bad.jsonl": "{}"}
    (archive := tmp_path / "a.tar").write_bytes(as_tar(members))
    assert_as_local(address, tmp_path, [large, archive], on_bad_record="skip")
    call = [large, archive], tmp_path / "again", tiny_tokenizer()
    with pytest.raises(DataError, match=r"a\.tar::bad\.jsonl, line 1"):
        tm.preprocess(*call, ray_address=address)
    local, ray = (
        tm.preprocess(*call, ray_address=where, on_bad_record="skip", overwrite=True).summary
        for where in (None, address)
    )
    assert ray == local and "Read 3 files as jsonl." in ray


@pytest.fixture
def inputs(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [json.dumps({"text": text}) for text in texts(3000)]
    rows[700], rows[1500], rows[2900] = "", json.dumps({"text": "long " * 60_000}), "{broken"
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n".join(rows))
    (tmp_path / "b.txt").write_text("\n".join(texts(2000, 1)).replace("42 42", "\r"))
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress("\n".join(rows[:99]).encode()))
    table = pa.table({"text": texts(3000, 2)})
    pq.write_table(table, tmp_path / "d.parquet", row_group_size=500, compression="none")
    (tmp_path / "e.jsonl").touch()
    return sorted(tmp_path.iterdir())


def test_large_inputs_are_cut(inputs):
    cut = [spans.spans_of(FileInput(str(p)), Wanted(("text",)), None, STEP) for p in inputs]
    assert [each[0].kind for each in cut] == ["jsonl", "text", "whole", "rows", "whole"]
    assert [len(each) > 1 for each in cut] == [True, True, False, True, False]


@pytest.mark.parametrize("shard_tokens", [None, 30_000])
def test_every_file_equals_a_local_builds(address, tmp_path, inputs, shard_tokens):
    assert_as_local(address, tmp_path, inputs, on_bad_record="skip", shard_tokens=shard_tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_key": "q", "append_eod": True, "shard_tokens": 100_000},
        {"json_keys": ["q", "text"], "presplit_sentences": True, "shard_tokens": 90_000},
    ],
)
def test_masks_keys_and_sentences(address, tmp_path, options):
    pairs = zip(texts(900), texts(900, 1), strict=True)
    rows = [{"q": q, "text": text.replace(", ", "\n")} for q, text in pairs]
    assert_as_local(address, tmp_path, write_jsonl(tmp_path / "in.jsonl", rows), **options)


@pytest.mark.parametrize("shard_tokens", [None, 200_000])
def test_from_s3_to_s3(address, s3, tmp_path, monkeypatch, shard_tokens):  # noqa: F811
    monkeypatch.setattr(assembly, "_RANGE_BYTES", 5 << 20)  # S3's least.
    monkeypatch.setattr(spans, "SPAN_BYTES", 1 << 20)
    rows = texts(3000) * (1 if shard_tokens else 8)
    remote.upload(write_jsonl(tmp_path / "in.jsonl", rows), source := f"{s3}/in.jsonl")
    options = {"tokenizer": tiny_tokenizer(), "shard_tokens": shard_tokens}
    tm.preprocess(source, tmp_path / "local" / "c", **options)
    if shard_tokens:
        tm.preprocess(iter(["an older corpus"]), f"{s3}/out/c", tiny_tokenizer())
    tm.preprocess(source, f"{s3}/out/c", ray_address=address, overwrite=True, **options)
    local = files(tmp_path / "local")
    assert shard_tokens or len(local["c_text_document.bin"]) > 5 << 20
    assert sorted(remote.listing(f"{s3}/out", deep=True)) == sorted(local)
    assert [name for name in local if remote.read(f"{s3}/out/{name}") != local[name]] == []


def test_a_dropped_upload_blocks_no_rerun(address, s3, tmp_path, monkeypatch):  # noqa: F811
    call = write_jsonl(tmp_path / "in.jsonl", texts(20)), f"{s3}/c", tiny_tokenizer()

    def killed_and_expired(upload):
        s3_request(upload.url, "abort_multipart_upload", UploadId=upload.id)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Upload, "complete", killed_and_expired)
        tm.preprocess(*call, ray_address=address)
    with pytest.raises(tm.TokenmillError, match="dropped its unfinished upload"):
        tm.preprocess(*call, ray_address=address)
    assert tm.preprocess(*call, ray_address=address, overwrite=True).corpora[0].verify()
    remote.write(f"{s3}/c.partial/parts-0/left", b"by a kill just after the commit")
    assert tm.preprocess(*call, ray_address=address).engine is None
    assert not remote.listing(f"{s3}/c.partial", deep=True)


def test_threads_use_nothing_that_ray_staged(address, s3, tmp_path, monkeypatch):  # noqa: F811
    call = write_jsonl(tmp_path / "in.jsonl", texts(20)), f"{s3}/c", tiny_tokenizer()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(driver, "finish", lambda *_: 1 / 0)
        tm.preprocess(*call, ray_address=address)
    monkeypatch.setattr(Upload, "complete", pytest.fail)
    assert tm.preprocess(*call).corpora[0].verify()
    assert not remote.listing(f"{s3}/c.partial", deep=True)


def test_an_engine_that_loads_late_is_named(address, tmp_path):
    sources = [write_jsonl(tmp_path / "in.jsonl", ["1 2 " * 140_000, "3"])]
    built = tm.preprocess(sources, tmp_path / "c", zoo.tokenizer("bert"), ray_address=address)
    assert built.engine == "words"


def test_a_ray_that_cannot_be_kept_local_is_refused(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with ExitStack() as held, pytest.raises(ConfigError, match="start a cluster yourself"):
        connection._keep_to_this_machine(held)


def test_an_embedded_ray_is_kept_to_loopback_and_then_restored(monkeypatch):
    from ray._private import node, ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    before = node.Node.start_api_server, dict(os.environ)
    with ExitStack() as held:
        connection._keep_to_this_machine(held)
        assert node.Node.start_api_server is not before[0]
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert (node.Node.start_api_server, dict(os.environ)) == before
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_the_first_bad_record_is_named(address, tmp_path):
    rows = [{"text": text} for text in texts(3000)]
    rows[1800] = rows[2900] = {"other": 1}
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    with pytest.raises(DataError, match=r"in\.jsonl, line 1801: the key 'text' is missing"):
        tm.preprocess(source, tmp_path / "ray" / "c", tiny_tokenizer(), ray_address=address)
    assert_as_local(address, tmp_path, source, on_bad_record="skip")


def test_workers_see_true_line_numbers(address, tmp_path):
    def is_on_its_line(text):
        frame = sys._getframe()
        while "line" not in frame.f_locals:
            frame = frame.f_back
        return int(text) == frame.f_locals["line"]

    source = write_jsonl(tmp_path / "in.jsonl", [f"{n:200}" for n in range(1, 3001)])
    options = {"ray_address": address, "filter": is_on_its_line}
    assert source.stat().st_size > 3 * STEP
    assert (
        len(tm.preprocess(source, tmp_path / "c", tiny_tokenizer(), **options).corpora[0]) == 3000
    )


def test_a_killed_worker_is_retried(address, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [*texts(1500), "fatal", *texts(500)])
    marks, main = [str(tmp_path / "killed")], [os.getpid()]

    def keep(text):
        if text == "fatal" and os.getpid() not in main and not os.path.exists(marks[0]):
            open(marks[0], "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    assert_as_local(address, tmp_path, source, filter=keep)
    assert os.path.exists(marks[0])


def test_a_wrong_engine_falls_back(address, tmp_path):
    def spoil_the_engine(text):
        frame = sys._getframe()
        while "_engine" not in getattr(frame.f_locals.get("self"), "__dict__", ()):
            frame = frame.f_back
        engine = frame.f_locals["self"]._engine
        if hasattr(engine, "load"):
            engine.load()
            engine.encode = lambda texts: type(engine).encode(engine, [f"x{t}" for t in texts])
        return True

    source = write_jsonl(tmp_path / "in.jsonl", texts(50))
    options = {"ray_address": address, "filter": spoil_the_engine}
    built = tm.preprocess(source, tmp_path / "ray", tiny_tokenizer(), **options)
    local = tm.preprocess(source, tmp_path / "local", tiny_tokenizer())
    assert built.engine == "reference"
    assert corpus_bytes(built.corpora[0].path) == corpus_bytes(local.corpora[0].path)


def test_a_killed_driver_continues(address, tmp_path):
    (tmp_path / "gate.py").write_text(
        "import os, time\n"
        "def keep(text):\n"
        f"    while text == 'wait' and not os.path.exists({str(tmp_path / 'open')!r}):\n"
        "        time.sleep(0.05)\n"
        "    return True\n"
    )
    contents = {"a": texts(50), "b": texts(50, 1), "c": ["wait"]}
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in contents.items()]
    tiny_tokenizer().save(tmp_path / "tokenizer")
    command = [*TOKENMILL, "preprocess", "--input", *sources, "--tokenizer", tmp_path / "tokenizer"]
    command += ["--filter", "gate:keep", "--output-prefix"]
    on_ray = [*command, tmp_path / "ray" / "c", "--ray-address", address]
    parts = tmp_path / "ray" / "c.partial" / "0" / "parts"
    with subprocess.Popen(on_ray, cwd=tmp_path) as process:
        while not all((parts / f"{number}-whole-0-0").exists() for number in (0, 1)):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    (tmp_path / "open").touch()
    os.link(parts / "0-whole-0-0.0.0", tmp_path / "finished")
    (parts / "1-whole-0-0.0.0").write_bytes(b"what a power cut left")

    status = sources[2].stat()
    os.utime(sources[2], ns=(0, 0))
    refused = subprocess.run(on_ray, cwd=tmp_path, capture_output=True, text=True)
    assert "c.jsonl has changed" in refused.stderr
    os.utime(sources[2], ns=(status.st_atime_ns, status.st_mtime_ns))

    links = set()
    with subprocess.Popen(on_ray, cwd=tmp_path) as process:
        while process.poll() is None:
            if (parts.parent / "0-bin").exists():
                links.add((tmp_path / "finished").stat().st_nlink)
            time.sleep(0.001)
    assert 2 in links  # The finished part was still the same file when the parts were joined.
    subprocess.run([*command, tmp_path / "local" / "c"], cwd=tmp_path, check=True)
    assert files(tmp_path / "ray") == files(tmp_path / "local")


def test_what_workers_lack_is_named(address, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", ["text"])
    with source.open() as file, pytest.raises(ConfigError, match=r"node 127.* input /proc/self"):
        private = f"/proc/self/fd/{file.fileno()}"
        tm.preprocess(private, tmp_path / "c", tiny_tokenizer(), ray_address=address)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="cannot use the output's folder"):
        tm.preprocess(source, "/proc/self/cwd/c", tiny_tokenizer(), ray_address=address)
    monkeypatch.setattr(readiness, "__version__", "99")
    with pytest.raises(ConfigError, match="Install tokenmill 99 on every node"):
        tm.preprocess(source, tmp_path / "c", tiny_tokenizer(), ray_address=address)


def test_streams_are_refused(tmp_path):
    for stream in ("-", iter(["text"])):
        with pytest.raises(ConfigError, match="which only this process has"):
            tm.preprocess(stream, tmp_path / "c", tiny_tokenizer(), ray_address="local")


@pytest.mark.parametrize("where", ["closed", "local"])
def test_addresses(tmp_path, where):
    tiny_tokenizer().save(tmp_path / "tokenizer")
    source = write_jsonl(tmp_path / "in.jsonl", texts(20))
    command = [*TOKENMILL, "preprocess", "--input", source, "--tokenizer", tmp_path / "tokenizer"]
    command += ["--output-prefix", tmp_path / "c", "--workers", "1", "--ray-address"]
    address = "local" if where == "local" else f"127.0.0.1:{free_port()}"
    done = subprocess.run([*command, address], capture_output=True, text=True)
    assert ("20 documents" if where == "local" else "Cannot reach Ray") in done.stdout + done.stderr


def test_a_curation_and_its_corpus_are_those_of_threads(address, tmp_path, s3):  # noqa: F811
    pages = [f"Home\n{prose(n % 900)}" + " so" * (n % 2) for n in range(1200)]
    large = write_jsonl(tmp_path / "large.jsonl", [*pages, {"text": 1}, "Short."])
    (archive := tmp_path / "a.tar").write_bytes(
        as_tar({"x.txt": "one", "y.jsonl": large.read_bytes()})
    )
    remote.upload(large, f"{s3}/large.jsonl")
    inputs = [f"{s3}/large.jsonl", archive]
    options = {"rules": "fineweb", "on_bad_record": "skip", "against": [{"q": prose(7)}]}
    local = tm.curate(inputs, tmp_path / "threads", **options)
    assert len(local.counts) == 6
    for output in tmp_path / "spans", f"{s3}/clean":
        assert tm.curate(inputs, output, ray_address=address, **options).summary == local.summary
    assert files(tmp_path / "spans") == files(tmp_path / "threads")
    assert sorted(remote.listing(f"{s3}/clean", deep=True)) == sorted(files(tmp_path / "threads"))
    assert_as_local(address, tmp_path, inputs, curated=f"{s3}/clean")
    assert len(tm.Corpus(tmp_path / "ray/c_text_document")) == local.counts["kept"]
