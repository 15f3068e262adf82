"""Which samples make up which step, in a run whose batch size may have changed."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from tokenmill.core.ranks import Share
from tokenmill.order.inverse import Holders


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Steps of one global batch size. Steps count from 1, samples from 0."""

    first_step: int
    first_sample: int
    batch_size: int

    def steps_of(self, samples: Holders, share: Share) -> Holders:
        """The steps in which a rank gets those of the stretch's `samples` that it gets."""
        steps, rows = np.divmod(samples.numbers - self.first_sample, self.batch_size)
        own = share.rows(self.batch_size)
        kept = (rows >= own.start) & (rows < own.stop)
        return Holders(samples.ranges[kept], steps[kept] + self.first_step)


@dataclass(frozen=True)
class Steps:
    """Stretches in order, each lasting until the next begins; the last has no end."""

    stretches: tuple[Stretch, ...]

    def batch(self, step: int) -> tuple[range, int]:
        """The samples of `step`, and its number of rows: more, if the data ended there."""
        index = bisect_right(self.stretches, step, key=attrgetter("first_step"))
        stretch = self.stretches[index - 1]
        start = stretch.first_sample + (step - stretch.first_step) * stretch.batch_size
        stop = start + stretch.batch_size
        if index < len(self.stretches):
            stop = min(stop, self.stretches[index].first_sample)
        return range(start, stop), stretch.batch_size

    def samples_by_stretch(self) -> list[tuple[Stretch, range]]:
        stops = [*(each.first_sample for each in self.stretches[1:]), 2**62]
        pairs = zip(self.stretches, stops, strict=True)
        return [(stretch, range(stretch.first_sample, stop)) for stretch, stop in pairs]

    def continued(self, stretch: Stretch) -> Steps:
        """These steps up to `stretch`, then that one; no longer than before if nothing changes."""
        samples, batch_size = self.batch(stretch.first_step)
        if (samples.start, batch_size) == (stretch.first_sample, stretch.batch_size):
            return self
        return Steps((*(s for s in self.stretches if s.first_step < stretch.first_step), stretch))
