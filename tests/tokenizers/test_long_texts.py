import io
import json
import random
import re
import unicodedata

import pytest
import tokenizer_zoo as zoo
from support import make_corpus, tiny_tokenizer

import tokenmill as tm
from tokenmill.prepare import blocks
from tokenmill.tokenizers import long_texts, long_words
from tokenmill.tokenizers.base import BadText
from tokenmill.tokenizers.engines import cut_finder
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import encode_in_pieces, pieces_of
from tokenmill.tokenizers.sentencepiece_cuts import LETTER
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.words.rules import Rules


@pytest.mark.parametrize("name", zoo.NAMES)
def test_pieces_give_the_ids_of_the_whole(name):
    tokenizer = zoo.tokenizer(name)
    find_cut = cut_finder(tokenizer)

    def encode(texts):
        return encode_in_pieces(tokenizer.encode_reference, texts, find_cut, 1, 1 << 20)

    assert zoo.differing(name, zoo.random_texts(2, 300, longest=30), encode) == []


@pytest.mark.parametrize("name", ["bert", "gpt2", "smollm2"])
def test_chinese_without_spaces_is_cut(name):
    pieces = pieces_of("床前明月光，疑是地上霜。" * 100, cut_finder(zoo.tokenizer(name)), 50)
    assert max(map(len, pieces)) < 60


@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_letter_of_other_scripts_is_a_sound_place_to_cut(name):
    letters = re.findall(LETTER, "".join(map(chr, range(0x370, 0x1000))))
    assert {unicodedata.category(letter) for letter in letters} == {"Ll", "Lo"}
    texts = [f"{c}{c} {c}\u0301 {c}\u093c{c},{c}'s {c}.\n{c}\n" for c in letters]
    tokenizer = zoo.tokenizer(name)
    find_cut = cut_finder(tokenizer)

    def encode(texts):
        return encode_in_pieces(tokenizer.encode_reference, texts, find_cut, 1, 1 << 20)

    assert zoo.differing(name, texts, encode) == []
    assert name != "gpt2" or all(find_cut(text, 0) for text in texts)


def test_text_that_cannot_be_cut_is_not_examined_character_by_character(monkeypatch):
    rules = Rules(zoo.tokenizer("t5"))
    monkeypatch.setattr(rules, "learn", pytest.fail)
    assert rules.find_cut("床前明月光，疑是地上霜。", 0) is None


@pytest.mark.parametrize(
    ("token", "cut"),
    [({"content": "<mask>", "rstrip": True}, (2, 2)), ({"content": "an o"}, (24, 24))],
)
def test_no_cut_lies_near_an_added_token(token, cut):
    spec = json.loads(tiny_tokenizer().content)
    spec["added_tokens"].append({**token, "id": tiny_tokenizer().vocab_size})
    tokenizer = HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "edited")
    assert cut_finder(tokenizer)("an old mill by waterside and more", 0) == cut


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "smollm2"])
def test_a_long_text_with_a_literal_special_token_is_cut(name, tmp_path, monkeypatch):
    tokenizer, sizes = zoo.tokenizer(name), []
    texts = ["An old mill, " * 40 + "[SEP] a</s> <|endoftext|>b " * 9, *zoo.random_texts(3, 60)]
    expected = [row.tolist() for row in tokenizer.encode_reference(texts, literal=True).rows()]
    encode = tokenizer.encode_reference

    def watched(texts, literal=False):
        sizes.extend(len(text) for text in texts if literal and "old" in text)
        return encode(texts, literal=literal)

    monkeypatch.setattr(tokenizer, "encode_reference", watched)
    monkeypatch.setattr(long_texts, "_REFERENCE_CHARS", 5)
    monkeypatch.setattr(blocks, "_SCAN_IDS", 7)
    options = {"append_eod": False, "literal_special_tokens": True}
    corpus = make_corpus(tmp_path, texts, tokenizer=tokenizer, **options)
    assert [corpus[number].tolist() for number in range(len(texts))] == expected
    assert max(sizes) < 50


