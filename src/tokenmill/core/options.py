"""Options that are declared once, as the field of a dataclass, and are also a command's flag."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, TypeVar

_Value = TypeVar("_Value")
Filter = Callable[[str], object]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(default: _Value, help: str, **argument: Any) -> _Value:
    """A field with a flag. `argument` is for `add_argument`, but for a `group` or a `flag`."""
    return field(default=default, metadata={"help": help, **argument})


def several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    is_one = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return (value,) if is_one else tuple(value)


def signature_with(function: Callable[..., object], options: Callable[..., object]) -> object:
    """That of `function`, with the fields of `options` in the place of its last parameter."""
    import inspect

    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    return signature.replace(parameters=[*own, *inspect.signature(options).parameters.values()])
