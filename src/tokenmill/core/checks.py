"""Checks of tensors and arrays, behind two switches. One that is off never touches its values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill.core.errors import DataError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ChecksConfig:
    asserts: bool = True  # Shapes and ranges, those of every batch among them.
    # NaN and infinity in each layer's output, at one wait for the device per layer. The loop
    # watches the loss either way.
    numerics: bool = False


_switches: ContextVar[ChecksConfig | None] = ContextVar("checks", default=None)


@contextmanager
def checking(config: ChecksConfig) -> Iterator[None]:
    """Inside, the checks obey `config`. Outside of any run, all are on."""
    token = _switches.set(config)
    try:
        yield
    finally:
        _switches.reset(token)


def _on(switch: str) -> bool:
    return getattr(_switches.get(), switch, True)


def check_shape(values: T, shape: Sequence[int], name: str) -> T:
    """Return `values` if it has this rank and shape, in which -1 matches any size."""
    if _on("asserts"):
        found, wanted = list(values.shape), list(shape)  # type: ignore[attr-defined]
        fits = (size in (-1, actual) for size, actual in zip(wanted, found, strict=True))
        if len(found) != len(wanted) or not all(fits):
            raise DataError(f"{name} has shape {found}. Give it the shape {wanted}.")
    return values


def check_range(values: T, low: Any, high: Any, name: str) -> T:
    """Return `values` if all lie from `low` to `high`, both included.

    A bound may be a tensor, so this also checks that two are equal, or in order.
    """
    if _on("asserts"):
        array: Any = values
        if len(outside := array[~((array >= low) & (array <= high))]):
            raise DataError(f"{name} holds {outside[0].item()}. Keep it from {low} to {high}.")
    return values


def check_numerics(values: T, name: str) -> T:
    """Return `values` unless it holds NaN or an infinity."""
    if _on("numerics"):
        array: Any = values
        if len(bad := array[~(abs(array) < math.inf)]):
            raise DataError(
                f"{name} is not finite: {len(bad):,} of its values, the first {bad[0].item()}. "
                "Check the data, or lower train.lr."
            )
    return values
