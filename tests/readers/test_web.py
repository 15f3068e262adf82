"""WARC, WET and HTML."""

import gzip
import random
import zlib
from contextlib import suppress

import pyarrow as pa
import pytest
from reading import as_tar, assert_cuts_do_not_matter, documents, read, rows_of, texts
from support import shared_file, tiny_tokenizer

import tokenmill as tm
from tokenmill.readers import records
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import InputPosition

TEXT = "The mill\n\nThe wheel turns the stone, café."
PAGE = """<!DOCTYPE html><html><head><title>Site</title><script>var x;</script></head><body>
<nav><a href="/">Home</a></nav><article><h1>The mill</h1>
<p>The wheel turns
the stone, café.</p></article><footer>Imprint</footer></body></html>"""


def record(kind, content, url="http://a.example/", more=""):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nwarc-target-uri: <{url}>\r\n{more}"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content + b"\r\n\r\n"


def response(body, headers="Content-Type: text/html", status="200 OK", **options):
    return record("response", f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body, **options)


CRAWL = [
    record("warcinfo", b"software: ours"),
    record("request", b"GET / HTTP/1.1\r\n\r\n"),
    response(PAGE.encode()),
    response(b"<p>Gone</p>", status="404 Not Found", url="http://a.example/gone"),
    response(b"\x89PNG", "Content-Type: image/png", url="http://a.example/a.png"),
    record("conversion", b"Text with\r\n\r\nWARC/1.0\r\nin it", "http://b.example/"),
]
PACKERS = {
    "plain": b"".join,
    "by record": lambda parts: b"".join(map(gzip.compress, parts)),
    "whole": lambda parts: gzip.compress(b"".join(parts)),
    "in a tar": lambda parts: as_tar({"a.warc.gz": b"".join(map(gzip.compress, parts))}),
}


@pytest.mark.parametrize("packer", PACKERS)
def test_a_document_for_each_page_with_its_url(saved, tmp_path, monkeypatch, packer):
    path = saved(PACKERS[packer](CRAWL * 2))
    pages = [
        (TEXT, "http://a.example/"),
        ("Text with\r\n\r\nWARC/1.0\r\nin it", "http://b.example/"),
    ]
    assert [row[1:] for row in read(f"file://{path}", ["text", "url"])] == pages * 2
    built = tm.preprocess(path, tmp_path / "out", tiny_tokenizer())
    assert [line for _, line, _ in documents(built.corpora[0], tmp_path)] == [3, 6, 9, 12]
    summary = "\n".join(built.summary)
    assert "Left out 2 (redirects and error pages): http://a.example/gone" in summary
    assert "Left out 2 (responses that are not HTML): http://a.example/a.png" in summary
    assert_cuts_do_not_matter(path, monkeypatch)


def test_a_rerun_starts_at_a_gzip_member(saved, monkeypatch):
    rng = random.Random(0)
    parts = [
        gzip.compress(record("conversion", rng.randbytes(99_999).hex().encode())) for _ in "abc"
    ]
    parts = [parts[0], parts[1] * 12, parts[2], parts[2]]
    monkeypatch.setattr(records, "BLOCK_BYTES", 1)
    (source,) = find_inputs(saved(b"".join(parts)))
    blocks = list(source.blocks(["text"], InputPosition()))
    assert blocks[12].stop == (len(parts[0] + parts[1]), 13)
    saved(b"".join([parts[0], b"\xff" * len(parts[1]), *parts[2:]]))
    rest = list(source.blocks(["text"], blocks[12].stop))
    assert rows_of(rest) == rows_of(blocks[13:])
    assert [block.stop for block in rest] == [block.stop for block in blocks[13:]]


def chunked(body):
    return b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (body[:5], len(body) - 5, body[5:])


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (PAGE.encode("cp1252"), "; charset=ISO-8859-1"),
        (PAGE.encode("cp1252"), "; charset=nonsense"),
        (PAGE.encode(), "; charset=ISO-8859-1"),
        (PAGE.encode(), "\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked"),
        (chunked(gzip.compress(PAGE.encode())), "\r\nTransfer-Encoding: chunked"),
        (zlib.compress(PAGE.encode()), "\r\nContent-Encoding: deflate"),
        (pa.compress(PAGE.encode(), "brotli", asbytes=True), "\r\nContent-Encoding: br"),
    ],
    ids=range(7),
)
def test_bodies_as_servers_send_them(saved, body, headers):
    assert texts(saved(response(body, f"Content-Type: text/html{headers}"))) == [TEXT]


