"""Which reader a file gets: the one that was named, else by its content, else by its suffix.

Only JSON's readers are imported up front, since a short build is mostly start-up.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.core.errors import DataError
from tokenmill.core.text import excerpt
from tokenmill.readers.json_values import read_json
from tokenmill.readers.jsonl import read_jsonl
from tokenmill.readers.nested_keys import outer_keys
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Damage, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import HEAD_BYTES, Stream, as_utf8
from tokenmill.readers.suffixes import COMPRESSED, FOREIGN, UNREADABLE, format_of, suffix_of
from tokenmill.readers.tally import Tally
from tokenmill.readers.tfrecord_header import is_tfrecord

CONTAINERS = ("tar", "zip", "workbook")
_BINARY = ("parquet", "arrow", "tfrecord", "warc", *CONTAINERS)
_FOREIGN = re.compile(
    rb"(?P<PDF>%PDF-\d)|(?P<lz4>\x04\x22\x4d\x18)|(?P<RAR>Rar!\x1a\x07)"
    rb"|(?P<SQLite>SQLite format 3\0)|(?P<pickle>\x80[\x04\x05]\x95)"
)
_OFFICE = re.compile(
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetypeapplication/vnd\.oasis)"
    rb"|\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    re.DOTALL,
)
_POINTER = re.compile(
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n.*oid ", re.DOTALL
)
_HTML = re.compile(
    rb"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html)[\s>]", re.IGNORECASE | re.DOTALL
)
_SEPARATOR_LINE = re.compile(rb"\n<\|endoftext\|>\r?\n")
_WIKI = re.compile(rb'<doc id="\d+" (revid="\d*" )?url="')
_CONTROLS = bytes([*range(8), *range(14, 27)])  # 8% of random bytes, and next to none of text.
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*(\{\s*["}]|\]\s*$))')
_JSON_TEXTS = re.compile(rb'\s*\[\s*"')
_JSON_LINE = re.compile(rb'[\r\n]\{"[^\r\n]*\}[ \t]*(?![^\r\n])')


class Opened(NamedTuple):
    """A file without its compression, and what its first bytes say."""

    stream: Stream
    kind: str | None  # If it is a binary format.
    compressed: bool

    @property
    def is_container(self) -> bool:
        return self.kind in CONTAINERS

    @property
    def description(self) -> str:
        return "a workbook" if self.kind == "workbook" else f"a {self.kind} archive"


def open_stream(stored: Stream) -> Opened:
    stream = stored.unpacked()
    refuse_pointer(stream)
    head = stream.peek(HEAD_BYTES)
    if stream is stored and COMPRESSED.search(stream.name) and len(head) < 10:
        raise stream.damage or Damage("the file is shorter than a compression header")
    suffix = suffix_of(stream.name)
    kind = _binary_format(head, format_of(suffix))
    if kind in ("zip", "workbook") and suffix in (*FOREIGN, "pt"):  # They are zip archives too.
        raise DataError(f"{stream.name} is a .{suffix} file, which cannot be read. Convert it.")
    return Opened(stream, kind, stream is not stored)


def refuse_pointer(stream: Stream) -> None:
    if len(head := stream.peek(1024)) < 1024 and _POINTER.match(head):
        raise DataError(
            f"{stream.name} is a Git LFS pointer, not the data. Fetch the data with `git lfs "
            "pull`, or with `hf download`."
        )


def read_opened(
    opened: Opened, wanted: Wanted, start: InputPosition, options: ReadOptions
) -> Iterator[InputBlock]:
    """The blocks of a file that is no container. The first of all says how it is read."""
    stream, suffix = opened.stream, format_of(suffix_of(opened.stream.name))
    kind, blocks, separated = "empty", iter(list[InputBlock]()), False
    try:
        if stream.peek(1) or stream.damage or suffix in ("parquet", "arrow"):
            stated = options.input_format or opened.kind
            if stated not in _BINARY:
                stream = as_utf8(stream, options.encoding)
            kind = stated or _text_format(stream, wanted, suffix, options)
            if not stated:
                _require_promised(opened._replace(stream=stream), kind)
            if kind == "text" and options.document_per is None:
                separated = bool(_SEPARATOR_LINE.search(stream.peek(HEAD_BYTES)))
            blocks = _reader(kind, stream, wanted, start, options, suffix)
        if start == InputPosition():
            nothing = InputBlock(InputPosition(1, 0), 0, 0, lambda: wanted.gather([], wanted.pick))
            first, tally = next(blocks, nothing), Tally()
            tally.read_as(
                _described(first.line_format or kind, stream.name, options.document_per),
                stream.name,
            )
            if separated:
                tally.warnings.append(
                    f"{stream.name} has <|endoftext|> on lines of its own, and each line was read "
                    "as a document. If it ends the documents, pass --document-per endoftext."
                )
            tally.add(first.tally)
            yield dataclasses.replace(first, tally=tally)
            del first
        yield from blocks
    except DataError:
        if stream.damage:  # The likelier cause.
            raise stream.damage from None
        raise


def _described(kind: str, name: str, document_per: str | None = None) -> str:
    """How a file is read, for a summary."""
    if kind == "text":
        kind += "" if format_of(suffix_of(name)) == "text" else " of no known format"
        return f"{kind} (--document-per {document_per or 'line'})"
    return "html (main content)" if kind == "html" else kind


def _require_promised(opened: Opened, kind: str) -> None:
    """A failed download leaves a message or a page under the name of the data."""
    name = opened.stream.name
    suffix = suffix_of(name)
    promised = format_of(suffix)
    wrong = promised in _BINARY or suffix in FOREIGN | UNREADABLE
    wrong |= kind == "html" and promised not in (None, "html")
    # A browser unpacks a download and keeps its name. Records show that well enough.
    if not wrong and not opened.compressed and kind in ("text", "html"):
        wrong, suffix = bool(COMPRESSED.search(name)), name.rpartition(".")[2]
    if wrong:
        start = excerpt(opened.stream.peek(256).decode(errors="replace"))
        raise DataError(
            f"{name} is not a .{suffix} file: it starts with {start}. Fetch it again, or rename "
            "it, or say what it is with --input-format."
        )


def _reader(
    kind: str,
    stream: Stream,
    wanted: Wanted,
    start: InputPosition,
    options: ReadOptions,
    suffix: str | None,
) -> Iterator[InputBlock]:
    if kind in ("parquet", "arrow"):
        from tokenmill.readers import columnar

        read = columnar.read_parquet if kind == "parquet" else columnar.read_arrow
        return read(stream, wanted, start)
    if kind == "tfrecord":
        from tokenmill.readers.example import read_examples

        return read_examples(stream, wanted, start)
    if kind == "warc":
        from tokenmill.readers.warc import read_warc

        return read_warc(stream, wanted, start)
    if kind == "wikiextractor":
        from tokenmill.readers.wiki import read_articles

        return read_articles(stream, wanted, start)
    if kind == "html":
        from tokenmill.readers.pages import read_html

        return read_html(stream, wanted, start)
    if kind == "jsonl":
        return read_jsonl(stream, wanted, start)
    if kind == "json":
        named_lines = suffix == "jsonl" and options.input_format is None
        return read_json(stream, wanted, start, options.records_key, named_lines=named_lines)
    if kind == "text":
        from tokenmill.readers.plain import read_plain

        return read_plain(stream, wanted, start, options.document_per or "line")
    from tokenmill.readers.delimited import read_delimited

    delimiter = options.delimiter or ("\t" if options.input_format == "tsv" else None)
    usual = "\t" if kind == "tsv" else ","
    return read_delimited(stream, wanted, start, delimiter, usual, options.quoting)


def _binary_format(head: bytes, suffix: str | None) -> str | None:
    if head.startswith((b"ustar\0", b"ustar  \0"), 257):
        return "tar"
    if is_tfrecord(head):
        return "tfrecord"
    if re.match(rb"WARC/\d+\.\d+\r?\n", head):
        return "warc"
    if _OFFICE.match(head) or (suffix == "workbook" and head.startswith(b"PK")):
        return "workbook"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if head.startswith(b"PAR1") and (b"\0" in head or suffix == "parquet"):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if suffix == "workbook" and head:  # Web applications give that name to text in UTF-16.
        return None
    return suffix if suffix in _BINARY and (len(head) < 12 or b"\0" in head) else None


def _text_format(stream: Stream, wanted: Wanted, suffix: str | None, options: ReadOptions) -> str:
    head = stream.peek(HEAD_BYTES)
    promised_json = suffix in ("json", "jsonl")
    if _JSON_START.match(head):
        whole_files = options.document_per is not None and not promised_json
        if suffix != "text" or not (whole_files or _prose_after_json(head)):
            return "json"
    foreign = _FOREIGN.match(head)
    if foreign or len(head.translate(None, _CONTROLS)) < 0.97 * len(head) - 1:
        what = (
            f"a {foreign.lastgroup} file" if foreign else "binary, or text in an unknown encoding"
        )
        raise DataError(
            f"{stream.name} is {what}, which cannot be read. Unpack or convert it, leave it out, "
            "or say what it is with --encoding or --input-format."
        )
    if suffix == "html" or (suffix != "text" and _HTML.match(head)):
        return "html"
    if options.document_per is None and _WIKI.match(head):
        return "wikiextractor"
    is_xml = suffix_of(stream.name) == "xml" or (not suffix and head.startswith(b"<?xml "))
    if is_xml and options.document_per is None:
        raise DataError(
            f"{stream.name} is XML, which cannot be read as records. Extract its text first (for "
            "Wikipedia, with WikiExtractor), or pass --document-per to keep the markup."
        )
    if suffix in ("csv", "tsv"):
        return suffix
    like_json = _JSON_TEXTS.match(head) or _JSON_LINE.search(head[:4096])
    if like_json and suffix != "text" and options.document_per is None:
        return "json"
    if options.document_per is None and _is_table(stream, wanted, options.delimiter):
        return "csv"
    return "json" if promised_json else "text"


def _prose_after_json(head: bytes) -> bool:
    """Whether a text merely starts like JSON: its first line is broken JSON, and not its start."""
    line, *others = head.strip().splitlines()[:2]
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return bool(others) and not others[0].lstrip().startswith((b"{", b'"', b"}", b"]"))
    return False


def _is_table(stream: Stream, wanted: Wanted, delimiter: str | None) -> bool:
    """Whether one of the first lines has the wanted key as a cell, beside other short names."""
    from tokenmill.readers.delimited import header_bytes, headers

    if delimiter:
        return bool(headers(header_bytes(stream, wanted, delimiter), wanted, delimiter))
    head = stream.peek(HEAD_BYTES)
    names = outer_keys((wanted.names or ("text",))[0])
    cell = "|".join(r"[\W_]*?".join(re.findall(r"[^\W_]+", name)) for name in names)
    pattern = rf'(?im)(^|[,;|\t]) *"?({cell})"? *([,;|\t]|$)'
    top = head[: max(2048, head.find(b"\n")) if b"\n" in head else None]
    if not re.search(pattern, "\n".join(top.decode(errors="replace").splitlines()[:5])):
        return False
    head = header_bytes(stream, wanted, None)
    found = headers(head, wanted, None)
    if not found or len(found[0].names) < 2 or found[0].stop.lines > 5:
        return False
    below = head[found[0].stop.offset :].lstrip()
    short = all(len(name.split()) <= 3 for name in found[0].names)
    return short and below.count(found[0].delimiter.encode()) >= len(found[0].names) - 1
