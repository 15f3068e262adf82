import gzip
import json
import re

import pytest
from crawl import prose, words
from support import shared_file, write_jsonl

import tokenmill as tm
from tokenmill.curation import deciding, store

LONG = "Janet's ducks lay 16 eggs per day, and she sells the rest at the farmers' market for $2.50."
SHORT = "Which river flows through Paris?"


@pytest.fixture
def held(tmp_path):
    """The line of the item that each dropped line holds."""

    def found(texts, items, **options):
        against = write_jsonl(tmp_path / "items.jsonl", items)
        source = write_jsonl(tmp_path / "in.jsonl", texts)
        options |= {"against": [against], "dedup": "none", "overwrite": True}
        found.curation = tm.curate(source, tmp_path / "c", **options)
        return {drop.line: drop.item.line for drop in found.curation.dropped()}

    return found


def test_thirteen_words_match_in_any_case_and_punctuation_and_twelve_do_not(held):
    some = words(30, "item")
    texts = [
        f"{prose(0)} {LONG.upper()} {prose(1)}",
        re.sub(r"[^\w\s]", "", LONG),
        re.sub(r"\W", "\n", LONG),
        " ".join(some[5:18]),
        " ".join(some[5:17]),
        " ".join(some[17:]),
    ]
    items = [{"id": 1, "question": LONG}, {"turns": [{"text": " ".join(some)}]}]
    assert held(texts, items) == {1: 1, 2: 1, 3: 1, 4: 2, 6: 2}
    assert [item.documents for item in held.curation._manifest.items] == [3, 2]
    assert "items.jsonl:1:\n  | Janet's ducks" in held.curation.why("in.jsonl", 2)


def test_no_match_reaches_across_documents_or_fields(held):
    some = words(20, 0)
    halves = [" ".join(some[:10]), " ".join(some[10:])]
    assert held(halves, [" ".join(some)]) == {}
    assert held([" ".join(some[3:17])], [dict(zip("qa", halves, strict=True))]) == {}


def test_a_short_item_matches_whole_and_its_shorter_answer_not_at_all(held):
    items = [{"question": SHORT, "answer": "The Seine"}, {"question": "Why?", "answer": "18"}]
    texts = [f"Quiz: {SHORT.lower()} Tell me.", "Which river flows through Rome?", "The Seine, 18"]
    assert held(texts, items) == {1: 1}
    assert "1 of the 2 benchmark items have too few words" in held.curation.summary[-1]


def test_a_label_is_no_item_and_near_copies_do_not_make_one_common(held, tmp_path):
    items = [{"subject": "high school biology", "question": LONG}]
    assert held(["I teach high school biology."], items) == {}
    pages = write_jsonl(tmp_path / "in.jsonl", [f"{prose(0)} {LONG} {n}" for n in range(14)])
    curation = tm.curate(pages, tmp_path / "near", against=items)
    assert curation.counts == {"kept": 0, "contaminated": 14}


def test_a_table_without_a_header_keeps_its_first_item_and_a_new_order_renames_items(tmp_path):
    rows = [f"{SHORT},Seine,Loire\n", "Which sea lies east of Italy?,Adriatic,Red\n"]
    source = write_jsonl(tmp_path / "in.jsonl", [SHORT])
    for line in 1, 2:
        (tmp_path / "items.csv").write_text("".join(rows if line == 1 else rows[::-1]))
        (drop,) = tm.curate(source, tmp_path / "c", against=tmp_path / "items.csv").dropped()
        assert drop.item.line == line


def test_keys_choose_the_fields(held):
    items = [{"question": LONG, "passage": prose(0)}]
    assert held([prose(0), LONG], items, against_keys="question") == {2: 1}
    with pytest.raises(tm.TokenmillError, match=r"items\.jsonl, line 1: the key 'q' is missing"):
        held([LONG], items, against_keys="q")


def test_common_words_are_ignored_and_said_but_many_copies_of_one_page_are_not_common(
    held, monkeypatch
):
    monkeypatch.setattr(store, "CHUNK_ROWS", 8)
    monkeypatch.setattr(deciding, "_HITS_AT_ONCE", 5)
    licence, question = " ".join(words(20, "licence")), " ".join(words(20, "question"))
    texts = [f"{prose(n)} {licence}" for n in range(11)] + [question] * 30
    items = [f"{licence} {question}"]
    assert held(texts, items) == dict.fromkeys(range(12, 42), 1)
    assert "were ignored as common" in held.curation.summary[-1]
    assert len(held(texts[1:], items)) == 40
    assert len(held(texts, items, settings=["contamination.max_documents=none"])) == 41


@pytest.mark.parametrize("name", ["gsm8k_test-1", "mmlu_validation-1"])
def test_real_items_are_found_in_real_pages_and_named(tmp_path, name):
    against = shared_file(f"data/web/evals/{name}.jsonl.gz")
    pages = shared_file("data/web/c4-wimbd/c4-sample.00000-of-00001.json.gz")
    items, texts = (
        [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
        for file in (against, pages)
    )
    planted = {line: 6 * line for line in range(1, 200, 5)}
    for line, item in planted.items():
        texts[line - 1]["text"] += f"\n{items[item - 1]['question']}\nThanks."
    curation = tm.curate(write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "c", against=against)
    found = {drop.line: drop.item.line for drop in curation.dropped() if drop.item}
    for line, item in planted.items():
        assert items[found.pop(line) - 1]["question"] == items[item - 1]["question"]
    # One page really asks a question of MMLU.
    assert [items[item - 1]["question"] for item in found.values()] in (
        [],
        ["What is penetration testing?"],
    )
