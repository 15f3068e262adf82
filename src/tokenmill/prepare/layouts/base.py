"""What a layout is, and the two that only name keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.readers.records import as_text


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

    def warn(self) -> None:
        """Say, once for a build, what is doubtful about its options."""

    def counted_drafts(
        self, record: Mapping[str, Any], name: str, *, columnar: bool
    ) -> tuple[list[Draft], Mapping[str, int]]:
        """With what the manifest should count of the record. `columnar` is as in `Records`."""
        return self.drafts(record, name), {}


class Plain(RecordLayout):
    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        value = record[name]
        if isinstance(value, list):
            return [[DraftPart(as_text(item, f"an item of {name!r}")) for item in value]]
        return [[DraftPart(as_text(value, repr(name)))]]


def joined_prompt(record: Mapping[str, Any], keys: Sequence[str]) -> str:
    """The keys' texts with a blank line between. Of several, an empty or null one is left out."""
    values = {key: record[key] for key in keys}
    if len(keys) > 1 and any(value is not None for value in values.values()):
        values = {key: value for key, value in values.items() if value is not None}
    return "\n\n".join(filter(None, (as_text(value, repr(key)) for key, value in values.items())))


class Prompted(RecordLayout):
    masked = True

    def __init__(self, prompt_keys: tuple[str, ...], keys: tuple[str, ...]) -> None:
        self._prompt_keys = prompt_keys
        self.keys = (*prompt_keys, *keys)

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        prompt = joined_prompt(record, self._prompt_keys)
        return [[DraftPart(prompt, loss=False), DraftPart(as_text(record[name], repr(name)))]]
