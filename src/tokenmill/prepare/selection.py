"""From a block's records to the texts to tokenize: layout, filter and sentences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.prepare.layouts.base import Draft, DraftPart, Plain, Prompted, RecordLayout
from tokenmill.prepare.layouts.glm import KeyReader, PresetReader
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.sentences import sentence_splitter
from tokenmill.readers.records import BadRecord, Records
from tokenmill.tokenizers.base import Tokenizer


@dataclass
class Texts:
    """One corpus's share of a block. `parts` is filled only for a layout with a mask."""

    texts: list[str] = field(default_factory=list)
    per_document: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    parts: list[DraftPart] = field(default_factory=list)
    spelled_special_tokens: int = 0  # Where the ids cannot tell.


@dataclass
class Selected:
    corpora: list[Texts]
    bad: list[BadRecord]
    filtered: int = 0


class Selector:
    """A record that is bad or unwanted for one corpus leaves all, so that they stay in step."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._names, self._filter = recipe.json_keys, recipe.filter
        self.layout = layout_of(recipe, tokenizer)
        self._split = sentence_splitter(recipe)

    def __call__(self, records: Records) -> Selected:
        if isinstance(self.layout, Plain) and self._filter is None and self._split is None:
            columns = [records.columns[name] for name in self._names]
            if all(set(map(type, column)) <= {str} for column in columns):
                ones = [1] * len(records.lines)
                return Selected([Texts(each, ones, records.lines) for each in columns], records.bad)
        selected = Selected([Texts() for _ in self._names], list(records.bad))
        rows = zip(*records.columns.values(), strict=True)
        for line, row in zip(records.lines, rows, strict=True):
            record = dict(zip(records.columns, row, strict=True))
            try:
                kept, dropped = self._documents(record)
            except DataError as error:
                selected.bad.append(BadRecord(line, str(error)))
                continue
            selected.filtered += dropped
            for drafts in kept:
                for name, corpus, draft in zip(self._names, selected.corpora, drafts, strict=True):
                    self._add(corpus, draft, line)
                    corpus.spelled_special_tokens += self.layout.spelled_special_tokens(
                        record, name
                    )
        selected.bad.sort()
        return selected

    def _documents(self, record: Mapping[str, Any]) -> tuple[list[tuple[Draft, ...]], int]:
        """The kept documents, each with a draft for every corpus, and how many were dropped."""
        found = list(zip(*(self.layout.drafts(record, name) for name in self._names), strict=True))
        kept = found if self._filter is None else list(filter(self._wanted, found))
        return kept, max(len(found), 1) - len(kept)

    def _wanted(self, drafts: tuple[Draft, ...]) -> bool:
        assert self._filter is not None
        glue = "" if self.layout.masked else "\n"
        text = "\n".join(glue.join(part.text for part in draft) for draft in drafts)
        try:
            verdict = self._filter(text)
        except Exception as error:
            raise DataError(f"the filter raises {type(error).__name__} on it ({error})") from error
        return bool(verdict)

    def _add(self, corpus: Texts, draft: Draft, line: int) -> None:
        texts = [part.text for part in draft]
        if self._split is not None:
            texts = [sentence for text in texts for sentence in self._split(text)]
        corpus.texts += texts
        corpus.per_document.append(len(texts))
        corpus.lines.append(line)
        if self.layout.masked:
            corpus.parts += draft


def layout_of(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    layout = _chosen(recipe, tokenizer)
    if layout.masked and recipe.by_sentence:
        raise ConfigError(
            "A document with a loss mask is one sequence. Leave out the flag for sentences."
        )
    return layout


def _chosen(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    if recipe.chat:
        from tokenmill.prepare.layouts.chat import Chat

        return Chat(recipe.json_keys, tokenizer, recipe.chat_template)
    if recipe.prompt_key is not None:
        return Prompted(recipe.prompt_key, recipe.json_keys)
    if recipe.preset == KEY_READER:
        if "eop" not in tokenizer.special_ids:
            raise ConfigError(
                f"--preset {KEY_READER} ends each paragraph with <|endofpiece|>, which the "
                "tokenizer lacks. Use one of GLM's tokenizers."
            )
        return KeyReader(tokenizer.special_ids["eop"])
    return (
        Plain(recipe.json_keys) if recipe.preset is None else PresetReader(PRESETS[recipe.preset])
    )
