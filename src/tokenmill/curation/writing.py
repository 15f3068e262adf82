"""Saves the kept records as JSON Lines, for other tools."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import atomic_write, storage_errors
from tokenmill.readers.nested_keys import splits
from tokenmill.readers.records import Input, InputPosition, fold, place_of

_CODECS = {".jsonl": None, ".jsonl.gz": "gzip", ".jsonl.zst": "zstd"}


def check_target(path: str, sources: list[Input]) -> None:
    """Before any text is read."""
    if not path.endswith(tuple(_CODECS)):
        raise ConfigError(f"--write is {path}. End its name in {', '.join(_CODECS)}.")
    for source in sources:
        if source.path == remote.absolute(path):
            raise ConfigError(f"--write {path} is one of the inputs. Put it outside them.")
        if source.stamp() is None and source.name != "<python>":
            raise ConfigError(
                f"--write reads the input a second time, and {source.name} is a stream. Save it to "
                "a file first."
            )


def write_kept(path: str, curated: list[Input], key: str, expected: int, *, cleaned: bool) -> None:
    import pyarrow as pa

    local, count = remote.working_path(path), 0
    codec = next(name for end, name in _CODECS.items() if path.endswith(end))
    with storage_errors(local):
        local.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(local) as file:
        for source in curated:
            for rows in _rows(source, key, cleaned):
                lines = (json.dumps(row, ensure_ascii=False, default=_plain) + "\n" for row in rows)
                content, count = "".join(lines).encode(), count + len(rows)
                file.write(pa.compress(content, codec) if codec and content else content)
        if count != expected:
            raise DataError(
                f"--write found {count:,} of the {expected:,} kept records, since an input can be "
                "read only once. Give a list or a file."
            )
    if remote.is_url(path):
        remote.upload(local, path)
        os.remove(local)


def _rows(source: Input, key: str, cleaned: bool) -> Iterator[list[Any]]:
    for block in source.blocks(None, InputPosition(), [key]):
        records = block.decode()
        if records.bad:
            line, cause = records.bad[0]
            place = place_of(source.name, line, block.members)
            raise DataError(f"{place}: {cause}, so --write cannot save all its keys. Fix it.")
        rows = records.rows()
        for row, text in zip(rows, records.columns[key], strict=True):
            _set_text(row, key, text, cleaned)
        yield rows


def _set_text(row: dict[str, Any], key: str, text: Any, cleaned: bool) -> None:
    """Readers add a nested key, or a column of another spelling, under the name asked for."""
    for outer, inner in splits(key):
        if isinstance(held := row.get(outer), dict) and _has(held, inner):
            row.pop(key, None)
            row[outer] = dict(held)
            return _set_text(row[outer], inner, text, cleaned)
    others = [name for name in row if name != key and fold(name) == fold(key)]
    if others and row[others[0]] == row.get(key):
        del row[key]
        key = others[0]
    if cleaned:
        row[key] = text


def _has(held: Mapping[str, Any], key: str) -> bool:
    inside = (_has(held[a], b) for a, b in splits(key) if isinstance(held.get(a), dict))
    return key in held or any(inside)


def _plain(value: Any) -> Any:
    """What a table holds and JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
