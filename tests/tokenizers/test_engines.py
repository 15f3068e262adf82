"""Every engine against the reference, which is also the plain twin of the kernels."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import tokenizer_zoo as zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOKENMILL, write_jsonl

import tokenmill as tm
from tokenmill.tokenizers.base import Encoded
from tokenmill.tokenizers.engines import cut_finder, fastest_engine
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import encode_in_pieces
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.words.byte_level import ByteLevel
from tokenmill.tokenizers.words.patterns import Pattern, parse
from tokenmill.tokenizers.words.tables import Unverified

PROSE = zoo.PROSE
PARTS = st.sampled_from(zoo.FRAGMENTS) | st.characters(exclude_categories=["Cs"])


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_parts_decide_the_engine(name):
    assert zoo.engine(name).name == "words"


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


def test_characters_are_classed_by_the_references_tables_and_not_by_pythons():
    assert zoo.differing("gpt2", ["a\ua7ce'll", "a\U00011f02'll", "a\u0295A"]) == []


def _random_pattern(draw, depth=0):
    def item():
        if depth < 2 and draw.random() < 0.2:
            return f"(?:{_random_pattern(draw, depth + 1)})" + draw.choice(["", "?", "+", "*?"])
        atom = draw.choice(["a", "l", " ", r"\s", r"\S", r"\p{L}", r"[^\d']", ".", "(?i:a)"])
        if draw.random() < 0.15:
            return draw.choice([f"(?={atom})", f"(?!{atom})", "$", r"\z"])
        return atom + draw.choice(
            ["", "", "", "?", "+", "*", "+?", "??", "++", "?+", "{1,3}", "{2}"]
        )

    sizes = draw.choices([1, 2, 3], k=draw.randint(1, 3))
    return "|".join("".join(item() for _ in range(size)) for size in sizes)


@pytest.mark.parametrize("seed", range(4))
def test_random_splits_get_the_references_ids_whole_and_at_every_cut(seed):
    draw, spec, tried = random.Random(seed), json.loads(zoo.tokenizer("no-split").content), 0
    last = spec["pre_tokenizer"]
    while tried < 25:
        steps = [
            _split({"Regex": _random_pattern(draw)})
            | {
                "behavior": draw.choice(["Isolated"] * 3 + ["Removed"]),
                "invert": draw.random() < 0.5,
            }
            for _ in range(draw.randint(1, 3))
        ]
        steps.insert(draw.choice([1, 3, 3]), last | {"use_regex": draw.random() < 0.3})
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        tokenizer = HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "random")
        if not ByteLevel.of(tokenizer):  # A pattern can match nothing at all.
            continue
        tried += 1
        (engine := fastest_engine(tokenizer)).load()
        texts = ["".join(draw.choices("aaAl  \n1.'é中", k=draw.randrange(12))) for _ in range(300)]
        pieced = encode_in_pieces(
            tokenizer.encode_reference, texts, cut_finder(tokenizer), 1, 1 << 16
        )
        for found in engine.encode(texts), pieced:
            assert [row.tolist() for row in found.rows()] == tokenizer.encode_batch(texts), steps


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"(?<=a)b", r"\bx", "^a", r"(a)\1", "a(?=bc)", "a*", "(?:a?)+b", "a{1,3}+", r"\R"),
        *("(?i:ss)", r"(?i:\p{Lu})", "(?i)a", "(a", "[a", "[]a]", "a\\", "(?>a+)", "(" * 5000),
        "(?:(?:a{99}){99}){99}",
    ],
)
def test_a_pattern_that_an_automaton_cannot_follow_is_left_to_the_reference(pattern):
    with pytest.raises(Unverified):
        Pattern(parse(pattern))


@settings(deadline=None, derandomize=True, max_examples=500)
@given(st.text(r"ab()[]{}|?*+\\^$:=!i,12p", max_size=10))
def test_the_parser_of_patterns_accepts_or_declines_and_never_fails(pattern):
    with suppress(Unverified):
        Pattern(parse(pattern))


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "bert", "spm-bpe"])
def test_threads_share_a_cache_that_fills_and_is_replaced(name, monkeypatch):
    monkeypatch.setattr("tokenmill.tokenizers.words.engine._CACHE_ROWS", 256)
    (engine := fastest_engine(zoo.tokenizer(name))).load()
    first, draw = engine._cache, random.Random(0)
    # Of every size, and alike in all but one letter.
    words = [f" {'x' * size}{end}" for size in (*range(40), 252, 253, 254) for end in "abé"]
    batches = [["".join(draw.choices(words, k=200)), *zoo.random_texts(n, 50)] for n in range(30)]
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda texts: zoo.differing(name, texts, engine.encode), batches))
    assert engine._cache is not first


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "smollm2", "falcon", "deepseek", "deepseek-v3"])
def test_ordinary_text_is_cut_at_every_word_and_needs_no_reference(name, monkeypatch):
    (engine := fastest_engine(zoo.tokenizer(name))).load()
    monkeypatch.setattr(engine, "_reference", pytest.fail)
    engine.encode(["the old mill the old mill the old mill"])
    assert engine._cache.rows[1::4].astype(bool).sum() == 4


@pytest.mark.parametrize(
    ("name", "doubt"), [("digits-nfc", "e\u0301"), ("roberta", " <mask>"), ("smollm2", "\x04")]
)
def test_only_the_words_around_a_doubtful_place_go_to_the_reference(name, doubt, monkeypatch):
    (engine := fastest_engine(zoo.tokenizer(name))).load()
    asked, real, plain = [], engine._reference, "the old mill " * 9000
    monkeypatch.setattr(engine, "_reference", lambda texts: asked.extend(texts) or real(texts))
    assert zoo.differing(name, ["first", plain + doubt + plain, "last"], engine.encode) == []
    assert 0 < sum(map(len, asked)) < 300


def _edited(name, **change):
    spec = {**json.loads(zoo.tokenizer(name).content), **change}
    return HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "edited")


def _assert_exact(tokenizer, texts):
    engine = fastest_engine(tokenizer)
    getattr(engine, "load", int)()
    assert [row.tolist() for row in engine.encode(texts).rows()] == tokenizer.encode_batch(texts)


@pytest.mark.parametrize("tokens", [["<|end|>"], ["<|end|>", "[E]", "é~"], ["§", "<s>"], ["\t"]])
def test_an_added_token_is_found_at_any_byte_and_not_across_texts(tokens):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special", "normalized"], False)
    added = [{"id": 50257 + n, "content": each, **flags} for n, each in enumerate(tokens)]
    texts = [
        text
        for token in tokens
        for size in range(135)
        for text in ("." * size + token, "." * size + token[:1], token[1:] + token * 2 + "<|")
    ]
    _assert_exact(_edited("gpt2", added_tokens=added), texts)


def test_an_added_token_whose_normal_form_is_spaces_is_found():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    added = [{"id": 32100, "content": "\n\n", "normalized": True, **flags}]
    marker = {"type": "Metaspace", "replacement": "▁"}
    _assert_exact(_edited("t5", pre_tokenizer=marker, added_tokens=added), ["a  b", "a\n b"])


def test_a_replacement_may_hold_the_marker_that_is_put_in_front():
    steps = json.loads(zoo.tokenizer("llama").content)["normalizer"]
    steps["normalizers"].insert(1, {"type": "Replace", "pattern": {"String": "▁t"}, "content": "x"})
    _assert_exact(_edited("llama", normalizer=steps), ["the", "a the"])


def test_sentencepiece_with_more_nested_symbols_than_it_looks_at():
    symbols = ["=" * size for size in range(1, 80)]
    tokenizer = zoo._sentencepiece(model_type="bpe", user_defined_symbols=symbols)
    _assert_exact(tokenizer, ["=" * size for size in range(60, 85)])


@pytest.mark.parametrize("broken", [b"\0\xff\xff\xff\0", b"\0\xe4\xb8\xad\0"])
def test_sentencepiece_rules_that_part_characters_reach_no_kernel(broken):
    content = zoo.tokenizer("spm-bpe").content
    assert content.count(b"\0ff\0ffi\0") == 1
    tokenizer = SentencePieceTokenizer(content.replace(b"\0ff\0f", broken), {}, "broken")
    _assert_exact(tokenizer, ["a \ufb00 \ufb03 b"])


def test_a_pattern_that_fails_late_at_every_place_takes_linear_time():
    encoded = zoo.engine("deepseek").encode([" " * 3_000_000 + "1"])
    assert zoo.tokenizer("deepseek").decode(encoded.ids[-2:]).endswith(" 1")


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": "x"},
        {
            "pre_tokenizer": {
                "pretokenizers": [{"type": "Split", "pattern": 1}, {"type": "ByteLevel"}]
            }
        },
        {"model": {"vocab": {"a": 1 << 31}, "merges": []}},
    ],
)
def test_a_malformed_tokenizer_is_named(change):
    with pytest.raises(tm.TokenmillError, match="edited is not a valid tokenizer"):
        fastest_engine(_edited("scrambled", **change)).encode(["a"])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", ["scrambled", "wordpiece", "spm-bpe", "spm-unigram"])
def test_a_build_loads_each_family_by_itself(name, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [PROSE] * 12)
    built = tm.preprocess(source, tmp_path / "out", zoo.tokenizer(name))
    assert built.engine == "words"
    assert built.corpora[0][11].tolist() == zoo.tokenizer(name).encode(PROSE)


def test_unigram_breaks_ties_as_the_library_does_far_into_a_text():
    text = " ".join(zoo.random_texts(5, 12_000))
    assert zoo.differing("spm-unigram", [text, text[1000:]]) == []


def test_a_library_that_sums_otherwise_is_not_imitated(monkeypatch):
    tokenizer = zoo.tokenizer("spm-unigram")
    real = tokenizer.encode_reference

    def by_word(texts, literal=False):
        return Encoded.from_lists([real(text.split(" ")).ids.tolist() for text in texts])

    monkeypatch.setattr(tokenizer, "encode_reference", by_word)
    (engine := fastest_engine(tokenizer)).load()
    assert engine.name == "reference"


@pytest.mark.parametrize("name", ["bert", "t5", "llama", "smollm2", "falcon", *zoo.SENTENCEPIECE])
def test_a_giant_word_and_more_ids_than_bytes_fit(name):
    assert (
        zoo.differing(
            name, ["the" * 20_000, "文" * 9000, "😀" * 3000, "\u0301 " * 500, "\ufdfa" * 999]
        )
        == []
    )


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


@pytest.mark.parametrize("name", ["wordpiece", "scrambled"])
def test_a_small_input_loads_no_kernel(name, tmp_path):
    zoo.tokenizer(name).save(tmp_path / "tokenizer")
    write_jsonl(tmp_path / "in.jsonl", [PROSE])
    code = "import sys, tokenmill; tokenmill.preprocess('in.jsonl', 'out', 'tokenizer'); "
    subprocess.run(
        [sys.executable, "-c", code + "sys.exit('llvmlite' in sys.modules)"],
        cwd=tmp_path,
        check=True,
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
