"""The default plan: weighted sources, each with its own cursor, through changes of every kind."""

from __future__ import annotations

import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.bucketing import BucketedSteps
from tokenmill.loader.changes import differences, match_sources, phase_of, same_phase
from tokenmill.loader.plan import Draw, Part, Request, SourceWindow
from tokenmill.loader.plan_state import damaged_state
from tokenmill.loader.sought import Passages
from tokenmill.loader.source_orders import Settings, SourceOrders
from tokenmill.loader.state import State
from tokenmill.objectives.base import Objective
from tokenmill.objectives.catalog import objective_from
from tokenmill.order.boundaries import uncut
from tokenmill.order.inverse import Holders
from tokenmill.order.pieces import RowOrder
from tokenmill.order.steps import Steps, Stretch
from tokenmill.order.stream import StreamOrder
from tokenmill.order.streams import StreamsOrder
from tokenmill.order.timeline import Timeline

_log = logging.getLogger(__name__)
_SHOWN_SOURCES = 6


class MixturePlan:
    def __init__(self, request: Request, *, may_idle: bool = False) -> None:
        """With `may_idle` it is one of several plans, which may go on after it has ended."""
        if request.sampler is not None:
            raise ConfigError(
                f'sampler={request.sampler!r} needs order="megatron". Add that, or leave it out.'
            )
        self._request, self._may_idle = request, may_idle
        self._run = _Run(request, State(), allow_change=False)
        orders = [uncut(order) for order in self._run.drawn.values()]
        known = all(isinstance(order, StreamOrder) for order in orders)  # Others need a pass.
        if known and _log.isEnabledFor(logging.INFO):
            self._log_epoch(sum(order.tokens_left_out for order in orders))

    def _log_epoch(self, left_out: int) -> None:
        drawn, samples = list(self._run.drawn), self.samples_per_epoch
        if len(drawn) == 1:
            message = "%s: an epoch has %d samples and leaves out %d tokens"
            _log.info(message, drawn[0].corpus.name, samples, left_out)
            return
        sizes = {id(source.corpus): source.order.samples_per_epoch for source in drawn}
        passes = [
            (samples * entry["weight"] / sizes[id(given.corpus)], entry["name"])
            for given, entry in zip(self._request.sources, self.report(0), strict=True)
            if entry["weight"]
        ]
        most = sorted(passes, key=lambda each: -each[0])[:_SHOWN_SOURCES]
        _log.info(
            "%d corpora hold %d samples and leave out %d tokens. By their weights, so many samples "
            "make these passes: %s%s",
            *(len(drawn), samples, left_out),
            ", ".join(f"{name} {count:.3g}" for count, name in most),
            ", and no more over any other" if len(passes) > len(most) else "",
        )

    @property
    def samples_per_epoch(self) -> int:
        return sum(int(source.order.samples_per_epoch) for source in self._run.drawn)

    def draw(self, step: int) -> Draw | None:
        return self._run.draw(step)

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        return self._run.steps_holding(passages, steps)

    def windows(self, step: int) -> list[SourceWindow]:
        return self._run.windows(step)

    def state(self, step: int) -> dict[str, Any]:
        return self._run.state(step).to_dict()

    def load(self, state: Mapping[str, Any], allow_change: bool) -> int:
        saved = State.from_dict(state, may_idle=self._may_idle)
        self._run = _Run(self._request, saved, allow_change)
        return saved.step

    def report(self, step: int) -> list[dict[str, Any]]:
        return self._run.report(step)


