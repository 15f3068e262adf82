"""Configs are frozen, keyword-only dataclasses. This module saves, loads and compares them.

A field holds a bool, int, float, str, `Literal`, tuple, list, dict or another config, or `None` for
a value that follows from the others. Each config checks its own ranges in `__post_init__`.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.files import StrPath, read_json, write_json
from tokenmill.core.formats import Migrations, upgrade
from tokenmill.core.trees import join_path

T = TypeVar("T")

_KINDS: dict[type, str] = {}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def kind(name: str) -> Callable[[type[T]], type[T]]:
    """Name a config class that stands in for its base class, such as one family of models.

    Files store this name, so that loading one never imports what it names. A class that derives
    from an abstract config and has no such name, as a user's does, goes by its own.
    """

    def register(cls: type[T]) -> type[T]:
        # A model and a layer may share a name, since no key takes both.
        bases = set(filter(dataclasses.is_dataclass, cls.__mro__[1:]))
        for other in (each for each in _KINDS if _KINDS[each] == name and each is not cls):
            if not bases or not bases.isdisjoint(other.__mro__):
                raise ConfigError(f"two config classes are named {name!r}. Rename one.")
        _KINDS[cls] = name
        return cls

    return register


def require_counts(config: object, section: str, *names: str, minimum: int = 1) -> None:
    """Refuse the named fields of `config` unless they are unset or at least `minimum`."""
    values = {f"{section}.{name}": getattr(config, name) for name in names}
    require_whole(minimum, **{key: value for key, value in values.items() if value is not None})


def require(valid: bool, key: str, value: object, wanted: str) -> None:
    if not valid:
        raise ConfigError(f"{key} is {value!r}. Give {wanted}.")


def field_types(cls: type) -> dict[str, Any]:
    # Python 3.10 does not take the `_: KW_ONLY` of a dataclass for a type.
    hints = get_type_hints(cls, localns={"KW_ONLY": Any} if sys.version_info < (3, 11) else None)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else `annotation` alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def kind_of(config: object) -> str | None:
    return _kind_of_class(type(config))


def _kind_of_class(cls: type) -> str | None:
    stands_in = any(inspect.isabstract(x) and dataclasses.is_dataclass(x) for x in cls.__mro__[1:])
    own = cls.__qualname__ if stands_in and not inspect.isabstract(cls) else None
    return _KINDS.get(cls, own)


def class_of_kind(base: type, name: str, key: str) -> type:
    """Among the classes that are loaded. Of one that was defined again, the latest."""
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    named = [cls for cls in classes if _kind_of_class(cls) == name]
    if not named:
        known = filter(None, map(_kind_of_class, classes))
        raise ConfigError(f"{key} {name!r} is unknown. {did_you_mean(name, set(known))}")
    if len(modules := sorted({cls.__module__ for cls in named})) > 1:
        raise ConfigError(f"{key} {name!r} is a class in {' and '.join(modules)}. Rename one.")
    return named[-1]


def to_data(value: Any) -> Any:
    """`value` as plain JSON data."""
    if dataclasses.is_dataclass(value):
        items: list[tuple[str, Any]] = [("kind", name)] if (name := kind_of(value)) else []
        items += [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
        value = dict(items)
    if isinstance(value, dict):
        return {name: to_data(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_data(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def from_data(annotation: Any, value: Any, key: str = "") -> Any:
    """`value` as the type `annotation`: the inverse of `to_data`. Errors name it `key`."""
    for option in alternatives(annotation):
        if isinstance(option, type) and dataclasses.is_dataclass(option):
            if isinstance(value, option):
                return value
            if isinstance(value, Mapping):
                return _build(option, dict(value), f"{key}." if key else "")
        elif (sequence := get_origin(option)) in (tuple, list):
            if isinstance(value, list | tuple):
                each = get_args(option)[0]
                return sequence(from_data(each, x, f"{key}[{i}]") for i, x in enumerate(value))
        elif get_origin(option) is dict:
            if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
                item_type = get_args(option)[1]
                return {name: from_data(item_type, x, f"{key}.{name}") for name, x in value.items()}
        elif get_origin(option) is Literal:
            if value in get_args(option):
                return value
        elif option is Any:
            return value
        elif option is bool or isinstance(value, bool):  # To Python, True is a number.
            if type(value) is option:
                return value
        elif option is int and isinstance(value, numbers.Integral):
            return int(value)
        elif option is float and isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
        elif option is str and isinstance(value, str | os.PathLike):
            return os.fspath(value)
        elif option is NoneType and value is None:
            return None
    raise ConfigError(f"{key or 'the config'} is {value!r}. Give {_describe(annotation)}.")


def _build(base: type, values: dict[str, Any], prefix: str) -> Any:
    cls = base
    if "kind" in values:
        cls = class_of_kind(base, str(values.pop("kind")), f"{prefix}kind")
    if inspect.isabstract(cls):
        raise ConfigError(f"{prefix}kind is missing. Say which kind of {cls.__name__} it is.")
    types = field_types(cls)
    if unknown := sorted(values.keys() - types.keys()):
        raise ConfigError(
            f"there is no key {prefix}{unknown[0]}. {did_you_mean(unknown[0], types)}"
        )
    for field in dataclasses.fields(cls):
        required = field.default is field.default_factory is dataclasses.MISSING  # type: ignore[comparison-overlap]
        if required and field.name not in values:
            raise ConfigError(f"{prefix}{field.name} is missing. Give it a value.")
    return cls(**{name: from_data(types[name], x, prefix + name) for name, x in values.items()})


def _describe(annotation: Any) -> str:
    def noun(option: Any) -> str:
        if get_origin(option) is Literal:
            return "one of " + ", ".join(map(str, get_args(option)))
        if get_origin(option) in (tuple, list):
            return f"a JSON list, each item {_describe(get_args(option)[0])}"
        if get_origin(option) is dict:
            return f"a JSON object, each value {_describe(get_args(option)[1])}"
        return "none" if option is NoneType else _NOUNS.get(option, f"a {option.__name__}")

    return " or ".join(map(noun, alternatives(annotation)))


def flatten(config: object) -> dict[str, Any]:
    """Every value of a config, or of its `to_data` form, under its dotted key, in sorted order."""
    return dict(sorted(_leaves(to_data(config), "")))


def _leaves(data: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, list) and data and isinstance(data[0], dict):
        yield f"{key}.length", len(data)
        for index, item in enumerate(data):
            yield from _leaves(item, join_path(key, index))
    elif isinstance(data, dict):
        for name, item in data.items():
            yield from _leaves(item, join_path(key, name))
    else:
        yield key, data


def diff(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each dotted key that differs. An absent key counts as None."""
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key), after.get(key)) for key in sorted(before | after)}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b}


def describe_changes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    """A `diff` as indented lines."""
    return "\n".join(
        f"  {key}: {json.dumps(old)} -> {json.dumps(new)}" for key, (old, new) in changes.items()
    )


def save_config(path: StrPath, config: object, *, format: str, version: int) -> None:
    write_json(path, {"format": format, "version": version, **to_data(config)})


def load_config(
    path: StrPath, cls: type[T], *, format: str, version: int, migrations: Migrations | None = None
) -> T:
    """Read what `save_config` wrote. A field added since then takes its default."""
    data = upgrade(read_json(path), path, format=format, version=version, migrations=migrations)
    del data["format"], data["version"]
    try:
        return from_data(cls, data)
    except ConfigError as error:
        raise DataError(f"{path} cannot be loaded: {error}") from None
