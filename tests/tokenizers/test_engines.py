"""Every engine against the reference, which is also the plain twin of the kernels."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizer_zoo as zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOKENMILL, write_jsonl

import tokenmill as tm
from tokenmill.tokenizers.engines import fastest_engine
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.rare_characters import RareCharacters

PROSE = zoo.PROSE
PARTS = st.sampled_from(zoo.FRAGMENTS) | st.characters(exclude_categories=["Cs"])


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_parts_decide_the_engine(name):
    words = name in zoo.WORDS or name.startswith(("bert", "t5"))
    assert zoo.engine(name).name == ("words" if words else "gigatoken")


@pytest.mark.parametrize("name", zoo.NAMES)
@settings(deadline=None, derandomize=True, max_examples=25)
@given(texts=st.lists(st.lists(PARTS, max_size=16).map("".join), max_size=4))
def test_any_text_gets_the_references_ids(name, texts):
    assert zoo.differing(name, texts) == []


@pytest.mark.parametrize("name", zoo.NAMES)
def test_awkward_text_and_a_slice_of_unicode_get_the_references_ids(name):
    draw = random.Random(name)
    points = [*range(0x100), 0x295, 0xA7CE, 0x323B0, *draw.sample(range(0x20000), 600)]
    texts = [*zoo.random_texts(name, 1500), *zoo.in_contexts(points), PROSE[:5000]]
    assert zoo.differing(name, [*texts, " ".join(texts[:400])]) == []


def test_a_letter_newer_than_the_reference_is_routed_to_it():
    text = "a\ua7ce'll"
    assert zoo.engine("gpt2")._encode([text]).ids.tolist() != zoo.tokenizer("gpt2").encode(text)
    assert zoo.differing("gpt2", ["plain", f"{PROSE}{text}{PROSE}", "", text]) == []


@pytest.mark.parametrize("name", ["bert", "t5", "llama", "smollm2"])
def test_a_giant_word_and_more_ids_than_bytes_fit(name):
    assert zoo.differing(name, ["the" * 20_000, "文" * 9000, "😀" * 3000, "\u0301 " * 500]) == []


def test_threads_share_an_engine_while_it_learns_characters():
    engine = fastest_engine(zoo.tokenizer("bert"))
    engine.load()
    batches = [zoo.in_contexts(range(at, at + 600)) for at in range(0x400, 0x1400, 0x200)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda texts: zoo.differing("bert", texts, engine.encode), batches)
    assert not any(found)


def _split(pattern):
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("scrambled", {"normalizer": {"type": "Lowercase"}}),
        ("scrambled", {"pre_tokenizer": _split({"Regex": "..."})}),
        ("wordpiece", {"pre_tokenizer": None}),
        ("unigram", {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": False}}),
        (
            "wordlevel",
            {"normalizer": {"type": "Replace", "pattern": {"Regex": "a b"}, "content": ""}},
        ),
    ],
)
def test_parts_that_are_not_verified_go_to_the_reference(name, change):
    spec = {**json.loads(zoo.tokenizer(name).content), **change}
    engine = fastest_engine(HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "changed"))
    assert engine.name == "reference" and not hasattr(engine, "load")


def test_rare_characters_are_found_in_any_width():
    texts = ["a²", "³", "", "\ua7cf", "中\ua7ce", "\U000323b0", "😀"]
    rare = RareCharacters([0xB2, 0xA7CE, 0x323B0])
    assert rare.holders([text.encode() for text in texts]) == [0, 4, 5]


@pytest.mark.parametrize("name", ["wordpiece", "scrambled"])
def test_a_small_input_does_not_load_numba(name, tmp_path):
    zoo.tokenizer(name).save(tmp_path / "tokenizer")
    write_jsonl(tmp_path / "in.jsonl", [PROSE])
    code = "import sys, tokenmill; tokenmill.preprocess('in.jsonl', 'out', 'tokenizer'); "
    subprocess.run(
        [sys.executable, "-c", code + "sys.exit('numba' in sys.modules)"], cwd=tmp_path, check=True
    )


def test_the_command_uses_the_kernels_on_a_large_input_and_says_so(tmp_path):
    tokenizer = zoo.tokenizer("wordpiece")
    tokenizer.save(tmp_path / "tokenizer")
    write_jsonl(tmp_path / "in.jsonl", [PROSE] * 12)
    flags = ["--input", "in.jsonl", "--tokenizer", "tokenizer", "--output-prefix", "out"]
    done = subprocess.run(
        [*TOKENMILL, "preprocess", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert "words engine" in done.stdout and "Warning" not in done.stderr
    assert np.array_equal(tm.Corpus(tmp_path / "out_text_document")[11], tokenizer.encode(PROSE))
