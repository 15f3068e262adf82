"""A run's samples, source by source, through all changes of its mixture."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from tokenmill.order.interleave import Interleave, whole_weights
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
    """Samples under one set of weights. With no weight, the run is over."""

    first_sample: int
    stop: float
    weights: list[int]
    counts: list[int]  # What each source gave before it.


class Timeline:
    """A source that reaches its limit drops out, and the others go on in their proportions."""

    def __init__(self, phases: Sequence[Phase], num_sources: int) -> None:
        self._phases, self._num_sources = phases, num_sources
        self._tree = Recent(self._make_tree)
        self._segments = {0: self._segment(0, [0] * num_sources)}

    def phase_at(self, sample: int) -> int:
        return bisect_right(self._phases, sample, key=_FIRST_SAMPLE) - 1

    def weights_at(self, sample: int) -> list[int]:
        return self._segments_to(sample)[1].weights

    def clipped(self, sample: int) -> int:
        """`sample`, or the end of the run if that is earlier."""
        segment = self._segments_to(sample)[1]
        return sample if any(segment.weights) else segment.first_sample

    def counts(self, samples: int) -> list[int]:
        """Each source's part of the run's first `samples`."""
        number, segment = self._segments_to(samples)
        if samples == segment.first_sample or not any(segment.weights):
            return segment.counts
        more = self._tree(number).counts(samples - segment.first_sample)
        return [a + b for a, b in zip(segment.counts, more, strict=True)]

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
                first += segment.counts[source]
                yield source, range(first, first + len(own)), own
            sample = stop

    def _make_tree(self, number: int) -> Interleave:
        return Interleave(self._segments[number].weights)

    def _segments_to(self, sample: int) -> tuple[int, _Segment]:
        segments = self._segments  # By number, so threads that add the same one do no harm.
        while (last := segments[(number := len(segments) - 1)]).stop <= sample:
            counts = last.counts
            if any(last.weights):
                more = Interleave(last.weights).counts(int(last.stop) - last.first_sample)
                counts = [a + b for a, b in zip(counts, more, strict=True)]
            segments[number + 1] = self._segment(int(last.stop), counts)
        if sample < last.first_sample:
            number = bisect_right(range(number), sample, key=lambda n: segments[n].first_sample) - 1
        return number, segments[number]

    def _segment(self, first: int, counts: list[int]) -> _Segment:
        number = self.phase_at(first)
        phase = self._phases[number]
        entries = [(0, phase.weights), *phase.schedule]
        entry = bisect_right(entries, first, key=lambda each: each[0]) - 1
        stop = min(
            entries[entry + 1][0] if entry + 1 < len(entries) else math.inf,
            self._phases[number + 1].first_sample if number + 1 < len(self._phases) else math.inf,
        )
        if phase.limits is None:
            return _Segment(first, stop, self._padded(whole_weights(entries[entry][1])), counts)
        left = [a - b for a, b in zip(self._padded(phase.limits), counts, strict=True)]
        # If these sources are spent, the next weights start early.
        for _, given in entries[entry:]:
            whole = self._padded(whole_weights(given))
            weights = [w if rest > 0 else 0 for w, rest in zip(whole, left, strict=True)]
            if any(weights):
                stop = min(stop, first + Interleave(weights).until(left))
                return _Segment(first, stop, weights, counts)
        return _Segment(first, math.inf, weights, counts)

    def _padded(self, values: list[int]) -> list[int]:
        return values + [0] * (self._num_sources - len(values))
