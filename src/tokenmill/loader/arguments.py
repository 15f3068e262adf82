"""A loader's `data` and `schedule`, in all their forms, as checked lists."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.mixture_spec import parse_mixture, parse_words
from tokenmill.loader.plan import Weighted
from tokenmill.tokenizers.base import require_same_tokenizer


def sources_of(data: object) -> list[Weighted]:
    entries: list[tuple[Any, Any, str | None]]
    if isinstance(data, str):
        entries = [(path, weight, None) for path, weight in parse_mixture(data)]
    elif isinstance(data, Mapping):
        entries = [_entry(key, value) for key, value in data.items()]
    elif isinstance(data, list | tuple):
        if all(isinstance(each, str | os.PathLike | Real) for each in data):
            entries = [(path, weight, None) for path, weight in parse_words(list(map(str, data)))]
        else:
            entries = [(each, None, None) for each in data]
    else:
        entries = [(data, None, None)]
    if not entries:
        raise ConfigError("data names 0 corpora. Give at least one.")
    if entries[0][1] is not None or isinstance(data, Mapping):
        _require_weights([weight for _, weight, _ in entries], "data")
    sources = [Weighted(_corpus(source), weight, name) for source, weight, name in entries]
    tokenizers = [(each.corpus.name, each.corpus.tokenizer_fingerprint) for each in sources]
    require_same_tokenizer(tokenizers, "Preprocess them with the same one")
    return sources


def schedule_of(schedule: object, sources: Sequence[Weighted]) -> list[tuple[int, list[float]]]:
    if schedule is None:
        return []
    if not isinstance(schedule, Mapping):
        raise ConfigError(
            f"schedule is a {type(schedule).__name__}. Give a dict from a number of samples to "
            "the weights from then on, such as {1_000_000: [1, 1]}."
        )
    places: dict[object, list[int]] = {}
    for place, (corpus, _, name) in enumerate(sources):
        for key in {name} if name else {corpus.name, corpus.path}:
            places.setdefault(key, []).append(place)
        places.setdefault(corpus, []).append(place)
    entries = []
    for sample, given in schedule.items():
        require_whole(1, **{"A sample in schedule": sample})
        where = f"schedule[{sample}]"
        if isinstance(given, Mapping):
            weights = [0.0] * len(sources)
            for key, weight in given.items():
                found = places.get(os.fspath(key) if isinstance(key, os.PathLike) else key, [])
                if len(found) != 1:
                    names = (name for name in places if isinstance(name, str))
                    advice = "Name them." if found else did_you_mean(str(key), names)
                    raise ConfigError(f"{where} has {key!r}: {len(found)} sources match. {advice}")
                weights[found[0]] = weight
        elif isinstance(given, list | tuple) and len(given) == len(sources):
            weights = list(given)
        else:
            raise ConfigError(
                f"{where} is {given!r}. Give {len(sources)} weights, or a dict of them by source."
            )
        _require_weights(weights, where)
        entries.append((int(sample), weights))
    return sorted(entries)


def _entry(key: Any, value: Any) -> tuple[Any, Any, str | None]:
    if isinstance(key, str) and isinstance(value, list | tuple) and len(value) == 2:
        return value[0], value[1], key
    return key, value, None


def _require_weights(weights: Sequence[object], where: str) -> None:
    for weight in weights:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"In {where}, a weight is {weight!r}. Give a number of 0 or more.")
    if not any(weights):
        raise ConfigError(f"In {where}, every weight is 0. Give one corpus a weight above 0.")


def _corpus(data: object) -> Corpus:
    if isinstance(data, Corpus):
        return data
    if isinstance(data, str | os.PathLike):
        return Corpus(data)
    cause = "None, which a split of weight 0 gives" if data is None else f"a {type(data).__name__}"
    raise ConfigError(f"data is {cause}. Give a Corpus, its path, or a dict of them with weights.")
