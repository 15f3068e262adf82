"""`order="megatron"`: Megatron's items, dealt to steps and ranks as its samplers deal them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.keys import digest
from tokenmill.loader.megatron_dataset import MegatronDataset
from tokenmill.loader.plan import Draw, Request
from tokenmill.loader.plan_state import VERSION, damaged_state, parse_state, require_same
from tokenmill.loader.sought import Passages
from tokenmill.order.inverse import Holders, parts_of, rows_holding
from tokenmill.order.megatron_cyclic import CyclicSampler
from tokenmill.order.steps import Steps, Stretch

_log = logging.getLogger(__name__)

_SAMPLERS = ("single", "cyclic", "cyclic_unsharded")
_WHY = {
    "num_samples": "Megatron shuffles all of a run's epochs together, so another num_samples is "
    "another order, which would repeat some samples and skip others",
    "world_size": "the cyclic sampler deals its samples by rank",
    "batch_size": "the cyclic sampler's epoch is a whole number of batches",
}
_COUNT_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class _MegatronState:
    version: int = VERSION
    order: str = "megatron"
    settings: dict[str, Any]
    step: int
    consumed_samples: int
    stretches: list[Stretch]


class MegatronPlan:
    def __init__(self, request: Request) -> None:
        self._request, self._sampler = request, request.sampler or "single"
        _check(request, self._sampler)
        self._dataset = MegatronDataset(
            request.sources,
            seq_length=request.objective.settings()["seq_length"],
            seed=request.seed,
            num_samples=request.num_samples,
        )
        self._steps = Steps((Stretch(first_step=1, first_sample=0, batch_size=request.batch_size),))
        self._cyclic = None
        self.samples_per_epoch = self._dataset.length
        self._end: int | None = self._dataset.length
        if self._sampler != "single":
            self._cyclic = CyclicSampler(
                self._dataset.length,
                batch_size=request.batch_size,
                world_size=request.share.world_size,
                sharded=self._sampler == "cyclic",
            )
            self.samples_per_epoch = self._cyclic.samples_per_epoch
            self._end = request.epochs and request.epochs * self.samples_per_epoch
        elif self._dataset.length < request.batch_size:
            raise ConfigError(
                f"Megatron's order has {self._dataset.length:,} samples here, and drops a batch "
                f"that is not full. Raise num_samples, or lower batch_size {request.batch_size}."
            )
        _log.info(
            "Megatron's order has %d samples, of which %d fill no batch",
            *(self._dataset.length, self._dataset.length % request.batch_size),
        )

    def draw(self, step: int) -> Draw | None:
        if step < (first := self._steps.stretches[0].first_step):
            raise ConfigError(
                f"Step {step} ran in Megatron, at a batch size that this loader does not know. "
                f"Ask for step {first} or later."
            )
        samples, batch_size = self._steps.batch(step)
        if self._end is not None and samples.stop > self._end:
            return None
        rows = self._request.share.rows(batch_size)
        parts = self._dataset.parts(self._items(samples[rows.start : rows.stop]))
        return Draw(self._request.objective, parts, len(rows))

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        """Replays the samples: this order's tables take as long to make."""
        if steps.start < (first := self._steps.stretches[0].first_step):
            _log.warning("The steps before %d ran in Megatron, and are not looked at.", first)
        start, stop = (self._consumed(max(step, first) - 1) for step in (steps.start, steps.stop))
        found = []
        for stretch, own in self._steps.samples_by_stretch():
            end = min(own.stop, stop, self._end or stop)
            end -= (end - own.start) % stretch.batch_size  # A batch that is not full is dropped.
            for samples in parts_of(range(max(own.start, start), end)):
                for corpus, pieces, places in self._dataset.parts(self._items(samples)):
                    rows = passages.holders(corpus, partial(rows_holding, pieces))
                    held = rows.mapped(np.array(places).take).shifted(samples.start)
                    found.append(stretch.steps_of(held, self._request.share))
        return Holders.joined(found)

    def _items(self, samples: range) -> Ints:
        positions = np.arange(samples.start, samples.stop, dtype=np.int64)
        return positions if self._cyclic is None else self._cyclic.items_at(positions)

    def _consumed(self, step: int) -> int:
        return self._steps.batch(step + 1)[0].start

    def _settings(self) -> dict[str, Any]:
        request = self._request
        settings = {
            "seed": request.seed,
            **request.objective.settings(),
            "num_samples": request.num_samples,
            "sampler": self._sampler,
        }
        if self._cyclic is not None:
            settings |= {"world_size": request.share.world_size, "batch_size": request.batch_size}
        sources = [
            [component.key, None if source.weight is None else float(source.weight)]
            for source, component in zip(request.sources, self._dataset.components, strict=True)
        ]
        # Each with its weight while that is short, so that a refusal can show both values.
        shown = sources if len(sources) <= 8 else f"{len(sources)} corpora, {digest(sources)}"
        return {**settings, "data": shown}

    def state(self, step: int) -> dict[str, Any]:
        saved = _MegatronState(
            settings=self._settings(),
            step=step,
            consumed_samples=self._consumed(step),
            stretches=list(self._steps.stretches),
        )
        return dict(msgspec.to_builtins(saved))

    def load(self, state: Mapping[str, Any], allow_change: bool) -> int:
        batch_size = self._request.batch_size
        if isinstance(state, Mapping) and state.keys() - {"step"} == {"consumed_samples"}:
            step, consumed, before = self._from_megatron(state)
        else:
            saved = parse_state(state, _MegatronState, "megatron")
            require_same(saved.settings, self._settings(), _WHY)
            step, consumed, before = saved.step, saved.consumed_samples, _steps_of(saved)
        if self._cyclic is None and consumed > self._dataset.length:
            raise ConfigError(
                f"consumed_samples is {consumed:,}, and this order has {self._dataset.length:,} "
                "samples. Give the loader the data and the num_samples of the job that counted it."
            )
        if self._cyclic is not None and consumed % batch_size:
            raise ConfigError(
                f"consumed_samples is {consumed:,}, and the cyclic sampler needs a multiple of "
                f"batch_size {batch_size}. Set batch_size to the job's micro-batch size times its "
                "data-parallel size."
            )
        coming = Stretch(first_step=step + 1, first_sample=consumed, batch_size=batch_size)
        self._steps = Steps((coming,)) if before is None else before.continued(coming)
        return step

    def _from_megatron(self, state: Mapping[str, Any]) -> tuple[int, int, Steps | None]:
        """A Megatron job's step and count, and its steps if they fit our batch size."""
        require_whole(0, **state)
        batch_size, consumed = self._request.batch_size, int(state["consumed_samples"])
        step = int(state.get("step", consumed // batch_size))
        steady = Steps((Stretch(first_step=1, first_sample=0, batch_size=batch_size),))
        return step, consumed, steady if step * batch_size == consumed else None

    def report(self, step: int) -> list[dict[str, Any]]:
        dataset, consumed = self._dataset, range(self._consumed(step))
        counts = np.zeros(len(dataset.components), np.int64)
        for start in consumed[::_COUNT_AT_ONCE]:
            owners = dataset.owners(self._items(consumed[start : start + _COUNT_AT_ONCE]))
            counts += np.bincount(owners, minlength=len(counts))
        return [
            {
                "name": source.name or source.corpus.name,
                "weight": weight,
                "samples": count,
                "passes": count / component.samples.samples_per_pass,
                "tokens_dropped": 0,
            }
            for source, component, weight, count in zip(
                self._request.sources,
                dataset.components,
                dataset.weights,
                counts.tolist(),
                strict=True,
            )
        ]


def _steps_of(saved: _MegatronState) -> Steps:
    ends = [(each.first_step, each.first_sample) for each in saved.stretches]
    ends.append((saved.step + 1, saved.consumed_samples))
    if not saved.stretches or not all(
        1 <= begin[0] <= end[0]
        and begin[1] >= 0
        and stretch.batch_size > 0
        and end[1] - begin[1] == (end[0] - begin[0]) * stretch.batch_size
        for stretch, (begin, end) in zip(saved.stretches, pairwise(ends), strict=True)
    ):
        raise damaged_state()
    return Steps(tuple(saved.stretches))


def _check(request: Request, sampler: str) -> None:
    if sampler not in _SAMPLERS:
        raise ConfigError(f"Unknown sampler {sampler!r}. {did_you_mean(str(sampler), _SAMPLERS)}")
    settings = request.objective.settings()
    conflicts = {
        "an objective other than Causal": settings["objective"] != "Causal",
        "packing other than stream": settings.get("packing", "stream") != "stream",
        "a schedule of weights": bool(request.schedule),
        "scatter": request.scatter is not None,
        "a seed of 2**32 or more": request.seed >= 2**32,
        'epochs, except with sampler="cyclic" (num_samples sets its length, and without that it '
        "is one epoch)": request.epochs is not None and sampler == "single",
    }
    for what, present in conflicts.items():
        if present:
            raise ConfigError(f'order="megatron" cannot go with {what}. Leave one of the two out.')
