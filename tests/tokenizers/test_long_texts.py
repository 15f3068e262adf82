import json

import pytest
import tokenizer_zoo as zoo
from support import tiny_tokenizer

from tokenmill.tokenizers.engines import _cut_finder
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import encode_in_pieces, pieces_of
from tokenmill.tokenizers.words.rules import Rules


@pytest.mark.parametrize("name", zoo.NAMES)
def test_pieces_give_the_ids_of_the_whole(name):
    tokenizer = zoo.tokenizer(name)
    find_cut = _cut_finder(tokenizer)

    def encode(texts):
        return encode_in_pieces(tokenizer.encode_reference, texts, find_cut, 1, 1 << 20)

    assert zoo.differing(name, zoo.random_texts(2, 300, longest=30), encode) == []


@pytest.mark.parametrize("name", ["bert", "gpt2", "smollm2"])
def test_chinese_without_spaces_is_cut(name):
    pieces = pieces_of("床前明月光，疑是地上霜。" * 100, _cut_finder(zoo.tokenizer(name)), 50)
    assert max(map(len, pieces)) < 60


def test_text_that_cannot_be_cut_is_not_examined_character_by_character(monkeypatch):
    rules = Rules(zoo.tokenizer("t5"))
    monkeypatch.setattr(rules, "learn", pytest.fail)
    assert rules.find_cut("床前明月光，疑是地上霜。", 0) is None


@pytest.mark.parametrize(
    ("token", "cut"),
    [
        ({"content": "<mask>", "rstrip": True}, (2, 2)),
        ({"content": "New York"}, None),
        ({"content": "qqb", "rstrip": True}, None),
        ({"content": ".b", "single_word": True}, None),
    ],
)
def test_an_added_token_that_touches_a_cut_forbids_cuts(token, cut):
    spec = json.loads(tiny_tokenizer().content)
    spec["added_tokens"].append({**token, "id": tiny_tokenizer().vocab_size})
    tokenizer = HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "edited")
    assert _cut_finder(tokenizer)("an old mill", 0) == cut
