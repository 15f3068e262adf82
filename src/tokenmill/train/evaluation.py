"""Scoring a driver's model on fixed sets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from tokenmill.core.errors import DataError
from tokenmill.train.loop import Batch, Driver, Sums, summed, weighted_means

Sets = Mapping[str, Callable[[], Iterable[Batch]]]
# What each set counts for in its group, as in a mixture. Without, a set counts by its targets.
SetWeights = Mapping[str, float]

_LARGEST_EXPONENT = 700.0  # Beyond it a float overflows.


def score_sets(
    driver: Driver, sets: Sets, weights: SetWeights
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each set's scores. `valid/web` and `valid/code` are also scored together, as `valid`."""
    groups: dict[str, list[Sums]] = {}
    for name, batches in sets.items():
        driver.before_evaluation()
        sums = list(map(driver.evaluate, batches()))
        if not any(each["loss"][1] for each in sums):
            raise DataError(
                f"the set {name} has no targets, so it has no loss. Give it examples whose loss "
                "has a weight."
            )
        yield name, _scores(sums)
        if group_of(name) not in sets:
            share = [_reweighted(summed(sums), weights[name])] if name in weights else sums
            groups.setdefault(group_of(name), []).extend(share)
    for name, sums in groups.items():
        yield name, _scores(sums)


def _reweighted(sums: Sums, weight: float) -> Sums:
    """The same means, each of this `weight`."""
    return {k: (total / old * weight, weight) for k, (total, old) in sums.items() if old and weight}


def weights_in(group: str | None, weights: SetWeights) -> list[float]:
    """Those of the members of `group`. A lone set has none."""
    return sorted(weight for name, weight in weights.items() if group_of(name) == group)


def group_of(name: str) -> str:
    return name.partition("/")[0]


def set_names(sets: Sets) -> list[str]:
    """The names that `score_sets` gives scores for, groups first."""
    return list(dict.fromkeys([*map(group_of, sets), *sets]))


def with_perplexities(sums: Sums) -> Sums:
    """`sums` of a task whose losses are per token, marked so that each gets its perplexity."""
    losses = [name for name in sums if group_of(name) == "loss"]
    return {**sums, **{name.replace("loss", "log_perplexity", 1): sums[name] for name in losses}}


def _scores(sums: list[Sums]) -> dict[str, float]:
    scores = {}
    for name, mean in weighted_means(sums).items():
        if "log_perplexity" in name.split("/"):
            perplexity = math.inf if mean > _LARGEST_EXPONENT else math.exp(mean)
            scores[name.replace("log_perplexity", "perplexity")] = perplexity
        else:
            scores[name] = mean
    return scores


def describe_scores(name: str, scores: Mapping[str, float]) -> str:
    parts = (
        f"{metric} {value:,.2f}" if 100 <= abs(value) < 1e9 else f"{metric} {value:.5g}"
        for metric, value in scores.items()
    )
    return f"{name} {'  '.join(parts)}"
