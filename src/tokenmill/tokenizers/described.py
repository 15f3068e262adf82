"""Tokenizers that no library has a file for. They are stored as their kind and arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

from tokenmill.core.keys import digest
from tokenmill.tokenizers.base import DESCRIPTION_FILE, Tokenizer

VERSION = 1


class Described(Tokenizer):
    """`type(self)(*inner, **arguments)` makes it again. The arguments are JSON."""

    kind: ClassVar[str]

    def __init__(self, *inner: Tokenizer, **arguments: Any) -> None:
        self._inner, self._arguments = inner, arguments
        if inner:
            self.config = inner[0].config

    def with_config(self, config: Mapping[str, Any]) -> Tokenizer:
        return type(self)(*(each.with_config(config) for each in self._inner), **self._arguments)

    def _description(self) -> dict[str, Any]:
        """A null for the inner tokenizer stands for the library's file beside the description."""
        inner = [t._description() if isinstance(t, Described) else None for t in self._inner]
        return {"version": VERSION, "kind": self.kind, "arguments": self._arguments, "inner": inner}

    def files(self) -> dict[str, bytes]:
        files = self._inner[0].files() if self._inner else {}
        return files | {DESCRIPTION_FILE: json.dumps(self._description()).encode()}

    @cached_property
    def fingerprint(self) -> str:
        return digest(f"{self.kind}/1", self._arguments, [t.fingerprint for t in self._inner])

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._arguments), self._inner
