"""Options that are declared once, as the field of a dataclass, and are also a command's flag."""

from __future__ import annotations

from dataclasses import field
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(default: _Value, help: str, **argument: Any) -> _Value:
    """A field with a flag. `argument` is for `add_argument`, but for a `group` or a `flag`."""
    return field(default=default, metadata={"help": help, **argument})
