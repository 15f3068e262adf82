"""Keys such as `meta.url`. At every level, a key with a dot in its own name wins."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

ABSENT: Any = msgspec.UNSET


@functools.cache
def splits(key: str) -> tuple[tuple[str, str], ...]:
    """Each way to read `key` as an outer and an inner key, with the longest outer one first."""
    dots = [place for place, char in enumerate(key) if char == "."]
    return tuple((key[:place], key[place + 1 :]) for place in reversed(dots))


def outer_keys(key: str) -> list[str]:
    """The top-level keys that could hold the value of `key`."""
    return [key, *(outer for outer, _ in splits(key))]


def as_object(value: Any) -> Mapping[Any, Any] | None:
    """`value` if it is an object, or JSON text of one: tables often store objects so."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
    return value if isinstance(value, dict | Mapping) else None


def look_up(value: Any, key: str) -> Any:
    """What `value` has under `key`, or `ABSENT`."""
    record = value if type(value) is dict else as_object(value)
    if record is None:
        return ABSENT
    if key in record:
        return record[key]
    for outer, inner in splits(key):
        if outer in record and (found := look_up(record[outer], inner)) is not ABSENT:
            return found
    return ABSENT


def keys_near(value: Any, key: str) -> list[str]:
    """The keys of the innermost object that is on the way to `key`, in full."""
    record = as_object(value) or {}
    for outer, inner in splits(key):
        if outer in record and (found := keys_near(record[outer], inner)):
            return [f"{outer}.{name}" for name in found]
    return list(map(str, record))
