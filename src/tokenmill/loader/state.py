"""The default plan's saved state: where it stands, and how it got there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec

from tokenmill.loader.plan_state import VERSION, damaged_state, parse_state
from tokenmill.order.shuffle import ORDER_VERSION
from tokenmill.order.steps import Stretch
from tokenmill.order.timeline import Phase


class Cursor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A source, known by its content, and how many of its samples all ranks have consumed."""

    fingerprint: str
    num_tokens: int
    name: str | None = None
    samples: int = 0
    # For each objective it was read under: its first sample there, then its order's mark.
    marks: list[list[int]] = []
    tokens_dropped: int = 0  # In length buckets that a change of objective cut short.


@dataclass(frozen=True, kw_only=True)
class BucketWindow:
    """The window of length buckets that the last step came from. Cursors count all its samples."""

    number: int  # Within its stretch.
    first_step: int
    last_step: int


@dataclass(frozen=True, kw_only=True)
class State:
    """Nothing in it depends on a rank or a path, so any rank's state serves every other."""

    version: int = VERSION
    order_version: int = ORDER_VERSION
    step: int = 0  # The last one that was consumed.
    sources: list[Cursor] = field(default_factory=list)  # All that the run ever named.
    phases: list[Phase] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    buckets: BucketWindow | None = None

    @property
    def samples(self) -> int:
        return sum(source.samples for source in self.sources)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    @staticmethod
    def from_dict(saved: Mapping[str, Any], *, may_idle: bool = False) -> State:
        """With `may_idle`, steps may have gone by after the last sample."""
        state = parse_state(saved, State)
        if not (state._phases_add_up() and state._steps_add_up(may_idle)):
            raise damaged_state()
        return state

    def _phases_add_up(self) -> bool:
        firsts = [phase.first_sample for phase in self.phases]
        if firsts[:1] != [0] or firsts != sorted(set(firsts)) or firsts[-1] > self.samples:
            return False
        for phase in self.phases:
            if len(phase.limits or ()) > len(self.sources) or "seed" not in phase.settings:
                return False
            for _, weights in (0, phase.weights), *phase.schedule:
                if len(weights) > len(self.sources) or not any(weights) or min(weights) < 0:
                    return False
        return all(len(mark) in (3, 5) for source in self.sources for mark in source.marks)

    def _steps_add_up(self, may_idle: bool) -> bool:
        marks = [(stretch.first_step, stretch.first_sample) for stretch in self.stretches]
        if self.step < 0 or marks[:1] != [(1, 0)] or min(s.batch_size for s in self.stretches) < 1:
            return False
        if any(phase.settings.get("max_tokens") for phase in self.phases):
            return marks == sorted(marks)
        # Each mark must follow the stretch before it, whose last batch may have been padded.
        marks.append((self.step + 1, self.samples))
        for stretch, (before, after) in zip(self.stretches, pairwise(marks), strict=True):
            steps, samples = after[0] - before[0], after[1] - before[1]
            idle = steps - -(-samples // stretch.batch_size)
            if samples < 0 or idle < 0 or (idle and not may_idle):
                return False
        return True
