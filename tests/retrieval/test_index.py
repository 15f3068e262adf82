"""Counts and hits equal a plain scan's, and the file is never stale, whole after any kill."""

import logging
import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support import FROZEN, make_corpus, run_cli, tiny_tokenizer, write_corpus, write_jsonl

import tokenmill as tm
from tokenmill.corpus.suffix_file import HEADER_BYTES, SuffixFile
from tokenmill.retrieval import building


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(building, "PIECE_TOKENS", 150)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))


def scan(documents, query):
    return [
        (number, at)
        for number, ids in enumerate(documents)
        for at in range(len(ids))
        if list(ids[at : at + len(query)]) == list(query)
    ]


def places(hits):
    return [(hit.document, hit.start) for hit in hits]


def random_documents(rng, ids, count=120):
    return [rng.choices(ids, k=rng.choice([0, 1, 2, 9, 40])) for _ in range(count)] + [ids[:1]]


def agrees(index, documents, rng, queries=60):
    stream = [n for ids in documents for n in ids]  # So that many queries cross documents.
    for _ in range(queries):
        at = rng.randrange(len(stream))
        query = stream[at : at + rng.choice([1, 2, 3, 5, 12])]
        if rng.random() < 0.2:
            query[rng.randrange(len(query))] += rng.choice([-1, 1, 10**6])
        wanted = scan(documents, query)
        assert index.count(query) == len(wanted), query
        assert places(index.find(query)) == wanted
        assert places(index.find(query, limit=3)) == wanted[:3]
        after = (documents[d][at + len(query) :][:1] for d, at in wanted)
        assert index.next_tokens(query) == Counter(n for each in after for n in each)


@pytest.mark.parametrize("seed", range(40))
def test_suffixes_sort_as_by_comparing(seed):
    rng = random.Random(seed)
    alphabet = rng.choice([1, 2, 3, 50])
    text = [rng.randrange(alphabet) for _ in range(rng.choice([1, 2, 3, 7, 60]))]
    text = (text * rng.choice([1, 1, 9]))[: rng.randrange(1, 500)]
    if seed == 0:  # A Fibonacci word recurses deepest.
        text, before, alphabet = [0, 1], [0], 2
        while len(text) < 900:
            text, before = text + before, text
    suffixes = np.empty(len(text) + 1, np.int32)
    building.sort_suffixes(np.array(text, np.int32), suffixes, alphabet)
    assert suffixes[:-1].tolist() == sorted(range(len(text)), key=lambda at: text[at:])


@pytest.mark.parametrize(
    "ids", [[7], [3, 4], [0, 1, 2, 60_000], [5, 70_000, 70_001], [0, 2**31 - 2, 9]], ids=str
)
def test_ids_are_found_as_by_a_scan(ids, tmp_path):
    rng = random.Random(len(ids))
    documents = random_documents(rng, ids)
    index = tm.Index(write_corpus(tmp_path / "c", documents))
    assert len(SuffixFile.open(index.path).pieces) > 3
    agrees(index, documents, rng)
    first = index.find(ids[:1], limit=1)[0]
    assert (first.path, first.line) == (f"{tmp_path / 'c'}.jsonl", first.document + 1)


@pytest.mark.parametrize("kind", ["shards", "bare", "in memory", "split", "shuffled", "repeats"])
def test_every_kind_of_corpus(kind, tmp_path):
    rng = random.Random(kind)
    corpus = write_corpus(tmp_path / "c", random_documents(rng, [1, 2, 3]), 4)
    if kind == "shards":
        corpus = tm.merge([corpus], tmp_path / "s", shard_tokens=333)
        assert len(corpus.store.shards) > 2
    elif kind == "bare":
        for end in "bin", "idx":
            shutil.copy(tmp_path / f"c.{end}", tmp_path / f"bare.{end}")
        corpus = tm.Corpus(tmp_path / "bare")
        with pytest.raises(tm.TokenmillError, match=r"no tokenizer.*--ids"):
            tm.Index(corpus).count("1 2")
    elif kind == "in memory":
        corpus = tm.Corpus(corpus.path, in_memory=True)
        corpus.forget_files("memory")
    elif kind == "repeats":
        corpus = corpus.select(rng.choices(range(len(corpus)), k=200))
    else:
        corpus = corpus.split("1,2,1", shuffle=kind == "shuffled")[1]
    documents = [ids.tolist() for ids in corpus]
    index = pickle.loads(pickle.dumps(tm.Index(corpus)))
    agrees(index, documents, rng)
    if kind != "bare":
        assert places(index.find("1 2 1")) == scan(documents, [1, 2, 1])
        assert index.count("1 2 1") == len(scan(documents, [1, 2, 1]))


