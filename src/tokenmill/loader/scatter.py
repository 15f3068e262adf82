"""GLM's scatter: the data is cut into parts, and a rank reads only one of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.keys import derive_key
from tokenmill.core.ranks import Share
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.mixture import MixturePlan
from tokenmill.loader.plan import Draw, Request, SourceWindow
from tokenmill.loader.plan_state import VERSION, damaged_state, parse_state, require_same
from tokenmill.loader.sought import Passages
from tokenmill.order.inverse import Holders

_WHY = {
    "world_size": "under scatter, which documents a rank reads depends on it",
    "scatter": "it decides where the data is cut",
}


@dataclass(frozen=True, kw_only=True)
class _ScatterState:
    version: int = VERSION
    order: str = "scatter"
    settings: dict[str, Any]
    parts: list[dict[str, Any]]


class ScatterPlan:
    """Rank r reads part `r % scatter` of every source, and shares its batches with its like.

    Every rank plans all parts, which reads no tokens, so that any rank's state serves them all.
    """

    def __init__(self, request: Request) -> None:
        require_whole(1, scatter=request.scatter)
        count, (rank, world_size) = int(request.scatter), request.share
        if world_size % count:
            raise ConfigError(
                f"scatter is {count}, and world_size is {world_size}. Each part needs equally "
                f"many ranks: set scatter to a divisor of {world_size}."
            )
        if request.num_samples is not None:
            require_whole(count, num_samples=request.num_samples)
        self._settings = {"scatter": count, "world_size": world_size, "seed": request.seed}
        self._names = [source.name or source.corpus.name for source in request.sources]
        self._own = rank % count
        cuts = [(source, _cut(source.corpus, count)) for source in request.sources]
        self._requests = [
            replace(
                request,
                sources=[source._replace(corpus=parts[number]) for source, parts in cuts],
                batch_size=request.batch_size // count,
                seed=derive_key("scatter", request.seed, number),
                share=Share(rank // count, world_size // count),
                num_samples=request.num_samples and (request.num_samples + number) // count,
                schedule=[(-(-first // count), weights) for first, weights in request.schedule],
                scatter=None,
            )
            for number in range(count)
        ]
        self._plans = self._new_plans()

    def _new_plans(self) -> list[MixturePlan]:
        return [MixturePlan(each, may_idle=True) for each in self._requests]

    def windows(self, step: int) -> list[SourceWindow]:
        return self._plans[self._own].windows(step)

    @property
    def samples_per_epoch(self) -> int:
        return sum(plan.samples_per_epoch for plan in self._plans)

    def draw(self, step: int) -> Draw | None:
        if (own := self._plans[self._own].draw(step)) is not None:
            return own
        # Ranks end together: those whose part is used up give padding meanwhile.
        other = next(filter(None, (plan.draw(step) for plan in self._plans)), None)
        return None if other is None else other._replace(parts=[])

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        return self._plans[self._own].steps_holding(passages, steps)

    def state(self, step: int) -> dict[str, Any]:
        parts = [plan.state(step) for plan in self._plans]
        return dict(msgspec.to_builtins(_ScatterState(settings=self._settings, parts=parts)))

    def load(self, state: Mapping[str, Any], allow_change: bool) -> int:
        saved = parse_state(state, _ScatterState, "scatter")
        require_same(saved.settings, self._settings, _WHY)
        if len(saved.parts) != len(self._plans):
            raise damaged_state(f"it has {len(saved.parts)} of {len(self._plans)} parts")
        plans = self._new_plans()
        steps = {
            plan.load(part, allow_change) for plan, part in zip(plans, saved.parts, strict=True)
        }
        if len(steps) != 1:
            raise damaged_state("its parts are at different steps")
        self._plans = plans
        return steps.pop()

    def report(self, step: int) -> list[dict[str, Any]]:
        by_source = zip(*(plan.report(step) for plan in self._plans), strict=True)
        return [
            {
                "name": self._names[number] if number < len(self._names) else rows[0]["name"],
                "weight": sum(row["weight"] for row in rows) / len(rows),
                "samples": sum(row["samples"] for row in rows),
                "passes": sum(row["passes"] for row in rows) / len(rows),
                "tokens_dropped": sum(row["tokens_dropped"] for row in rows),
            }
            for number, rows in enumerate(by_source)
        ]


def _cut(corpus: Corpus, count: int) -> list[Corpus]:
    """Runs of documents with about equally many tokens, so that each lies in few shards."""
    if len(corpus) < count:
        raise DataError(
            f"{corpus.name} has {len(corpus):,} documents, too few for scatter={count}. "
            "Give it more, or lower scatter."
        )
    marks = np.array([corpus.num_tokens * number // count for number in range(1, count)], np.int64)
    edges = [0]
    for left, edge in zip(
        range(count - 1, 0, -1), corpus.documents_at(marks).tolist(), strict=True
    ):
        edges.append(min(max(edge, edges[-1] + 1), len(corpus) - left))
    return [
        corpus.select(range(*pair)) for pair in zip(edges, [*edges[1:], len(corpus)], strict=True)
    ]
