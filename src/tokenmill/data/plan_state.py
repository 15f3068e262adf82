"""Checks on the saved states of Megatron's order and of scatter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.formats import require_version

Saved = TypeVar("Saved")

VERSION = 1
_REMEDY = "Pass what Loader.state_dict() returned, unchanged."


def parse_state(state: object, kind: type[Saved], order: str, option: str) -> Saved:
    """`state` as a `kind`, if a loader of `order`, which `option` asks for, saved it."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError(f"This is not a loader's state: it has no version. {_REMEDY}")
    if state.get("order") != order:
        raise ConfigError(
            f"The state was saved without {option}, so it counts other samples. Go back to the "
            "saved loader's options, or start again without the state."
        )
    require_version(state["version"], "The loader's state", version=VERSION)
    try:
        return msgspec.convert(state, kind)
    except msgspec.ValidationError as error:
        raise damaged_state(str(error)) from None


def damaged_state(cause: str) -> DataError:
    return DataError(f"The loader's state is damaged: {cause}. {_REMEDY}")


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], why: Mapping[str, str]) -> None:
    """Refuse any setting that differs, with both values and the reason that `why` has for it."""
    changes = [
        f"{name} was {saved.get(name)!r} and is now {now.get(name)!r}"
        + (f" ({why[name]})" if name in why else "")
        for name in {**saved, **now}
        if saved.get(name) != now.get(name)
    ]
    if changes:
        more = f"; and {len(changes) - 5:,} more" if len(changes) > 5 else ""
        raise ConfigError(
            f"The saved state does not fit this loader: {'; '.join(changes[:5])}{more}. "
            "allow_change does not cover this. Go back to the saved values, or start again "
            "without the state."
        )
