"""WARC and WET: a document for each page. Its line is the number of its record, from 1.

warcio parses the headers and undoes chunked transfer. Records are cut here, by their stated length
alone, since warcio passes over a cut file or a wrong length with at most a printed line. The one
exception is a WET file that was edited as text: see `_edited_length`.

A position's `offset` is the byte of the stored file at which a record and its gzip member start.
It is 0 where the two do not coincide, and a rerun then counts its way to the record.
"""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.core.errors import DataError, import_extra
from tokenmill.readers import records
from tokenmill.readers.compression import compression_of
from tokenmill.readers.pages import main_text, resiliparse
from tokenmill.readers.records import Damage, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import HEAD_BYTES, Stream
from tokenmill.readers.tally import Tally

_HEADER_END = re.compile(rb"\r?\n\r?\n")
_RECORD_END = re.compile(rb"[\r\n]*(WARC/|\Z)")
_NEXT_RECORD = re.compile(rb"\nWARC/\d+\.\d+\nWARC-[\w-]+:")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_HTML = ("text/html", "application/xhtml+xml")
_ABOUT_CRAWL = "requests and metadata of a crawl"
_FIELDS = {
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}


class _Page(NamedTuple):
    fields: Any  # warcio's headers of the record.
    http: Any  # Those of the response, or for another kind of record its own again.
    body: bytes
    is_html: bool


