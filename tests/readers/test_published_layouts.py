"""Small samples in the layouts of well-known data sets."""

import json
import random
from contextlib import suppress

import pytest
from reading import as_tar, assert_cuts_do_not_matter, read, texts
from support import tiny_tokenizer

import tokenmill as tm

ARTICLES = """<doc id="1" url="https://w.example/?curid=1" title="The "Mill"">
The "Mill"

It turns &amp; grinds.

</doc>
<doc id="2" url="https://w.example/?curid=2" title="Stone">
Stone
</doc>
"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_wikiextractor_gives_articles(saved, monkeypatch, end):
    path = saved(ARTICLES.replace("\n", end), "wiki_00")
    assert read(path, ["text", "title"]) == [
        (1, 'The "Mill"\n\nIt turns & grinds.', 'The "Mill"'),
        (7, "Stone", "Stone"),
    ]
    assert_cuts_do_not_matter(path, monkeypatch)
    with pytest.raises(tm.TokenmillError, match="no </doc>"):
        read(saved(ARTICLES[:-9]))
    assert "between one" in read(saved(ARTICLES.replace("</doc>", "", 1)))[0].cause


def test_changed_articles_raise_only_our_errors(saved):
    rng = random.Random(0)
    for _ in range(300):
        changed = bytearray(ARTICLES.encode())
        changed[rng.randrange(len(changed))] = rng.randrange(256)
        with suppress(tm.TokenmillError):
            assert read(saved(changed))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_tinystories_end_at_their_separator(saved, tmp_path, monkeypatch, end):
    path = saved("A\n\nb.\n<|endoftext|>\n\nC.\n<|endoftext|>\nD".replace("\n", end), "a.txt")
    built = tm.preprocess(path, tmp_path / "out", tiny_tokenizer())
    assert "--document-per endoftext" in built.summary[-1]
    assert read(path, document_per="endoftext") == [(1, "A\n\nb."), (6, "C."), (8, "D")]
    assert_cuts_do_not_matter(path, monkeypatch, document_per="endoftext")


def test_xml_is_not_taken_for_lines_of_text(saved):
    for content, name in [("<mediawiki>\n", "pages.xml"), ('<?xml version="1.0"?>\n', "Posts")]:
        with pytest.raises(tm.TokenmillError, match="is XML"):
            read(saved(content, name))
        assert texts(saved(content, name), document_per="file") == [content]


def test_labels_and_word_lists_in_an_archive_are_named(saved, tmp_path):
    files = {"0.jpg": b"\xff\xd8", "0.txt": "a", "0.cls": "3", "1.txt": "b", "words.vocab": "c"}
    built = tm.preprocess(saved(as_tar(files), "a.tar"), tmp_path / "out", tiny_tokenizer())
    assert len(built.corpora[0]) == 3
    assert any("no known format" in line and "::words.vocab" in line for line in built.summary)
    assert any(line.startswith("Left out") and "::0.cls" in line for line in built.summary)


def test_a_caption_in_two_files_of_a_shard_is_not_doubled_without_a_word(saved, tmp_path):
    path = saved(as_tar({"0.txt": "a cat", "0.json": '{"caption": "a cat"}'}), "a.tar")
    built = tm.preprocess(path, tmp_path / "out", tiny_tokenizer(), json_keys="caption")
    assert "Plain text was read beside records" in built.summary[-1]
    assert read(f"{path}::*.json", ["caption"])[0][1:] == ("a cat",)


def test_a_key_into_squads_lists_says_why_it_fails(saved):
    content = json.dumps({"data": [{"title": "T", "paragraphs": [{"context": "c"}]}]})
    (bad,) = read(saved(content, "train-v2.0.json"), ["paragraphs.context"])
    assert "'paragraphs' is a list" in bad.cause
