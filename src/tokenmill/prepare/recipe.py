"""The options of a build that decide what it writes."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import msgspec

from tokenmill.core.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is an argument of `preprocess`. The manifest records those that are set."""

    json_keys: tuple[str, ...] = ("text",)
    prepend_bos: bool = False
    append_eod: bool = False
    eod_token: str | None = None
    apply_template: bool = False
    literal_special_tokens: bool = False
    on_bad_record: str = "fail"
    shard_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.on_bad_record not in ("fail", "skip"):
            raise ConfigError(f"on_bad_record is {self.on_bad_record!r}. Give fail or skip.")
        if not self.json_keys or len(set(self.json_keys)) < len(self.json_keys):
            raise ConfigError(f"--json-keys is {self.json_keys}. Name each key once.")
        for key in self.json_keys:
            if not isinstance(key, str) or "/" in key or "\0" in key:
                raise ConfigError(
                    f"The key {key!r} cannot be part of a corpus's file name. Rename it."
                )

    def corpus_paths(self, output_prefix: str) -> list[str]:
        return [f"{output_prefix}_{key}_document" for key in self.json_keys]

    def options(self) -> dict[str, Any]:
        """The fields that are set, as JSON: so a field added later changes no earlier call."""
        values = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        return msgspec.json.decode(msgspec.json.encode(values))
