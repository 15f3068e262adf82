"""How a loader's arguments relate to a saved state: which source is which, and what differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.loader.plan import Request, Weighted
from tokenmill.loader.state import Cursor
from tokenmill.order.interleave import whole_weights
from tokenmill.order.timeline import Phase

_SHOWN_SOURCES = 6


def match_sources(
    saved: Sequence[Cursor], given: Sequence[Weighted]
) -> tuple[list[Cursor], list[int]]:
    """The saved cursors with new ones after them, and each given source's place in that list.

    Content decides, and among equal contents the name. Other content under a saved name is a new
    source, since the old position means nothing in it.
    """
    cursors = list(saved)
    places: dict[int, int] = {}
    for by_name in True, False:
        taken = set(places.values())
        free: dict[tuple[str, object], list[int]] = defaultdict(list)
        for place, cursor in reversed(list(enumerate(saved))):
            if place not in taken:
                free[cursor.fingerprint, by_name and cursor.name].append(place)
        for number, (corpus, _, name) in enumerate(given):
            if number not in places and (equal := free.get((corpus.fingerprint, by_name and name))):
                places[number] = equal.pop()
    for number, (corpus, _, name) in enumerate(given):
        if number not in places:
            places[number] = len(cursors)
            size = int(corpus.num_tokens)
            cursors.append(Cursor(fingerprint=corpus.fingerprint, num_tokens=size, name=name))
    return cursors, [places[number] for number in range(len(given))]


def phase_of(request: Request, places: Sequence[int], first_sample: int) -> Phase:
    def placed(weights: Sequence[float]) -> list[float]:
        by_place = dict(zip(places, weights, strict=True))
        return [float(by_place.get(place, 0)) for place in range(max(places) + 1)]

    weights = [s.corpus.num_tokens if s.weight is None else s.weight for s in request.sources]
    settings = {"seed": request.seed, **request.objective.settings()}
    return Phase(
        first_sample=first_sample,
        settings={k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()},
        weights=placed(weights),
        schedule=[(sample, placed(later)) for sample, later in request.schedule],
    )


def differences(old: Phase, new: Phase, cursors: Sequence[Cursor]) -> list[str]:
    """What would make `new` give other samples than `old`, with both values."""

    def setting(phase: Phase, name: str) -> str:
        return repr(phase.settings[name]) if name in phase.settings else "the default"

    found = [
        f"{name} was {setting(old, name)} and is now {setting(new, name)}"
        for name in old.settings | new.settings
        if old.settings.get(name) != new.settings.get(name)
    ]
    if _proportions(old) != _proportions(new):
        before, after = (_weights_by_source(phase, len(cursors)) for phase in (old, new))
        shown = [place for place in range(len(cursors)) if before[place] != after[place]]
        if len(cursors) <= _SHOWN_SOURCES or not shown:
            shown = list(range(len(cursors)))
        was, now = (_describe(phase, cursors, shown) for phase in (old, new))
        found.append(f"the mixture was {was} and is now {now}")
    return found


def same_phase(old: Phase, new: Phase) -> bool:
    def essence(phase: Phase) -> Phase:
        limits = None if phase.limits is None else _trimmed(phase.limits)
        return replace(phase, first_sample=0, weights=[], schedule=[], limits=limits)

    return essence(old) == essence(new) and _proportions(old) == _proportions(new)


def label(cursor: Cursor) -> str:
    return f"{cursor.name or ''} {cursor.fingerprint} ({cursor.num_tokens:,} tokens)".lstrip()


def _trimmed(values: list[int]) -> list[int]:
    return values[: max((n + 1 for n, value in enumerate(values) if value), default=0)]


def _proportions(phase: Phase) -> list[tuple[int, list[int]]]:
    entries = (0, phase.weights), *phase.schedule
    return [(sample, _trimmed(whole_weights(weights))) for sample, weights in entries]


def _weights_by_source(phase: Phase, count: int) -> list[list[float]]:
    lists = [phase.weights, *(weights for _, weights in phase.schedule)]
    return [[each[n] if n < len(each) else 0 for each in lists] for n in range(count)]


def _describe(phase: Phase, cursors: Sequence[Cursor], shown: Sequence[int]) -> str:
    weights = _weights_by_source(phase, len(cursors))
    words = [
        f"{' then '.join(f'{weight:.12g}' for weight in weights[n])} of {label(cursors[n])}"
        for n in shown
        if any(weights[n])
    ]
    more = [f"{len(words) - _SHOWN_SOURCES} more"] if len(words) > _SHOWN_SOURCES else []
    when = ", ".join(str(sample) for sample, _ in phase.schedule)
    return f"[{', '.join(words[:_SHOWN_SOURCES] + more)}]" + (
        when and f" changing at sample {when}"
    )
