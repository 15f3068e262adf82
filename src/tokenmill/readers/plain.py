"""Plain text: a document for each line, paragraph or file, or up to each `<|endoftext|>`.

Every line end becomes LF.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from tokenmill.core.errors import ConfigError
from tokenmill.readers import records
from tokenmill.readers.records import InputBlock, InputPosition, Records, Wanted, too_long, utf8
from tokenmill.readers.streams import Stream

SEPARATOR = b"<|endoftext|>"


def read_plain(
    stream: Stream, wanted: Wanted, start: InputPosition, unit: str
) -> Iterator[InputBlock]:
    if (key := wanted.text_key) is None:
        raise ConfigError(
            f"{stream.name} is plain text, which has one field, but {', '.join(wanted.names)} "
            "are asked for. If it is not plain text, name its format with --input-format."
        )
    stream.skip(start.offset)
    while True:
        content, end = stream.piece(_WHOLE[unit])
        if not content:
            return
        if not end and len(content) > records.MAX_RECORD_BYTES:
            fix = "Split the document, or give a smaller --document-per."
            raise too_long(stream.name, start.lines + 1, unit, fix)
        content = content[: end or None]
        decode = functools.partial(_decode, content, start.lines + 1, unit, key, wanted)
        lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == 10))
        if b"\r" in content:
            lines += content.count(b"\r") - content.count(b"\r\n")
        start = InputPosition(start.offset + len(content), start.lines + lines)
        stream.skip(len(content))
        yield InputBlock(
            start, stream.bytes_read, len(content), decode, "text" if unit == "line" else None
        )


def _whole_lines(content: bytes) -> int:
    """A CR at the very end may be half of a CRLF."""
    after = content.rfind(b"\n") + 1
    return content.rfind(b"\r", after, len(content) - 1) + 1 or after


def _whole_paragraphs(content: bytes) -> int:
    end = _whole_lines(content)
    while end:  # A part at a time: the lines of a huge paragraph take many times its size.
        start = content.rfind(b"\n", 0, max(end - 1 - records.BLOCK_BYTES // 4, 0)) + 1
        for line in reversed(content[start:end].splitlines(keepends=True)):
            if line.isspace():
                return end
            end -= len(line)
    return 0


def _whole_stories(content: bytes) -> int:
    last = content.rfind(SEPARATOR)
    return last + len(SEPARATOR) if last >= 0 else 0


_WHOLE = {
    "line": _whole_lines,
    "paragraph": _whole_paragraphs,
    "file": lambda content: 0,
    "endoftext": _whole_stories,
}


def _decode(content: bytes, first: int, unit: str, key: str, wanted: Wanted) -> Records:
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if unit == "file":
        documents = [(first, content)]
    elif unit == "endoftext":
        documents = []
        for part in content.split(SEPARATOR):
            blank_lines = len(part) - len(part.lstrip(b"\n"))
            documents.append((first + blank_lines, part.strip(b"\n")))
            first += part.count(b"\n")
    else:
        documents = list(enumerate(content.split(b"\n"), first))
    if unit == "paragraph":
        paragraphs: list[tuple[int, list[bytes]]] = []
        for number, line in documents:
            if not line.strip():
                continue
            if not paragraphs or paragraphs[-1][0] + len(paragraphs[-1][1]) < number:
                paragraphs.append((number, []))
            paragraphs[-1][1].append(line)
        documents = [(number, b"\n".join(lines)) for number, lines in paragraphs]
    filled = (each for each in documents if each[1] and not each[1].isspace())
    return wanted.gather(filled, lambda text: {key: utf8(text)})
