"""Lingvo's text form of settings, `key : value`: writing a config in it, and reading overrides."""

from __future__ import annotations

import json
import re
from pathlib import Path

from tokenmill.core.config import flatten
from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.core.text import excerpt

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


class Quoted(str):
    """A value that stood in quotes. It is text, even if it spells a number or none."""


def to_text(config: object) -> str:
    """One line for each value, sorted by key. As a file of overrides, it gives the same config."""
    return "\n".join(f"{key} : {spell(value)}" for key, value in flatten(config).items())


def spell(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def read_overrides(path: StrPath) -> list[tuple[str, str]]:
    """The entries of a file, one to a line."""
    with storage_errors(path):
        content = Path(path).read_bytes()
    try:
        return parse_overrides(re.sub(r"\r\n?", "\n", content.decode("utf-8-sig")), r"\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Give a file of KEY : VALUE lines.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None


def parse_overrides(text: str, ends: str = r";\n") -> list[tuple[str, str]]:
    """The keys and values of entries that end at one of the characters `ends`, outside quotes."""
    gap = re.compile(rf"(?:[\s{ends}]|#[^{ends}]*)*")
    entry = re.compile(
        rf"([^:={ends}]+)[:=][ \t]*"
        rf"(?:({_QUOTED})[ \t\r]*|([\[({{](?:{_QUOTED}|[^{ends}])*|(?![ \t'\"])[^{ends}]*))"
        rf"(?=[{ends}]|\Z)",
        re.DOTALL,
    )
    entries, place = [], 0
    while (place := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        if not (found := entry.match(text, place)):
            line, rest = text.count("\n", 0, place) + 1, text[place:].partition("\n")[0]
            raise ConfigError(
                f"line {line}: {excerpt(rest)} sets no value. Write KEY:VALUE or KEY=VALUE, and "
                "end the entry with the quote that closes a quoted value."
            )
        key, quoted, bare = found.groups()
        entries.append((key.strip(), Quoted(_unquote(quoted)) if quoted else bare.strip()))
        place = found.end()
    return entries


def _unquote(quoted: str) -> str:
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        return re.sub(r"""\\([\\'"])""", r"\1", quoted[1:-1])
