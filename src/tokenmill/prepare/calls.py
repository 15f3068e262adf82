"""What identifies a build, and how two builds differ."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenmill.core.keys import digest
from tokenmill.core.options import flag
from tokenmill.jobs.filters import same_by_name_only
from tokenmill.jobs.journal import StampedInput, input_difference
from tokenmill.prepare.framing import Framing, special_ids
from tokenmill.prepare.recipe import Recipe
from tokenmill.readers.records import Input
from tokenmill.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_FRAMING = ("append_eod", "apply_template", "prepend_bos")


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides a build's bytes. Workers and engines do not."""

    inputs: list[StampedInput] = []
    options: dict[str, Any] = {}
    tokenizer: str | None = None
    settings: str | None = None  # Of the tokenizer: what its fingerprint leaves out.
    command: str = "preprocess"
    bases: list[str | None] = []  # The stamps of the manifests that an append starts from.
    masks: int = 1  # The method that found the turns of conversations. 1 is tokenmill 0.1's.

    @classmethod
    def of(cls, inputs: Sequence[Input], recipe: Recipe, tokenizer: Tokenizer) -> Call:
        framing = Framing.of(recipe, tokenizer)
        own = tokenizer.chat_templates if recipe.chat and not recipe.chat_template else {}
        chat = own if "tool_use" in own else own.get("default")
        return cls(
            [StampedInput(each.path, each.stamp()) for each in inputs],
            recipe.options(),
            tokenizer.fingerprint,
            digest(special_ids(recipe, tokenizer), framing.before, framing.after, chat),
            masks=2 if recipe.chat else 1,
        )

    @property
    def repeatable(self) -> bool:
        return all(each.stamp is not None for each in self.inputs)

    @property
    def framing(self) -> list[str]:
        """The options that put special tokens around each text."""
        return [name for name in _FRAMING if self.options.get(name)]

    def with_filter_of(self, earlier: Call) -> Call:
        """This call, under the filter identity of `earlier` if only their names can be compared."""
        identity = earlier.options.get("filter")
        if not same_by_name_only(self.options.get("filter"), identity):
            return self
        _log.warning(
            "The earlier build's filter, %s, is matched by its name: its code cannot be checked. "
            "If it has changed, pass --overwrite.",
            str(identity).rpartition("-")[0],
        )
        return msgspec.structs.replace(self, options={**self.options, "filter": identity})

    def difference(self, earlier: Call) -> str | None:
        """The first thing that is not as in the `earlier` call, as a clause."""
        if self.command != earlier.command:
            return f"the command was {earlier.command} and is now {self.command}"
        if bool(self.bases) != bool(earlier.bases):
            return f"--append-to-corpus was {'added' if self.bases else 'left out'}"
        if self.bases != earlier.bases:
            return "the corpus to append to has changed"
        if self.tokenizer != earlier.tokenizer:
            return "the tokenizer has changed"
        for name in sorted({*self.options, *earlier.options}):
            now, before = (call.options.get(name, "not set") for call in (self, earlier))
            if now != before:
                return f"{flag(name)} was {before} and is now {now}"
        if self.settings != earlier.settings:
            return "the special tokens or the template of the tokenizer have changed"
        return input_difference(self.inputs, earlier.inputs)