def test_spans_of_ids_are_the_maximal_stretches(tmp_path):
    rng = random.Random(0)
    documents = random_documents(rng, [1, 2, 3])
    index = tm.Index(write_corpus(tmp_path / "c", documents))
    longest = max(documents, key=len)
    ids = rng.choices([1, 2, 3], k=25) + longest + [9] + longest[3:20]
    found = {(a, b) for b in range(len(ids) + 1) for a in range(b - 5) if scan(documents, ids[a:b])}
    wanted = [(a, b) for a, b in sorted(found) if not {(a - 1, b), (a, b + 1)} & found]
    spans = index.spans(ids, min_tokens=6)
    assert [(span.start, span.stop) for span in spans] == wanted and len(wanted) > 3
    for span in spans:
        hits = scan(documents, ids[span.start : span.stop])
        assert (span.count, places(span.hits)) == (len(hits), hits)


def test_one_repeated_token_takes_no_quadratic_time(tmp_path):
    index = tm.Index(write_corpus(tmp_path / "c", [np.full(3_000_000, 5)], 6))
    assert index.count([5] * 1000) == 3_000_000 - 999 == index.count(" ".join("5" * 1000))
    assert places(index.find([5, 5], limit=2)) == [(0, 0), (0, 1)]


@pytest.mark.parametrize("query", ["", [], np.empty(0, int), " ", [1.5], [[1]], b"1", None, ["1"]])
def test_a_query_that_is_empty_or_no_query_is_refused(query, tmp_path):
    index = tm.Index(write_corpus(tmp_path / "c", [[1, 2]], 3))
    for method in index.count, index.find, index.next_tokens:
        with pytest.raises(tm.TokenmillError, match=r"query"):
            method(query)


TEXTS = [f"The mill turns {n} times, and grinds {n * n} sacks." for n in range(80)]


@pytest.fixture
def sorted_pieces(monkeypatch):
    calls, real = [], building._sorted_piece
    monkeypatch.setattr(building, "_sorted_piece", lambda *a: calls.append(a[1]) or real(*a))
    return calls


@pytest.mark.parametrize("shard_tokens", [None, 700])
def test_an_append_indexes_only_what_is_new(shard_tokens, tmp_path, sorted_pieces):
    corpus = make_corpus(tmp_path, TEXTS, shard_tokens=shard_tokens)
    before = tm.Index(corpus)
    more = write_jsonl(tmp_path / "more.jsonl", ["The river is dry."])
    tm.preprocess(more, tmp_path / "corpus", tiny_tokenizer(), append_eod=True, append=True)
    assert "out of date" in run_cli("verify", corpus.path).stdout
    sorted_pieces.clear()
    index = tm.Index(corpus.path)
    assert sorted_pieces == [range(80, 81)]
    assert (index.count("river"), index.count("mill"), before.count("mill")) == (1, 80, 80)
    tm.Index(corpus.path)
    assert len(sorted_pieces) == 1


def test_a_stale_index_is_never_used(tmp_path):
    old = tm.Index(make_corpus(tmp_path, TEXTS))
    new = make_corpus(tmp_path, [x.replace("71", "17") for x in TEXTS], overwrite=True)
    assert (tm.Index(new).count(" 17 "), old.count(" 17 ")) == (2, 1)


