"""WikiExtractor's output: an article between each `<doc id=... url=... title=...>` and `</doc>`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.readers import records
from tokenmill.readers.records import Damage, InputBlock, InputPosition, Records, Wanted, utf8
from tokenmill.readers.streams import Stream

_END = b"\n</doc>"
_START = re.compile(r'<doc id="(.*?)" (?:revid="\d*" )?url="(.*?)" title="(.*)">\r?(?:\n|\Z)')


def _whole_articles(content: bytes) -> int:
    last = content.rfind(_END)
    return last + len(_END) if last >= 0 else 0


def read_articles(stream: Stream, wanted: Wanted, start: InputPosition) -> Iterator[InputBlock]:
    stream.skip(start.offset)
    while True:
        content, end = stream.piece(_whole_articles)
        if not end and len(content) > records.MAX_RECORD_BYTES:
            raise records.too_long(stream.name, start.lines + 1, "article")
        if not end and content.strip():
            raise Damage("the last article has no </doc>")
        if not end:
            return
        decode = functools.partial(_decode, content[:end], start.lines + 1, wanted)
        start = InputPosition(start.offset + end, start.lines + content.count(b"\n", 0, end))
        stream.skip(end)
        yield InputBlock(start, stream.bytes_read, end, decode)


def _unescaped(text: str) -> str:
    """The three entities that WikiExtractor writes. `html.unescape` would alter `a=1&copy=2`."""
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _decode(content: bytes, line: int, wanted: Wanted) -> Records:
    def read(article: bytes) -> Mapping[str, Any]:
        text = utf8(article).replace("\r\n", "\n")
        if not (start := _START.match(text)) or '\n<doc id="' in text:
            raise DataError("the article does not lie between one <doc ...> and one </doc>")
        values = map(_unescaped, (*start.groups(), text[start.end() :].strip()))
        return wanted.pick(dict(zip(("id", "url", "title", "text"), values, strict=True)))

    articles = []
    for part in content.split(_END)[:-1]:
        article = part.lstrip()
        articles.append((line + part.count(b"\n", 0, len(part) - len(article)), article))
        line += part.count(b"\n") + 1
    return wanted.gather(articles, read)
