"""Accuracy, and precision, recall and F of classes and of spans, for any framework's tensors."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.collate.backends import to_numpy
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.ranks import Ranks

_ENCODINGS = ("bio", "bmes", "bmeso", "bioes")
_BACKENDS = ("auto", "numpy", "torch", "paddle", "jittor", "oneflow", "jax")


class Metric:
    """The base of a metric: add to `counts` in `update`, and divide only in `get_metric`.

    Then the counts of several ranks can be merged: by `Evaluator`, unless
    `aggregate_when_get_metric` is False. If it is True, each call of `get_metric` merges them too,
    and every rank must make that call.
    Counts are plain numbers on the host, so every `backend` takes every framework's tensors.
    """

    backend: str | None = "auto"
    aggregate_when_get_metric: bool | None = None

    def __init__(
        self, backend: str | None = "auto", aggregate_when_get_metric: bool | None = None
    ) -> None:
        if backend is not None and backend not in _BACKENDS:
            raise ConfigError(f"backend is {backend!r}. {did_you_mean(str(backend), _BACKENDS)}")
        if aggregate_when_get_metric not in (None, True, False):
            raise ConfigError(
                f"aggregate_when_get_metric is {aggregate_when_get_metric!r}. Give True, False "
                "or None."
            )
        self.backend, self.aggregate_when_get_metric = backend, aggregate_when_get_metric
        self.counts: Counter[Any] = Counter()
        if aggregate_when_get_metric:  # On the instance, so that it comes before a subclass's.
            self.get_metric = self._get_metric_of_all_ranks  # type: ignore[method-assign]

    def to(self, device: Any) -> Metric:
        """Itself: its counts are on no device."""
        return self

    def reset(self) -> None:
        """Forget what was counted."""
        self.counts = Counter()

    def get_metric(self) -> Mapping[str, float]:
        """The scores by name."""
        raise ConfigError(f"{type(self).__name__} has no get_metric. Define it, returning a dict.")

    def _get_metric_of_all_ranks(self) -> Mapping[str, float]:
        ranks, own = Ranks(), self.counts
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            ranks = Ranks(rank=distributed.get_rank(), size=distributed.get_world_size())
        if ranks.size > 1 and type(self).reset is not Metric.reset:
            raise ConfigError(
                f"{type(self).__name__} has its own reset, so its state cannot be merged over "
                "ranks. Keep it all in counts, or leave aggregate_when_get_metric out."
            )
        self.counts = summed(ranks.gather(own))
        try:
            return scores_of(self)
        finally:
            self.counts = own


def scores_of(metric: Any) -> Any:
    """What `get_metric` makes of the counts that the metric holds, without asking other ranks."""
    if isinstance(metric, Metric) and metric.aggregate_when_get_metric:
        return type(metric).get_metric(metric)
    return metric.get_metric()


def summed(tallies: Iterable[Counter[Any]]) -> Counter[Any]:
    total: Counter[Any] = Counter()
    for tally in tallies:
        total.update(tally)  # Unlike `+`, this keeps counts that are not positive.
    return total


class Accuracy(Metric):
    """The share of predictions that equal their targets."""

    def update(self, pred: Any, target: Any, seq_len: Any = None) -> None:
        guesses, truths, counted = _aligned(pred, target, seq_len)
        self.counts.update(right=int((guesses == truths)[counted].sum()), all=int(counted.sum()))

    def get_metric(self) -> dict[str, float]:
        return {"acc": round(_ratio(self.counts["right"], self.counts["all"]), 6)}


class _FScore(Metric):
    """Counts, for each label, what was "guessed", what is "true", and what was "right"."""

    def __init__(
        self,
        tag_vocab: Any,
        ignore_labels: Iterable[Any] | None,
        only_gross: bool,
        f_type: str,
        beta: float,
        backend: str | None,
        aggregate_when_get_metric: bool | None,
    ) -> None:
        super().__init__(backend, aggregate_when_get_metric)
        if f_type not in ("micro", "macro"):
            raise ConfigError(f"f_type is {f_type!r}. Give 'micro' or 'macro'.")
        self.tag_vocab, self.ignore_labels = tag_vocab, set(ignore_labels or ())
        self.only_gross, self.f_type, self.beta = only_gross, f_type, beta

    def _label(self, index: int) -> Any:
        if self.tag_vocab is None:
            return index
        if not 0 <= index < len(self.tag_vocab):
            raise DataError(
                f"Label {index} is not among the {len(self.tag_vocab)} of tag_vocab. "
                "Give the vocabulary that indexed the targets, and seq_len if they are padded."
            )
        return getattr(self.tag_vocab, "to_word", self.tag_vocab.__getitem__)(index)

    def _scores(self, labels: Sequence[Any]) -> dict[str, float]:
        right, guessed, true = (
            sum(self.counts[kind, label] for label in labels)
            for kind in ("right", "guessed", "true")
        )
        f = _ratio((1 + self.beta**2) * right, self.beta**2 * true + guessed)
        return {"f": f, "pre": _ratio(right, guessed), "rec": _ratio(right, true)}

    def get_metric(self) -> dict[str, float]:
        labels = sorted({label for _, label in self.counts} - self.ignore_labels, key=str)
        each = {label: self._scores([label]) for label in labels}
        result = self._scores(labels)
        if self.f_type == "macro":
            result = {key: _ratio(sum(s[key] for s in each.values()), len(each)) for key in result}
        if not self.only_gross:
            result |= {f"{key}-{label}": s[key] for label, s in each.items() for key in s}
        return {key: round(value, 6) for key, value in result.items()}


class ClassifyFPreRecMetric(_FScore):
    """Precision, recall and F of classes. `ignore_labels` are words of `tag_vocab`, or else ids."""

    def __init__(
        self,
        tag_vocab: Any = None,
        ignore_labels: Iterable[Any] | None = None,
        only_gross: bool = True,
        f_type: str = "micro",
        beta: float = 1,
        backend: str | None = "auto",
        aggregate_when_get_metric: bool | None = None,
    ) -> None:
        super().__init__(
            tag_vocab, ignore_labels, only_gross, f_type, beta, backend, aggregate_when_get_metric
        )

    def update(self, pred: Any, target: Any, seq_len: Any = None) -> None:
        guesses, truths, counted = _aligned(pred, target, seq_len)
        guesses, truths = guesses[counted], truths[counted]
        for kind, ids in (
            ("guessed", guesses),
            ("true", truths),
            ("right", truths[guesses == truths]),
        ):
            for index, count in Counter(ids.tolist()).items():
                self.counts[kind, self._label(index)] += count


class SpanFPreRecMetric(_FScore):
    """Precision, recall and F of whole spans, from tags such as `B-PER`."""

    def __init__(
        self,
        tag_vocab: Any,
        encoding_type: str | None = None,
        ignore_labels: Iterable[str] | None = None,
        only_gross: bool = True,
        f_type: str = "micro",
        beta: float = 1,
        backend: str | None = "auto",
        aggregate_when_get_metric: bool | None = None,
    ) -> None:
        super().__init__(
            tag_vocab, ignore_labels, only_gross, f_type, beta, backend, aggregate_when_get_metric
        )
        if encoding_type is not None and encoding_type not in _ENCODINGS:
            raise ConfigError(
                f"encoding_type is {encoding_type!r}. {did_you_mean(encoding_type, _ENCODINGS)}"
            )
        letters = encoding_type or "biomes"  # One rule reads them all, so it only checks the tags.
        specials = [getattr(tag_vocab, name, None) for name in ("padding", "unknown")]
        self._tags = {}
        for index in range(len(tag_vocab)):
            tag = self._label(index)
            letter, _, label = ("o" if tag in specials else str(tag)).partition("-")
            if tag not in specials and letter.lower() not in set(letters):
                raise ConfigError(
                    f"tag_vocab holds {tag!r}. Write each tag as one letter of "
                    f"{letters.upper()}, then a hyphen and the type, as in B-PER."
                )
            self._tags[index] = letter.lower(), label

    def update(self, pred: Any, target: Any, seq_len: Any = None) -> None:
        guesses, truths, counted = _aligned(pred, target, seq_len)
        if truths.ndim != 2:
            raise DataError(f"target has shape {truths.shape}. Spans need [batch, length].")
        for guess, truth, kept in zip(guesses, truths, counted, strict=True):
            guessed, true = set(self._spans(guess[kept])), set(self._spans(truth[kept]))
            for kind, spans in ("guessed", guessed), ("true", true), ("right", guessed & true):
                self.counts.update((kind, label) for label, _, _ in spans)

    def _spans(self, ids: NDArray[Any]) -> Iterator[tuple[str, int, int]]:
        """As in CoNLL's scoring, an inner tag that continues nothing starts a span."""
        start, previous, kind = 0, "o", ""
        tags = [self._tags.get(index) or self._label(index) for index in ids.tolist()]
        for position, (letter, label) in enumerate([*tags, ("o", "")]):
            if not (letter in "ime" and previous in "bim" and label == kind):
                if previous != "o":
                    yield kind, start, position
                start = position
            previous, kind = letter, label


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _array(value: Any) -> NDArray[Any]:
    return to_numpy(value) if hasattr(value, "dtype") else np.asarray(value)


