"""What a curation asks of a document: its options, checked and settled."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.options import Filter, several
from tokenmill.curation.options import CurateOptions
from tokenmill.curation.rules import quality
from tokenmill.jobs.filters import filter_identity, find_filter, language_identifier
from tokenmill.readers.conditions import Condition
from tokenmill.readers.options import ReadOptions

ENGLISH = "english"
DEFAULTS: dict[str, Any] = {
    **quality.DEFAULTS,
    "english.language_threshold": 0.65,
    "near.similarity": 0.75,
    "near.words": 5,
    "contamination.words": 13,
    "contamination.min_words": 6,
    "contamination.max_documents": 10,
}
_WORDS = {"true": True, "false": False, "none": None, "null": None, "off": None}
_NEEDS = {"near": "--dedup near", "contamination": "--against"}


@dataclass(frozen=True, kw_only=True)
class Criteria:
    reading: ReadOptions
    key: str
    on_bad_record: str
    where: tuple[str, ...]
    rules: tuple[str, ...]
    filters: tuple[Filter, ...]
    dedup: str
    settings: dict[str, Any]  # All of `DEFAULTS`.

    @classmethod
    def of(cls, options: CurateOptions) -> Criteria:
        keys = several(options.json_keys)
        if len(keys) != 1 or not isinstance(keys[0], str):
            raise ConfigError(f"json_keys is {options.json_keys!r}. Name the one key to judge.")
        if options.dedup not in ("near", "exact", "none"):
            raise ConfigError(f"dedup is {options.dedup!r}. Give near, exact or none.")
        if options.on_bad_record not in ("fail", "skip"):
            raise ConfigError(f"on_bad_record is {options.on_bad_record!r}. Give fail or skip.")
        if options.seen and options.dedup == "none":
            raise ConfigError("--seen has no effect with --dedup none. Leave one out.")
        if options.against_keys and options.against is None:
            raise ConfigError("--against-keys has no effect alone. Add --against.")
        rules = _rules(options.rules)
        if ENGLISH in rules:
            language_identifier()
        active = {*rules, options.dedup, *["contamination"] * (options.against is not None)}
        reading = {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
        criteria = cls(
            reading=ReadOptions(**reading),
            key=keys[0],
            on_bad_record=options.on_bad_record,
            where=tuple(Condition.parse(each).text for each in several(options.where)),
            rules=rules,
            filters=tuple(map(find_filter, several(options.filter))),
            dedup=options.dedup,
            settings=_settings(options.settings, active),
        )
        _ = criteria.quality  # It refuses senseless thresholds.
        return criteria

    @cached_property
    def quality(self) -> quality.Quality:
        return quality_of(self.rules, self.settings)

    def for_scan(self) -> dict[str, Any]:
        """All that decides what reading the text yields. Thresholds do not."""
        return {
            **{name: value for name, value in vars(self.reading).items() if value is not None},
            "json_keys": self.key,
            "on_bad_record": self.on_bad_record,
            "where": list(self.where),
            "rules": list(self.rules),
            "filter": list(map(filter_identity, self.filters)),
            "set": self.quality.scan_settings,
            "near": self.settings["near.words"] if self.dedup == "near" else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def quality_of(rules: tuple[str, ...] | list[str], settings: Mapping[str, Any]) -> quality.Quality:
    return quality.Quality([name for name in rules if name != ENGLISH], settings)


def _rules(given: Any) -> tuple[str, ...]:
    names: list[str] = []
    known = [*quality.RULE_SETS, ENGLISH, "fineweb"]
    for name in (part.strip() for each in several(given) for part in str(each).split(",")):
        if name not in known:
            raise ConfigError(f"There are no rules named {name!r}. {did_you_mean(name, known)}")
        names += quality.RULE_SETS if name == "fineweb" else [name]
    return tuple(dict.fromkeys(names))


def _settings(given: Any, active: set[str]) -> dict[str, Any]:
    settings = dict(DEFAULTS)
    for entry in given.items() if isinstance(given, Mapping) else several(given):
        if isinstance(entry, str):
            if "=" not in entry:
                raise ConfigError(f"--set is {entry!r}. Write it like near.similarity=0.8.")
            entry = tuple(map(str.strip, entry.split("=", 1)))
        key, value = entry
        if key not in DEFAULTS:
            ending = [name for name in DEFAULTS if name.endswith(f".{key}")]
            advice = f"Did you mean {ending[0]}?" if ending else did_you_mean(str(key), DEFAULTS)
            raise ConfigError(f"There is no setting {key}. {advice}")
        if (step := key.partition(".")[0]) not in active:
            needed = _NEEDS.get(step, f"--rules {step}")
            raise ConfigError(f"--set {key} has no effect alone. Add {needed}.")
        settings[key] = _value(key, value)
    for key in "near.similarity", "english.language_threshold":
        if not 0 < (settings[key] or 0) <= 1:
            raise ConfigError(f"{key} is {settings[key]}. Give more than 0, and at most 1.")
    counts = [key for key in DEFAULTS if key.startswith(("near.words", "contamination."))]
    if settings["contamination.max_documents"] is None:  # Then no n-gram is common.
        counts.remove("contamination.max_documents")
    require_whole(1, **{key: settings[key] for key in counts})
    return settings


def _value(key: str, given: Any) -> Any:
    value, wanted = given, type(DEFAULTS[key])
    if isinstance(given, str):
        try:
            value = _WORDS[given.lower()] if given.lower() in _WORDS else float(given)
        except ValueError:
            value = given
    if wanted is bool:
        if isinstance(value, bool):
            return value
        raise ConfigError(f"{key} is {given!r}. Give true or false.")
    if value is None:
        return None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not math.isfinite(value) or (wanted is int and value != int(value)):
        kind = "a whole number" if wanted is int else "a number"
        raise ConfigError(f"{key} is {given!r}. Give {kind}, or none to switch it off.")
    return int(value) if wanted is int else float(value)
