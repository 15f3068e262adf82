"""What the saved states of all plans have in common: the version, and how one is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.formats import require_version
from tokenmill.order.shuffle import ORDER_VERSION

Saved = TypeVar("Saved")

VERSION = 1
_REMEDY = "Pass what Loader.state_dict() returned, unchanged."
# By a state's `order`, which the default plan leaves out.
_PLANS = {None: "the default order", "megatron": 'order="megatron"', "scatter": "scatter"}


def parse_state(state: object, kind: type[Saved], order: str | None = None) -> Saved:
    """`state` as a `kind`, if the plan of `order` saved it."""
    if not isinstance(state, Mapping) or "version" not in state:
        hint = ' A count from Megatron needs order="megatron".' * (
            isinstance(state, Mapping) and "consumed_samples" in state and order != "megatron"
        )
        raise DataError(f"This is not a loader's state: it has no version. {_REMEDY}{hint}")
    what = "The loader's state"
    require_version(state["version"], what, version=VERSION)
    if (saved := state.get("order")) != order:
        raise ConfigError(
            f"The state was saved with {_PLANS.get(saved and str(saved), saved)}, and this loader "
            f"has {_PLANS[order]}, so it counts other samples. Go back to the saved loader's "
            "options, or start again without the state."
        )
    if order is None:  # Scatter's parts each have one, and Megatron's order is not ours to change.
        found = state.get("order_version")
        require_version(found, what, version=ORDER_VERSION, field="order_version")
    try:
        return msgspec.convert(state, kind)
    except msgspec.ValidationError as error:
        raise damaged_state(str(error)) from None


def damaged_state(cause: str = "its steps and samples do not add up") -> DataError:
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
