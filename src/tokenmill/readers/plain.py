"""Plain text: a document for each line, paragraph or file, or up to each `<|endoftext|>`.

Every line end becomes LF.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from tokenmill.core.errors import ConfigError
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.readers import records
from tokenmill.readers.key_tree import USUAL
from tokenmill.readers.lines import Lines, line_blocks
from tokenmill.readers.records import (
    InputBlock,
    InputPosition,
    Records,
    TextRecords,
    Wanted,
    too_long,
    utf8,
)
from tokenmill.readers.streams import Stream

SEPARATOR = b"<|endoftext|>"
_TOO_LONG = "Split the document, or give a smaller --document-per."
_plain_lines = NativeKernel("tokenmill.readers.kernels", "plain_lines")


def read_plain(
    stream: Stream, wanted: Wanted, start: InputPosition, unit: str
) -> Iterator[InputBlock]:
    if (key := wanted.text_key) is None:
        raise ConfigError(
            f"{stream.name} is plain text, which has one field, but {', '.join(wanted.names)} "
            "are asked for. If it is not plain text, name its format with --input-format."
        )
    stream.skip(start.offset)
    if unit == "line":
        for each in line_blocks(stream, start, lone_returns=True, fix=_TOO_LONG):
            decode = functools.partial(_decode_lines, each, key, wanted)
            texts = functools.partial(_decode_texts, each, wanted)
            yield InputBlock(
                each.stop, stream.bytes_read, each.size, decode, "text", decode_texts=texts
            )
        return
    while True:
        content, end = stream.piece(_WHOLE[unit], _ONE_IN_EACH[unit])
        if not content:
            return
        if not end and len(content) > records.MAX_RECORD_BYTES:
            raise too_long(stream.name, start.lines + 1, unit, _TOO_LONG)
        content = content[: end or None]
        decode = functools.partial(_decode, content, start.lines + 1, unit, key, wanted)
        lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == 10))
        if b"\r" in content:
            lines += content.count(b"\r") - content.count(b"\r\n")
        start = InputPosition(start.offset + len(content), start.lines + lines)
        stream.skip(len(content))
        yield InputBlock(start, stream.bytes_read, len(content), decode)


def _decode_lines(lines: Lines, key: str, wanted: Wanted) -> Records:
    return _decode(lines.data[: lines.size].tobytes(), lines.start.lines + 1, "line", key, wanted)


def _decode_texts(lines: Lines, wanted: Wanted, keys: tuple[str, ...]) -> TextRecords | None:
    if not lines.worth_a_kernel:
        return None
    stops, states = np.empty_like(lines.ends), np.empty(len(lines.ends), np.uint8)
    _plain_lines(lines.data, lines.ends, stops, states)
    if (bad := lines.bad(states, wanted, lambda line: {keys[0]: utf8(line)})) is None:
        return None
    rows = np.flatnonzero(states == USUAL)
    texts = Utf8Texts(lines.data, lines.starts[rows], stops[rows])
    return TextRecords(rows + (lines.start.lines + 1), {keys[0]: texts}, {}, bad)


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
    "paragraph": _whole_paragraphs,
    "file": lambda content: 0,
    "endoftext": _whole_stories,
}
_ONE_IN_EACH = {"paragraph": b"\n\r", "file": b"", "endoftext": b"|"}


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
