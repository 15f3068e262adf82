"""Inputs, corpora and runs on a real S3 server. One module, so that one server is started."""

import gzip
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
from flaky_proxy import FlakyProxy
from reading import as_tar, as_zip, read
from s3_server import KEY, SECRET, s3, s3_server  # noqa: F401
from support import corpus_bytes, make_corpus, run_cli, tiny_tokenizer, write_corpus, write_jsonl

import tokenmill as tm
from tokenmill.core import remote, retries, uploads
from tokenmill.core.errors import ConfigError, DataError, StorageError, TokenmillError
from tokenmill.corpus import (
    cached_window,
    manifest,
    remote_arrays,
    remote_shards,
    summed,
    verification,
)
from tokenmill.corpus import chunk_cache as chunk_cache_module
from tokenmill.corpus.chunk_cache import chunk_cache
from tokenmill.jobs import spans
from tokenmill.loader import fetch_ahead
from tokenmill.order import documents as document_order
from tokenmill.order import stream
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.names import files_named
from tokenmill.readers.records import InputPosition, Wanted
from tokenmill.runs.mirror import fetch_run, mirror_run

# ruff: noqa: F811 - fixtures are imported, then named as arguments.

MIB = 1 << 20
TEXTS = [f"Document {number} says {'hello ' * (number % 17)}" for number in range(200)]


@pytest.fixture(autouse=True)
def machine(s3, tmp_path, monkeypatch):
    """Call it to move to a machine that has nothing cached."""
    numbers = count()

    def move():
        monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / f"cache{next(numbers)}"))
        chunk_cache.cache_clear()

    move()
    yield move
    chunk_cache.cache_clear()


@pytest.fixture
def reads(monkeypatch):
    """The URL and the first byte of each request for content."""
    seen, read = [], remote._read

    def watched(fs, path, url, found, start, stop):
        seen.append((url, start))
        return read(fs, path, url, found, start, stop)

    monkeypatch.setattr(remote, "_read", watched)
    return seen


@pytest.fixture
def proxy(s3_server):
    """It counts. A test says what is to fail."""
    target = s3_server.environment["AWS_ENDPOINT_URL"]
    with FlakyProxy(target, delay=0, failure_rate=0).running() as running:
        yield running


@pytest.fixture(scope="module")
def big(s3_server, tmp_path_factory):
    """A local corpus of 12 MiB with masks, whose index has two chunks, and its copy's URL."""
    random = np.random.default_rng(0)
    ends = np.cumsum(random.integers(0, 200, 60_000))
    ids = random.integers(0, 500, ends[-1])
    path = tmp_path_factory.mktemp("big") / "big"
    local = write_corpus(path, np.split(ids, ends[:-1]), 500, 0, np.split(ids % 2, ends[:-1]))
    return local, tm.merge(local, f"{s3_server.url()}/big").path


def build(source, prefix, **options):
    return tm.preprocess(source, prefix, tiny_tokenizer(), append_eod=True, **options)


def documents(corpus):
    return [ids.tolist() for ids in corpus]


def batches(corpus, number):
    loader = tm.Loader(corpus, tm.Causal(64), batch_size=4, seed=1)
    return [{k: np.asarray(v).tolist() for k, v in b.items()} for b in islice(loader, number)]


def cached_bytes():
    return sum(file.stat().st_size for file in chunk_cache().folder.glob("[!.]*"))


