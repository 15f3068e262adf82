"""The main content of a web page, as text, and HTML files as an input."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType

from tokenmill.core.errors import DataError, import_extra
from tokenmill.readers import records
from tokenmill.readers.records import InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import Stream

_TOO_DEEP = ">".join("*" * (records.MAX_DEPTH + 1))  # A CSS selector.


@functools.cache
def resiliparse(module: str) -> ModuleType:
    return import_extra(f"resiliparse.{module}", "web")


def main_text(page: bytes, charset: str | None = None) -> str:
    """Without menus, footers, scripts and the like. `charset` is what the server said."""
    encodings = resiliparse("parse.encoding")

    def stated() -> Iterator[str]:
        known = charset and encodings.map_encoding_to_html5(charset, fallback_utf8=False)
        yield known or encodings.detect_encoding(page, from_html_meta=True)

    first = next(stated()) if b"\x1b$" in page else "utf-8"  # ISO-2022-JP is valid UTF-8 too.
    html = encodings.bytes_to_str(page, first, "replace", fallback_encodings=stated())
    tree = resiliparse("parse.html").HTMLTree.parse(html)
    # Extraction is quadratic in the depth: 40,000 open tags took a minute.
    if html.count("<") > records.MAX_DEPTH and tree.document.query_selector(_TOO_DEEP):
        raise DataError(f"the page nests more than the limit of {records.MAX_DEPTH} elements")
    extract = resiliparse("extract.html2text").extract_plain_text
    return extract(tree, main_content=True, alt_texts=False)


def read_html(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    """The file is one document."""
    resiliparse("parse.html")
    if start.lines:
        return
    page, _ = stream.piece(lambda content: 0)
    if len(page) > records.MAX_RECORD_BYTES:
        raise records.too_long(stream.name, 1, "page")
    stream.skip(len(page))
    decode = functools.partial(wanted.gather, [(1, page)], lambda x: wanted.pick(main_text(x)))
    yield InputBlock(InputPosition(len(page), 1), stream.bytes_read, len(page), decode)
