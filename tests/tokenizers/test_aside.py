"""The reference in a process of its own."""

import subprocess
import sys

import numpy as np
import pytest
from support import corpus_bytes, hub_file, write_jsonl

import tokenmill as tm
from tokenmill.tokenizers.base import Encoded
from tokenmill.tokenizers.words.engine import WordsEngine

TEXTS = ["plain words", "", "a\ua7ce'll \x00 中文 😀\r\n", "<|endoftext|> x"]


def gpt2():
    return tm.load_tokenizer(hub_file("openai-community/gpt2", "tokenizer.json"))


def test_it_gives_the_references_ids_and_then_ends():
    tokenizer = gpt2()
    with tokenizer.reference_aside():
        process = tokenizer._aside._process
        rows = tokenizer.encode_batch(TEXTS)
        assert not tokenizer._references
    assert process.returncode is not None
    assert rows == tokenizer.encode_batch(TEXTS)
    assert tokenizer._references


@pytest.mark.parametrize("answers_first", [False, True])
def test_when_it_dies_this_process_answers(answers_first):
    tokenizer, right = gpt2(), gpt2().encode_batch(TEXTS)
    with tokenizer.reference_aside():
        if answers_first:
            assert tokenizer.encode_batch(TEXTS) == right
        tokenizer._aside._process.kill()
        assert tokenizer.encode_batch(TEXTS) == right


def test_it_ends_with_a_killed_parent(tmp_path):
    code = """
import os, subprocess, sys, tokenmill as tm
tokenizer = tm.load_tokenizer(sys.argv[1])
subprocess.DEVNULL = None  # The other process now holds our stderr until it ends.
with tokenizer.reference_aside():
    print(tokenizer.encode("hello"), bool(tokenizer._references), flush=True)
    os.kill(os.getpid(), 9)
"""
    path = hub_file("openai-community/gpt2", "tokenizer.json")
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (-9, b"[31373] False\n")


def test_a_build_still_catches_a_wrong_engine(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", ["short", "a long text " * 50_000])
    right = tm.preprocess(source, tmp_path / "right", checked := gpt2())
    assert (right.engine, checked._references) == ("words", {})
    encode = WordsEngine.encode

    def wrong(self, texts):
        ids, lengths = encode(self, texts)
        return Encoded(np.where(ids == 890, 891, ids), lengths)  # " long"

    monkeypatch.setattr(WordsEngine, "encode", wrong)
    built = tm.preprocess(source, tmp_path / "again", gpt2())
    assert built.engine == "reference"
    assert corpus_bytes(built.corpora[0].path) == corpus_bytes(right.corpora[0].path)


def test_a_site_that_prints_a_greeting_does_not_garble_the_answers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tokenizer = gpt2()
    with tokenizer.reference_aside():
        assert tokenizer.encode("hello") == [31373]
    assert not tokenizer._references


def test_a_bundled_program_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with (tokenizer := gpt2()).reference_aside():
        assert tokenizer._aside is None
