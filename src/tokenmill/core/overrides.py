"""Changing a config by dotted keys. Values are read by the field's annotation, never evaluated."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any, TypeVar, get_origin

from tokenmill.core.config import alternatives, field_types, flatten, from_data
from tokenmill.core.errors import ConfigError, did_you_mean

T = TypeVar("T")

Overrides = Mapping[str, object] | Iterable[str]  # {"model.layers": 4} or ["model.layers=4"]


def override(config: T, overrides: Overrides) -> T:
    """A copy of `config` with new values. The last value of a key wins.

    Each config is checked once, with all its new values, so their order does not matter.
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    values = dict(overrides if isinstance(overrides, Mapping) else map(_split, overrides))
    known = [key for key in flatten(config) if key.rpartition(".")[2] != "kind"]
    for key in values:
        if key not in known:
            raise ConfigError(f"there is no key {key!r}. {_suggest(key, known)}")
    return _replace(config, values, "")


def _split(entry: str) -> tuple[str, str]:
    key, equals, value = entry.partition("=")
    if not equals:
        raise ConfigError(f"{entry!r} sets no value. Write KEY=VALUE, as in train.steps=100.")
    return key.strip(), value.strip()


def _suggest(key: str, known: list[str]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"It is a section: set one of {', '.join(inside)}."
    if moved := [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(moved)}?"
    return did_you_mean(key, known)


def _replace(config: Any, values: Mapping[str, object], prefix: str) -> Any:
    changes = {}
    for name, annotation in field_types(type(config)).items():
        key = prefix + name
        if key in values:
            value = values[key]
            parsed = _parse(annotation, value) if isinstance(value, str) else value
            changes[name] = from_data(annotation, parsed, key)
        elif any(other.startswith(f"{key}.") for other in values):
            changes[name] = _replace(getattr(config, name), values, f"{key}.")
    return dataclasses.replace(config, **changes)


def _parse(annotation: Any, text: str) -> object:
    """What `text` spells in a field of this type; failing that, the text itself."""
    options = alternatives(annotation)
    if NoneType in options and text.lower() in ("none", "null"):
        return None
    if bool in options and text.lower() in ("true", "false"):
        return text.lower() == "true"
    for option in options:
        with suppress(ValueError):
            if option in (int, float):
                return option(text)
            if get_origin(option) is tuple:
                return json.loads(text)
    return text