def test_names_mean_what_they_mean_on_a_disk(s3, tmp_path):
    for name in ("a.jsonl", "a/z.jsonl", "a/b/c.txt", "b.txt", ".hidden", "README.md", "_x/y.txt"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("x")
        remote.write(f"{s3}/in/{name}", b"x")
    remote.write(f"{s3}/inner", b"x")
    for pattern in ("in", "in/", "in/*.jsonl", "in/**/*.txt", "in/a*", "in/?.txt", "in/b.txt"):
        local = [
            path.removeprefix(str(tmp_path)) for path, *_ in files_named(f"{tmp_path}/{pattern}")
        ]
        assert [url.removeprefix(s3) for url, *_ in files_named(f"{s3}/{pattern}")] == local
    with pytest.raises(StorageError, match="no object matches"):
        files_named(f"{s3}/in/*.csv")


def test_archives_are_read_from_objects(s3):
    remote.write(f"{s3}/a.zip", as_zip({"inner.tgz": as_tar({"a.txt": "a", "b.txt": "b"}, "gz")}))
    assert read(s3) == read(f"{s3}/a.zip::*.txt") and len(read(f"{s3}/*.zip::*b.txt")) == 1
    assert [text for _, text in read(s3)] == ["a", "b"]


def test_a_listing_has_all_its_pages(s3, s3_server):
    names = [f"{number:04}.txt" for number in range(1003)]  # A page has 1,000.
    fs, path = remote.filesystem(s3)
    s3_server.touch(f"{path}/{name}" for name in names)
    bucket, folder = path.split("/")
    assert fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{folder}/")["IsTruncated"]
    assert [url for url, *_ in files_named(s3)] == [f"{s3}/{name}" for name in names]
    assert sorted(remote.listing(s3)) == names


def test_a_large_file_goes_up_in_parts(s3, tmp_path):
    content = np.random.default_rng(0).bytes(33 * MIB)
    (tmp_path / "file").write_bytes(content)
    remote.upload(tmp_path / "file", f"{s3}/file")
    assert remote.stat(f"{s3}/file").version.endswith("-3")  # The ETag counts the parts.
    assert remote.read(f"{s3}/file") == content


def test_an_input_resumes_by_range_and_is_stamped_by_content(s3, reads):
    line = json.dumps({"text": "word " * 200}).encode() + b"\n"
    remote.write(url := f"{s3}/in.jsonl", line * 9000)
    (source,) = find_inputs(url)
    stops = [block.stop for block in source.blocks(["text"], InputPosition())]
    stamp = source.stamp()
    reads.clear()
    assert [block.stop.lines for block in source.blocks(["text"], stops[-2])] == [9000]
    assert len(reads) <= 3 and reads[-1][1] > 4 * MIB
    with remote.open_file(url) as file:
        file.read(1)
        remote.write(url, line.replace(b"word", b"ward") * 9000)
        with pytest.raises(StorageError, match="changed while it was read"):
            file.read()
    assert source.stamp() != stamp


def test_a_build_equals_a_local_one_and_follows_the_same_rules(s3, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tokenmill")
    local = make_corpus(tmp_path, TEXTS)
    remote.upload(tmp_path / "corpus.jsonl", source := f"{s3}/in.jsonl")
    (corpus,) = build(source, f"{s3}/web").corpora
    for end, content in corpus_bytes(local.path).items():
        assert remote.read(f"{corpus.path}.{end}") == content
    assert corpus.origin(7) == (source, 8)
    assert corpus.tokenizer.fingerprint == local.tokenizer_fingerprint
    assert not [file for file in (remote.cache_folder() / "work").rglob("*") if file.is_file()]
    for command in ("inspect", "verify"):
        assert run_cli(command, corpus.path).returncode == 0
    assert build(source, f"{s3}/web").engine is None

    remote.upload(write_jsonl(tmp_path / "other.jsonl", TEXTS[:50]), source)
    with pytest.raises(ConfigError, match="--overwrite"):
        build(source, f"{s3}/web")
    (corpus,) = build(source, f"{s3}/web", overwrite=True, shard_tokens=1000).corpora
    assert not remote.exists(f"{corpus.path}.bin")
    more = write_jsonl(tmp_path / "more.jsonl", TEXTS[50:])
    (corpus,) = build(more, f"{s3}/web", append=True).corpora
    assert corpus.fingerprint == local.fingerprint and batches(corpus, 9) == batches(local, 9)
    assert (
        corpus_bytes(tm.merge(corpus.path, tmp_path / "back").path)["bin"]
        == (corpus_bytes(local.path)["bin"])
    )
    assert documents(tm.Corpus(corpus.path, in_memory=True)) == documents(local)
    written = caplog.text + remote.read(f"{corpus.path}.json").decode()
    assert KEY not in written and SECRET not in written


def test_a_replaced_corpus_never_opens_mixed(s3, tmp_path, monkeypatch):
    """The upload is broken before each of its changes in turn, and then taken up again."""
    old = write_corpus(tmp_path / "old", [[1, 2], [3]], 9, masks=[[1, 0], [1]])
    new = write_corpus(tmp_path / "new", [[4, 5], [6]], 9, masks=[[0, 1], [1]])
    url, lock, allowed, outcomes = tm.merge(old, f"{s3}/c").path, threading.Lock(), [], []

    def rationed(change):
        def call(*arguments):
            if str(arguments[0]).endswith(".publishing"):
                return change(*arguments)
            with lock:
                if not allowed:
                    raise StorageError("broken")
                allowed.pop()
            return change(*arguments)

        return call

    for name in ("upload", "remove", "replace"):
        monkeypatch.setattr(remote, name, rationed(getattr(remote, name)))
    for changes in [0] + [1] * 20:
        allowed[:] = [1] * changes
        try:
            done = tm.merge(new, url, overwrite=True)
            break
        except StorageError:
            try:
                outcomes.append(tm.Corpus(url).fingerprint)
            except DataError:
                outcomes.append(None)
    assert outcomes[0] == old.fingerprint and set(outcomes[1:]) == {None} and len(outcomes) > 10
    assert documents(done) == documents(new) and done.verify()


@pytest.mark.parametrize("whole_index", [True, False])
def test_reads_fetch_only_their_chunks(big, reads, monkeypatch, whole_index):
    local, url = big
    if not whole_index:
        monkeypatch.setattr(remote_shards, "WHOLE_INDEX_BYTES", 0)
    corpus = tm.Corpus(url)
    assert not [each for each in reads if each[0].endswith((".bin", ".mask"))]
    assert corpus[-5].tolist() == local[-5].tolist()
    assert {**corpus.describe(), "path": 0, "pairs": 0}["lengths"] == local.describe()["lengths"]
    assert len([each for each in reads if each[0].endswith(".bin")]) == 3  # For three samples.
    every = np.arange(len(local) + 1)
    assert np.array_equal(corpus.token_offsets(every), local.token_offsets(every))
    assert np.array_equal(corpus.select([9, 3]).sequence_lengths(), [len(local[9]), len(local[3])])
    assert batches(corpus, 20) == batches(local, 20)
    assert corpus.verify() == local.verify()


def test_the_loader_fetches_coming_batches_side_by_side(big, monkeypatch):
    corpus, read = tm.Corpus(big[1]), remote.read
    together = threading.Barrier(6, timeout=20)  # More than the one row of a batch can need.
    turns = count()

    def meeting(*arguments):
        if next(turns) < together.parties:
            together.wait()
        return read(*arguments)

    monkeypatch.setattr(remote, "read", meeting)
    next(tm.Loader(corpus, tm.Causal(64), batch_size=1, seed=1, prefetch=0))
    assert not together.broken


def _read_in_child(corpus, expected):
    assert batches(corpus, 2) == expected


def test_processes_share_a_bounded_cache(big, monkeypatch):
    local, url = big
    monkeypatch.setenv("TOKENMILL_CACHE_GB", str(5 * MIB / 1e9))
    corpus, expected = tm.Corpus(url), batches(local, 2)
    pickled = pickle.dumps(corpus)
    assert len(pickled) < 2000
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=_read_in_child, args=(each, expected))
        for each in (corpus, pickle.loads(pickled))
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]
    assert 0 < cached_bytes() <= 7 * MIB  # Of 18; each process may be a chunk over.


