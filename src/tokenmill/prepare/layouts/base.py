"""What a layout is, and the two that only name keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.core.errors import DataError

_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number"}


class DraftPart(NamedTuple):
    text: str
    loss: bool = True
    token: int | None = None  # In place of a text.


Draft = list[DraftPart]  # A document, before it is tokenized.


class RecordLayout:
    """Without a mask each part is a sequence. With one, a document's parts are one sequence."""

    keys: tuple[str, ...]
    optional_keys: tuple[str, ...] = ()
    masked = False
    parts_are_one_text = False  # Then they get the ids of the whole, and not each its own.

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        """The record's documents for the corpus `name`. A `DataError` gives a bad one's cause."""
        raise NotImplementedError

    def spelled_special_tokens(self, record: Mapping[str, Any], name: str) -> int:
        """For a layout that adds special tokens of its own: those that the record spells out."""
        return 0


def as_text(value: object, place: str) -> str:
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), f"of type {type(value).__name__}")
        raise DataError(f"{place} is {kind}, not text")
    return value


class Plain(RecordLayout):
    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        value = record[name]
        if isinstance(value, list):
            return [[DraftPart(as_text(item, f"an item of {name!r}")) for item in value]]
        return [[DraftPart(as_text(value, repr(name)))]]


class Prompted(RecordLayout):
    masked = True

    def __init__(self, prompt_key: str, keys: tuple[str, ...]) -> None:
        self._prompt_key = prompt_key
        self.keys = (prompt_key, *keys)

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        prompt = as_text(record[self._prompt_key], repr(self._prompt_key))
        return [[DraftPart(prompt, loss=False), DraftPart(as_text(record[name], repr(name)))]]
