"""Corpora in several pairs, corpora that grow, and kills while one takes another's place."""

import itertools
import os
import random
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import corpus_bytes, numbers_tokenizer, run_cli, write_corpus, write_jsonl

import tokenmill as tm
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

OUT = "out/c_text_document"
TOKENIZER = numbers_tokenizer(10, eod=9)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(0)
    for name in "abc":
        rows = (draw.choices("12345678", k=draw.choice([0, 0, 1, 5, 40])) for _ in range(100))
        write_jsonl(f"{name}.jsonl", [*map(" ".join, rows), "", ""])


def build(names, prefix="out/c", tokenizer=TOKENIZER, **options):
    options = {"append_eod": True, "engine": "reference", "workers": 1, **options}
    return tm.preprocess([f"{name}.jsonl" for name in names], prefix, tokenizer, **options)


def held(path=OUT):
    corpus = tm.Corpus(path)
    corpus.verify()
    return [(ids.tolist(), corpus.origin(number)) for number, ids in enumerate(corpus)]


def files(folder="out"):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def interrupt(progress):
    if progress.bytes_read > progress.total_bytes / 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("size", [1, 100, 2**62])
def test_shards_are_megatron_pairs_that_hold_the_same_documents(size):
    whole, sharded = build("ab", "whole").corpora[0], build("ab", shard_tokens=size).corpora[0]
    assert (held(), sharded.fingerprint) == (held(whole.path), whole.fingerprint)
    pairs = [tm.Corpus(path) for path in sharded.describe()["pairs"]]
    assert [ids.tolist() for pair in pairs for ids in pair] == [ids.tolist() for ids in whole]
    for pair in pairs[:-1]:
        last = [len(ids) for ids in pair if len(ids)][-1]
        assert pair.num_tokens - last < size <= pair.num_tokens
    assert pairs[-1].num_tokens > 0  # Megatron cannot map an empty file.


def test_cuts_depend_on_neither_blocks_nor_interruptions(request):
    build("ab", "whole/c", shard_tokens=100)
    request.getfixturevalue("small_blocks")
    with pytest.raises(KeyboardInterrupt):
        build("ab", shard_tokens=100, progress=interrupt)
    seen = []
    build("ab", shard_tokens=100, progress=seen.append)
    assert seen[0].bytes_read > seen[0].total_bytes / 2
    assert files() == files("whole")


def test_a_shard_never_takes_another_corpus_s_name():
    write_corpus("c_text_document-00001", [[1]])
    with pytest.raises(tm.TokenmillError, match="00001 is another corpus"):
        build("a", "c", shard_tokens=100, overwrite=True)
    build("a", "c")
    assert len(held("c_text_document-00001")) == 1
    with pytest.raises(tm.TokenmillError, match="shard_tokens is 0"):
        build("a", shard_tokens=0)


class Killed(BaseException):
    pass


class Killer:
    """From the chosen change to a folder on, refuses all: no clean-up runs, as after SIGKILL."""

    steps = None

    def __call__(self, event, _):
        if self.steps is not None and event in ("os.rename", "os.remove", "os.rmdir"):
            self.steps -= 1
            if self.steps < 0:
                raise Killed

    def kills(self, steps, action):
        self.steps = steps
        try:
            action()
        except Killed:
            return True
        finally:
            self.steps = None
        return False


