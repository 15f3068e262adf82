"""From a block's records to the texts to tokenize: layout, filter and sentences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.jobs.filters import FilterWatch, filter_name
from tokenmill.prepare.layouts.base import Draft, DraftPart, Plain, Prompted, RecordLayout
from tokenmill.prepare.layouts.glm import KeyReader, PresetReader
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.sentences import sentence_splitter
from tokenmill.readers.conditions import Condition
from tokenmill.readers.records import BadRecord, InputBlock, Records, TextRecords, Wanted
from tokenmill.tokenizers.base import Tokenizer

# How the names of two kinds of counts begin.
WHERE, FILTER_ERRORS = "where ", "filter "
_COUNTS = {
    "skipped_records": "bad records skipped",
    "filtered_out": "left out by the filter or the preset",
    "empty_documents": "documents without tokens",
    "spelled_special_tokens": "special tokens spelled out in the text",
    "spelled_blanks": "[MASK] taken as letters (--no-literal-special-tokens makes it a blank)",
    "odd_weights": "answers whose weight is neither 0 nor 1, taken as 1",
    "reasoning_cut": "answers whose reasoning the chat template cuts",
    "tool_lists_left_out": "conversations whose list of tools the chat template leaves out",
}


def describe_count(name: str) -> str:
    """What a count of a manifest counts, in words."""
    if name.startswith(WHERE):
        return f"left out by --{name}"
    if name.startswith(FILTER_ERRORS):
        return f"skipped because the {name}"
    return _COUNTS.get(name, name.replace("_", " "))


@dataclass
class Texts:
    """One corpus's share of a block. `parts` is filled only for a layout with a mask."""

    texts: Sequence[str]  # `Utf8Texts`, if the reader could keep them as bytes.
    per_document: Ints
    lines: Ints
    parts: list[DraftPart] = field(default_factory=list)
    counts: list[Mapping[str, int]] = field(default_factory=list)  # For each document, or empty.

    def without(self, lines: Container[int]) -> Texts:
        kept = np.array([line not in lines for line in self.lines.tolist()], bool)
        of_texts = kept.repeat(self.per_document)
        return Texts(
            list(compress(self.texts, of_texts)),
            self.per_document[kept],
            self.lines[kept],
            list(compress(self.parts, of_texts)),
            list(compress(self.counts, kept)),
        )


@dataclass
class _GrowingTexts:
    texts: list[str] = field(default_factory=list)
    per_document: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    parts: list[DraftPart] = field(default_factory=list)
    counts: list[Mapping[str, int]] = field(default_factory=list)

    def texts_so_far(self) -> Texts:
        arrays = np.array(self.per_document, np.int64), np.array(self.lines, np.int64)
        return Texts(self.texts, *arrays, self.parts, self.counts)


@dataclass
class Selected:
    corpora: list[Texts]
    bad: list[BadRecord]
    counts: Counter[str] = field(default_factory=Counter)  # Of what was left out, by reason.

    def without(self, causes: Mapping[int, str]) -> Selected:
        """With the documents of these lines as bad records. No filter sees a text again."""
        lines = [line for line in self.corpora[0].lines.tolist() if line in causes]
        bad = sorted([*self.bad, *(BadRecord(line, causes[line]) for line in lines)])
        return Selected([each.without(causes) for each in self.corpora], bad, self.counts)


class _FilterFailed(DataError):
    def __init__(self, name: str, error: Exception) -> None:
        kind = type(error).__name__
        super().__init__(f"the filter raises {kind} on it ({name}: {error})")
        self.count = f"{FILTER_ERRORS}{name} raised {kind}"


