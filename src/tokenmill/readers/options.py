"""What a user can say about inputs whose content leaves a doubt."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.options import flag, option

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "tfrecord", "html", "warc")
DOCUMENT_UNITS = ("line", "paragraph", "file", "endoftext")
QUOTINGS = ("csv", "none")
READING = "reading (needed only where the content leaves a doubt)"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each applies to the inputs that it can mean something for. None goes by the content."""

    input_format: str | None = option(
        None, "the format (default: by the content)", group=READING, choices=FORMATS
    )
    encoding: str | None = option(
        None, "such as cp1252 (default: UTF-8 or -16)", group=READING, metavar="NAME"
    )
    delimiter: str | None = option(
        None, "between CSV's cells, such as ';' or tab", group=READING, metavar="CHAR"
    )
    quoting: str | None = option(
        None, "none: quotes in CSV and TSV are text", group=READING, choices=QUOTINGS
    )
    records_key: str | None = option(
        None, "where a JSON object has its records", group=READING, metavar="KEY"
    )
    document_per: str | None = option(
        None, "in plain text (default: line)", group=READING, choices=DOCUMENT_UNITS
    )

    def __post_init__(self) -> None:
        choices = {"input_format": FORMATS, "quoting": QUOTINGS, "document_per": DOCUMENT_UNITS}
        for name, known in choices.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise ConfigError(f"{flag(name)} is {value!r}. {did_you_mean(str(value), known)}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise ConfigError(
                    f"--encoding is {self.encoding!r}, which Python does not know. Give one such "
                    "as utf-8, utf-16, cp1252 or gb18030."
                ) from None
        if (mark := self.delimiter) is not None:
            mark = _DELIMITER_NAMES.get(mark, mark)
            if not isinstance(mark, str) or len(mark.encode()) != 1 or mark in '"\r\n\0':
                raise ConfigError(
                    f"--delimiter is {mark!r}. Give the word tab, or one ASCII character that is "
                    "neither a double quote nor a line end."
                )
            object.__setattr__(self, "delimiter", mark)