@pytest.fixture(scope="module")
def killer():
    sys.addaudithook(hook := Killer())
    return hook


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (None, lambda: build("b", shard_tokens=2, overwrite=True)),
        (2, lambda: build("b", overwrite=True)),
        (2, lambda: build("b", shard_tokens=2, overwrite=True)),
        (1, lambda: build("b", shard_tokens=3, overwrite=True)),
        (None, lambda: build("b", append=True)),
        (2, lambda: build("b", append=True)),
        (None, lambda: tm.merge([OUT, "other"], OUT, overwrite=True)),
    ],
)
def test_a_kill_at_any_step_never_mixes_and_a_rerun_completes(before, change, killer, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_jsonl("a.jsonl", ["1", "2", "3"])
    write_jsonl("b.jsonl", ["4", "5", "6"])  # Of equal sizes, so that a mix would open.
    write_corpus("other", [[7, 9]], vocab_size=10, eod=9)
    build("a", shard_tokens=before)
    old = held()
    shutil.copytree("out", "old")
    change()
    new, expected = held(), files()
    pairs = {Path(pair).name + ".bin" for pair in tm.Corpus(OUT).describe()["pairs"]}
    assert {name for name in expected if name.endswith(".bin")} == pairs
    for step in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        if not killer.kills(step, change):
            break
        corpus = None
        with suppress(tm.TokenmillError):
            corpus = tm.Corpus(OUT)
        assert corpus is None or held() in (old, new)
        assert corpus is not None or not (before and new[:3] == old)  # Old shards stay open.
        assert corpus is not None or not os.path.exists(f"{OUT}.idx")
        change()
        assert files() == expected
    assert step > 10


def test_an_append_to_a_pair_gives_the_bytes_of_one_build():
    whole = build("abc", "whole").corpora[0]
    for name in "abc":
        assert build(name, append=True).engine
    assert (corpus_bytes(OUT), held()) == (corpus_bytes(whole.path), held(whole.path))
    assert tm.Corpus(OUT).describe()["counts"] == whole.describe()["counts"]
    before = files()
    assert [build(name, append=True).engine for name in ("a", "b", "cb")] == [None] * 3
    assert (build("a").engine, files()) == (None, before)


def test_an_append_to_shards_rewrites_none_and_adds_only_new_inputs():
    old = build("a", shard_tokens=100).corpora[0].describe()["pairs"]
    stamps = [os.stat(f"{pair}.bin")[1::7] for pair in old]
    pairs = build("ab", append=True).corpora[0].describe()["pairs"]
    assert [os.stat(f"{pair}.bin")[1::7] for pair in old] == stamps
    assert len(pairs) > len(old) + 2
    assert held() == held(build("ab", "whole").corpora[0].path)


@pytest.mark.parametrize("size", [None, 100])
def test_a_failed_or_interrupted_append_leaves_the_corpus_and_goes_on(size, small_blocks):
    build("a", shard_tokens=size)
    old, good = held(), Path("b.jsonl").read_bytes()
    Path("b.jsonl").write_bytes(good + b"{")
    with pytest.raises(tm.TokenmillError, match="line 103"):
        build("b", append=True)
    Path("b.jsonl").write_bytes(good)
    with pytest.raises(KeyboardInterrupt):
        build("b", append=True, progress=interrupt)
    assert (held(), build("a", shard_tokens=size).engine) == (old, None)
    seen = []
    build("b", append=True, progress=seen.append)
    assert seen[0].bytes_read > seen[0].total_bytes / 2
    assert held() == held(build("ab", "whole").corpora[0].path)


def swapped_tokenizer():
    spec = TOKENIZER.files()["tokenizer.json"].replace(b'"1"', b'"x"').replace(b'"2"', b'"1"')
    return HuggingFaceTokenizer(spec.replace(b'"x"', b'"2"'), {"eos_token": "9"}, "swapped")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer": swapped_tokenizer()}, "another tokenizer"),
        ({"append_eod": False}, "built with --append-eod"),
        ({"eod_token": "8"}, "end with id 9, not 8"),
    ],
)
def test_an_append_that_does_not_fit_is_refused(change, cause):
    build("a")
    before = files()
    with pytest.raises(tm.TokenmillError, match=cause):
        build("b", append=True, **change)
    assert files() == before


def test_an_append_refuses_a_masked_corpus_a_changed_input_and_damage():
    write_corpus("m_text_document", [[1]], vocab_size=10, eod=9, masks=[[1]])
    with pytest.raises(tm.TokenmillError, match="only it has a loss mask"):
        build("b", "m", append=True)
    build("a")
    write_jsonl("a.jsonl", ["1"])
    with pytest.raises(tm.TokenmillError, match=r"holds documents of .*a\.jsonl already"):
        build("a", append=True)
    np.memmap(f"{OUT}.bin", np.uint8)[0] ^= 1
    with pytest.raises(tm.TokenmillError, match="chunk 0"):
        build("b", append=True)
    assert not list(Path().rglob("*.partial"))


def test_tokenizers_are_compared_by_content():
    build("a")
    TOKENIZER.save("renamed")
    flags = "--input b.jsonl --output-prefix out/c --tokenizer renamed --append-eod"
    assert run_cli("preprocess", *flags.split(), "--append-to-corpus").returncode == 0
    other = build("c", "other", swapped_tokenizer()).corpora[0]
    result = run_cli("merge", OUT, other.path, "--output-prefix", "merged")
    assert (result.returncode, len(held())) == (1, 204)
    assert "other_text_document has another tokenizer" in result.stderr
    assert f"than {OUT}" in result.stderr
    with pytest.raises(tm.TokenmillError, match="different tokenizers"):
        tm.Loader({OUT: 1, other: 1}, tm.Causal(4), batch_size=2)
