"""Length buckets: a run's samples, sorted into steps one window at a time."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.keys import derive_key
from tokenmill.core.ranks import Share
from tokenmill.loader.plan import Part
from tokenmill.loader.state import BucketWindow
from tokenmill.order.buckets import WINDOW_BATCHES, bucket_steps
from tokenmill.order.inverse import Holders
from tokenmill.order.pieces import Pieces
from tokenmill.order.steps import Stretch
from tokenmill.order.windows import Marks, Recent, pieces_of

_ENDLESS = 2**200  # Steps. More than any run takes.


class SampleSource(Protocol):
    def clipped(self, samples: range) -> range: ...

    def parts(self, samples: range) -> list[tuple[int, Part]]: ...


class Sorted(NamedTuple):
    """A window. The arrays have an entry for each of its samples, which `steps` refers to."""

    samples: range
    parts: list[tuple[int, Part]]
    owners: Ints  # The sample's part.
    rows: Ints  # Its row in that part.
    widths: Ints
    steps: list[Ints]

    def select(self, chosen: Ints) -> list[Part]:
        parts, owners = [], self.owners[chosen]
        for owner in np.unique(owners):
            corpus, (starts, stops, row_offsets, keys, flags), _ = self.parts[owner][1]
            places = np.flatnonzero(owners == owner)
            rows = self.rows[chosen[places]]
            own, offsets = pieces_of(row_offsets, rows)
            pieces = Pieces(starts[own], stops[own], offsets, keys[rows], flags[own])
            parts.append(Part(corpus, pieces, places.tolist()))
        return parts


class BucketedSteps:
    """The steps of one stretch, whose `batch_size` is the most rows that a step may have."""

    def __init__(
        self, run: SampleSource, stretch: Stretch, stop: int, objective: Any, seed: int
    ) -> None:
        self._run, self._stretch, self._stop = run, stretch, stop
        self._max_tokens, self._max_width = objective.max_tokens, objective.seq_length
        self._seed = seed
        self._window = Recent(self._sort)
        self._marks = Marks(self._num_steps)

    @staticmethod
    def whole(stretch: Stretch, samples: int) -> bool:
        """Whether a full window of `stretch` ends at `samples`."""
        return (samples - stretch.first_sample) % (WINDOW_BATCHES * stretch.batch_size) == 0

    def restore(self, window: BucketWindow) -> None:
        self._marks.add(window.number, window.first_step - self._stretch.first_step)

    def window_at(self, step: int) -> tuple[BucketWindow, range]:
        number, first = self._marks.find(step - self._stretch.first_step, np.inf)
        window, first = self._window(number), first + self._stretch.first_step
        last = first + len(window.steps) - 1
        return BucketWindow(number=number, first_step=first, last_step=last), window.samples

    def step(self, step: int) -> tuple[Sorted, Ints] | None:
        place, samples = self.window_at(step)
        window = self._window(place.number)
        return (window, window.steps[step - place.first_step]) if samples else None

    def steps_of(self, samples: Holders, share: Share) -> Holders:
        """As `Stretch.steps_of`. The steps of all windows on the way have to be counted."""
        stretch, found = self._stretch, []
        numbers = (samples.numbers - stretch.first_sample) // (WINDOW_BATCHES * stretch.batch_size)
        for number in np.unique(numbers).tolist():
            first = stretch.first_step + self._marks.first_of(number)
            window, own = self._window(number), numbers == number
            steps = np.zeros(len(window.samples), np.int64)  # 0 for the rows of other ranks.
            for step, rows in enumerate(window.steps, first):
                steps[rows[list(share.rows(len(rows)))]] = step
            places = samples.numbers[own] - window.samples.start
            found.append(Holders(samples.ranges[own], steps[places]))
        return Holders.joined(found)

    def tokens_after(self, step: int) -> Counter[int]:
        """By source, the tokens of the steps that follow `step` in its window."""
        place, _ = self.window_at(step)
        window = self._window(place.number)
        tokens: Counter[int] = Counter()
        for rows in window.steps[step + 1 - place.first_step :]:
            for row in rows:
                tokens[window.parts[window.owners[row]][0]] += int(window.widths[row])
        return tokens

    def _num_steps(self, number: int) -> int:
        steps = len(self._window(number).steps)
        return steps if steps else _ENDLESS  # All later steps fall in the empty window.

    def _sort(self, number: int) -> Sorted:
        batch_size = self._stretch.batch_size
        size = WINDOW_BATCHES * batch_size
        first = self._stretch.first_sample + number * size
        samples = self._run.clipped(range(first, min(first + size, self._stop)))
        parts = self._run.parts(samples)
        owners, rows, widths = np.empty((3, len(samples)), np.int64)
        for owner, (_, (_, pieces, places)) in enumerate(parts):
            own = np.asarray(places)
            owners[own], rows[own] = owner, np.arange(len(own))
            widths[own] = np.diff(offsets_of(pieces.stops - pieces.starts)[pieces.row_offsets])
        np.minimum(widths, self._max_width, out=widths)  # A token beyond it is only a target.
        key = derive_key("buckets", self._seed, first)
        steps = bucket_steps(widths, self._max_tokens, batch_size, key)
        return Sorted(samples, parts, owners, rows, widths, steps)
