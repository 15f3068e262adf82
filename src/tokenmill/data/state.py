"""A loader's saved state: where it stands, and what must match for that to mean the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.order.shuffle import ORDER_VERSION
from tokenmill.order.steps import Steps, Stretch

STATE_VERSION = 1
_REMEDY = "Pass what Loader.state_dict() returned, unchanged."


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """A source, known by its content, and how many of its samples all ranks have consumed."""

    fingerprint: str
    num_tokens: int
    samples: int


@dataclass(frozen=True, kw_only=True)
class State:
    """Nothing in it depends on a rank or a path, so any rank's state serves every other."""

    version: int = STATE_VERSION
    order_version: int = ORDER_VERSION
    settings: dict[str, Any]
    step: int  # The last one that was consumed.
    sources: list[Cursor]
    stretches: list[Stretch]

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @staticmethod
    def from_dict(saved: object) -> State:
        if not isinstance(saved, Mapping) or not {"version", "order_version"} <= saved.keys():
            raise DataError(f"This is not a loader's state: it has no version. {_REMEDY}")
        for name, known in ("version", STATE_VERSION), ("order_version", ORDER_VERSION):
            if saved[name] != known:
                raise DataError(
                    f"The loader's state has {name} {saved[name]!r}, and this tokenmill knows "
                    f"{known}. Load it with the release that saved it, or a later one."
                )
        try:
            state = msgspec.convert(saved, State)
        except msgspec.ValidationError as error:
            raise DataError(f"The loader's state is damaged: {error}. {_REMEDY}") from None
        if not state._adds_up():
            raise DataError(
                f"The loader's state is damaged: its steps and samples do not add up. {_REMEDY}"
            )
        return state

    def _adds_up(self) -> bool:
        if self.step < 0 or len(self.sources) != 1 or not self.stretches:
            return False
        first = self.stretches[0]
        if (first.first_step, first.first_sample) != (1, 0):
            return False
        # Each mark must follow the stretch before it, whose last batch may have been padded.
        marks = [(stretch.first_step, stretch.first_sample) for stretch in self.stretches]
        marks.append((self.step + 1, self.sources[0].samples))
        for stretch, (before, after) in zip(self.stretches, pairwise(marks), strict=True):
            steps, samples = after[0] - before[0], after[1] - before[1]
            if stretch.batch_size < 1 or samples < 0 or -(-samples // stretch.batch_size) != steps:
                return False
        return True

    def require_same_data(self, current: State) -> None:
        """Refuse to go on if `current` would give other samples than this state has counted."""
        changes = [
            f"{name} was {self.settings.get(name)!r} and is now {current.settings.get(name)!r}"
            for name in self.settings | current.settings
            if self.settings.get(name) != current.settings.get(name)
        ]
        changes += [
            f"the corpus was {_describe(old)} and is now {_describe(new)}"
            for old, new in zip(self.sources, current.sources, strict=True)
            if old.fingerprint != new.fingerprint
        ]
        if changes:
            raise ConfigError(
                f"The saved state does not fit this loader: {'; '.join(changes)}. "
                "Go back to the saved values, or start again without the state."
            )

    def steps_from_here(self, batch_size: int) -> Steps:
        """The steps so far as they were, and those to come at `batch_size`."""
        coming = Stretch(
            first_step=self.step + 1, first_sample=self.sources[0].samples, batch_size=batch_size
        )
        return Steps(tuple(self.stretches)).continued(coming)


def _describe(source: Cursor) -> str:
    return f"{source.fingerprint} ({source.num_tokens:,} tokens)"
