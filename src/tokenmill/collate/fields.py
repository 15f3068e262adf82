"""How a collator's fields are named, and what is set for each."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenmill.core.errors import ConfigError

Field = Hashable  # A key, or a tuple of keys for a field inside nested mappings.
Path = tuple[Hashable, ...]

SINGLE = "_single"


@dataclass(frozen=True)
class PadSetting:
    """The arguments of one `set_pad`."""

    pad_val: Any = 0
    dtype: str | None = None
    backend: str | None = "auto"  # The collator's.
    pad_fn: Callable[[list[Any]], Any] | None = None


def path_of(field: Field) -> Path:
    path = field if isinstance(field, tuple) else (field,)
    if not path or not all(isinstance(key, Hashable) for key in path):
        raise ConfigError(f"{field!r} names no field. Give a key, or a tuple of nested keys.")
    return path


def field_of(path: Path) -> Field:
    return path[0] if len(path) == 1 else path


def is_below(path: Path, parent: Path) -> bool:
    return len(path) > len(parent) and path[: len(parent)] == parent


def require_one_style(path: Path, others: Iterable[Path]) -> None:
    for other in others:
        if _style(other) != _style(path):
            raise ConfigError(
                f"Field {field_of(path)!r} is for samples that are {_style(path)}, and "
                f"{field_of(other)!r} for {_style(other)}. Name all fields in one of these ways."
            )


def _style(path: Path) -> str:
    if path[0] == SINGLE:
        return "single values"
    return "sequences" if re.fullmatch(r"_\d+", str(path[0])) else "mappings"
