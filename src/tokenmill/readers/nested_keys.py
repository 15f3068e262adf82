"""Keys such as `meta.url` and `answers.0`. At each level, a key with a dot in its name wins."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

ABSENT: Any = msgspec.UNSET
_INDEX = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.(.*))?", re.DOTALL)


@functools.cache
def splits(key: str) -> tuple[tuple[str, str], ...]:
    """Each way to read `key` as an outer and an inner key, with the longest outer one first."""
    dots = [place for place, char in enumerate(key) if char == "."]
    return tuple((key[:place], key[place + 1 :]) for place in reversed(dots))


def outer_keys(key: str) -> list[str]:
    """The top-level keys that could hold the value of `key`."""
    return [key, *(outer for outer, _ in splits(key))]


def _parsed(value: Any) -> Any:
    """Tables often store objects and lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
    return value


def look_up(value: Any, key: str) -> Any:
    """What `value` has under `key`, or `ABSENT`. A list's items count from 0, or back from -1."""
    record = value
    if type(record) is not dict:
        record = _parsed(value)
        if isinstance(record, list | tuple):
            return _item(record, key)
        if not isinstance(record, Mapping):
            return ABSENT
    if key in record:
        return record[key]
    for outer, inner in splits(key):
        if outer in record and (found := look_up(record[outer], inner)) is not ABSENT:
            return found
    return ABSENT


def _item(items: Sequence[Any], key: str) -> Any:
    index = _INDEX.fullmatch(key)
    if not index or not -len(items) <= int(index[1]) < len(items):
        return ABSENT
    item = items[int(index[1])]
    return item if index[2] is None else look_up(item, index[2])


def last_reached(record: Any, key: str) -> tuple[str, Any]:
    """The innermost filled object or list on the way to `key`, after its own key and a dot."""
    for outer, _ in splits(key):
        found = _parsed(look_up(record, outer))
        if isinstance(found, list | tuple) or (isinstance(found, Mapping) and found):
            return f"{outer}.", found
    return "", record