def test_damage_to_a_crawl_is_named(saved):
    content = b"".join(CRAWL)
    with pytest.raises(tm.TokenmillError, match="record 1 does not end where"):
        read(saved(content.replace(b"Length: 14", b"Length: 12")))
    for cut in (5, 40, 90):
        with pytest.raises(tm.TokenmillError, match="record 6 is cut short"):
            read(saved(content[:-cut]))
    (bad,) = read(saved(response(gzip.compress(PAGE.encode())[:-20])))
    assert "gzip data is cut" in bad.cause
    rng = random.Random(0)
    for _ in range(500):
        changed = bytearray(content)
        changed[rng.randrange(len(content))] = rng.randrange(256)
        with suppress(tm.TokenmillError):
            read(saved(changed, "a.warc"))


def test_only_a_page_is_held_to_the_limit_of_a_record(saved, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 70_000)
    assert texts(saved(response(bytes(80_000), "Content-Type: video/mp4") + CRAWL[2])) == [TEXT]
    with pytest.raises(tm.TokenmillError, match="longer than the limit"):
        read(saved(response(bytes(80_000))))
    assert "unpacks to more" in read(saved(response(gzip.compress(bytes(80_000)))))[0].cause


def test_real_crawls():
    folder = shared_file("data/web")
    wet, warc = (
        read(folder / f"whirlwind/whirlwind.warc{end}.gz", ["url", "text"]) for end in (".wet", "")
    )
    assert wet[0][1] == warc[0][1] == "https://an.wikipedia.org/wiki/Escopete"
    assert "Escopete ye un municipio" in warc[0][2] and len(warc[0][2]) < len(wet[0][2])
    assert len(texts(folder / "resiliparse/clueweb-quirk.warc.gz")) == 29
    for name in ("resiliparse/clipped.warc.gz", "warcio/example-trunc.warc"):
        with pytest.raises(tm.TokenmillError, match="Restore the file"):
            read(folder / name)


def test_an_html_file_is_its_main_content(saved):
    latin = PAGE.replace("<head>", '<head><meta charset="windows-1252">').encode("cp1252")
    for content, name in [
        (PAGE, "a.html"),
        (PAGE, "a"),
        (latin, "a.htm"),
        (PAGE.encode("utf-16"), "a"),
    ]:
        assert read(saved(content, name), ["body"]) == [(1, TEXT)]
    assert texts(saved(PAGE, "a.html"), input_format="text", document_per="file") == [PAGE]
    assert "nests more than" in read(saved("<div>" * 50_000, "a.html"))[0].cause


def test_a_page_in_iso_2022_jp_is_not_taken_for_utf8(saved):
    page = '<html><head><meta charset="iso-2022-jp"></head><body><p>こんにちは</p>'
    assert texts(saved(page.encode("iso2022_jp"), "a.html")) == ["こんにちは"]


@pytest.mark.parametrize("error", [-4, -1, 9])
def test_a_wet_file_that_was_edited_as_text(saved, tmp_path, monkeypatch, error):
    def edited(text, error=0):
        head = f"WARC/1.0\nWARC-Type: conversion\nContent-Length: {len(text) + error}"
        return f"{head}\n\n{text}\n\n"

    quoting = "A header is\nWARC/1.0\nWARC-Type: so"
    pages = [edited("One\n\nmill.", error), edited(quoting), edited("Last page", -2)]
    path = saved("".join(pages))
    assert texts(path) == ["One\n\nmill.", quoting, "Last page"]
    assert "Lengths are wrong" in tm.preprocess(path, tmp_path / "o", tiny_tokenizer()).summary[-1]
    assert_cuts_do_not_matter(path, monkeypatch)
    with pytest.raises(tm.TokenmillError, match="record 2 is cut short"):
        read(saved(pages[0] + edited("Last page")[:-5]))


def test_the_wet_sample_of_cc_net():
    path = shared_file("data/web") / "cc_net/sample.warc.txt"
    stored = path.read_text().split("WARC/1.0\n")[2:]
    assert texts(path) == [each.partition("\n\n")[2].rstrip("\n") for each in stored]
