"""GLM's PromptReader, which follows a preset, and its KeyReader."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.core.keys import derive_key
from tokenmill.jobs.filters import filter_english, find_filter
from tokenmill.prepare.layouts.base import Draft, DraftPart, RecordLayout
from tokenmill.prepare.layouts.presets import Field, Preset
from tokenmill.readers.records import as_text

_PLAIN_MARKS = (("“", '"'), ("”", '"'), ("‘", "'"), ("’", "'"), ("–", "-"))


def _plain_marks(text: str) -> str:
    for mark, plain in _PLAIN_MARKS:
        text = text.replace(mark, plain)
    return text


def _values(record: Mapping[str, Any], path: str) -> list[Any]:
    first, *rest = path.split(".")
    values = [record[first]]
    for key in rest:
        values = [item for v in values for item in (v if isinstance(v, list) else [v])]
        if any(value is not None and not isinstance(value, Mapping) for value in values):
            raise DataError(f"{first!r} is not an object with {key!r}, nor a list of them")
        values = [None if value is None else value.get(key) for value in values]
    return values


def _rendered(record: Mapping[str, Any], part: str | Field) -> list[str]:
    if isinstance(part, str):
        return [part]
    texts = []
    for value in _values(record, part.path):
        text = "" if value is None else as_text(value, repr(part.path))
        other = part.unless_it_starts and record[part.unless_it_starts]
        if not text or (isinstance(other, str) and other.startswith(text)):
            texts.append("")
        elif part.clip is not None and len(text) > part.clip:
            texts.append(text[: part.clip] + "......")
        else:
            texts.append((text.strip() if part.strip else text) + part.then)
    return texts


class PresetReader(RecordLayout):
    def __init__(self, preset: Preset) -> None:
        self._preset = preset
        if preset.english_only:
            find_filter("english")  # Says now if the extra is missing.
        self.masked = bool(preset.prompt)
        parts = [*preset.prompt, *(part for text in preset.texts for part in text.parts)]
        paths = [part.path for part in parts if isinstance(part, Field)]
        self._fields = tuple(dict.fromkeys(path.partition(".")[0] for path in paths))
        rules = [
            rule[0].partition(".")[0]
            for rule in (preset.shares, preset.short_is_kept_above)
            if rule
        ]
        self.keys = ("text",) if "text" in self._fields else ()
        self.optional_keys = tuple(key for key in (*self._fields, *rules) if key not in self.keys)

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        preset = self._preset
        if all(record[key] is None for key in self._fields):
            raise DataError(f"the preset reads {', '.join(self._fields)}, and finds no text there")
        prompt = "".join(_rendered(record, part)[0] for part in preset.prompt)
        clean = str if preset.keeps_punctuation else _plain_marks
        head = [DraftPart(clean(prompt), loss=False)] if self.masked else []
        return [
            [*head, DraftPart(clean(text))]
            for rule in preset.texts
            for text in map("".join, product(*(_rendered(record, part) for part in rule.parts)))
            if (len(text) > rule.longer_than or self._popular(record))
            and self._wanted(record, text)
        ]

    def _popular(self, record: Mapping[str, Any]) -> bool:
        if self._preset.short_is_kept_above is None:
            return False
        key, threshold = self._preset.short_is_kept_above
        try:
            return float(record[key] or 0) > threshold
        except (TypeError, ValueError, OverflowError):
            raise DataError(f"{key!r} is not a number") from None

    def _wanted(self, record: Mapping[str, Any], text: str) -> bool:
        if self._preset.shares:
            path, shares = self._preset.shares
            share = min((shares.get(str(value), 1.0) for value in _values(record, path)), default=1)
            # Drawn from the text itself, so that every build keeps the same documents.
            if share < 1 and derive_key("share", text) >= share * 2**63:
                return False
        return not self._preset.english_only or filter_english(text)


class KeyReader(RecordLayout):
    """A summary of the paragraphs' lead sentences, then each paragraph with its lead as prompt."""

    keys = ("key", "content")
    masked = True

    def __init__(self, end_of_piece: int) -> None:
        self._end = DraftPart("", token=end_of_piece)

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        leads, rests = record["key"], record["content"]
        if not (isinstance(leads, list) and isinstance(rests, list) and len(leads) == len(rests)):
            raise DataError("'key' and 'content' are not two lists of one length")
        summary, paragraphs = [DraftPart("Summary: ", loss=False)], []
        for number, (lead, rest) in enumerate(zip(leads, rests, strict=True)):
            lead = " " * (number > 0) + _plain_marks(as_text(lead, "an item of 'key'"))
            rest = " " + _plain_marks(as_text(rest, "an item of 'content'"))
            summary.append(DraftPart(lead))
            paragraphs += [DraftPart(lead, loss=False), DraftPart(rest), self._end]
        return [summary, paragraphs]
