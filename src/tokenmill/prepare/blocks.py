"""The block function: one block of an input to documents. Blocks do not depend on each other."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.corpus.documents import Documents
from tokenmill.prepare.checking import check_sample
from tokenmill.prepare.framing import Framing
from tokenmill.prepare.recipe import Recipe
from tokenmill.readers.records import BadRecord, Block, Records
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.engines import REFERENCE, Engine


@dataclass(frozen=True)
class Tokenized:
    """`documents` and `counts` have an entry for each corpus of the build."""

    documents: list[Documents]
    counts: list[Counter[str]]
    bad: list[BadRecord]


class BlockTokenizer:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, engine: Engine) -> None:
        self._recipe, self._tokenizer, self._engine = recipe, tokenizer, engine
        self._framing = Framing.of(recipe, tokenizer)
        self._control_ids = np.array(sorted(tokenizer.control_ids), np.int64)
        self._turns = itertools.count()

    def __call__(self, block: Block) -> Tokenized:
        records = _only_texts(block.decode())
        result = Tokenized([], [], records.bad)
        if records.bad and self._recipe.on_bad_record == "fail":
            return result
        lines = np.array(records.lines, np.int64)
        for key in self._recipe.json_keys:
            counts = Counter(skipped_records=len(records.bad))
            texts, texts_per_document = _flattened(records.columns[key])
            encoded = self._encode(texts, counts)
            documents = self._framing.documents(encoded, texts_per_document, lines)
            counts["empty_documents"] = int((documents.sequence_counts == 0).sum())
            _ = documents.content_hash  # Cached here, so that the one writer need not compute it.
            result.documents.append(documents)
            result.counts.append(counts)
        return result

    def _encode(self, texts: list[str], counts: Counter[str]) -> Encoded:
        turn = next(self._turns)
        if turn == 1:  # Loading the reference holds the GIL: best while the engine has work.
            self._tokenizer.encode_reference([])
        encoded = self._engine.encode(texts)
        if self._engine.name != REFERENCE and texts:
            check_sample(self._engine, self._tokenizer, texts, encoded, first=turn == 0)
        spelled = self._spelled_special_tokens(encoded)
        counts["spelled_special_tokens"] += len(spelled)
        if self._recipe.literal_special_tokens and len(spelled):
            owners = np.searchsorted(offsets_of(encoded.lengths), spelled, side="right") - 1
            numbers = np.unique(owners).tolist()
            again = self._tokenizer.encode_reference([texts[n] for n in numbers], literal=True)
            encoded = encoded.replacing(numbers, again)
        return encoded

    def _spelled_special_tokens(self, encoded: Encoded) -> Ints:
        """Their places. They mostly lie at the vocabulary's ends, which is quick to rule out."""
        ids, middle = encoded.ids, self._tokenizer.vocab_size // 2
        low, high = np.split(self._control_ids, [np.searchsorted(self._control_ids, middle)])
        near = [np.empty(0, np.int64)]
        if len(low) and ids.min(initial=middle) <= low[-1]:
            near.append(np.flatnonzero(ids <= int(low[-1])))
        if len(high) and ids.max(initial=0) >= high[0]:
            near.append(np.flatnonzero(ids >= int(high[0])))
        places = np.concatenate(near)
        return places[np.isin(ids[places], self._control_ids)] if len(places) else places


def _only_texts(records: Records) -> Records:
    """A record that is bad for one key is dropped for all, so that the corpora stay in step."""
    bad: dict[int, str] = {}
    for key, values in records.columns.items():
        if set(map(type, values)) - {str}:
            for row, value in enumerate(values):
                if row not in bad and (cause := _not_text(key, value)):
                    bad[row] = cause
    return records.without(bad)


_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number"}


def _not_text(key: str, value: object) -> str | None:
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            place = f"an item of {key!r}" if isinstance(value, list) else repr(key)
            kind = _KINDS.get(type(item), f"of type {type(item).__name__}")
            return f"{place} is {kind}, not text"
    return None


def _flattened(values: list[Any]) -> tuple[list[str], Ints]:
    """All texts, and how many belong to each value: a list gives one sequence for each item."""
    if set(map(type, values)) <= {str}:
        return values, np.ones(len(values), np.int64)
    lists = [value if isinstance(value, list) else [value] for value in values]
    return [text for each in lists for text in each], np.array(list(map(len, lists)), np.int64)