@pytest.mark.parametrize(("literal", "ids"), [(False, [100]), (True, [1031, 4895, 2243, 1033])])
def test_a_spelled_unknown_token_is_counted_and_may_stay_text(literal, ids, tmp_path):
    options = {"append_eod": False, "literal_special_tokens": literal}
    corpus = make_corpus(tmp_path, ["☃", "[UNK]"], tokenizer=zoo.tokenizer("bert"), **options)
    assert [corpus[0].tolist(), corpus[1].tolist()] == [[100], ids]
    manifest = (tmp_path / "corpus_text_document.json").read_text()
    assert '"spelled_special_tokens":1' in "".join(manifest.split())


@pytest.mark.parametrize(
    ("name", "unit", "refused"),
    [
        *((name, unit, True) for name in ("gpt2", "t5", "bert") for unit in "a7 "),
        ("gpt2", "=", True),
        ("t5", "aGk3", True),
        ("gpt2", "aGk3", False),
        ("gpt2", "明月，", False),
        ("bert", "明月", False),
        ("gpt2", "λόγος ", False),
    ],
)
def test_the_limit_on_a_word(name, unit, refused, monkeypatch):
    monkeypatch.setattr(long_words, "MAX_WORD_CHARS", 1000)
    tokenizer, edge = zoo.tokenizer(name), "." if unit == " " else " "
    for lead in 0, 1, 999, 1000, 1500:
        start = ((edge + "x ") * lead)[:lead][::-1]
        long_words.refuse_long_words(tokenizer, [start + (unit * 1000)[:1000] + edge])
        texts = ["short", start + (unit * 1001)[:1001] + edge]
        if refused:
            with pytest.raises(BadText, match=r"Text 1: .* word of 1,001 characters"):
                long_words.refuse_long_words(tokenizer, texts)
        else:
            long_words.refuse_long_words(tokenizer, texts)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_word_past_the_limit_is_a_bad_record(engine, tmp_path):
    texts = ["one", "a" * (long_words.MAX_WORD_CHARS + 1), "two"]
    with pytest.raises(tm.TokenmillError, match=r"corpus.jsonl, line 2: .* limit of 20,000,000"):
        make_corpus(tmp_path, texts, engine=engine)
    corpus = make_corpus(tmp_path, texts, engine=engine, on_bad_record="skip")
    assert [corpus.origin(number).line for number in range(len(corpus))] == [1, 3]


_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    ("options", "cut"),
    [
        ({}, (2, 3)),
        ({"user_defined_symbols": ["▁▁", "▁ol", "ll"]}, (2, 3)),
        ({**_LLAMA, "byte_fallback": True, "allow_whitespace_only_pieces": True}, (2, 3)),
        ({**_LLAMA, "add_dummy_prefix": False}, (2, 2)),
        ({"add_dummy_prefix": False}, None),
        ({"split_by_whitespace": False}, None),
        ({"treat_whitespace_as_suffix": True}, None),
        ({"model_type": "unigram"}, None),
    ],
)
def test_sentencepiece_is_cut_only_where_its_ids_stay(options, cut):
    from sentencepiece import SentencePieceTrainer

    words = ["an", "old", "mill", "да", "明月", "é", "e\u0301", " ", "▁", "\n", "7,"]
    choose = random.Random(0).choices
    texts, model = [" ".join(choose(words, k=20)) for _ in range(200)], io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 330, "hard_vocab_limit": False, **options}
    SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, minloglevel=2, **settings
    )
    tokenizer = SentencePieceTokenizer(model.getvalue(), {}, "trained")
    find_cut = cut_finder(tokenizer)
    assert find_cut("an old mill", 0) == cut
    texts += [f"a b{text}z 龥 q" for text in zoo.random_texts(4, 300)]
    pieced = encode_in_pieces(tokenizer.encode_reference, texts, find_cut, 1, 1 << 20)
    assert [row.tolist() for row in pieced.rows()] == tokenizer.encode_batch(texts)
