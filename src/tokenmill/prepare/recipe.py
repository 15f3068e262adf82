"""The options of a build that decide what it writes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.options import Filter, flag, several
from tokenmill.jobs.filters import filter_identity, find_filter
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.prepare.options import ContentOptions
from tokenmill.readers.conditions import Condition
from tokenmill.readers.options import ReadOptions
from tokenmill.tokenizers.base import Tokenizer

_NEEDS = {
    **dict.fromkeys(("chat_template", "chat_variables", "chat_date"), "chat"),
    **dict.fromkeys(("keep_newlines", "lang"), "split_sentences"),
}
_EXCLUSIVE = (
    ("prompt_key", "preset"),
    ("chat", "preset"),
    ("json_keys", "preset"),
    ("split_sentences", "presplit_sentences"),
    ("chat", "literal_special_tokens"),
)


@dataclass(frozen=True, kw_only=True)
class Recipe(ContentOptions):
    """The options, checked, and with the keys, the filter and a preset's defaults settled."""

    json_keys: tuple[str, ...] = ("text",)
    prompt_key: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    filter: tuple[Filter, ...] = ()
    chat_variables: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, options: ContentOptions) -> Recipe:
        values = {field.name: getattr(options, field.name) for field in fields(cls)}
        if (keys := options.json_keys) is None:
            keys = "messages" if options.chat else "text"
        values["json_keys"], values["prompt_key"] = several(keys), several(options.prompt_key)
        values["where"] = tuple(Condition.parse(each).text for each in several(options.where))
        values["filter"] = tuple(map(find_filter, several(options.filter)))
        values["chat_variables"] = _variables(options.chat_variables) or None
        if options.chat_date is not None:
            values["chat_date"] = _iso_date(options.chat_date)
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
        keys = [*self.json_keys, *self.prompt_key]
        if not self.json_keys or len(set(keys)) < len(keys):
            raise ConfigError(f"The keys are {keys}. Name each key once.")
        for key in self.json_keys:
            if not isinstance(key, str) or "/" in key or "\0" in key:
                raise ConfigError(
                    f"The key {key!r} cannot be part of a corpus's file name. Rename it."
                )
        given = [name for name, value in self._set().items() if value]
        for name, needed in _NEEDS.items():
            if name in given and needed not in given:
                alone = flag(name).replace("variables", "variable")
                raise ConfigError(f"{alone} has no effect alone. Add {flag(needed)}.")
        for group in _EXCLUSIVE:
            if len(both := [flag(name) for name in group if name in given]) > 1:
                raise ConfigError(f"{both[0]} and {both[1]} do not go together. Leave one out.")

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(**{each.name: getattr(self, each.name) for each in fields(ReadOptions)})

    @property
    def by_sentence(self) -> bool:
        return self.split_sentences or self.presplit_sentences

    def chat_templates(self, tokenizer: Tokenizer) -> dict[str, str]:
        """The sources by name: `default`, and maybe `tool_use`."""
        return {"default": self.chat_template} if self.chat_template else tokenizer.chat_templates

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
        if self.filter:
            values["filter"] = list(map(filter_identity, self.filter))
        for name in ("filter", "prompt_key"):  # A single one is stored without a list.
            if len(values.get(name, ())) == 1:
                values[name] = values[name][0]
        return msgspec.json.decode(msgspec.json.encode(values))


def _variables(given: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """A value that was typed is read as JSON, and is text if it is none."""
    variables = dict(given) if isinstance(given, Mapping) else {}
    for typed in () if isinstance(given, Mapping) else several(given):
        name, equals, text = str(typed).partition("=")
        if not equals or name.strip() in variables:
            raise ConfigError(f"--chat-variable is {typed!r}. Give NAME=VALUE, each name once.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        variables[name.strip()] = value
    for name in variables:
        if not str(name).isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
            raise ConfigError(f"{name!r} is no variable that can be set. Check --chat-variable.")
    try:
        return json.loads(json.dumps(variables, sort_keys=True, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The chat variables are not JSON ({error}). Give plain values."
        ) from None


def _iso_date(given: object) -> str:
    try:
        return date.fromisoformat(str(given)).isoformat()
    except ValueError:
        raise ConfigError(f"--chat-date is {given!r}. Write it like 2025-01-31.") from None
