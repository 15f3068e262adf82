"""What the saved states of all plans have in common: the version, and how one is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.formats import StateFormat, require_version
from tokenmill.order.shuffle import ORDER_VERSION

Saved = TypeVar("Saved")

VERSION = 1
_FORMAT = StateFormat(owner="loader", saved_by="Loader.state_dict()", version=VERSION)
# By a state's `order`, which the default plan leaves out.
_PLANS = {None: "the default order", "megatron": 'order="megatron"', "scatter": "scatter"}


def parse_state(state: Mapping[str, Any], kind: type[Saved], order: str | None = None) -> Saved:
    """`state` as a `kind`, if the plan of `order` saved it."""
    from_megatron = isinstance(state, Mapping) and "consumed_samples" in state
    if from_megatron and "version" not in state and order != "megatron":
        raise _FORMAT.foreign("it has no version", 'A count from Megatron needs order="megatron".')

    def check(current: dict[str, Any]) -> None:
        if (saved := current.get("order")) != order:
            raise ConfigError(
                f"The state was saved with {_PLANS.get(saved and str(saved), saved)}, and this "
                f"loader has {_PLANS[order]}, so it counts other samples. Go back to the saved "
                "loader's options, or start again without the state."
            )
        # Scatter has an order version in each part, and Megatron's order is not ours to change.
        if order is None:
            found = current.get("order_version")
            require_version(found, _FORMAT.what, version=ORDER_VERSION, field="order_version")

    return _FORMAT.parse(state, kind, check)


def damaged_state(cause: str = "its steps and samples do not add up") -> DataError:
    return _FORMAT.damaged(cause)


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