def test_a_damaged_chunk_is_named_and_a_damaged_copy_is_fetched_again(big, s3, reads):
    local, url = big[0], tm.merge(big[0], f"{s3}/c").path
    tm.Corpus(url)[3]
    for file in chunk_cache().folder.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    chunk_cache.cache_clear()
    before = tm.Corpus(url)
    assert before[3].tolist() == local[3].tolist()

    content = bytearray(corpus_bytes(local.path)["bin"])
    content[2 * MIB + 5] ^= 1
    remote.write(f"{url}.bin", bytes(content))
    span = np.array([MIB]), np.array([MIB + 9])
    with pytest.raises(DataError, match=r"c\.bin is damaged: chunk 2 "):
        tm.Corpus(url).read(*span)
    with pytest.raises(DataError, match="replaced while in use"):
        before.read(*span)
    with pytest.raises(DataError, match=r"chunk 2 .* it holds documents"):
        tm.Corpus(url).verify()


def test_a_bare_pair_opens_and_a_wrong_name_gets_a_hint(s3, tmp_path):
    local = write_corpus(tmp_path / "pair", [[1, 2, 3], [4]])
    for end in ("bin", "idx"):
        remote.upload(f"{local.path}.{end}", f"{s3}/pair.{end}")
    assert documents(tm.Corpus(f"{s3}/pair.bin")) == [[1, 2, 3], [4]]
    with pytest.raises(DataError, match=f"Did you mean {s3}/pair"):
        tm.Corpus(f"{s3}/pai")