def _aligned(pred: Any, target: Any, seq_len: Any) -> tuple[NDArray[Any], ...]:
    """Guessed ids, true ids, and which of them count, all of one shape."""
    guesses, truths = _array(pred), _array(target)
    scored = guesses.ndim == truths.ndim + 1 and guesses.shape[:-1] == truths.shape
    if scored:
        if guesses.shape[-1] < 2:
            raise DataError("pred scores only one class. Give a score per class, or class ids.")
        guesses = guesses.argmax(-1)
    if guesses.shape != truths.shape:
        raise DataError(
            f"pred has shape {guesses.shape} and target {truths.shape}. "
            "Give pred the shape of target, or one more axis with a score per class."
        )
    for name, ids in ("pred", guesses), ("target", truths):
        if ids.dtype.kind == "f" and (ids != np.round(ids)).any():
            raise DataError(f"{name} holds fractions where class ids belong. Apply a threshold.")
    counted = np.ones(truths.shape, bool)
    if seq_len is not None and truths.ndim > 1:  # With one label per text, it is the text's length.
        lengths = _array(seq_len)
        if lengths.shape != truths.shape[:1]:
            raise DataError(f"seq_len has shape {lengths.shape}. Give {len(truths)} lengths.")
        counted[np.arange(truths.shape[1]) >= lengths[:, None]] = False
    if scored and len(negative := truths[counted & (truths < 0)]):
        raise DataError(
            f"target holds {negative[0]}, which is no class and would count as a mistake. "
            "Give seq_len if it is padding, or leave such positions out of pred and target."
        )
    return guesses.astype(np.int64), truths.astype(np.int64), counted
