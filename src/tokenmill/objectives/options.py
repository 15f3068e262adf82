"""What the objectives' arguments have in common: checks, settings and special ids."""

from __future__ import annotations

import math
from dataclasses import fields
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.core.errors import ConfigError, require_whole

if TYPE_CHECKING:
    from tokenmill.corpus.corpus import Corpus


def normalize(objective: Any, **minimums: int) -> None:
    """Check each field by its annotation, and store it as a plain value: NumPy's are not JSON.

    An integer is at least its entry in `minimums`, or 0. A float is above its entry, and
    without one it is a probability.
    """
    for field in fields(objective):
        name, value = field.name, getattr(objective, field.name)
        if value is None and field.default is None:
            continue
        if field.type.startswith("int"):
            require_whole(minimums.get(name, 0), **{name: value})
            value = int(value)
        elif field.type == "bool":
            if not isinstance(value, bool | np.bool_):
                raise ConfigError(f"{name} is {value!r}. Give True or False.")
            value = bool(value)
        elif field.type == "float":
            number = float(value) if isinstance(value, Real) else math.nan
            if name in minimums and not minimums[name] < number < math.inf:
                raise ConfigError(f"{name} is {value!r}. Give a number above {minimums[name]}.")
            if name not in minimums and not 0 <= number <= 1:
                raise ConfigError(f"{name} is {value!r}. Give a number from 0 to 1.")
            value = number
        object.__setattr__(objective, name, value)


def settings_of(objective: Any) -> dict[str, Any]:
    """The name, the length and what else is not default, so that a new option changes no state."""
    settings: dict[str, Any] = {"objective": type(objective).__name__}
    settings["seq_length"] = objective.seq_length
    for field in fields(objective):
        if (value := getattr(objective, field.name)) != field.default:
            settings[field.name] = list(value) if isinstance(value, tuple) else value
    return settings


def find_id(objective: Any, corpus: Corpus, role: str, *stand_ins: str) -> int | None:
    """The objective's argument `ROLE_id`, or else the corpus's id for the role or a stand-in."""
    given: int | None = getattr(objective, f"{role}_id", None)
    if given is not None:
        return given
    ids = corpus.special_ids
    return next((ids[name] for name in (role, *stand_ins) if name in ids), None)


def require_id(objective: Any, corpus: Corpus, role: str, *stand_ins: str) -> int:
    found = find_id(objective, corpus, role, *stand_ins)
    if found is None:
        raise ConfigError(
            f"{type(objective).__name__} needs the {role} token, and {corpus.name} records none. "
            f"Give {role}_id, or build the corpus with a tokenizer that has one."
        )
    return found


def padding_id(objective: Any, corpus: Corpus) -> int:
    return find_id(objective, corpus, "pad", "eod") or 0
