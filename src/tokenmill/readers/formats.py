"""Which reader a file gets: the one that was named, else by its content, else by its suffix.

Only JSON's readers are imported up front, since a short build is mostly start-up.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from tokenmill.core.errors import DataError
from tokenmill.readers.compression import compression_of, decompressed
from tokenmill.readers.json_values import read_json
from tokenmill.readers.jsonl import read_jsonl
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Damage, InputBlock, InputPosition, Wanted
from tokenmill.readers.streams import HEAD_BYTES, Stream, as_utf8
from tokenmill.readers.tfrecord import is_tfrecord

_SUFFIXES = {
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["tfrecord", "tfrecords"], "tfrecord"),
    **dict.fromkeys(["arrow", "arrows", "feather"], "arrow"),
    **{name: name for name in ("json", "csv", "tsv", "parquet")},
}
_COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz))+$")
_BINARY = ("parquet", "arrow", "tfrecord")
_FOREIGN = re.compile(
    rb"(?P<zip>PK\x03\x04)|(?P<PDF>%PDF-\d)|(?P<lz4>\x04\x22\x4d\x18)|(?P<tar>.{257}ustar[\0 ])",
    re.DOTALL,
)
_CONTROLS = bytes([*range(8), *range(14, 27)])  # 8% of random bytes, and next to none of text.
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*(\{\s*["}]|\]\s*$))')
_JSON_TEXTS = re.compile(rb'\s*\[\s*"')
_JSON_LINE = re.compile(rb'[\r\n]\{"[^\r\n]*\}[ \t]*(?![^\r\n])')


def read_blocks(
    stream: Stream, wanted: Wanted, start: InputPosition, options: ReadOptions
) -> Iterator[InputBlock]:
    stored = stream
    for _ in range(3):  # A download is often compressed once more on the way.
        head = stream.peek(16)
        if is_tfrecord(head) or not (compression := compression_of(head)):
            break
        stream = stream.through(decompressed(stream.read, compression))
    name = _COMPRESSED.sub("", stream.name.lower())
    suffix = _SUFFIXES.get(os.path.splitext(name)[1][1:])
    head = stream.peek(HEAD_BYTES)
    if stream is stored and name != stream.name.lower() and len(head) < 10:
        raise Damage("the file is shorter than a compression header")
    if not head and not stream.damage and suffix not in ("parquet", "arrow"):
        return
    kind = options.input_format or _binary_format(head, suffix)
    if kind not in _BINARY:
        stream = as_utf8(stream, options.encoding)
    try:
        kind = kind or _text_format(stream, wanted, suffix, options)
        yield from _reader(kind, stream, wanted, start, options, suffix)
    except DataError:
        if stream.damage:  # The likelier cause.
            raise stream.damage from None
        raise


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
    if is_tfrecord(head):
        return "tfrecord"
    if head.startswith(b"PAR1") and (b"\0" in head or suffix == "parquet"):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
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
    if suffix in ("csv", "tsv"):
        return suffix
    like_json = _JSON_TEXTS.match(head) or _JSON_LINE.search(head[:4096])
    if like_json and suffix != "text" and options.document_per is None:
        return "json"
    if options.document_per is None and _is_table(head, wanted, options.delimiter):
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


def _is_table(head: bytes, wanted: Wanted, delimiter: str | None) -> bool:
    """Whether one of the first lines has the wanted key as a cell, beside other short names."""
    from tokenmill.readers.delimited import headers

    if delimiter:
        return bool(headers(head, wanted, delimiter))
    words = re.findall(r"[^\W_]+", (wanted.names or ("text",))[0]) or [""]
    cell = r"[ _-]*".join(map(re.escape, words))
    pattern = rf'(?im)(^|[,;|\t]) *"?{cell}"? *([,;|\t]|$)'
    if not re.search(pattern, "\n".join(head[:2048].decode(errors="replace").splitlines()[:5])):
        return False
    found = headers(head, wanted, None)
    if not found or len(found[0].names) < 2 or found[0].stop.lines > 5:
        return False
    below = head[found[0].stop.offset :].lstrip()
    short = all(len(name.split()) <= 3 for name in found[0].names)
    return short and below.count(found[0].delimiter.encode()) >= len(found[0].names) - 1