def read_warc(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    parser = import_extra("warcio.statusandheaders", "web").StatusAndHeadersParser([], verify=False)
    resiliparse("parse.html")
    number = 0
    if start.offset:
        stream, number = stream.restarted(start.offset), start.lines
    held: list[tuple[int, _Page]] = []
    tally, size, at = Tally(), 0, _skip_line_ends(stream)
    while stream.peek(1) or stream.damage:
        number += 1
        fields, content, taken, edited = _record(stream, parser, number)
        at += taken + _skip_line_ends(stream)
        following = stream.peek(5)
        if following != b"WARC/"[: len(following)]:
            raise Damage(f"record {number} does not end where its Content-Length says")
        offset = stream.restart_offset(at)
        if number <= start.lines:
            continue
        if edited:
            tally.warn(
                f"{stream.name} was edited as text, and its Content-Lengths are wrong. Such a "
                "record was read up to the next WARC header."
            )
        page, place = _page(fields, content, parser), _url(fields)
        if isinstance(page, str):
            tally.leave_out(page, None if page == _ABOUT_CRAWL else place)
        else:
            held.append((number, page))
            if fields.get_header("WARC-Truncated"):
                tally.leave_out("the end of a page, which the crawler cut", place)
        size += taken
        if records.fills_block(size, len(held)) or not following:
            decode = functools.partial(wanted.gather, held, lambda page: wanted.pick(_row(page)))
            stop = InputPosition(offset, number)
            yield InputBlock(stop, stream.bytes_read, size, decode, tally=tally)
            held, tally, size = [], Tally(), 0


def _skip_line_ends(stream: Stream) -> int:
    skipped = 0
    while count := len(ahead := stream.peek(64)) - len(ahead.lstrip(b"\r\n")):
        stream.skip(count)
        skipped += count
    return skipped


def _record(stream: Stream, parser: Any, number: int) -> tuple[Any, bytes, int, bool]:
    """The next record's headers and content, its size, and whether its stated length is wrong."""
    head = stream.peek(2048)
    if not _HEADER_END.search(head):
        head = stream.peek(HEAD_BYTES)
    if not (end := _HEADER_END.search(head)) and len(head) < HEAD_BYTES:
        raise stream.damage or Damage(f"record {number} is cut short")
    if not end or not head.startswith(b"WARC/"):
        raise Damage(f"record {number} has no WARC header")
    fields = parser.parse(io.BytesIO(stream.read(end.end())))
    if not re.fullmatch(r"[0-9]{1,18}", length := fields.get_header("Content-Length", "")):
        raise Damage(f"record {number} has no Content-Length")
    size = int(length)
    if end[0] == b"\n\n" and fields.get_header("WARC-Type") in ("warcinfo", "conversion"):
        size = _edited_length(stream, size)
    # A crawl holds videos too. The start of a record is enough to tell that it is no page.
    content = stream.read(size if size <= records.MAX_RECORD_BYTES else HEAD_BYTES)
    if size > records.MAX_RECORD_BYTES:
        if not isinstance(_page(fields, content, parser), str):
            raise records.too_long(stream.name, number, "page")
        stream.skip(size - len(content) - 1)
        complete = bool(stream.read(1))
    else:
        complete = len(content) == size
    if not complete:
        raise stream.damage or Damage(f"record {number} is cut short")
    return fields, content, end.end() + size, size != int(length)


def _edited_length(stream: Stream, stated: int) -> int:
    """The length of a text whose header has lost its CRs, as an editor or Git leaves it.

    If `stated` does not fit, the text ends at the next header, or else with the file. A file that
    ends before `stated` bytes is still cut short.
    """
    if stated > records.MAX_RECORD_BYTES:
        return stated
    ahead = stream.peek(stated + 64)
    if len(ahead) >= stated and _RECORD_END.match(ahead, stated):
        return stated
    content, end = stream.piece(_up_to_next_record)
    if not end and len(content) < stated:
        return stated
    return len(content[: end or None].rstrip(b"\n"))


def _up_to_next_record(content: bytes) -> int:
    found = _NEXT_RECORD.search(content)
    return found.start() + 1 if found else 0


def _url(fields: Any) -> str:
    return fields.get_header("WARC-Target-URI", "").removeprefix("<").removesuffix(">")


def _media_type(headers: Any, name: str = "Content-Type") -> str:
    return headers.get_header(name, "").partition(";")[0].strip().lower()


def _page(fields: Any, content: bytes, parser: Any) -> _Page | str:
    """The page, or a phrase for why the record is none."""
    kind, http = fields.get_header("WARC-Type", "").lower(), fields
    if kind not in ("response", "resource", "conversion"):
        if kind in ("warcinfo", "request", "metadata"):
            return _ABOUT_CRAWL
        return "revisits of a page" if kind == "revisit" else "WARC records of other types"
    if kind == "response" and content.startswith(b"HTTP/"):
        reader = io.BytesIO(content)
        http, content = parser.parse(reader), reader.read()
        if not http.get_statuscode().startswith("2"):
            return "redirects and error pages"
    media = _media_type(fields, "WARC-Identified-Payload-Type") or _media_type(http)
    if kind == "conversion" and _media_type(http) in ("text/plain", ""):
        return _Page(fields, http, content, is_html=False)
    if media in _HTML or (not media and b"<html" in content[:1024].lower()):
        return _Page(fields, http, content, is_html=True)
    return "responses that are not HTML"


def _row(page: _Page) -> dict[str, str | None]:
    if page.is_html:
        charset = _CHARSET.search(page.http.get_header("Content-Type", ""))
        text = main_text(_payload(page), charset[1] if charset else None)
    else:
        text = records.utf8(page.body)
    named = {key: page.fields.get_header(name) for key, name in _FIELDS.items()}
    return {"text": text, "url": _url(page.fields), **named}


def _payload(page: _Page) -> bytes:
    """Crawlers often store a body decoded, and keep the header that calls it encoded."""
    body = page.body
    if _media_type(page.http, "Transfer-Encoding") == "chunked":
        readers = import_extra("warcio.bufferedreaders", "web")
        body = readers.ChunkedDataReader(io.BytesIO(body)).read()
    stated = _media_type(page.http, "Content-Encoding")
    codec = compression_of(body)
    if not codec and stated in ("br", "deflate") and not re.match(rb"(\xef\xbb\xbf)?\s*<", body):
        codec = "brotli" if stated == "br" else "gzip"  # Arrow's gzip also reads zlib's form.
    if not codec:
        return body
    import pyarrow as pa

    parts, size = [], 0
    try:
        with pa.CompressedInputStream(pa.BufferReader(body), codec) as reader:
            while size <= records.MAX_RECORD_BYTES and (part := reader.read(1 << 20)):
                parts.append(part)
                size += len(part)
    except (OSError, ValueError, pa.ArrowException):
        raise DataError(f"the page's {codec} data is cut or corrupt") from None
    if size > records.MAX_RECORD_BYTES:
        raise DataError(f"the page unpacks to more than {records.MAX_RECORD_BYTES >> 20} MiB")
    return b"".join(parts)
