"""The chat format of a corpus: what an append must match, and what an export must carry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

from tokenmill.corpus.corpus import Corpus
from tokenmill.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from tokenmill.prepare.conversations.turns import TurnFinder


@dataclass(frozen=True)
class ChatFormat:
    templates: Mapping[str, str]  # By name, as in `Tokenizer.chat_templates`.
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, Any], tokenizer: Tokenizer) -> ChatFormat:
        """`options` are a call's, as a manifest lists them."""
        given = options.get("chat_template")
        templates = {"default": given} if given else tokenizer.chat_templates
        return cls(options.get("chat_templates") or templates, options.get("chat_variables") or {})

    @classmethod
    def of_corpus(cls, corpus: Corpus) -> ChatFormat | None:
        options = corpus.store.manifest.chat_options if corpus.store.manifest else None
        return cls.of(options, corpus.tokenizer) if options and corpus.tokenizer else None

    def finders(self, tokenizer: Tokenizer, day: date | None) -> dict[str, TurnFinder]:
        from tokenmill.prepare.conversations.template import ChatTemplate  # Imports Jinja.
        from tokenmill.prepare.conversations.turns import TurnFinder

        variables = {**tokenizer.named_tokens, **self.variables}
        special = special_spellings(tokenizer)
        return {
            name: TurnFinder(ChatTemplate(source, variables, day), special)
            for name, source in self.templates.items()
        }

    def start_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The begin token, if every conversation starts with it."""
        if (bos := tokenizer.special_ids.get("bos")) is None:
            return []
        texts = [finder.sample for finder in self.finders(tokenizer, date.today()).values()]
        # Some tokenizers call the token that opens each turn their begin token.
        alone = all(
            ids[:1] == [bos] and ids.count(bos) == 1 for ids in tokenizer.encode_batch(texts)
        )
        return [bos] if alone else []

    def end_ids(self, tokenizer: Tokenizer) -> list[int]:
        finders = self.finders(tokenizer, date.today()).values()
        ids = (tokenizer.token_to_id(end) for finder in finders for end in finder.end_tokens)
        return [number for number in ids if number is not None]

    def standalone(self, before: str = "") -> dict[str, str]:
        """The templates with the variables as their defaults, and with `before` as first text."""
        head = f"{{{{- {before!r} }}}}{{# The corpus's begin token. #}}\n" if before else ""
        for name, value in self.variables.items():
            unless = "" if name.endswith("_token") else f"{name} if {name} is defined else "
            head += f"{{% set {name} = {unless}{value!r} %}}\n"  # A tokenizer defines its tokens.
        return {name: head + source for name, source in self.templates.items()}


def special_spellings(tokenizer: Tokenizer) -> list[str]:
    return [token for number in tokenizer.control_ids if (token := tokenizer.decode([number]))]
