"""Saves the kept records as JSON Lines, for other tools."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import atomic_write, storage_errors
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.nested_keys import ABSENT, look_up, splits
from tokenmill.readers.records import COLUMN, WHOLE, Input, InputPosition, fold, place_of

_CODECS = {".jsonl": None, ".jsonl.gz": "gzip", ".jsonl.zst": "zstd"}


def check_target(path: str, sources: list[Input], benchmarks: list[Input]) -> None:
    """Before any text is read."""
    if not path.endswith(tuple(_CODECS)):
        raise ConfigError(f"--write is {path}. End its name in {', '.join(_CODECS)}.")
    for source in *sources, *benchmarks:
        on_disk = os.path.exists(path) and os.path.exists(source.path)
        if source.path == remote.absolute(path) or (
            on_disk and os.path.samefile(path, source.path)
        ):
            raise ConfigError(f"--write {path} is one of the inputs. Put it outside them.")
    for source in sources:
        if isinstance(source, FileInput) and source.size is None:
            raise ConfigError(
                f"--write reads the input a second time, and {source.name} is a stream. Save it to "
                "a file first."
            )


def write_kept(path: str, curated: list[Input], key: str, *, cleaned: bool) -> None:
    import pyarrow as pa

    local = remote.working_path(path)
    codec = next(name for end, name in _CODECS.items() if path.endswith(end))
    with storage_errors(local):
        local.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(local) as file:
        for source in curated:
            for rows in _rows(source, key, cleaned):
                content = _ENCODER.encode_lines(rows)
                file.write(pa.compress(content, codec) if codec and content else content)
    if remote.is_url(path):
        remote.upload(local, path)
        os.remove(local)


def _rows(source: Input, key: str, cleaned: bool) -> Iterator[list[Any]]:
    for block in source.blocks([key], InputPosition(), [WHOLE]):
        records, rows = block.decode(), []
        if records.bad:
            line, cause = records.bad[0]
            place, cause = place_of(source.name, line, block.members), cause.replace("\\x00", "")
            raise DataError(f"{place}: {cause}, so --write cannot save all its keys. Fix it.")
        names = [name for name in records.columns if name.startswith(COLUMN)]
        table = {name.removeprefix(COLUMN): records.columns[name] for name in names}
        for number, text in enumerate(records.columns[key]):
            row = records.columns[WHOLE][number]
            row = row or {name: values[number] for name, values in table.items()} or {key: text}
            rows.append(_with_text(row, key, text) if cleaned else row)
        yield rows


def _with_text(held: Any, key: str, text: Any) -> Any:
    """A copy of an object or a list, with `text` where a reader finds `key`."""
    if isinstance(held, str):  # Tables store objects as JSON text.
        return _ENCODER.encode(_with_text(msgspec.json.decode(held), key, text)).decode()
    if not isinstance(held, Mapping):
        index, _, inner = key.partition(".")
        items = list(held)
        items[int(index)] = _with_text(items[int(index)], inner, text) if inner else text
        return items
    for spell in str, fold:  # A table's column may be in another case.
        for outer, inner in (key, ""), *splits(key):
            for name in (name for name in held if spell(str(name)) == spell(outer)):
                if not inner:
                    return {**held, name: text}
                if look_up(held[name], inner) is not ABSENT:
                    return {**held, name: _with_text(held[name], inner, text)}
    raise DataError(f"--write cannot put the cleaned text back under {key!r}. Rename the key.")


def _plain(value: Any) -> Any:
    """What a table holds and JSON lacks."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
