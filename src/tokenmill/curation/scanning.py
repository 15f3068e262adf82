"""Measures one block of documents. Nothing here applies a threshold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenmill.core.errors import DataError
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.contamination import GramFinder
from tokenmill.curation.criteria import ENGLISH, Criteria
from tokenmill.curation.store import BAD, DOCUMENT, HIT, SIGNATURE
from tokenmill.curation.words import Words
from tokenmill.jobs.filters import FilterWatch, filter_name, language_identifier
from tokenmill.readers.conditions import Condition
from tokenmill.readers.records import BadRecord, InputBlock, Wanted, as_text

_JUDGED_CHARS = 100_000  # For the language.
_LANGUAGES = 5


@dataclass
class Measured:
    """By the name of their file, but for the places, which the lines still name."""

    arrays: dict[str, Any]
    bad: list[BadRecord]


def text_of(value: object, key: str) -> str:
    """A list of texts, such as sentences, is judged as its lines."""
    if isinstance(value, list):
        return "\n".join(as_text(item, f"an item of {key!r}", "") for item in value)
    return as_text(value, repr(key), "")


def digests_of(texts: Utf8Texts) -> Any:
    views = map(
        texts.data.data.__getitem__, map(slice, texts.starts.tolist(), texts.stops.tolist())
    )
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, views)), "<u8").reshape(-1, 2)


class Scanner:
    def __init__(self, criteria: Criteria, finder: GramFinder | None) -> None:
        self.criteria, self.finder = criteria, finder
        self._conditions = list(map(Condition.parse, criteria.where))
        self.wanted = Wanted.of([criteria.key, *(each.key for each in self._conditions)], ())
        self.watch = FilterWatch(criteria.filters)

    def __call__(self, block: InputBlock) -> Measured:
        rows, texts, columns, bad = self._decoded(block)
        rows["size"] = texts.sizes
        for number, condition in enumerate(self._conditions, 1):
            self._try(rows, "where", number, columns[condition.key], condition.holds, bad)
        if causes := columns.get(None):  # A record that a condition drops need not have a text.
            self._try(rows, "where", BAD, causes, _is_no_cause, bad)
        measures, cleaned = self.criteria.quality.measure(texts)
        rows["digest"] = digests = digests_of(texts)
        rows["check"], rows["cleaned_size"] = digests[:, 0], cleaned.sizes
        if cleaned is not texts:
            rows["digest"] = digests_of(cleaned)
        if ENGLISH in self.criteria.rules:
            wanted = np.flatnonzero(rows["where"] == 0)
            rows["english"][wanted] = list(map(_english_score, texts.take(wanted)))
        for number, function in enumerate(self.criteria.filters, 1):
            self._try(rows, "filter", number, texts, _reporting(function), bad)
        signatures, hits = np.empty(0, SIGNATURE), np.empty(0, HIT)
        if self.criteria.dedup == "near" or self.finder:
            words = Words.of(cleaned)
            if self.criteria.dedup == "near":
                signatures = words.signatures(self.criteria.settings["near.words"])
            if self.finder:
                hits, rows["hits"] = self.finder.find(words)
        arrays = {"documents": rows, "measures": measures, "signatures": signatures, "hits": hits}
        return Measured(arrays, sorted(bad))

    def _decoded(self, block: InputBlock) -> tuple[Any, Utf8Texts, dict[Any, Any], list[BadRecord]]:
        """A bad record has a row too, with an empty text, so that every record has a verdict.

        The columns are those of the conditions, and under None why each value is no text.
        """
        key = self.criteria.key
        if (found := block.decode_texts((key,))) and not found.bad:
            rows = np.zeros(len(found.lines), DOCUMENT)
            rows["line"] = found.lines
            return rows, found.texts[key], {**found.columns, **found.texts}, []
        records = block.decode()
        bad, blanks = list(records.bad), [""] * len(records.bad)
        rows = np.zeros(len(records.lines) + len(bad), DOCUMENT)
        rows["line"] = [*records.lines, *(each.line for each in bad)]
        rows["where"][len(records.lines) :] = BAD
        texts, causes = [*records.columns[key], *blanks], [""] * len(rows)
        for row in [row for row, value in enumerate(texts) if type(value) is not str]:
            try:
                texts[row] = text_of(texts[row], key)
            except DataError as error:
                texts[row], causes[row] = "", str(error)
        order = np.argsort(rows["line"], kind="stable")
        columns: dict[Any, list[Any]] = {
            each.key: list(map([*records.columns[each.key], *blanks].__getitem__, order.tolist()))
            for each in self._conditions
        }
        columns[None] = list(map(causes.__getitem__, order.tolist())) if any(causes) else []
        return rows[order], Utf8Texts.of(texts).take(order), columns, bad

    def _try(
        self,
        rows: Any,
        field: str,
        number: int,
        values: Sequence[Any],
        test: Any,
        bad: list[BadRecord],
    ) -> None:
        """Notes in `field` which of the rows that are still wanted fail `test`."""
        for row in np.flatnonzero((rows["where"] == 0) & (rows["filter"] == 0)).tolist():
            try:
                if not test(values[row]):
                    rows[field][row] = number
            except DataError as error:
                bad.append(BadRecord(int(rows["line"][row]), str(error)))
                rows["where"][row] = BAD


def _is_no_cause(cause: str) -> bool:
    if cause:
        raise DataError(cause)
    return True


def _reporting(function: Any) -> Any:
    def accepts(text: str) -> bool:
        try:
            return bool(function(text))
        except Exception as error:
            cause = f"{type(error).__name__} on it ({filter_name(function)}: {error})"
            raise DataError(f"the filter raises {cause}") from error

    return accepts


def _english_score(text: str) -> float:
    if not (start := " ".join(text[:_JUDGED_CHARS].split())):
        return 0.0
    found = language_identifier().detect(start, k=_LANGUAGES)
    return next((each["score"] for each in found if each["lang"] == "en"), 0.0)