class _Run:
    """The steps that a state records, and after them those that a request asks for."""

    def __init__(self, request: Request, saved: State, allow_change: bool) -> None:
        self._request = request
        cursors, self._places = match_sources(saved.sources, request.sources)
        phase = phase_of(request, self._places, saved.samples)
        changes = differences(saved.phases[-1], phase, cursors) if saved.phases else []
        if changes and not allow_change:
            raise ConfigError(
                f"The saved state does not fit this loader: {'; '.join(changes)}. Go back to the "
                "saved values, or pass allow_change=True to go on with the new ones."
            )
        self._settings = phase.settings
        self._earlier_objectives: dict[str, Objective] = {}  # By the text of their settings.
        self._end = request.num_samples and max(request.num_samples, saved.samples)

        earlier = [each for each in saved.phases if each.first_sample < saved.samples]
        self._start = replace(saved, sources=cursors, phases=[*earlier, phase])
        past = Timeline(self._start.phases, len(cursors))
        self._open_sources(past)
        if request.epochs is not None:
            limits = [s.limit(request.epochs) if s in self.drawn else 0 for s in self._sources]
            phase = replace(phase, limits=limits)
        # An unchanged run stays in its phase, or its sources would take their turns anew.
        phases = earlier if earlier and same_phase(earlier[-1], phase) else [*earlier, phase]
        self._timeline = past.with_phases(phases, saved.samples)
        self._start = replace(self._start, phases=phases)
        self._continue_steps(saved, changed=phases[-1] is phase)
        # One source under one objective, in steps of one size, needs none of the searches.
        simple = len(cursors) == len(phases) == len(self._steps.stretches) == 1
        self._only = self._sources[0] if simple and not self._buckets_at(1) else None
        self._only_stop = min([self._end or math.inf, *(phases[0].limits or ())])
        if changes:
            _log.info("From step %d on, %s", saved.step + 1, "; ".join(changes))

    def _open_sources(self, timeline: Timeline) -> None:
        request, cursors, phases = self._request, self._start.sources, self._start.phases
        counts = [timeline.counts(phase.first_sample) for phase in phases]
        if counts[-1] != [cursor.samples for cursor in cursors]:
            raise damaged_state()
        corpora = {n: given.corpus for n, given in zip(self._places, request.sources, strict=True)}
        copies: Counter[str] = Counter()
        self._sources = []
        for place, cursor in enumerate(cursors):
            history = [(c[place], phase.settings) for c, phase in zip(counts, phases, strict=True)]
            copy = copies[cursor.fingerprint]
            self._sources.append(
                SourceOrders(cursor, corpora.get(place), copy, history, self._order)
            )
            copies[cursor.fingerprint] += 1
        lists = phases[-1].weights, *(weights for _, weights in phases[-1].schedule)
        drawn = (self._sources[n] for n in self._places if any(each[n] for each in lists))
        self.drawn = {source: source.order for source in drawn}  # A bad source is refused now.
        if any(isinstance(order, StreamsOrder) for order in self.drawn.values()):
            self._require_one_stream()

    def _require_one_stream(self) -> None:
        name = self._settings["objective"]
        if len(self.drawn) > 1 or any(
            s.cursor.samples for s in self._sources if s not in self.drawn
        ):
            raise ConfigError(
                f"{name} continues each row from step to step, so it reads one corpus from first "
                "to last, and no mixture. Join the corpora with tokenmill merge."
            )
        for stretch in self._start.stretches if self._start.step else ():
            if stretch.batch_size != self._request.batch_size:
                raise ConfigError(
                    f"batch_size was {stretch.batch_size} and is now {self._request.batch_size}, "
                    f"and {name} continues each row from step to step. Go back to "
                    f"{stretch.batch_size}, or start again without the state."
                )

    def _continue_steps(self, saved: State, changed: bool) -> None:
        begun = [stretch for stretch in saved.stretches if stretch.first_step <= saved.step]
        window, batch_size = saved.buckets, self._request.batch_size
        cut_short = window is not None and saved.phases[-1].settings != self._settings
        coming = Stretch(
            first_step=max(window.last_step if window and not cut_short else 0, saved.step) + 1,
            first_sample=saved.samples,
            batch_size=batch_size,
        )
        if changed or not begun or len(begun) < len(saved.stretches):
            self._steps = Steps((*begun, coming))
        elif window is None:
            self._steps = Steps(tuple(begun)).continued(coming)
        else:
            same = begun[-1].batch_size == batch_size and BucketedSteps.whole(
                begun[-1], saved.samples
            )
            same = same and window.last_step >= saved.step  # Steps that went by idle stay empty.
            self._steps = Steps(tuple(begun) if same else (*begun, coming))
        self._start = replace(self._start, stretches=list(self._steps.stretches))
        self._buckets: dict[int, BucketedSteps] = {}
        if window is None:
            return
        buckets = self._buckets_at(saved.step)
        if buckets is None:
            raise damaged_state()
        buckets.restore(window)
        rest = [buckets.step(step) for step in range(saved.step + 1, coming.first_step)]
        if None in rest:
            raise damaged_state()
        if cut_short:
            dropped = buckets.tokens_after(saved.step)
            cursors = [
                msgspec.structs.replace(each, tokens_dropped=each.tokens_dropped + dropped[place])
                for place, each in enumerate(self._start.sources)
            ]
            self._start = replace(self._start, sources=cursors, buckets=None)

    def _objective(self, settings: Settings) -> Objective:
        if settings is self._settings or settings == self._settings:
            return self._request.objective
        if (key := repr(settings)) in self._earlier_objectives:
            return self._earlier_objectives[key]
        name = settings.get("objective")
        try:
            if name == self._settings["objective"]:  # It may be a class of the user's own.
                arguments = {k: v for k, v in settings.items() if k not in ("seed", "objective")}
                objective = type(self._request.objective)(**arguments)
            else:
                objective = objective_from({k: v for k, v in settings.items() if k != "seed"})
        except (ConfigError, TypeError) as error:
            raise DataError(
                f"The state's earlier objective {name!r} cannot be rebuilt: "
                f"{str(error).rstrip('.')}. Go on with it, or start again without the state."
            ) from None
        return self._earlier_objectives.setdefault(key, objective)

    def _settings_at(self, sample: int) -> Settings:
        return self._start.phases[self._timeline.phase_at(sample)].settings

    def _objective_at(self, sample: int) -> Objective:
        return self._objective(self._settings_at(sample))

    def _order(self, settings: Settings, corpus: Corpus, seed: int) -> RowOrder:
        order = self._objective(settings).order(corpus, seed)
        if isinstance(order, StreamsOrder):
            return order.for_batch(self._request.batch_size)
        return order

    def clipped(self, samples: range) -> range:
        stop = min(samples.stop, self._end) if self._end else samples.stop
        return range(samples.start, self._timeline.clipped(stop))

    def parts(self, samples: range) -> list[tuple[int, Part]]:
        """The rows of `samples`, each part with its source's place in the state."""
        return [
            (n, Part(self._sources[n].corpus, self._sources[n].pieces(own), places))
            for n, own, places in self._timeline.deal(samples)
        ]

    def _buckets_at(self, step: int) -> BucketedSteps | None:
        stretches = self._steps.stretches
        number = bisect_right(stretches, step, key=attrgetter("first_step")) - 1
        stretch = stretches[number]
        objective = self._objective_at(stretch.first_sample)
        if getattr(objective, "max_tokens", None) is None:
            return None
        if number not in self._buckets:
            stop = stretches[number + 1].first_sample if number + 1 < len(stretches) else 2**62
            seed = self._settings_at(stretch.first_sample)["seed"]
            self._buckets[number] = BucketedSteps(self, stretch, stop, objective, seed)
        return self._buckets[number]

    def draw(self, step: int) -> Draw | None:
        share = self._request.share
        if source := self._only:
            batch_size = self._steps.stretches[0].batch_size
            first, own = (step - 1) * batch_size, share.rows(batch_size)
            if first + batch_size <= self._only_stop:
                pieces = source.pieces(range(first + own.start, first + own.stop))
                part = Part(source.corpus, pieces, range(len(own)))
                return Draw(self._request.objective, [part], len(own))
        if buckets := self._buckets_at(step):
            if (chosen := buckets.step(step)) is None:
                return None
            window, rows = chosen
            own = share.rows(len(rows))
            parts = window.select(rows[own.start : own.stop])
            return Draw(self._objective_at(window.samples.start), parts, max(len(own), 1))
        samples, batch_size = self._steps.batch(step)
        if not (samples := self.clipped(samples)):
            return None
        own = share.rows(batch_size)
        parts = [part for _, part in self.parts(samples[own.start : own.stop])]
        return Draw(self._objective_at(samples.start), parts, len(own))

    def _samples_around(self, step: int) -> range:
        """Those of the step, or of its window of length buckets."""
        buckets = self._buckets_at(step)
        return buckets.window_at(step)[1] if buckets else self._steps.batch(step)[0]

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        ends = self._samples_around(steps[0]).start, self._samples_around(steps[-1]).stop
        start, stop = (self.clipped(range(end)).stop for end in ends)
        firsts, stops, parts = self._timeline.counts(start), self._timeline.counts(stop), []
        for number in self._places:
            source = self._sources[number]
            find = partial(source.samples_holding, range(firsts[number], stops[number]))
            if len((own := passages.holders(source.corpus, find)).numbers):
                parts.append(own.mapped(partial(self._timeline.positions_of, number, stop=stop)))
        samples, share, found = Holders.joined(parts), self._request.share, []
        later = [*(each.first_step for each in self._steps.stretches[1:]), steps.stop]
        for (stretch, held), end in zip(self._steps.samples_by_stretch(), later, strict=True):
            if len((own := samples.within(held)).numbers):
                layout = self._buckets_at(stretch.first_step) or stretch
                # A change of objective drops the rest of a window of buckets.
                found.append(layout.steps_of(own, share).within(range(end)))
        return Holders.joined(found).within(steps)

    def windows(self, step: int) -> list[SourceWindow]:
        first = self._samples_around(step).start
        counts, weights = self._timeline.counts(first), self._timeline.weights_at(first)
        ends = self._timeline.counts(self._end) if self._end else self._start.phases[-1].limits
        found = []
        for number in sorted(self._places, key=lambda number: -weights[number]):
            source, end = self._sources[number], ends[number] if ends else math.inf
            drawn = weights[number] and source.corpus.store.remote
            if drawn and (window := source.window(counts[number], end)):
                following = partial(source.window, window.samples.stop, end)
                found.append(SourceWindow(number, source.corpus, counts[number], window, following))
        return found

    def state(self, step: int) -> State:
        if step == self._start.step:
            return self._start
        if buckets := self._buckets_at(step):
            window, samples = buckets.window_at(step)
            marked, consumed = min(samples.start, samples.stop), samples.stop
        else:
            window = None
            marked = consumed = self.clipped(self._steps.batch(step)[0]).stop
        counts = zip(self._timeline.counts(consumed), self._timeline.counts(marked), strict=True)
        cursors = [
            msgspec.structs.replace(cursor, samples=count, marks=source.marks(at))
            for cursor, source, (count, at) in zip(
                self._start.sources, self._sources, counts, strict=True
            )
        ]
        return replace(self._start, step=step, sources=cursors, buckets=window)

    def report(self, step: int) -> list[dict[str, Any]]:
        state = self.state(step)
        weights = _shares(self._timeline.weights_at(state.samples))
        report = []
        for place, given in zip(self._places, self._request.sources, strict=True):
            source, cursor = self._sources[place], state.sources[place]
            dropped = source.tokens_dropped() if source in self.drawn else 0
            report.append(
                {
                    "name": given.name or given.corpus.name,
                    "weight": weights[place],
                    "samples": cursor.samples,
                    "passes": source.passes(cursor.samples),
                    "tokens_dropped": dropped + cursor.tokens_dropped,
                }
            )
        return report


def _shares(weights: Sequence[int]) -> list[float]:
    total = sum(weights) or 1
    return [weight / total for weight in weights]
