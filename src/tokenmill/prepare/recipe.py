"""The options of a build that decide what it writes."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.options import flag
from tokenmill.prepare.filters import filter_identity, find_filter
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.prepare.options import ContentOptions, Filter
from tokenmill.readers.options import ReadOptions

_NEEDS = {"chat_template": "chat", "keep_newlines": "split_sentences", "lang": "split_sentences"}
_EXCLUSIVE = (
    ("prompt_key", "chat", "preset"),
    ("json_keys", "preset"),
    ("split_sentences", "presplit_sentences"),
    ("chat", "literal_special_tokens"),
)


@dataclass(frozen=True, kw_only=True)
class Recipe(ContentOptions):
    """The options, checked, and with the keys, the filter and a preset's defaults settled."""

    json_keys: tuple[str, ...] = ("text",)
    filter: Filter | None = None

    @classmethod
    def of(cls, options: ContentOptions) -> Recipe:
        values = {field.name: getattr(options, field.name) for field in fields(cls)}
        if (keys := options.json_keys) is None:
            keys = "messages" if options.chat else "text"
        values["json_keys"] = (keys,) if isinstance(keys, str) else tuple(keys)
        if options.filter is not None:
            values["filter"] = find_filter(options.filter)
        if options.preset in PRESETS:
            for name, usual in PRESETS[options.preset].read.items():
                values[name] = values[name] or usual
        return cls(**values)

    def __post_init__(self) -> None:
        super().__post_init__()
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
    def reading(self) -> ReadOptions:
        return ReadOptions(**{each.name: getattr(self, each.name) for each in fields(ReadOptions)})

    @property
    def by_sentence(self) -> bool:
        return self.split_sentences or self.presplit_sentences

    def corpus_paths(self, output_prefix: str) -> list[str]:
        level = "sentence" if self.by_sentence else "document"
        return [f"{output_prefix}_{key}_{level}" for key in self.json_keys]

    def _set(self) -> dict[str, Any]:
        reading = {field.name for field in fields(ReadOptions)}
        ordered = sorted(fields(self), key=lambda field: field.name in reading)
        values = {field: getattr(self, field.name) for field in ordered}
        return {field.name: value for field, value in values.items() if value != field.default}

    def options(self) -> dict[str, Any]:
        """The fields that are set, as JSON: so a field added later changes no earlier call."""
        values = self._set()
        if self.filter is not None:
            values["filter"] = filter_identity(self.filter)
        return msgspec.json.decode(msgspec.json.encode(values))