def test_a_folder_of_corpora_merges_and_a_pair_opens_without_a_listing(s3, tmp_path, monkeypatch):
    for name, ids in {"b": [3], "a": [1, 2]}.items():
        tm.merge(write_corpus(tmp_path / name, [ids], 9), f"{s3}/parts/{name}")
    for _ in range(2):
        assert documents(tm.merge(f"{s3}/parts", f"{s3}/parts/all")) == [[1, 2], [3]]
    monkeypatch.setattr(remote, "listing", pytest.fail)
    assert documents(tm.Corpus(f"{s3}/parts/b")) == [[3]]


def test_record_files_are_read_from_a_url(s3, tmp_path):
    tm.write_tfrecords(tmp_path / "a", [b"one", b"two"])
    remote.upload(tmp_path / "a", f"{s3}/a")
    remote.write(f"{s3}/b.txt", "\ufeffthree\nfour".encode())
    records = tm.RecordFiles([f"tfrecord:{s3}/a", f"text:{s3}/*.txt"])
    assert list(records) == list(pickle.loads(pickle.dumps(records)))
    assert list(records) == [b"one", b"two", "three", "four"]


def test_a_server_that_stops_is_waited_for_and_then_named(big, s3_server, monkeypatch, caplog):
    local, corpus = big[0], tm.Corpus(big[1])
    loader = tm.Loader(corpus, tm.Causal(64), batch_size=4, seed=1)
    assert corpus[1].tolist() == local[1].tolist()
    s3_server.stop()
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0.2")
    with pytest.raises(StorageError, match=r"big\.\w+: the store still fails after 0.2 s"):
        next(loader)
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "60")
    chunk_cache.cache_clear()  # Requests that are under way still have the short patience.
    failed = threading.Event()
    monkeypatch.setattr(retries, "_quiet_until", 0.0)
    monkeypatch.setattr(retries._log, "filters", [lambda _: failed.set() or True])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(corpus.__getitem__, -1)
        assert failed.wait(20)
        s3_server.start()
        assert waiting.result().tolist() == local[-1].tolist()
    assert {k: np.asarray(v).tolist() for k, v in next(loader).items()} == batches(local, 1)[0]
    assert "Trying again" in caplog.text and KEY not in caplog.text and SECRET not in caplog.text


