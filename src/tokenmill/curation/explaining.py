"""Says what became of one line, and shows its text."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import (
    ConfigError,
    DataError,
    TokenmillError,
    did_you_mean,
    require_whole,
)
from tokenmill.core.text import printable
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.criteria import quality_of
from tokenmill.curation.scanning import digests_of, text_of
from tokenmill.curation.store import CurationManifest, CurationStore, Place, RowFile, origin_of
from tokenmill.curation.words import SIGNATURE_VALUES
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import LINE_BITS, MEMBER_MARK, InputPosition

_TEXT_CHARS = 2000
_COPIES_SHOWN = _RECORDS_SHOWN = 10


class Explainer:
    def __init__(
        self,
        store: CurationStore,
        manifest: CurationManifest,
        verdicts: RowFile,
        places: list[Place],
    ) -> None:
        self._store, self._manifest, self._verdicts, self._places = (
            store,
            manifest,
            verdicts,
            places,
        )
        self._options = manifest.scan.call.options
        self._quality = quality_of(self._options["rules"], manifest.settings)

    def explain(self, path: str, line: int) -> Iterator[str]:
        require_whole(1, line=line)
        places = self._places_named(path)
        for place in places:
            numbers = self._rows_at(place, line)
            for ordinal, number in enumerate(numbers[:_RECORDS_SHOWN], 1):
                (row,) = self._verdicts.rows(number, number + 1)
                which = f", record {ordinal} of {len(numbers):,}" if len(numbers) > 1 else ""
                reason = self._manifest.funnel[row["reason"]].reason
                verdict = "kept" if reason == "kept" else f"dropped as {reason}"
                yield f"{self._named(place, line)}{which}: {verdict}."
                yield from self._details(number, row, reason)
            if not numbers:
                before = self._row_before(place, line + 1)
                nearest = ""
                if before is not None:
                    start = origin_of(
                        "", int(self._verdicts.rows(before, before + 1)["line"][0])
                    ).line
                    nearest = f" The last one before it starts at line {start}."
                raise ConfigError(
                    f"No document starts at {self._named(place, line)}: the line is blank, lies "
                    f"inside a record, is no page of a crawl, or is past the end.{nearest}"
                )

    def _named(self, place: int, line: int) -> str:
        return printable("{}:{}".format(*origin_of(self._places[place].path, line)))

    def _places_named(self, path: str) -> list[int]:
        """By the whole path, or by an end of it that only one input has."""
        own = {n: place.path for n, place in enumerate(self._places) if place.input >= 0}
        file, mark, member = path.partition(MEMBER_MARK)
        whole = {
            path,
            remote.absolute(file) + mark + member,
            os.path.realpath(file) + mark + member,
        }
        ends = ("/" + os.path.normpath(path), MEMBER_MARK + path)
        found = [n for n in own if own[n] in whole] or [n for n in own if own[n].endswith(ends)]
        if len(names := list(dict.fromkeys(own[n] for n in found))) > 1:
            raise ConfigError(f"{path} could be {names[0]} or {names[1]}. Give more of its path.")
        if not found:
            advice = did_you_mean(remote.absolute(file) + mark + member, list(own.values())[:5000])
            raise ConfigError(
                f"The curation {self._store.path} has no document of {path}. {advice}"
            )
        return found

    def _first_from(self, place: int, line: int) -> int:
        def key(number: int) -> tuple[int, int]:
            (row,) = self._verdicts.rows(number, number + 1)
            return int(row["place"]), int(row["line"]) % (1 << LINE_BITS)

        return bisect.bisect_left(range(len(self._verdicts)), (place, line), key=key)

    def _rows_at(self, place: int, line: int) -> range:
        return range(self._first_from(place, line), self._first_from(place, line + 1))

    def _row_before(self, place: int, line: int) -> int | None:
        number = self._first_from(place, line) - 1
        return number if number >= self._first_from(place, 0) else None

    def _details(self, number: int, row: Any, reason: str) -> Iterator[str]:
        manifest, settings = self._manifest, self._manifest.settings
        (document,) = self._store.rows(manifest.scan, "documents").rows(number, number + 1)
        twin = (
            self._named(row["twin_place"], int(row["twin_line"])) if row["twin_place"] >= 0 else ""
        )
        if reason == "kept":
            yield from self._copies(row)
        elif reason == "where":
            yield f"It does not meet --where {self._options['where'][document['where'] - 1]!r}."
        elif reason == "filter":
            name = self._options["filter"][document["filter"] - 1].partition("@")[0]
            yield f"The filter {name} refused it."
        elif reason == "language":
            key, score = "english.language_threshold", document["english"]
            yield f"Its score as English is {score:.3f}, not above {settings[key]} ({key})."
        elif reason == "contaminated":
            item = manifest.items[row["detail"]]
            yield f"It holds words of the benchmark item {printable(item.path)}:{item.line}:"
            yield from _quoted(item.text)
        elif reason == "exact_duplicate":
            yield f"It is the same as {twin}, which stays."
        elif reason == "near_duplicate":
            similarity, least = row["detail"] / SIGNATURE_VALUES, settings["near.similarity"]
            yield (
                f"Its similarity to {twin}, which stays, is about {similarity:.2f}, and so at "
                f"least {least} (near.similarity)."
            )
        elif reason != "bad_record":
            measures = self._store.rows(manifest.scan, "measures").rows(number, number + 1)
            yield self._quality.explain(measures[0])
        yield from self._text(row, "Its text")
        if reason == "near_duplicate" and self._places[row["twin_place"]].input >= 0:
            line = origin_of("", int(row["twin_line"])).line
            rows = self._rows_at(row["twin_place"], line)
            stay = self._verdicts.rows(rows.start, rows.stop)
            if len(stay := stay[stay["reason"] == 0]) == 1:
                yield from self._text(stay[0], "The text that stays")

    def _copies(self, row: Any) -> Iterator[str]:
        names, count = list[str](), 0
        for _, rows in self._verdicts.chunks():
            rows = rows[(rows["twin_place"] == row["place"]) & (rows["twin_line"] == row["line"])]
            count += len(rows)
            shown = rows[["place", "line"]][: _COPIES_SHOWN - len(names)].tolist()
            names += [self._named(*each) for each in shown]
        if count:
            yield f"Dropped as copies of this line: {count:,}."
            yield from (f"  {name}" for name in names)

    def _text(self, row: Any, title: str) -> Iterator[str]:
        try:
            text = self.read(row)
        except TokenmillError as error:
            yield f"{title} cannot be shown: {printable(str(error))}"
            return
        yield f"{title}:"
        yield from _quoted(text)
        if not row["reason"] and (cleaned := self._quality.clean(Utf8Texts.of([text]))[0]) != text:
            yield f"C4's cleaning leaves {len(cleaned):,} of its {len(text):,} characters."

    def read(self, row: Any) -> str:
        """Only the blocks that can hold the line are decoded."""
        given = self._manifest.scan.call.inputs[self._places[row["place"]].input]
        if given.stamp is None or given.path.startswith("<"):
            raise DataError(f"{given.path} was no file, and cannot be read again.")
        reading = {field.name: self._options.get(field.name) for field in fields(ReadOptions)}
        key, line = self._options["json_keys"], int(row["line"])
        source = FileInput(given.path, ReadOptions(**reading))
        for block in source.blocks([key], InputPosition()):
            if block.stop.lines + 1 < line:
                continue
            records = block.decode()
            is_bad = self._manifest.funnel[row["reason"]].reason == "bad_record"
            if is_bad and (causes := [bad.cause for bad in records.bad if bad.line == line]):
                raise DataError(f"{causes[0]}.")
            for place in np.flatnonzero(np.equal(records.lines, line)).tolist():
                text = text_of(records.columns[key][place], key)
                if digests_of(Utf8Texts.of([text]))[0, 0] == row["check"]:
                    return text
            if block.stop.lines > line:
                break
        if given.stamp.startswith(source.stamp() or "?"):
            raise DataError("reading its line again gives no such text.")
        raise DataError(f"{given.path} has changed since.")


def _quoted(text: str) -> Iterator[str]:
    yield from (f"  | {printable(line)}" for line in text[:_TEXT_CHARS].split("\n"))
    if len(text) > _TEXT_CHARS:
        yield f"  ... and {len(text) - _TEXT_CHARS:,} more characters"
