"""Measures documents for the quality rules, and judges them from those numbers alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.rules import layout
from tokenmill.curation.rules.measures import Measures, TextScan, clean
from tokenmill.curation.rules.thresholds import CHECKS, SCAN_DEFAULTS, Ban, Check, Limit, Required

RULE_SETS = ("gopher-repetition", "gopher-quality", "c4", "fineweb-quality")

_EXCLUDE_ZERO = "fineweb-quality.line_punct_exclude_zero"
DEFAULTS: dict[str, int | float | bool | None] = {
    **{
        f"{name}.{check.key}": check.default if isinstance(check, Limit) else True
        for name, checks in CHECKS.items()
        for check in checks
        if not isinstance(check, Required)
    },
    _EXCLUDE_ZERO: False,
    **SCAN_DEFAULTS,
}

_LANGUAGE_COLUMNS = ("content_words", "stop_words", "letters", "non_latin_letters")
_GOPHER_WORD_COLUMNS = layout.WORD_COLUMNS[:5]
_COLUMNS = {
    "language": _LANGUAGE_COLUMNS,
    "gopher-repetition": layout.REPETITION_COLUMNS,
    "gopher-quality": (*_GOPHER_WORD_COLUMNS, *layout.GOPHER_LINE_COLUMNS),
    "c4": layout.C4_COLUMNS,
    "fineweb-quality": layout.FINEWEB_COLUMNS,
}
_WORDS_TO_TELL_A_LANGUAGE = 50
_NO_LIMIT = 2**62


class RuleValues(NamedTuple):
    """What one check found of some documents. Those on its `side` of the `threshold` fail."""

    name: str
    key: str | None  # Of its setting.
    subject: str
    side: str
    threshold: float
    values: NDArray[Any]
    fails: NDArray[np.bool_]


class Quality:
    """Rule sets in the order that they run. Those after `c4` see the text that it cleaned.

    `settings` has every key of `DEFAULTS`. Measures depend only on `sets` and `scan_settings`.
    """

    def __init__(self, sets: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._sets, self._settings = tuple(sets), dict(settings)
        _require_sense(self._sets, self._settings)
        self._groups = ("language", *self._sets) if self._sets else ()
        self._checks = [(name, check) for name in self._sets for check in CHECKS[name]]
        self.columns = tuple(f"{name}.{each}" for name in self._groups for each in _COLUMNS[name])
        self.reasons = tuple(dict.fromkeys(check.reason for _, check in self._checks))
        self.scan_settings: dict[str, Any] = {
            key: settings[key] for key in SCAN_DEFAULTS if key.partition(".")[0] in self._sets
        }

    def measure(self, texts: Utf8Texts) -> tuple[Measures, Utf8Texts]:
        """[documents, columns], and the texts as later steps see them."""
        if not self._sets:
            return np.zeros((len(texts), 0), np.int32), texts
        scan = TextScan(texts)
        return np.hstack([self._measure(scan, name) for name in self._groups]), scan.texts

    def clean(self, texts: Utf8Texts) -> Utf8Texts:
        """The texts that `measure` gives."""
        return clean(texts, self._line_rules()) if "c4" in self._sets else texts

    def judge(self, measures: Measures) -> NDArray[np.uint8]:
        """0 for a document that passes, else 1 + the index of its reason."""
        verdicts = np.zeros(len(measures), np.uint8)
        for name, check in reversed(self._checks):
            verdicts[self._fails(measures, name, check)] = 1 + self.reasons.index(check.reason)
        return verdicts

    def explain(self, row: Measures) -> str:
        """Why a document with these measures goes."""
        measures = np.asarray(row)[np.newaxis]
        for name, check in self._checks:
            if not self._fails(measures, name, check)[0]:
                continue
            if isinstance(check, Required):
                return check.sentence
            key = f"{name}.{check.key}"
            if isinstance(check, Ban):
                line = self._column(measures, name, check.column)[0]
                return f'Line {line} of the text holds "{check.phrase}", which {key} forbids.'
            threshold = self._settings[key]
            value = _apart(self._value(measures, name, check)[0].item(), threshold)
            return f"{check.subject} is {value}, {check.side} the limit of {threshold} ({key})."
        return "It passes every rule."

    def measured(self, measures: Measures) -> Iterator[RuleValues]:
        """For each check that is switched on, whatever the others make of a document."""
        for name, check in self._checks:
            key = None if isinstance(check, Required) else f"{name}.{check.key}"
            if key and (self._settings[key] is None or self._settings[key] is False):
                continue
            fails, title = self._fails(measures, name, check), f"{name}.{check.reason}"
            if isinstance(check, Limit) and key:
                values, threshold = self._value(measures, name, check), self._settings[key]
                yield RuleValues(title, key, check.subject, check.side, threshold, values, fails)
            else:
                what = f'holds "{check.phrase}"' if isinstance(check, Ban) else "is empty"
                subject = f"Whether the text {what} (1) or not (0)"
                yield RuleValues(title, key, subject, "above", 0.5, fails.astype(np.int64), fails)

    def foreign(self, measures: Measures) -> NDArray[np.bool_]:
        """Whether each document, before any cleaning, looks like no English prose."""
        if not self._sets:
            return np.zeros(len(measures), np.bool_)
        words, stop_words, letters, non_latin = (
            self._column(measures, "language", each) for each in _LANGUAGE_COLUMNS
        )
        return (non_latin > letters // 2) | (
            (words >= _WORDS_TO_TELL_A_LANGUAGE) & (stop_words == 0)
        )

    def _measure(self, scan: TextScan, name: str) -> Measures:
        if name == "language":
            return scan.words()[:, [layout.WORD_COLUMNS.index(each) for each in _LANGUAGE_COLUMNS]]
        if name == "gopher-repetition":
            return scan.repetition()
        if name == "gopher-quality":
            return np.hstack([scan.words()[:, : len(_GOPHER_WORD_COLUMNS)], scan.gopher_lines()])
        if name == "c4":
            return scan.c4(self._line_rules())
        return scan.fineweb(self._whole("fineweb-quality.short_line_length", off=0))

    def _whole(self, key: str, off: int) -> int:
        return off if self._settings[key] is None else min(int(self._settings[key]), _NO_LIMIT)

    def _line_rules(self) -> layout.LineRules:
        return layout.LineRules(
            self._whole("c4.max_word_length", off=_NO_LIMIT),
            self._whole("c4.min_words_per_line", off=0),
            *(bool(self._settings[f"c4.{switch}"]) for switch in layout.LineRules._fields[2:]),
        )

    def _column(self, measures: Measures, name: str, column: str) -> Measures:
        return measures[:, self.columns.index(f"{name}.{column}")]

    def _value(self, measures: Measures, name: str, limit: Limit) -> NDArray[Any]:
        """A ratio of nothing to nothing is NaN, which is on neither side of a threshold."""
        value = self._column(measures, name, limit.column)
        if limit.per is None:
            return value.astype(np.int64)
        with np.errstate(divide="ignore", invalid="ignore"):
            return value / self._column(measures, name, limit.per)

    def _fails(self, measures: Measures, name: str, check: Check) -> NDArray[np.bool_]:
        column = self._column(measures, name, check.column)
        if isinstance(check, Required):
            return column == 0
        setting = self._settings[f"{name}.{check.key}"]
        if setting is None or setting is False:
            return np.zeros(len(measures), np.bool_)
        if isinstance(check, Ban):
            if check.rival is None:
                return column > 0
            earlier = self._column(measures, name, check.rival.column) < column
            return (column > 0) & ~(earlier & self._fails(measures, name, check.rival))
        value, threshold = self._value(measures, name, check), min(setting, _NO_LIMIT)
        fails = value > threshold if check.side == "above" else value < threshold
        if check.reason == "line_punct_ratio" and self._settings[_EXCLUDE_ZERO]:
            fails &= column > 0
        return fails


def _apart(value: float, threshold: float) -> str:
    """The value with as few decimals, from three on, as keep it on its side of the threshold."""
    for decimals in range(3, 17):
        shown = round(value, decimals)
        if shown != threshold and (shown > threshold) == (value > threshold):
            return str(shown)
    return str(value)


def _require_sense(sets: tuple[str, ...], settings: Mapping[str, Any]) -> None:
    for name in sets:
        if name not in RULE_SETS:
            raise ConfigError(f"There is no rule set {name!r}. {did_you_mean(name, RULE_SETS)}")
        if sets.count(name) > 1:
            raise ConfigError(f"The rule set {name} is named twice. Name it once.")

    def refuse_above(key: str, most: float | None, why: str) -> None:
        if settings[key] is not None and most is not None and settings[key] > most:
            raise ConfigError(f"{key} is {settings[key]}, but {why}. Set it to {most} or less.")

    for key in DEFAULTS:
        if settings[key] is not None and not 0 <= settings[key] < float("inf"):
            raise ConfigError(
                f"{key} is {settings[key]}. Set it to a finite number of 0 or more, "
                "or to none to switch it off."
            )
    for name, checks in CHECKS.items():
        for check in checks:
            if isinstance(check, Limit) and check.is_share:
                refuse_above(f"{name}.{check.key}", 1, "it is a share")
    most = len(layout.STOP_WORDS)
    refuse_above("gopher-quality.min_stop_words", most, f"there are only {most} stop words")
    for measure in ("doc_words", "avg_word_length"):
        low, high = (f"gopher-quality.{bound}_{measure}" for bound in ("min", "max"))
        refuse_above(low, settings[high], f"{high} is {settings[high]}, so no document would stay")
