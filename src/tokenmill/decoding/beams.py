"""Beam search with Lingvo's scoring, over any step function."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.core.config import require
from tokenmill.core.errors import ConfigError, require_whole

# (last ids, parents) -> log-probabilities [rows, vocabulary], and attention [rows, source] or None.
# Row i continues row `parents[i]` of the call before (at first: that input), so the function
# reorders its state by `parents`.
Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, kw_only=True)
class BeamSearch:
    """The settings of a beam search, under Lingvo's names."""

    num_hyps_per_beam: int = 8
    beam_size: float = 3.0  # A margin, not a width: stop once no live score is this near the best.
    length_normalization: float = 0.0
    coverage_penalty: float = 0.0
    target_seq_length_ratio: float = 1.0
    valid_eos_max_logit_delta: float = 5.0  # An end counts if it is this near the best token,
    local_eos_threshold: float = -100.0  # and its log-probability is above this.
    force_eos_in_top_k: bool = False  # Propose an end even if it is not among the best tokens.
    force_eos_in_last_step: bool = False  # At the limit, end every hypothesis.
    ensure_full_beam: bool = False  # Go on until `num_hyps_per_beam` have finished.

    def __post_init__(self) -> None:
        require_whole(1, num_hyps_per_beam=self.num_hyps_per_beam)
        for name in ("length_normalization", "coverage_penalty"):
            value = getattr(self, name)
            require(0 <= value < math.inf, name, value, "a finite number of 0 or more")
        for name in ("beam_size", "target_seq_length_ratio", "valid_eos_max_logit_delta"):
            require(getattr(self, name) > 0, name, getattr(self, name), "a number above 0")
        threshold = self.local_eos_threshold
        require(threshold < 0, "local_eos_threshold", threshold, "a log-probability below 0")


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # With the end token, if it finished.
    score: float
    finished: bool


@dataclass(frozen=True)
class _Path:
    ids: list[int]
    total: float  # The sum of its log-probabilities.
    parent: int  # Its row in the last call of the step function.
    attention: Tensor | None = None  # Summed over its steps.


@dataclass
class _Beam:
    live: list[_Path]
    finished: list[_Path] = field(default_factory=list)


def beam_search(
    step: Step,
    first_ids: Sequence[int],
    ends: Collection[int],
    target_seq_len: int,
    settings: BeamSearch,
    *,
    source_lengths: Sequence[int] | None = None,
) -> list[list[Hypothesis]]:
    """For each input, up to `num_hyps_per_beam` hypotheses with `ids`, `score` and `finished`: the
    finished ones first, best first. `step(last_ids, parents)` returns log-probabilities, and
    attention or None.

    `first_ids` holds the id that each input feeds first. Attention past its `source_lengths` is
    padding. An input leaves the batch when its own search ends, so no other can change its result.
    """
    require_whole(1, target_seq_len=target_seq_len)
    if source_lengths is not None and len(source_lengths) != len(first_ids):
        raise ConfigError(
            f"source_lengths has {len(source_lengths)} items and first_ids {len(first_ids)}. "
            "Give one for each input."
        )
    beams = [_Beam([_Path([], 0.0, row)]) for row in range(len(first_ids))]
    active, last = beams, list(first_ids)
    for length in range(1, target_seq_len + 1):
        if not active:
            break
        parents = [path.parent for beam in active for path in beam.live]
        log_probs, attention = step(torch.tensor(last), torch.tensor(parents))
        if log_probs.ndim != 2 or len(log_probs) != len(last) or log_probs.isnan().any():
            raise ConfigError(
                f"the step function returned the shape {list(log_probs.shape)}. It must return "
                f"log-probabilities of [{len(last)}, vocabulary], none of them NaN."
            )
        if attention is None and settings.coverage_penalty:
            raise ConfigError("coverage_penalty needs a model with a source. Leave it out.")
        force = settings.force_eos_in_last_step and length == target_seq_len
        proposals = _proposals(log_probs, ends, settings, force)
        row = 0
        for beam in active:
            extended: list[_Path] = []
            for path in beam.live:
                seen = path.attention
                if attention is not None:
                    seen = attention[row].double() + (0 if seen is None else seen)
                for token, log_prob in proposals[row]:
                    longer = _Path([*path.ids, token], path.total + log_prob, row, seen)
                    (beam.finished if token in ends else extended).append(longer)
                row += 1
            extended.sort(key=lambda path: -path.total)
            beam.live = extended[: settings.num_hyps_per_beam]
        active = [beam for beam in active if not _is_done(beam, settings)]
        last = [path.ids[-1] for beam in active for path in beam.live]
    lengths = [None] * len(beams) if source_lengths is None else source_lengths
    return [_ranked(beam, settings, n) for beam, n in zip(beams, lengths, strict=True)]


def _proposals(
    log_probs: Tensor, ends: Collection[int], settings: BeamSearch, force: bool
) -> list[list[tuple[int, float]]]:
    """For each row, the tokens that may extend or end it, with their log-probabilities."""
    end_ids = sorted(ends)
    count = min(settings.num_hyps_per_beam + len(end_ids), log_probs.shape[1])
    values, tokens = (each.tolist() for each in log_probs.topk(count))
    rows = []
    for best, ids, at_ends in zip(values, tokens, log_probs[:, end_ids].tolist(), strict=True):
        proposed = dict(zip(ids, best, strict=True))
        if force or settings.force_eos_in_top_k:
            proposed.update(zip(end_ids, at_ends, strict=True))
        floor = max(best[0] - settings.valid_eos_max_logit_delta, settings.local_eos_threshold)
        rows.append(
            [
                (token, value)
                for token, value in proposed.items()
                if value > (floor if token in ends and not force else -math.inf)
            ]
        )
    return rows


def _is_done(beam: _Beam, settings: BeamSearch) -> bool:
    if not beam.live:
        return True
    if len(beam.finished) < (settings.num_hyps_per_beam if settings.ensure_full_beam else 1):
        return False
    return beam.live[0].total <= max(path.total for path in beam.finished) - settings.beam_size


def _ranked(beam: _Beam, settings: BeamSearch, source_length: int | None) -> list[Hypothesis]:
    def score(path: _Path) -> float:
        value = path.total / ((len(path.ids) + 5) / 5) ** settings.length_normalization
        if path.attention is not None:
            ratio = settings.target_seq_length_ratio
            coverage = (path.attention[:source_length] / ratio).clamp(0.001, 0.5).log().sum()
            value += settings.coverage_penalty * ratio * float(coverage)
        return value

    found = [Hypothesis(path.ids, score(path), True) for path in beam.finished]
    found += [Hypothesis(path.ids, score(path), False) for path in beam.live]
    found.sort(key=lambda each: (not each.finished, -each.score))
    return found[: settings.num_hyps_per_beam]
