"""What lies behind a curation's counts: each rule's values, and the documents on either side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.curation.criteria import ENGLISH, quality_of
from tokenmill.curation.curation import Curation
from tokenmill.curation.explaining import Explainer
from tokenmill.curation.rules.quality import RuleValues
from tokenmill.curation.store import CHUNK_ROWS, origin_of
from tokenmill.curation.words import SIGNATURE_VALUES

_MOST_CHUNKS = 4  # A larger curation's histograms are of so many, spread evenly.
_BINS = 48
_MOST_THRESHOLDS = 10  # The axis ends at so many times the threshold.
_SAMPLES, _COPIES, _CLUSTERS = 3, 2, 20
_TEXT_CHARS = 3000


class Evidence:
    """An input's text is read only if `may_read` allows its path."""

    def __init__(self, curation: Curation, may_read: Callable[[str], bool]) -> None:
        self._store, self._manifest = curation._store, curation._manifest
        self._verdicts, self._places = curation._verdicts, curation._places
        self._explainer = Explainer(self._store, self._manifest, self._verdicts, self._places)
        self._may_read, self._rules = may_read, self._manifest.scan.call.options["rules"]
        self._quality = quality_of(self._rules, self._manifest.settings)

    def overview(self) -> dict[str, Any]:
        """The funnel, and a histogram for each rule that is switched on."""
        manifest, (numbers, measured) = self._manifest, self._measured()
        return {
            "funnel": [
                {"step": x.step, "reason": x.reason, "documents": x.documents, "bytes": x.bytes}
                for x in manifest.funnel
            ],
            "warnings": manifest.warnings,
            "measured": len(numbers),
            "rules": [_described(each) for each in measured],
        }

    def samples(self, rule: str) -> dict[str, Any]:
        """On each side of the threshold: the nearest document, and some further from it."""
        numbers, measured = self._measured()
        if (own := next((each for each in measured if each.name == rule), None)) is None:
            raise ConfigError(f"This curation has no rule {rule}. Choose one from its page.")
        sides = {}
        for side, is_there in ("passes", ~own.fails), ("fails", own.fails):
            rows = np.flatnonzero(is_there & ~np.isnan(own.values))
            rows = rows[np.argsort(np.abs(own.values[rows] - own.threshold), kind="stable")]
            chosen = rows[np.unique(np.arange(_SAMPLES) * len(rows) // 10)] if len(rows) else rows
            sides[side] = [
                self._document(self._verdicts.rows(numbers[n], numbers[n] + 1)[0])
                | {"value": float(own.values[n])}
                for n in chosen
            ]
        return _described(own) | sides

    def clusters(self) -> list[dict[str, Any]]:
        """The largest, by the copy that stays."""
        sizes = Counter[tuple[int, int]]()
        for _, rows in self._verdicts.chunks():
            sizes.update(rows[rows["twin_place"] >= 0][["twin_place", "twin_line"]].tolist())
            sizes = Counter(dict(sizes.most_common(CHUNK_ROWS)))  # So that memory is bounded.
        return [
            {"cluster": f"{place}:{line}", "copies": size, **self._origin(place, line)}
            for (place, line), size in sizes.most_common(_CLUSTERS)
        ]

    def cluster(self, place: int, line: int) -> list[dict[str, Any]]:
        """The copy that stays, unless an earlier curation has it, and the least like it."""
        stays, copies = list[Any](), list[Any]()
        for _, rows in self._verdicts.chunks():
            is_it = (rows["place"] == place) & (rows["line"] == line) & (rows["reason"] == 0)
            stays += list(rows[is_it][:1])
            own = rows[(rows["twin_place"] == place) & (rows["twin_line"] == line)]
            copies = sorted(
                [*copies, *own[: CHUNK_ROWS : max(len(own) // 1000, 1)]], key=self._likeness
            )
            copies = copies[:_COPIES]
        dropped = [self._document(row) | {"similarity": self._likeness(row)} for row in copies]
        return [*map(self._document, stays[:1]), *dropped]

    def _likeness(self, row: Any) -> float:
        is_near = self._manifest.funnel[row["reason"]].reason == "near_duplicate"
        return int(row["detail"]) / SIGNATURE_VALUES if is_near else 1.0

    def _measured(self) -> tuple[Any, list[RuleValues]]:
        """The numbers of some documents, and what each rule found of them."""
        scan, total = self._manifest.scan, len(self._verdicts)
        starts = range(0, total, max(CHUNK_ROWS, -(-total // _MOST_CHUNKS)))
        spans = [(start, min(start + CHUNK_ROWS, total)) for start in starts]
        if not spans or not self._rules:
            return [], []

        def read(kind: str) -> Any:
            return np.concatenate([self._store.rows(scan, kind).rows(*span) for span in spans])

        documents = read("documents")
        reached = documents["where"] == 0
        numbers = np.concatenate([np.arange(*span) for span in spans])[reached]
        measured = list(self._language(documents["english"][reached]))
        if scan.columns:
            measured += self._quality.measured(read("measures")[reached])
        return numbers, measured

    def _language(self, scores: Any) -> Iterator[RuleValues]:
        if ENGLISH in self._rules:
            least = self._manifest.settings[key := "english.language_threshold"]
            subject, fails = "The score as English", scores <= least
            yield RuleValues("english.language", key, subject, "below", least, scores, fails)

    def _origin(self, place: int, line: int) -> dict[str, Any]:
        return origin_of(self._places[place].path, int(line))._asdict()

    def _document(self, row: Any) -> dict[str, Any]:
        found = self._origin(row["place"], row["line"])
        found["verdict"] = self._manifest.funnel[row["reason"]].reason
        path = self._manifest.scan.call.inputs[self._places[row["place"]].input].path
        if not self._may_read(path):
            return found | {"problem": f"To see its text, also give the viewer {path}."}
        try:
            text = self._explainer.read(row)
        except TokenmillError as error:
            return found | {"problem": f"Its text cannot be shown: {error}"}
        return found | {"text": text[:_TEXT_CHARS], "more": max(len(text) - _TEXT_CHARS, 0)}


def _described(rule: RuleValues) -> dict[str, Any]:
    """Bins have an edge at the threshold, and the last also holds all higher values."""
    values, fails = rule.values[known := np.isfinite(rule.values)], rule.fails[known]
    threshold, top = rule.threshold, float(np.quantile(values, 0.98)) if len(values) else 0.0
    top = min(max(top, 1.25 * threshold), _MOST_THRESHOLDS * threshold or top) or 1
    width = threshold / max(round(_BINS * threshold / top), 1) or top / _BINS
    if rule.values.dtype.kind == "i":
        fitting = (n for n in range(max(round(width), 1), 0, -1) if int(threshold) % n == 0)
        width = max(next(fitting), int(width / 4))
    # A value on an edge goes to the side on which the threshold itself passes.
    edges = values / width + (1e-9 if rule.side == "below" or width == 1 else -1e-9)
    bins = edges.clip(0, count := max(int(top / width), 1)).astype(np.int64)
    return {
        **{key: getattr(rule, key) for key in ("name", "key", "subject", "side", "threshold")},
        "failing": int(rule.fails.sum()),
        "width": width,
        "passing_bins": np.bincount(bins[~fails], minlength=count + 1).tolist(),
        "failing_bins": np.bincount(bins[fails], minlength=count + 1).tolist(),
    }
