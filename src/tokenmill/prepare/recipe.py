"""The options of a build that decide what it writes."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.prepare.filters import Filter, filter_identity
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.readers.options import ReadOptions

_NEEDS = {"chat_template": "chat", "keep_newlines": "split_sentences", "lang": "split_sentences"}
_EXCLUSIVE = (
    ("prompt_key", "chat", "preset"),
    ("json_keys", "preset"),
    ("split_sentences", "presplit_sentences"),
    ("chat", "literal_special_tokens"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field, and each of `reading`, is an argument of `preprocess`."""

    reading: ReadOptions = ReadOptions()  # noqa: RUF009 - frozen.
    json_keys: tuple[str, ...] = ("text",)
    prompt_key: str | None = None
    chat: bool = False
    chat_template: str | None = None
    preset: str | None = None
    filter: Filter | None = None
    split_sentences: bool = False
    keep_newlines: bool = False
    lang: str = "english"
    presplit_sentences: bool = False
    prepend_bos: bool = False
    append_eod: bool = False
    eod_token: str | None = None
    apply_template: bool = False
    literal_special_tokens: bool | None = None
    on_bad_record: str = "fail"
    shard_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.on_bad_record not in ("fail", "skip"):
            raise ConfigError(f"on_bad_record is {self.on_bad_record!r}. Give fail or skip.")
        if self.shard_tokens is not None:
            require_whole(1, shard_tokens=self.shard_tokens)
        if self.preset is not None and self.preset not in (names := [*PRESETS, KEY_READER]):
            raise ConfigError(
                f"There is no preset {self.preset}. {did_you_mean(self.preset, names)}"
            )
        keys = [*self.json_keys, self.prompt_key]
        if not self.json_keys or len(set(keys)) < len(keys):
            raise ConfigError(f"The keys are {[key for key in keys if key]}. Name each key once.")
        for key in self.json_keys:
            if not isinstance(key, str) or "/" in key or "\0" in key:
                raise ConfigError(
                    f"The key {key!r} cannot be part of a corpus's file name. Rename it."
                )
        given = [name for name, value in self._set().items() if value]
        for name, needed in _NEEDS.items():
            if name in given and needed not in given:
                raise ConfigError(f"{flag(name)} has no effect alone. Add {flag(needed)}.")
        for group in _EXCLUSIVE:
            if len(both := [flag(name) for name in group if name in given]) > 1:
                raise ConfigError(f"{both[0]} and {both[1]} do not go together. Leave one out.")

    @property
    def by_sentence(self) -> bool:
        return self.split_sentences or self.presplit_sentences

    def corpus_paths(self, output_prefix: str) -> list[str]:
        level = "sentence" if self.by_sentence else "document"
        return [f"{output_prefix}_{key}_{level}" for key in self.json_keys]

    def _set(self) -> dict[str, Any]:
        return {
            field.name: value
            for part in (self, self.reading)
            for field in fields(part)
            if (value := getattr(part, field.name)) != field.default and field.name != "reading"
        }

    def options(self) -> dict[str, Any]:
        """The fields that are set, as JSON: so a field added later changes no earlier call."""
        values = self._set()
        if self.filter is not None:
            values["filter"] = filter_identity(self.filter)
        return msgspec.json.decode(msgspec.json.encode(values))
