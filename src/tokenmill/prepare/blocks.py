"""The block function: one block of an input to documents. Blocks do not depend on each other."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Ints, Tokens
from tokenmill.corpus.documents import Documents
from tokenmill.prepare import masks
from tokenmill.prepare.checking import encode_checked
from tokenmill.prepare.framing import Framing
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import FILTER_ERRORS, Selected, Selector, Texts
from tokenmill.readers.records import BadRecord, InputBlock
from tokenmill.tokenizers.base import BadText, Encoded, Tokenizer
from tokenmill.tokenizers.engines import Engine, cut_finder
from tokenmill.tokenizers.long_texts import reference_in_pieces
from tokenmill.tokenizers.long_words import refuse_long_words

_SCAN_IDS = 1 << 21


@dataclass(frozen=True)
class Tokenized:
    """`documents` and `counts` have an entry for each corpus of the build."""

    documents: list[Documents]
    counts: list[Counter[str]]
    bad: list[BadRecord]


class BlockTokenizer:
    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, engine: Engine, select: Selector
    ) -> None:
        self._recipe, self._engine = recipe, engine
        self._framing = Framing.of(recipe, tokenizer)
        self.select, self._layout = select, select.layout
        self._tokenizer = encoding_tokenizer(recipe, tokenizer)
        self._literal = _literal(recipe, tokenizer)
        cuts = cut_finder(self._tokenizer)
        self._encode_literally = reference_in_pieces(self._tokenizer, cuts, literal=True)
        unknown = {self._tokenizer.special_ids.get("unk", -1)} - self._tokenizer.control_ids
        self._unknown = min(unknown, default=-1)  # Ordinary text gives it too. -1: there is none.
        special = {*self._tokenizer.control_ids, self._unknown} - {-1}
        self._special_ids = np.array(sorted(special), np.int64)
        halves = np.searchsorted(self._special_ids, self._tokenizer.vocab_size // 2)
        self._special_ends = np.split(self._special_ids, [halves])
        # GLM's blanks, in a prompt that is tokenized as ordinary text.
        with_blanks = self._literal and self._layout.masked and "sop" in tokenizer.special_ids
        self._blank = re.compile(r"\[[gs]?MASK\]") if with_blanks else None
        self._calls = itertools.count()

    def __call__(self, block: InputBlock) -> Tokenized:
        selected = self.select(block)
        try:
            return self._tokenized(selected)
        except BadText:
            return self._tokenized(selected.without(self._refused_lines(selected)))

    def _refused_lines(self, selected: Selected) -> dict[int, str]:
        causes: dict[int, str] = {}
        for source in selected.corpora:
            lines = np.repeat(source.lines, source.per_document).tolist()
            for line, text in zip(lines, source.texts, strict=True):
                try:
                    refuse_long_words(self._tokenizer, [text])
                    self._engine.encode([text])
                except BadText as error:
                    causes.setdefault(line, error.cause)
        return causes

    def _tokenized(self, selected: Selected) -> Tokenized:
        result = Tokenized([], [], selected.bad)
        if selected.bad and self._recipe.on_bad_record == "fail":
            return result
        for source in selected.corpora:
            counts = selected.counts.copy()
            errors = sum(n for name, n in counts.items() if name.startswith(FILTER_ERRORS))
            counts["skipped_records"] = len(selected.bad) - errors
            for each in filter(None, source.counts):
                counts.update(each)
            documents = self._documents(source, counts)
            counts["empty_documents"] = int((documents.sequence_counts == 0).sum())
            _ = documents.content_hash  # Cached here, so that the one writer need not compute it.
            result.documents.append(documents)
            result.counts.append(counts)
        return result

    def _documents(self, source: Texts, counts: Counter[str]) -> Documents:
        texts = source.texts
        refuse_long_words(self._tokenizer, texts)
        lines = np.array(source.lines, np.int64)
        if self._layout.parts_are_one_text:  # Its template spells out special tokens on purpose.
            encoded, mask = masks.as_whole_texts(
                source, self._checked_encode, self._tokenizer.decode
            )
        elif self._layout.masked:
            encoded, mask = masks.joined(source, self._encode(texts, counts))
        else:
            per_document = np.array(source.per_document, np.int64)
            return self._framing.documents(self._encode(texts, counts), per_document, lines)
        ones = np.ones(len(lines), np.int64)
        return self._framing.documents(encoded, ones, lines, mask, masks.ends_with_loss(source))

    def _checked_encode(self, texts: Sequence[str]) -> Encoded:
        return encode_checked(self._engine, self._tokenizer, texts, call=next(self._calls))

    def _encode(self, texts: Sequence[str], counts: Counter[str]) -> Encoded:
        encoded = self._checked_encode(texts)
        spelled = self._spelled_special_tokens(texts, encoded)
        counts["spelled_special_tokens"] += int(spelled.sum())
        if self._blank:
            counts["spelled_blanks"] += sum(len(self._blank.findall(text)) for text in texts)
        if self._literal and (numbers := np.flatnonzero(spelled).tolist()):
            again = self._encode_literally([texts[n] for n in numbers])
            encoded = encoded.replacing(numbers, again)
        return encoded

    def _spelled_special_tokens(self, texts: Sequence[str], encoded: Encoded) -> Ints:
        """How many each text has. Ids are read a part at a time, to bound the memory."""
        counts = np.zeros(len(texts), np.int64)
        with_unknowns = np.zeros(len(texts), bool)
        for start in range(0, len(encoded.ids), _SCAN_IDS):
            positions = start + self._special_positions(encoded.ids[start : start + _SCAN_IDS])
            if not len(positions):
                continue
            owners = np.searchsorted(np.cumsum(encoded.lengths), positions, side="right")
            unknown = encoded.ids[positions].astype(np.int64) == self._unknown
            counts += np.bincount(owners[~unknown], minlength=len(texts))
            with_unknowns[owners[unknown]] = True
        if with_unknowns.any() and (spelling := self._unknown_spelling):
            numbers = np.flatnonzero(with_unknowns).tolist()
            counts[numbers] += [texts[number].count(spelling) for number in numbers]
        return counts

    @cached_property
    def _unknown_spelling(self) -> str | None:
        """Such as `[UNK]`, if the tokenizer takes it for a special token."""
        spelling, encode = self._tokenizer.decode([self._unknown]), self._tokenizer.encode_reference
        same = np.array_equal(encode([spelling]).ids, encode([spelling], literal=True).ids)
        return None if same else spelling

    def _special_positions(self, ids: Tokens) -> Ints:
        """Such ids mostly lie at the vocabulary's ends, which is quick to rule out."""
        middle, (low, high) = self._tokenizer.vocab_size // 2, self._special_ends
        near: list[Ints] = [np.empty(0, np.int64)]
        if len(low) and ids.min(initial=middle) <= low[-1]:
            near.append(np.flatnonzero(ids <= int(low[-1])))
        if len(high) and ids.max(initial=0) >= high[0]:
            near.append(np.flatnonzero(ids >= int(high[0])))
        positions = np.concatenate(near)
        return (
            positions[np.isin(ids[positions], self._special_ids)] if len(positions) else positions
        )


def _literal(recipe: Recipe, tokenizer: Tokenizer) -> bool:
    chosen = recipe.literal_special_tokens
    return tokenizer.literal_in_corpora and not recipe.chat if chosen is None else chosen


def encoding_tokenizer(recipe: Recipe, tokenizer: Tokenizer) -> Tokenizer:
    """The one to make an engine for: without GLM's commands, where text cannot spell them."""
    return tokenizer.plain if _literal(recipe, tokenizer) else tokenizer
