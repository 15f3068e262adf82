import random
import re
import unicodedata

import numpy as np
import pytest
from crawl import altered, prose, similarity, verdicts, words
from hypothesis import given, settings
from hypothesis import strategies as st
from support import shared_file, write_jsonl

import tokenmill as tm
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation import duplicates, store
from tokenmill.curation.words import Words


@pytest.fixture
def curate(tmp_path):
    def curated(texts, name="a", **options):
        return tm.curate(write_jsonl(tmp_path / f"{name}.jsonl", texts), tmp_path / name, **options)

    return curated


def plain_words(text):
    text = re.sub("[\u0300-\u036f\xad]", "", unicodedata.normalize("NFKD", text)).casefold()
    return re.findall(r"[中文]|[^\W_中文]+", text)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(st.text("abAé\u0301\xad 1_-,\n中文я😀", max_size=12), max_size=5))
def test_words_hash_alike_exactly_when_their_plain_forms_are_equal(texts):
    found, expected = Words.of(Utf8Texts.of(texts)), list(map(plain_words, texts))
    assert np.diff(found.offsets).tolist() == list(map(len, expected))
    stops = np.arange(1, len(found.sums))
    hashes, flat = found.grams(stops, np.ones_like(stops)).tolist(), sum(expected, [])  # noqa: RUF017
    assert len(set(hashes)) == len(set(flat)) == len(set(zip(hashes, flat, strict=True)))


def test_signatures_estimate_the_similarity_without_bias():
    pairs = [(text := " ".join(words(200, n)), altered(text, n % 10 / 12, n)) for n in range(400)]
    signatures = Words.of(Utf8Texts.of([text for pair in pairs for text in pair])).signatures(5)
    errors = (signatures[::2] == signatures[1::2]).mean(1) - [similarity(*pair) for pair in pairs]
    assert abs(errors.mean()) < 0.006 and errors.std() < 0.045


def test_planted_pairs_are_found_and_unlike_ones_stay(curate):
    texts = [" ".join(words(60 + n, n)) for n in range(600)]
    copies = [altered(text, 0.04 if n % 2 else 0.34, n) for n, text in enumerate(texts)]
    shares = list(map(similarity, texts, copies))
    assert min(shares[1::2]) >= 0.9 and 0.4 < max(shares[::2]) <= 0.52
    assert verdicts(curate(texts + copies)) == {
        601 + n: ("near_duplicate", 1 + n) for n in range(1, 600, 2)
    }


def test_the_listed_pairs_of_real_articles_are_found_and_no_others(tmp_path):
    articles = shared_file("data/web/near-duplicates/articles_2500.train")
    names = [line.split()[0] for line in articles.read_text().splitlines()]
    found = verdicts(tm.curate(articles, tmp_path / "c", input_format="text"))
    truth = articles.with_suffix(".truth").read_text().splitlines()
    pairs = {frozenset((names[line - 1], names[twin - 1])) for line, (_, twin) in found.items()}
    assert pairs == {frozenset(pair.split()) for pair in truth}


def test_a_chain_of_likenesses_merges_no_unlike_documents(curate):
    long = words(2000, 0)
    texts = [" ".join(long[at : at + 400]) for at in range(0, 1600, 20)]
    found = verdicts(curate(texts))
    assert 10 < len(found) < 70
    for line, (_, twin) in found.items():
        assert twin < line and twin not in found
        assert similarity(texts[line - 1], texts[twin - 1]) > 0.62


def test_short_texts_and_numbers_are_not_all_alike(curate):
    texts = ["", "C++", "C#", ":)", ":(", "one two", "1 2 3 4 5 6", "7 8 9 10 11 12", "C#", ""]
    assert verdicts(curate(texts)) == {9: ("exact_duplicate", 3), 10: ("exact_duplicate", 1)}


def test_chinese_and_code_have_near_duplicates(curate):
    draw = random.Random(0)
    chinese = ["".join(chr(draw.randrange(0x4E00, 0x5800)) for _ in range(300)) for _ in range(2)]
    code = "".join(
        f"{a}_{n}=f({b})->x;"
        for n, (a, b) in enumerate(zip(words(60, 1), words(60, 2), strict=True))
    )
    texts = [
        *chinese,
        f"{chinese[0][:150]}，改{chinese[0][151:]}",
        code,
        code.replace(";", " ;\n") + "y",
    ]
    assert verdicts(curate(texts)) == {3: ("near_duplicate", 1), 5: ("near_duplicate", 4)}


@pytest.mark.parametrize("dedup", ["near", "exact", "none"])
def test_every_twin_stays_whatever_the_chunks_and_partitions(curate, monkeypatch, dedup):
    draw = random.Random(1)
    picks = [(draw.randrange(40), draw.randrange(3)) for _ in range(500)]
    texts = [prose(base, 20) + " x" * extra for base, extra in picks]
    expected = {}
    for line, pick in enumerate(picks, 1):
        first = 1 + [base for base, _ in picks].index(pick[0])
        same = 1 + picks.index(pick)
        if dedup == "near" and first < line:
            expected[line] = "exact_duplicate" if same == first else "near_duplicate", first
        elif dedup == "exact" and same < line:
            expected[line] = "exact_duplicate", same
    whole = curate(texts, dedup=dedup)
    monkeypatch.setattr(store, "CHUNK_ROWS", 32)
    monkeypatch.setattr(duplicates, "_PARTITION_KEYS", 70)
    parted = curate(texts, "b", dedup=dedup)
    assert verdicts(whole) == verdicts(parted) == expected
    sizes = sorted(np.bincount([twin for _, twin in expected.values()], minlength=1))[::-1]
    assert [each.copies for each in parted._manifest.clusters] == [n for n in sizes[:5] if n]


def test_a_bucket_of_any_size_has_few_candidates_for_each_document(tmp_path):
    signatures = np.ones((5000, 128), np.uint16)
    found = duplicates.near_candidates([(np.arange(5000), signatures)], 5000, 0, tmp_path, 0.75)
    assert len(found.take(0)[0]) < 2 * 5000


def test_a_copy_stays_if_the_earlier_one_goes_for_another_reason(curate):
    records = [{"text": prose(0), "score": score} for score in (1, 5, 5)]
    assert verdicts(curate(records, where="score > 2")) == {
        1: ("where", None),
        3: ("exact_duplicate", 2),
    }


def test_seen_drops_copies_of_what_earlier_curations_kept(curate, tmp_path):
    first = curate([{"text": prose(0), "n": 1}, {"text": prose(1), "n": 0}], where="n == 1")
    second = curate([prose(2)], "b")
    texts = [prose(1), prose(0), prose(2) + " more", prose(2) + " more"]
    third = curate(texts, "c", seen=[first.path, second])
    a, b = (tm.Origin(str(tmp_path / f"{name}.jsonl"), 1) for name in "ab")
    assert [(drop.line, drop.twin) for drop in third.dropped()] == [(2, a), (3, b), (4, b)]
    assert f"{b.path}:1, which stays" in third.why("c.jsonl", 3)
    with pytest.raises(tm.TokenmillError, match="without --dedup near"):
        curate(texts, "e", seen=curate([prose(0)], "d", dedup="exact"))
