"""A run's samples, source by source, through all changes of its mixture."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.order.interleave import Interleave, Wholes, whole_weights, wholes
from tokenmill.order.windows import Recent

_FIRST_SAMPLE = attrgetter("first_sample")


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Samples drawn under one set of arguments. Sources past the end of a list have 0 in it."""

    first_sample: int
    settings: dict[str, Any]
    weights: list[float]
    schedule: list[tuple[int, list[float]]] = field(default_factory=list)  # In the run's samples.
    limits: list[int] | None = None  # Where each source's epochs end, in its own samples.


class _Segment(NamedTuple):
    """Samples under one set of weights."""

    first_sample: int
    stop: float
    weights: Wholes | None  # None if the run is over.
    counts: Ints  # What each source gave before it.


class Timeline:
    """A source that reaches its limit drops out, and the others go on in their proportions."""

    def __init__(self, phases: Sequence[Phase], num_sources: int) -> None:
        self._phases, self._num_sources = phases, num_sources
        self._tree = Recent(self._make_tree)
        self._arrays = Recent(self._make_arrays)
        self._segments = {0: self._segment(0, np.zeros(num_sources, np.int64))}

    def with_phases(self, phases: Sequence[Phase], sample: int) -> Timeline:
        """The timeline of `phases`, which differ from ours only from `sample` on."""
        timeline = Timeline(phases, self._num_sources)
        timeline._segments |= {n: each for n, each in self._segments.items() if each.stop < sample}
        return timeline

    def phase_at(self, sample: int) -> int:
        return bisect_right(self._phases, sample, key=_FIRST_SAMPLE) - 1

    def weights_at(self, sample: int) -> list[int]:
        weights = self._segments_to(sample)[1].weights
        return [0] * self._num_sources if weights is None else weights.tolist()

    def clipped(self, sample: int) -> int:
        """`sample`, or the end of the run if that is earlier."""
        segment = self._segments_to(sample)[1]
        return segment.first_sample if segment.weights is None else sample

    def counts(self, samples: int) -> list[int]:
        """Each source's part of the run's first `samples`."""
        return self._counts_in(self._segments_to(samples)[0], samples).tolist()

    def deal(self, samples: range) -> Iterator[tuple[int, range, Sequence[int]]]:
        """Sources, each with some of its own samples, and their positions among `samples`."""
        sample = samples.start
        while sample < samples.stop:
            number, segment = self._segments_to(sample)
            stop = int(min(samples.stop, segment.stop))
            positions = range(sample - samples.start, stop - samples.start)
            for source, first, own in self._tree(number).deal(
                sample - segment.first_sample, positions
            ):
                first += segment.counts.item(source)
                yield source, range(first, first + len(own)), own
            sample = stop

    def positions_of(self, source: int, samples: Ints, stop: int) -> Ints:
        """Where a source's own `samples` come in the run. All of them do before `stop`."""
        positions = np.empty_like(samples)
        for number in range(self._segments_to(stop)[0] + 1):
            segment = self._segments[number]
            if segment.weights is not None and segment.weights[source]:
                before = segment.counts[source]
                after = self._counts_in(number, int(min(segment.stop, stop)))[source]
                own = (samples >= before) & (samples < after)
                found = self._tree(number).positions_of(source, samples[own] - before)
                positions[own] = segment.first_sample + found
        return positions

    def _counts_in(self, number: int, samples: int) -> Ints:
        segment = self._segments[number]
        if samples == segment.first_sample or segment.weights is None:
            return segment.counts
        more = self._tree(number).counts(samples - segment.first_sample)
        return segment.counts + np.array(more, np.int64)

    def _make_tree(self, number: int) -> Interleave:
        weights = self._segments[number].weights
        assert weights is not None
        return Interleave(weights)

    def _make_arrays(self, number: int) -> tuple[list[int], list[Wholes], Wholes | None]:
        """A phase's schedule as first samples and their weights, and its limits."""
        phase = self._phases[number]
        entries = [(0, phase.weights), *phase.schedule]
        weights = [self._padded(whole_weights(given)) for _, given in entries]
        limits = None if phase.limits is None else self._padded(phase.limits)
        return [first for first, _ in entries], weights, limits

    def _segments_to(self, sample: int) -> tuple[int, _Segment]:
        segments = self._segments  # By number, so threads that add the same one do no harm.
        while (last := segments[(number := len(segments) - 1)]).stop <= sample:
            stop = int(last.stop)
            segments[number + 1] = self._segment(stop, self._counts_in(number, stop))
        if sample < last.first_sample:
            number = bisect_right(range(number), sample, key=lambda n: segments[n].first_sample) - 1
        return number, segments[number]

    def _segment(self, first: int, counts: Ints) -> _Segment:
        number = self.phase_at(first)
        firsts, scheduled, limits = self._arrays(number)
        entry = bisect_right(firsts, first) - 1
        stop = min(
            firsts[entry + 1] if entry + 1 < len(firsts) else math.inf,
            self._phases[number + 1].first_sample if number + 1 < len(self._phases) else math.inf,
        )
        if limits is None:
            return _Segment(first, stop, scheduled[entry], counts)
        left = limits - counts
        # If these sources are spent, the next weights start early.
        for given in scheduled[entry:]:
            weights = np.where(left > 0, given, 0)
            if weights.any():
                stop = min(stop, first + Interleave(weights).until(left))
                return _Segment(first, stop, weights, counts)
        return _Segment(first, math.inf, None, counts)

    def _padded(self, values: list[int]) -> Wholes:
        return wholes(values + [0] * (self._num_sources - len(values)))