def test_keys_and_buckets_are_checked_first_and_keys_are_never_shown(s3, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    with pytest.raises(StorageError, match="s3://absent: no such object or bucket"):
        build(source, "s3://absent/web")
    for url in (f"s3://{KEY}:{SECRET}@bucket/a", f"s3://a:b/{SECRET}@bucket/a", f"{s3}?key={KEY}"):
        for result in (run_cli("inspect", url), run_cli("trace", url, "--step", 1)):
            assert "holds a user name or a key" in result.stderr
            assert KEY not in result.stderr and SECRET not in result.stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(StorageError, match="access is denied") as refusal:
        build(source, f"{s3}/web")
    assert "a-wrong-secret" not in str(refusal.value)


def add_checkpoint(folder, step):
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    (checkpoint := folder / f"checkpoints/step-{step:08}").mkdir(parents=True)
    (checkpoint / "weights").write_text(str(step))


def test_a_mirror_counts_only_once_committed(s3, machine, monkeypatch):
    add_checkpoint(first := fetch_run(s3), 1)
    mirror_run(first)
    add_checkpoint(first, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(remote, "replace", lambda *_: 1 / 0)
        mirror_run(first)
    with monkeypatch.context() as patch:
        patch.setenv("TOKENMILL_CACHE", str(first.parents[3] / "second"))
        second = fetch_run(s3)
        assert [path.read_text() for path in second.glob("checkpoints/*/*")] == ["1"]
        add_checkpoint(second, 3)
        mirror_run(second)
    assert sorted(remote.listing(s3, deep=True)) == [
        "checkpoints/step-00000003/weights",
        "mirror.json",
    ]
    with pytest.raises(TokenmillError, match="changed by another machine"):
        mirror_run(first)
    assert [path.name for path in fetch_run(s3).glob("checkpoints/*")] == ["step-00000003"]
    remote.write(f"{s3}/checkpoints/step-00000003/weights", b"4")
    machine()
    with pytest.raises(DataError, match="fails its checksum"):
        fetch_run(s3)
    with pytest.raises(ConfigError, match=r"no mirror\.json"):
        fetch_run(f"{s3}/checkpoints")


def test_a_run_goes_on_from_its_url_on_a_fresh_machine(s3, tmp_path, machine):
    corpus = build(write_jsonl(tmp_path / "in.jsonl", TEXTS), f"{s3}/web").corpora[0]
    settings = {"data.train": corpus.path, "data.seq_length": 16, "data.batch_size": 2}
    settings |= {"data.split": "9,1,0", "train.schedule": "constant", "train.warmup_steps": 0}
    settings |= {"train.checkpoint_every": 1, "train.keep_checkpoints": 1, "train.keep_best": False}

    def losses(folder):
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["loss"] for line in lines if "lr" in line}

    tm.run_experiment("lm.gpt.Tiny", tmp_path / "run", settings | {"train.steps": 4})
    for steps in (2, 4):
        tm.run_experiment("lm.gpt.Tiny", url := f"{s3}/run", settings | {"train.steps": steps})
        machine()
    assert len(losses(tmp_path / "run")) == 4 and losses(fetch_run(url)) == losses(tmp_path / "run")
    kept = {name.split("/")[0] for name in remote.listing(f"{url}/checkpoints", deep=True)}
    assert kept == {"step-00000004"}
    assert tm.trace(url, 3)[0][0].path == str(tmp_path / "in.jsonl")
    texts = [tm.generate(run, "Document", max_new_tokens=4) for run in (url, tmp_path / "run")]
    assert texts[0] == texts[1]


def fail_once(proxy, *parts):
    """The first request whose path holds one of `parts` gets a 500."""
    left = list(parts)

    def refuse(exchange):
        for part in left:
            if part in exchange.path:
                left.remove(part)
                return 500

    proxy.refuse = refuse


def test_only_the_part_or_the_page_that_failed_is_repeated(
    s3, s3_server, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * MIB)  # S3's least.
    (tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(11 * MIB))
    fail_once(proxy, "partNumber=2", "partNumber=3", "continuation-token")
    remote.upload(tmp_path / "file", f"{s3}/file")
    assert proxy.sent_bytes("partNumber") == 17 * MIB and remote.read(f"{s3}/file") == content
    s3_server.touch(f"{remote.filesystem(s3)[1]}/{number}" for number in range(1000))
    assert len(remote.listing(s3)) == 1001 and proxy.count("GET", "list-type") == 3


def test_a_file_that_grows_goes_up_as_it_was(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * MIB)

    def grow(exchange):
        with open(tmp_path / "log", "ab") as log:
            log.write(b"more")

    proxy.refuse = grow
    for size in (10, 6 * MIB):
        (tmp_path / "log").write_bytes(bytes(size))
        remote.upload(tmp_path / "log", f"{s3}/log")
        assert remote.read(f"{s3}/log") == bytes(size)


def test_a_store_that_stays_down_is_named_and_the_same_call_goes_on(s3, big, proxy, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * MIB)
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0.2")
    proxy.refuse = lambda each: 503 if "c.bin" in each.path and "Number=3" in each.path else None
    with pytest.raises(StorageError, match=r"c\.bin: the store still fails .*SlowDown"):
        tm.merge(big[0], f"{s3}/c")
    proxy.refuse = lambda each: None
    proxy.exchanges.clear()
    corpus = tm.merge(big[0], f"{s3}/c")
    assert proxy.count("PUT", "c.bin") == 1 and proxy.count("PUT", "c.mask") == 0
    assert corpus.verify() and not remote.exists(f"{s3}/c.publishing")


def test_a_build_goes_on_when_its_input_is_back(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0.2")
    for name in ("a", "b", "c"):
        remote.upload(write_jsonl(tmp_path / "in.jsonl", TEXTS), f"{s3}/in/{name}.jsonl")
    proxy.refuse = lambda each: 500 if each.method == "GET" and "c.jsonl" in each.path else None
    with pytest.raises(StorageError, match=r"c\.jsonl: the store still fails .*InternalError"):
        build(f"{s3}/in", tmp_path / "web")
    proxy.refuse = lambda each: None
    (corpus,) = build(f"{s3}/in", tmp_path / "web").corpora
    assert len(corpus) == 3 * len(TEXTS) and proxy.count("GET", "a.jsonl") == 1


def test_small_inputs_are_fetched_side_by_side_and_once(s3, proxy, tmp_path):
    for number in range(6):
        remote.upload(write_jsonl(tmp_path / "in.jsonl", TEXTS), f"{s3}/in/{number}.jsonl")
    together, turns = threading.Barrier(4, timeout=20), count()

    def meet(exchange):
        if "range" in exchange.headers and next(turns) < together.parties:
            together.wait()

    proxy.refuse = meet
    assert len(build(f"{s3}/in", tmp_path / "web").corpora[0]) == 6 * len(TEXTS)
    assert (
        not together.broken and proxy.count("GET", ".jsonl") == proxy.count("HEAD", ".jsonl") == 6
    )


def test_a_glob_lists_only_what_it_can_match(s3, proxy):
    for name in ("a1.jsonl", "a2/deep.txt", "b.jsonl", "huge/a3.jsonl"):
        remote.write(f"{s3}/{name}", b"x")
    folder = s3.removeprefix("s3://bucket/")
    assert [each.path for each in files_named(f"{s3}/a*.jsonl")] == [f"{s3}/a1.jsonl"]
    assert proxy.count("GET") == proxy.count("GET", f"prefix={folder}/a&") == 1
    assert len(files_named(f"{s3}/*.jsonl")) == 2
    assert proxy.count("GET") == proxy.count("GET", "delimiter=/") == 2


def random_texts(count):
    random = np.random.default_rng(0)
    return [random.bytes(1000).hex() for _ in range(count)]


def test_a_compressed_input_comes_once_in_few_requests(s3, proxy):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in random_texts(8000))
    remote.write(url := f"{s3}/in.jsonl.gz", packed := gzip.compress(lines.encode(), 0))
    proxy.exchanges.clear()
    fail_once(proxy, ".gz")
    (source,) = find_inputs(url)
    assert [block.stop.lines for block in source.blocks(["text"], InputPosition())][-1] == 8000
    ranges = [each for each in proxy.exchanges if each.method == "GET"]
    assert sum(each.fetched for each in ranges) == len(packed) and len(ranges) <= 6
    assert all("if-match" in each.headers for each in ranges) and proxy.count("HEAD") <= 3


@pytest.mark.parametrize("rows_in_group", [500, 6000])
def test_only_the_wanted_columns_of_parquet_are_fetched(s3, proxy, tmp_path, rows_in_group):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    texts = random_texts(6000)
    table = pa.table({"html": texts, "text": texts, "text2": texts})
    pq.write_table(table, tmp_path / "in.parquet", rows_in_group, compression="none")
    remote.upload(tmp_path / "in.parquet", url := f"{s3}/in.parquet")
    needed = (tmp_path / "in.parquet").stat().st_size / 3
    (source,) = find_inputs(url)
    blocks = source.blocks(["text"], InputPosition())
    assert [text for block in blocks for text in block.decode().columns["text"]] == texts
    assert proxy.fetched_bytes(".parquet") < 1.03 * needed and proxy.count("GET", ".parquet") < 16
    if rows_in_group == 500:  # A task on Ray stops before the file does.
        proxy.exchanges.clear()
        list(spans.blocks_of(source, spans.Span("rows", 2000, 4000, 1), Wanted(("text",)), 0))
        assert proxy.fetched_bytes(".parquet") < 0.55 * needed


def test_only_one_of_two_writers_replaces_an_object(s3, proxy, s3_server):
    url, rivals = f"{s3}/file", [b"first", b"second"]

    def rival_writes(exchange):
        if {"if-match", "if-none-match"} & exchange.headers.keys() and rivals:
            remote.write(url, rivals.pop(0))

    proxy.refuse = rival_writes
    assert not remote.replace(url, None, b"ours") and not remote.replace(url, b"first", b"ours")
    assert remote.read(url) == b"second" and remote.replace(url, b"second", b"ours")
    proxy.refuse = lambda each: 501 if "if-match" in each.headers else None  # An older store.
    assert remote.replace(url, b"ours", b"last") and remote.read(url) == b"last"


@pytest.mark.parametrize("append", [False, True])
def test_a_corpus_that_another_machine_wrote_meanwhile_stays(s3, tmp_path, machine, append):
    if append:
        build(iter(TEXTS[:5]), f"{s3}/web", shard_tokens=1000)

    def texts():
        yield from TEXTS[:20]
        machine()
        with ThreadPoolExecutor() as pool:
            theirs.append(
                pool.submit(build, iter(TEXTS[50:60]), f"{s3}/web", append=append).result()
            )
        yield from TEXTS[20:30]

    theirs = []
    with pytest.raises(TokenmillError, match="Another machine wrote"):
        build(texts(), f"{s3}/web", append=append)
    corpus = tm.Corpus(f"{s3}/web_text_document")
    assert len(corpus) == 10 + 5 * append and corpus.verify()


def test_two_machines_do_not_send_corpora_to_one_place_at_once(s3, tmp_path, machine, monkeypatch):
    ours, theirs = (write_corpus(tmp_path / f"c{n}", [[n, 2], [3]], 9) for n in (0, 1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(remote, "upload", lambda *_: 1 / 0)
        tm.merge(theirs, f"{s3}/c")
    machine()
    with pytest.raises(TokenmillError, match=r"Another machine is sending.*c\.publishing"):
        tm.merge(ours, f"{s3}/c")
    machine()  # The same corpus may come from anywhere.
    assert documents(tm.merge(theirs, f"{s3}/c")) == documents(theirs)


def test_a_second_machine_sends_no_checkpoint_into_the_first_ones(s3, proxy, machine, monkeypatch):
    add_checkpoint(first := fetch_run(s3), 1)
    mirror_run(first)
    caches = [os.environ["TOKENMILL_CACHE"]]
    machine()
    for folder in (first, second := fetch_run(s3)):
        add_checkpoint(folder, 2)
    (first / "checkpoints/step-00000002/weights").write_text("another")
    upload, refusals = remote.upload, []

    def while_the_first_saves(*arguments):
        monkeypatch.setattr(remote, "upload", upload)
        upload(*arguments)
        with monkeypatch.context() as patch, pytest.raises(TokenmillError) as refusal:
            patch.setenv("TOKENMILL_CACHE", caches[0])
            mirror_run(first)
        refusals.append(str(refusal.value))

    monkeypatch.setattr(remote, "upload", while_the_first_saves)
    mirror_run(second)
    assert "changed by another machine" in refusals[0]
    assert remote.read(f"{s3}/checkpoints/step-00000002/weights") == b"2"


def test_a_run_is_fetched_only_as_far_as_it_is_read(s3, proxy, tmp_path, machine):
    settings = {"data.train": make_corpus(tmp_path, TEXTS).path, "data.seq_length": 16}
    settings |= {"data.batch_size": 2, "data.split": "9,1,0", "train.schedule": "constant"}
    settings |= {"train.warmup_steps": 0, "train.checkpoint_every": 1, "train.keep_best": False}
    settings |= {"train.keep_checkpoints": 3, "theta.ema_decay": 0.9}
    tm.run_experiment("lm.gpt.Tiny", url := f"{s3}/run", settings | {"train.steps": 3})

    def fetched_by(call, *arguments, **options):
        machine()
        proxy.exchanges.clear()
        call(*arguments, **options)
        paths = [each.path for each in proxy.exchanges if each.status == 206]
        return {
            path.partition("/run/")[2].removeprefix("checkpoints/step-0000000") for path in paths
        }

    assert fetched_by(tm.trace, url, 2) == {"config.json", "data.json", "metrics.jsonl"}
    small = {"config.json", "data.json", "3/checksums.json", "3/state.json", "3/model.json"}
    assert fetched_by(tm.load_model, url) == {*small, "3/model.safetensors"}
    assert "2/model.safetensors" in fetched_by(tm.load_model, f"{url}/checkpoints/step-00000002")
    exported = fetched_by(tm.export, url, tmp_path / "export", ema=True)
    assert {"3/task.safetensors", "tokenizer/tokenizer.json"} < exported
    assert "3/optimizer.safetensors" not in exported
    resumed = fetched_by(tm.run_experiment, "lm.gpt.Tiny", url, settings | {"train.steps": 4})
    assert {name[0] for name in resumed if name[0].isdecimal()} == {"3"}
    kept = {name.split("/")[0][-1] for name in remote.listing(f"{url}/checkpoints", deep=True)}
    assert kept == {"2", "3", "4"}
    assert "2/model.safetensors" in fetched_by(tm.load_model, f"{url}/checkpoints/step-00000002")


@pytest.fixture
def small_windows(monkeypatch):
    """Blocks of half a chunk, as at full size, and windows of sixteen of them."""
    for module in (
        manifest,
        summed,
        verification,
        remote_arrays,
        cached_window,
        chunk_cache_module,
    ):
        monkeypatch.setattr(module, "CHUNK_BYTES", 16 << 10)
    monkeypatch.setattr(stream, "_MAX_BLOCK_TOKENS", 4096)
    monkeypatch.setattr(stream, "_WINDOW_BLOCKS", 16)
    monkeypatch.setattr(fetch_ahead, "_ROWS_BETWEEN_LOOKS", 32)
    monkeypatch.setattr(document_order, "_BLOCK_TOKENS", 4096)
    monkeypatch.setattr(document_order, "_WINDOW_BLOCKS", 16)
    monkeypatch.setenv("TOKENMILL_CACHE_GB", str(2.1 * 16 * 8192 / 1e9))


@pytest.mark.parametrize("packing", ["stream", "whole"])
def test_a_cache_of_two_windows_fetches_each_block_once_and_ahead(
    s3, proxy, tmp_path, small_windows, packing
):
    ids = np.random.default_rng(0).integers(0, 500, 6 * 16 * 4096 + 64)
    local = write_corpus(tmp_path / "c", ids.reshape(-1, 64), 500, 0)
    url = tm.merge(local, f"{s3}/c").path
    chunk_cache.cache_clear()
    loaders = [tm.Loader(x, tm.Causal(64, packing), batch_size=32, epochs=1) for x in (url, local)]
    on_demand = 0
    for step, expected in enumerate(loaders[1]):
        while chunk_cache().num_pending:  # As a training step gives them time.
            time.sleep(0.001)
        before = chunk_cache().downloads
        assert np.array_equal(loaders[0].batch_at(step + 1).input_ids, expected.input_ids)
        on_demand += (chunk_cache().downloads - before) * (step > 32)
        assert np.array_equal(next(loaders[0]).input_ids, expected.input_ids)
    assert proxy.fetched_bytes("c.bin") < 3.5 * 2 * len(ids) and on_demand == 0
    assert cached_bytes() < 1.2 * chunk_cache().limit
