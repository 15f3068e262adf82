"""The `theta.*` and `placement.*` keys: which weights a forward pass sees, and where they lie."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenmill.core.config import require, require_counts
from tokenmill.core.errors import ConfigError, did_you_mean


@dataclass(frozen=True, kw_only=True)
class ThetaConfig:
    noise_scale: float = 0.0  # Weight noise, drawn once per step and never in evaluation.
    noise_distribution: Literal["gaussian", "uniform"] = "gaussian"  # N(0, 1) or U(-0.5, 0.5).
    noise_relative_to: Literal["one", "rms", "max"] = "one"  # Of each tensor's magnitudes.
    noise_start_step: int = 0
    noise_pattern: str | None = None  # Searched for in the weights' names. Unset: all matrices.
    ema_decay: float = 0.0  # Above 0, evaluation uses moving averages of the weights.

    def __post_init__(self) -> None:
        require(self.noise_scale >= 0, "theta.noise_scale", self.noise_scale, "0 or more")
        require_counts(self, "theta", "noise_start_step", minimum=0)
        wanted = "at least 0 and less than 1"
        require(0 <= self.ema_decay < 1, "theta.ema_decay", self.ema_decay, wanted)
        _require_pattern("theta.noise_pattern", self.noise_pattern or "")


@dataclass(frozen=True, kw_only=True)
class PlacementConfig:
    devices: tuple[str, ...] = ()  # Each weight goes to the one that holds the fewest bytes.
    # "PATTERN=DEVICE": the first pattern that is found in a weight's name decides instead.
    by_name: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for rule in self.by_name:
            pattern, _, device = rule.rpartition("=")
            require(bool(pattern and device), "placement.by_name", rule, "PATTERN=DEVICE")
            _require_pattern("placement.by_name", pattern)

    def assign(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The device of each weight that gets one, given their bytes in the order of creation."""
        named: dict[str, str] = {}
        for rule in reversed(self.by_name):
            pattern, _, device = rule.rpartition("=")
            named |= dict.fromkeys(matching("placement.by_name", pattern, list(sizes)), device)
        loads, assigned = dict.fromkeys(self.devices, 0), {}
        for name, size in sizes.items():
            if name in named or loads:
                device = assigned[name] = named.get(name) or min(loads, key=loads.__getitem__)
                if device in loads:
                    loads[device] += size
        return assigned


def matching(key: str, pattern: str, names: list[str]) -> list[str]:
    """The names of weights in which `pattern`, the value of `key`, is found: at least one."""
    if found := [name for name in names if re.search(pattern, name)]:
        return found
    raise ConfigError(f"{key}: {pattern!r} matches no weight. {did_you_mean(pattern, names)}")


def _require_pattern(key: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"{key} is {pattern!r}: {error}. Give a regular expression.") from None