class Selector:
    """A record that is bad or unwanted for one corpus leaves all, so that they stay in step."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._names, self._filters = recipe.json_keys, recipe.filter
        self._conditions = list(map(Condition.parse, recipe.where))
        self.layout = layout_of(recipe, tokenizer)
        keys = [*self.layout.keys, *(condition.key for condition in self._conditions)]
        self.wanted = Wanted.of(keys, self.layout.optional_keys)
        self.watch = FilterWatch(self._filters)
        self._split = sentence_splitter(recipe)
        self._as_read = isinstance(self.layout, Plain) and not self._filters and self._split is None

    def __call__(self, block: InputBlock) -> Selected:
        if self._as_read and (found := block.decode_texts(self._names)):
            return self._of_bytes(found)
        return self._of_records(block.decode())

    def _of_bytes(self, found: TextRecords) -> Selected:
        counts: Counter[str] = Counter()
        lines, bad, texts = found.lines, found.bad, [found.texts[name] for name in self._names]
        if self._conditions:
            compared = {each.key for each in self._conditions} & found.texts.keys()
            columns = {**found.columns, **{key: list(found.texts[key]) for key in compared}}
            records = Records(lines.tolist(), columns, bad)
            for condition in self._conditions:
                records = _meeting(condition, records, counts)
            kept = np.isin(lines, records.lines)
            lines, bad, texts = lines[kept], records.bad, [each.take(kept) for each in texts]
        return Selected([Texts(x, np.ones_like(lines), lines.copy()) for x in texts], bad, counts)

    def _of_records(self, records: Records) -> Selected:
        counts: Counter[str] = Counter()
        for condition in self._conditions:
            records = _meeting(condition, records, counts)
        if self._as_read:
            columns = [records.columns[name] for name in self._names]
            if all(set(map(type, column)) <= {str} for column in columns):
                lines = np.array(records.lines, np.int64)
                corpora = [Texts(column, np.ones_like(lines), lines.copy()) for column in columns]
                return Selected(corpora, records.bad, counts)
        growing, bad = [_GrowingTexts() for _ in self._names], list(records.bad)
        rows = zip(*records.columns.values(), strict=True)
        for line, row in zip(records.lines, rows, strict=True):
            record = dict(zip(records.columns, row, strict=True))
            try:
                self._select(record, line, records.columnar, growing, counts)
            except DataError as error:
                bad.append(BadRecord(line, str(error)))
                if isinstance(error, _FilterFailed):
                    counts[error.count] += 1
        return Selected([each.texts_so_far() for each in growing], sorted(bad), counts)

    def _select(
        self,
        record: Mapping[str, Any],
        line: int,
        columnar: bool,
        growing: list[_GrowingTexts],
        left_out: Counter[str],
    ) -> None:
        read = [self.layout.counted_drafts(record, name, columnar=columnar) for name in self._names]
        found = list(zip(*(drafts for drafts, _ in read), strict=True))
        kept = list(filter(self._wanted, found)) if self._filters else found
        left_out["filtered_out"] += max(len(found), 1) - len(kept)
        for drafts in kept:
            for corpus, draft, (_, counts) in zip(growing, drafts, read, strict=True):
                self._add(corpus, draft, line)
                corpus.counts.append(counts)

    def _wanted(self, drafts: tuple[Draft, ...]) -> bool:
        glue = "" if self.layout.masked else "\n"
        text = "\n".join(glue.join(part.text for part in draft) for draft in drafts)
        for function in self._filters:
            try:
                if not function(text):
                    return False
            except Exception as error:
                raise _FilterFailed(filter_name(function), error) from error
        return True

    def _add(self, corpus: _GrowingTexts, draft: Draft, line: int) -> None:
        texts = [part.text for part in draft]
        if self._split is not None:
            texts = [sentence for text in texts for sentence in self._split(text)]
        corpus.texts += texts
        corpus.per_document.append(len(texts))
        corpus.lines.append(line)
        if self.layout.masked:
            corpus.parts += draft


def _meeting(condition: Condition, records: Records, counts: Counter[str]) -> Records:
    kept, bad = [], []
    for line, value in zip(records.lines, records.columns[condition.key], strict=True):
        try:
            kept.append(condition.holds(value))
        except DataError as error:
            kept.append(False)
            bad.append(BadRecord(line, str(error)))
    counts[WHERE + condition.text] += kept.count(False) - len(bad)
    columns = {key: list(compress(values, kept)) for key, values in records.columns.items()}
    lines = list(compress(records.lines, kept))
    return Records(lines, columns, sorted([*records.bad, *bad]), records.columnar)


def layout_of(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    layout = _chosen(recipe, tokenizer)
    if layout.masked and recipe.by_sentence:
        raise ConfigError(
            "A document with a loss mask is one sequence. Leave out the flag for sentences."
        )
    return layout


def _chosen(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    if recipe.chat:
        from tokenmill.prepare.conversations.layout import ChatLayout

        return ChatLayout(recipe, tokenizer)
    if recipe.prompt_key:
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
