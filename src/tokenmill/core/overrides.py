"""Changing a config by paths. Values are read by the field's annotation, never evaluated."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

from tokenmill.core.config import (
    alternatives,
    class_of_kind,
    field_types,
    flatten,
    from_data,
    kind_of,
)
from tokenmill.core.config_text import Quoted, parse_overrides
from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.trees import join_path, split_path

T = TypeVar("T")

# {"model.layers": 4}, ["model.layers=4"], [("model.layers", 4)] or "model.layers:4;seed:1"
Overrides = Mapping[str, object] | Iterable[str | tuple[str, object]]

_UNSET: Any = object()


@dataclasses.dataclass
class _Change:
    value: Any = _UNSET  # For the whole. It applies before those for its parts.
    parts: dict[str | int, _Change] = dataclasses.field(default_factory=dict)

    def first_key(self, key: str) -> str:
        for part, change in self.parts.items():
            return change.first_key(join_path(key, part))
        return key


class _UnknownKeyError(Exception):
    pass


def override(config: T, overrides: Overrides) -> T:
    """A copy of `config` with new values, under keys like `model.layers[0].window`.

    The last value of a key wins. Each config is checked once, with all its new values.
    """
    root = _Change()
    for key, value in entries(overrides):
        change = root
        for part in split_path(key):
            change = change.parts.setdefault(part, _Change())
        change.value, change.parts = value, {}
    try:
        return _apply(type(config), config, root, "")
    except _UnknownKeyError as error:
        key, siblings = error.args
        known = sorted({*flatten(config), *siblings})
        raise ConfigError(f"there is no key {key!r}. {_suggest(key, known)}") from None


def entries(overrides: Overrides) -> list[tuple[str, object]]:
    """Each key and its value, in order."""
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    found: list[tuple[str, object]] = []
    for entry in [overrides] if isinstance(overrides, str) else overrides:
        if not isinstance(entry, str):
            found.append(entry)
        elif plain := re.fullmatch(r"([^:=#\n]+)=(.*)", entry, re.DOTALL):
            found.append((plain[1].strip(), plain[2].strip()))  # The shell did the quoting.
        else:
            found += parse_overrides(entry)
    return found


def _suggest(key: str, known: list[str]) -> str:
    if moved := [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(moved)}?"
    return did_you_mean(key, known)


def _apply(annotation: Any, value: Any, change: _Change, key: str) -> Any:
    if change.value is not _UNSET:
        new = _parse(annotation, change.value)
        if dataclasses.is_dataclass(value) and isinstance(new, str):
            inside = ", ".join(f"{key}.{name}" for name in field_types(type(value)))  # type: ignore[arg-type]
            raise ConfigError(f"{key} cannot be {new!r}. It is a section: set one of {inside}.")
        value = from_data(annotation, new, key)
    if not change.parts:
        return value
    for option in alternatives(annotation):
        if isinstance(option, type) and dataclasses.is_dataclass(option):
            return _apply_to_config(option, value, dict(change.parts), key)
        if (sequence := get_origin(option)) in (tuple, list):
            items = _apply_to_tuple(get_args(option)[0], value or (), dict(change.parts), key)
            return sequence(items)
        if get_origin(option) is dict:
            return _apply_to_dict(get_args(option)[1], value or {}, change.parts, key)
    raise _UnknownKeyError(change.first_key(key), ())


def _apply_to_config(base: type, config: Any, parts: dict[str | int, _Change], key: str) -> Any:
    cls, values = base if config is None else type(config), {}
    if "kind" in parts and parts["kind"].value is not _UNSET:
        name = str(parts.pop("kind").value)
        if name != kind_of(config):  # Another kind starts from its own defaults.
            cls, config = class_of_kind(base, name, join_path(key, "kind")), None
            values["kind"] = name
    types = field_types(cls)
    for part, change in parts.items():
        if not isinstance(part, str) or part not in types:
            siblings = [
                join_path(key, name) for name in types if getattr(config, name, None) is None
            ]
            raise _UnknownKeyError(change.first_key(join_path(key, part)), siblings)
        values[part] = _apply(
            types[part], getattr(config, part, None), change, join_path(key, part)
        )
    return from_data(base, values, key) if config is None else dataclasses.replace(config, **values)


def _apply_to_tuple(
    annotation: Any, old: tuple[Any, ...], parts: dict[str | int, _Change], key: str
) -> tuple[Any, ...]:
    length = _apply(int, None, parts.pop("length"), f"{key}.length") if "length" in parts else None
    items = list(old[:length])
    for part in sorted(parts, key=lambda part: part if isinstance(part, int) else -1):
        if not isinstance(part, int) or part > len(items):
            raise ConfigError(
                f"there is no key {join_path(key, part)!r}: {key} has {len(items)} items. "
                f"Count from {key}[0]; {key}[{len(items)}] adds one."
            )
        item = items[part] if part < len(items) else None
        items[part : part + 1] = [_apply(annotation, item, parts[part], join_path(key, part))]
    if length not in (None, len(items)):
        raise ConfigError(f"{key}.length is {length}, for {len(items)} items. Make them agree.")
    return tuple(items)


def _apply_to_dict(
    annotation: Any, old: dict[str, Any], parts: dict[str | int, _Change], key: str
) -> dict[str, Any]:
    new = dict(old)
    for part, change in parts.items():
        creates = change.value is not _UNSET or "kind" in change.parts
        if not isinstance(part, str) or not (part in old or creates):
            raise _UnknownKeyError(change.first_key(join_path(key, part)), ())
        new[part] = _apply(annotation, old.get(part), change, join_path(key, part))
    return new


def _parse(annotation: Any, text: object) -> object:
    """What `text` spells in a field of this type; failing that, the text itself."""
    if not isinstance(text, str):
        return text
    if isinstance(text, Quoted):
        return str(text)
    options = alternatives(annotation)
    if NoneType in options and text.lower() in ("none", "null"):
        return None
    if bool in options and text.lower() in ("true", "false"):
        return text.lower() == "true"
    for option in options:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if option in (int, float):
                return option(text)
            if get_origin(option) in (tuple, list, dict) or dataclasses.is_dataclass(option):
                return _container(text)
    return text


def _container(text: str) -> object:
    """A list or dict of constants, in JSON's spelling or Python's. Names and calls are refused."""
    if not text.startswith(("[", "(", "{")):
        return text
    with suppress(ValueError):
        return json.loads(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of backslashes in regular expressions.
        return ast.literal_eval(text)
