"""`--where`."""

import datetime
import random
from contextlib import suppress

import numpy as np
import pytest
from support import make_corpus, run_cli, tiny_tokenizer

import tokenmill as tm
from tokenmill.readers.conditions import Condition


@pytest.mark.parametrize(
    ("typed", "kept", "dropped"),
    [
        ("score >= 3", [3, 3.5, "10", " 4 "], [2.9, "-1", None, "", float("nan")]),
        ("score<1e-2", [0], [0.01]),
        ("id == 9007199254740993", [9007199254740993], [9007199254740992]),
        ("n = 3", [3, 3.0, "3", "3.0"], [4, "three", None]),
        ("lang == en", ["en"], ["EN", "en ", None]),
        ("lang != 'no'", ["en", None], ["no"]),
        ('zip == "007"', ["007"], ["7"]),
        ("set == “Common Crawl”", ["Common Crawl"], ["Common"]),
        ("set == Law and Order", ["Law and Order"], ["Law"]),
        ("ok == true", [True, "TRUE"], [False, None, "false"]),
        ("url != null", ["a", 0, False], [None]),
        ("lang in en,de", ["en", "de"], ["e", "en,de", None]),
        ("""lang in ["a,b", 'c', 4]""", ["a,b", "c", 4], ["a"]),
        ("set not in (Github, Enron Emails)", ["ArXiv", None], ["Github", "Enron Emails"]),
        ("day >= 2024-01-01", ["2024-06-01", datetime.date(2024, 1, 1)], ["2023-12-31"]),
        ("t >= 2024-01-01 12:00", [datetime.datetime(2024, 1, 1, 12)], ["2024-01-01T00:00:00Z"]),
        ("t == 2024-01-01", [datetime.datetime(2024, 1, 1)], ["2024-01-01T00:00:01"]),
        ("s >= 0.9", [float(np.float32(0.9))], [0.89999]),
        ("a == __import__('os')", ["__import__('os')"], ["os"]),
    ],
)
def test_a_condition_compares_numbers_text_and_lists(typed, kept, dropped):
    condition = Condition.parse(typed)
    assert [value for value in [*kept, *dropped] if condition.holds(value)] == kept


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("in > 1", "in"),
        ("word count > 1", "word count"),
        ("'a<b' in 1", "a<b"),
        ("x in a=b", "x"),
        ("born in == 1", "born in"),
    ],
)
def test_a_key_may_hold_anything(typed, key):
    assert Condition.parse(typed).key == key


@pytest.mark.parametrize(
    "typed",
    [
        "score",
        "score >",
        "> 3",
        "a > 1 and b < 2",
        "a === 1",
        "a => 1",
        "a <> 1",
        "a in []",
        "a == 'b",
        "1 < a < 3",
        "a == [1, 2]",
    ],
)
def test_what_is_not_one_condition_is_refused(typed):
    with pytest.raises(tm.TokenmillError, match="Write it like"):
        Condition.parse(typed)


@pytest.mark.parametrize(
    ("record", "where", "cause"),
    [
        ({"n": "many"}, "n > 3", "'many', not a number"),
        ({"n": 3}, "n > 3,5", "is a number, not text"),
        ({"n": [1]}, "n == 1", "of type list"),
        ({"n": 3}, "m != 3", "'m' is missing"),
    ],
)
def test_a_value_that_cannot_be_compared_is_a_bad_record(tmp_path, record, where, cause):
    with pytest.raises(tm.TokenmillError, match=f"line 1: .*{cause}"):
        make_corpus(tmp_path, [{"text": "a", **record}], where=where)


def test_conditions_are_counted_apart_and_origins_stay_the_files(tmp_path):
    (tmp_path / "in.csv").write_text("text,lang,score\na,de,9\nb,en,2\nc,en,10\nd,fr,1\n")
    tiny_tokenizer().save(tmp_path / "tok")
    command = ["preprocess", "--input", tmp_path / "in.csv", "--tokenizer", tmp_path / "tok"]
    command += ["--output-prefix", tmp_path / "out", "--where", "lang in en,fr"]
    printed = run_cli(*command, "--where", "score>=3").stdout
    assert "--where lang in en,fr: 1\n" in printed and "--where score >= 3: 2\n" in printed
    corpus = tm.Corpus(tmp_path / "out_text_document")
    assert (len(corpus), corpus.origin(0).line) == (1, 4)
    assert "--where was" in run_cli(*command, "--where", "score>=2").stderr


def test_any_text_is_a_condition_or_is_refused():
    draw, parsed = random.Random(0), 0
    pieces = [*"a1 <>=!,[]()'\"\\.-e\n", " in ", " not ", "null", "1e999", "٣", "²"]
    for _ in range(20_000):
        with suppress(tm.TokenmillError):
            condition = Condition.parse("".join(draw.choices(pieces, k=draw.randrange(9))))
            assert Condition.parse(condition.text) == condition
            parsed += condition.holds(draw.choice([1, "a", "²", None, 1.5, True])) in (True, False)
    assert parsed > 500