def test_a_large_bare_pair_that_changes_between_its_samples_is_indexed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.store._HASH_WHOLE_TOKENS", 0)
    monkeypatch.setattr("tokenmill.corpus.store._PROBES", 2)
    write_corpus(tmp_path / "c", [[1, 2] * 50] * 50)
    for end in "json", "origins":
        os.remove(tmp_path / f"c.{end}")
    fingerprint = tm.Index(tmp_path / "c").corpus.fingerprint
    with open(tmp_path / "c.bin", "r+b") as file:
        file.seek(5000)
        file.write(b"\x00\x00")
    index = tm.Index(tmp_path / "c")
    assert index.corpus.fingerprint == fingerprint and index.count([0]) == 1


KILLED = """
import os, sys
import tokenmill as tm
from tokenmill.retrieval import building
building.PIECE_TOKENS, building._COMMIT_SECONDS, real, calls = 150, 0, building._commit, []
def commit(file, header):
    calls.append(file.flush())
    os._exit(9) if len(calls) == 4 else real(file, header)
building._commit = commit
tm.Index(sys.argv[1])
"""


def test_a_killed_build_goes_on_to_the_same_bytes(tmp_path, sorted_pieces):
    corpus = make_corpus(tmp_path, TEXTS)
    whole = tm.Index(corpus, folder=tmp_path / "other", workers=1).path.read_bytes()
    count = len(sorted_pieces)
    assert subprocess.run([sys.executable, "-c", KILLED, corpus.path]).returncode == 9
    assert tm.Index(corpus).path.read_bytes() == whole
    assert len(sorted_pieces) == 2 * count - 3


def test_any_damage_is_found_and_mended_and_crashes_nothing(tmp_path):
    corpus = make_corpus(tmp_path, TEXTS[:25])
    path = tm.Index(corpus).path
    whole, rng = path.read_bytes(), random.Random(0)
    assert "Search index: all" in run_cli("verify", corpus.path).stdout
    for at in [*range(16, HEADER_BYTES + 80, 7), *rng.sample(range(200, len(whole)), 25)]:
        flipped = whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
        for content in flipped, whole[:at]:
            path.unlink()
            path.write_bytes(content)
            done = run_cli("verify", corpus.path)
            assert done.returncode == 1 and f"{path} is damaged" in done.stderr, at
            assert "tokenmill index" in done.stderr
            tm.Index(corpus).find("ill turns 1")
            assert tm.Index(corpus, check=True).path.read_bytes() == whole


def test_another_programs_file_and_a_later_version_are_left_alone(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path, TEXTS)
    with monkeypatch.context() as later:
        later.setattr("tokenmill.corpus.suffix_file.VERSION", 2)
        path = tm.Index(corpus).path
    with pytest.raises(tm.TokenmillError, match="Upgrade tokenmill"):
        tm.Index(corpus)
    path.write_bytes(b"IxF2")
    with pytest.raises(tm.TokenmillError, match="not a search index"):
        tm.Index(corpus)
    assert path.read_bytes() == b"IxF2"


def test_a_read_only_corpus_is_indexed_in_the_cache(tmp_path, monkeypatch, caplog, sorted_pieces):
    corpus, real = make_corpus(tmp_path / "data", TEXTS), os.access
    # Root may write anywhere, so the system's answer has to be faked.
    monkeypatch.setattr(
        os, "access", lambda path, mode: "data" not in path.parts[-2:] and real(path, mode)
    )
    caplog.set_level(logging.INFO)
    index = tm.Index(corpus)
    assert index.path.is_relative_to(tmp_path / "cache") and "read-only" in caplog.text
    sorted_pieces.clear()
    assert tm.Index(corpus).count("mill") == 80 and not sorted_pieces
    assert not list((tmp_path / "data").glob("*.index*"))


def test_the_frozen_index_opens_unchanged(tmp_path, sorted_pieces):
    shutil.copytree(FROZEN / "index-v1", tmp_path / "v1")
    index = tm.Index(tmp_path / "v1" / "c", check=True)
    assert not sorted_pieces
    agrees(index, [ids.tolist() for ids in index.corpus], random.Random(0))
    assert "Search index: all" in index.corpus.verify()[-1]
