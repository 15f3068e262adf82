"""A text is found however it was cut into tokens."""

import gzip
import json
import random
import re

import pytest
import tokenizer_zoo
from support import make_corpus, shared_file, tiny_tokenizer

import tokenmill as tm
from tokenmill.retrieval import building
from tokenmill.tokenizers.spelling import token_bytes

TEXTS = [
    "Paris is unbelievably large. (Paris), they say; PARIS!\nParisians believe it.",
    "aaaaaaaaaaaaaaaaaaaaaa ======== abababababab        x",
    "Le café est fermé. 北京是中国的首都，北京很大。🙂🙂",
    "believ",
    "ably so. Paris",
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(building, "PIECE_TOKENS", 2000)


def occurrences(texts, query):
    pattern = re.compile(f"(?={re.escape(query)})")
    return [(n, found.start()) for n, text in enumerate(texts) for found in pattern.finditer(text)]


def agrees(index, texts, queries):
    for query in queries:
        wanted = occurrences(texts, query)
        assert index.count(query) == len(wanted), query
        hits = index.find(query, limit=6)
        assert len(hits) == len(wanted[:6])
        for hit, (document, at) in zip(hits, wanted, strict=False):
            before, own, _ = index.context(hit, 10**6)
            assert (hit.document, own) == (document, query)
            assert before.lstrip() == texts[document][:at].lstrip()


def parts_of(texts, count, seed=0):
    rng = random.Random(seed)
    for text in rng.choices(texts, k=count):
        at = rng.randrange(len(text))
        yield text[at : at + rng.choice([1, 2, 3, 5, 8, 20, 200])]


@pytest.mark.parametrize("name", ["tiny", "gpt2"])
def test_any_part_of_a_text_is_found_as_by_a_scan(name, tmp_path):
    tokenizer = tiny_tokenizer() if name == "tiny" else tokenizer_zoo.tokenizer(name)
    index = tm.Index(make_corpus(tmp_path, TEXTS, tokenizer=tokenizer, append_eod=False))
    edges = ["Paris", " Paris", "aris", "believably", "aa", "==", "abab", "  ", "京", "absent"]
    agrees(index, TEXTS, [*edges, *parts_of(TEXTS, 200)])


def test_real_pages(tmp_path):
    path = shared_file("data/web/c4-wimbd/c4-sample.00000-of-00001.json.gz")
    texts = [json.loads(line)["text"] for line in gzip.decompress(path.read_bytes()).splitlines()][
        :60
    ]
    gpt2 = tokenizer_zoo.tokenizer("gpt2")
    index = tm.Index(make_corpus(tmp_path, texts, tokenizer=gpt2, append_eod=False))
    agrees(index, texts, parts_of(texts, 150))


@pytest.mark.parametrize("name", tokenizer_zoo.NAMES)
def test_every_tokenizer_finds_whole_and_cut_words(name, tmp_path):
    texts = ["the model reads the text", "nothing", "another text to read"]
    corpus = make_corpus(tmp_path, texts, tokenizer=tokenizer_zoo.tokenizer(name), append_eod=False)
    index = tm.Index(corpus)
    unknown = corpus.tokenizer.special_ids.get("unk") in [n for ids in corpus for n in ids]
    if unknown or name == "drops-matches":
        assert index.count("qqq") == 0  # It loses a part of these words.
        return
    for query in "the", "text", "odel reads the te", "read", "the model reads the text":
        wanted = [document for document, _ in occurrences(texts, query)]
        assert [hit.document for hit in index.find(query)] == wanted, query


def test_a_query_is_normalized_as_the_corpus_was(tmp_path, caplog):
    bert = tokenizer_zoo.tokenizer("bert")
    index = tm.Index(make_corpus(tmp_path, [*TEXTS, "then the end"], tokenizer=bert))
    assert index.count("PARIS") == index.count("paris") == 5
    assert index.count("CAFE  est\nfermé.") == index.count("(Paris), they") == 1
    assert (index.count("the"), index.count("the ")) == (3, 1)
    assert not caplog.text
    assert index.count("🙃") == 0 and "no token" in caplog.text

    text = "🙃 So:  PARIS is Unbelievably large. (Paris), THEY say nothing"
    (span,) = index.spans(text)
    assert text[span.start : span.stop] == "PARIS is Unbelievably large. (Paris), THEY say"
    assert index.spans("🙃 " * 9, min_tokens=1) == []


def test_spans_reach_as_far_as_the_text_is_in_the_corpus(tmp_path):
    index = tm.Index(make_corpus(tmp_path, TEXTS, tokenizer=tokenizer_zoo.tokenizer("gpt2")))
    copies = "Paris is unbelievably large. (Paris), they say", "fermé. 北京是中国的首都，北京"
    text = f"Über alles: {copies[0]} nothing of note. Tout {copies[1]}人 Parisians believe"
    spans = index.spans(text)
    assert tuple(text[span.start : span.stop] for span in spans) == copies
    assert [(span.count, span.hits[0].line) for span in spans] == [(1, 1), (1, 3)]
    assert len(index.spans(text, min_tokens=3)) == 3


def test_only_a_text_that_ends_with_a_token_has_a_next_one(tmp_path):
    gpt2 = tokenizer_zoo.tokenizer("gpt2")
    texts = ["the cat sat", "a cat ran", "the cat sat", "the catalog is", "my cat"]
    index = tm.Index(make_corpus(tmp_path, texts, tokenizer=gpt2, append_eod=False))
    following = [(gpt2.decode([n]), count) for n, count in index.next_tokens("cat").items()]
    assert following == [(" sat", 2), (" ran", 1)]


def test_the_spellings_of_glms_and_lingvos_tokenizers(tmp_path):
    glm = tm.load_tokenizer(shared_file("golden/glm/cog-pretrain.model"))
    from tokenmill.tokenizers.commands import CommandTokenizer
    from tokenmill.tokenizers.lingvo import Bpe, VocabFile, Wpm

    pieces = list(zip(["<unk>", "<s>", "</s>", "a@@", "b", "▁", "a", "▁a"], range(8), strict=True))
    for tokenizer, text, spelled in [
        (CommandTokenizer(glm, tokens=[("[X]", 50_000)], roles={}), "北京[X]", " 北京[X]"),
        (Bpe(pieces=pieces, words={"ab": [3, 4]}), "ab ab", "ab ab "),
        (VocabFile(pieces=pieces, delimiter=" "), "a b", " a b"),
        (Wpm(pieces=pieces, merge_prob=1, seed=0), "ab b", " ab b"),
    ]:
        spellings = token_bytes(tokenizer)
        assert b"".join(spellings[n] for n in tokenizer.encode(text)).decode() == spelled


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_special_token_is_found_only_by_its_whole_name(name, tmp_path):
    texts = ["the end of a text", "😀 emoji at Paris", "a trunk"]
    index = tm.Index(make_corpus(tmp_path, texts, tokenizer=tm.load_tokenizer(name)))
    end = index.corpus.tokenizer.decode([index.corpus.special_ids["eod"]])
    for query in "end", "text", "oft", "unk", "s", "/", "|":
        assert index.count(query) == len(occurrences(texts, query)), query
    assert (index.count(end), index.count(f"trunk{end}")) == (3, 1)
    text = "x 🙃 emoji at Paris"
    assert [text[x.start : x.stop] for x in index.spans(text, 3)] == ["emoji at Paris"]
