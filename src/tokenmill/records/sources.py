"""A file pattern's records in their order, each through the processor."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import derive_key
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle
from tokenmill.readers.indexed import RecordFiles
from tokenmill.records.buckets import Item
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.lingvo import ids_labels_paddings

Processor = Callable[..., tuple[Mapping[str, Any], int]]
_PLANNED_RECORDS = 4096


def weighted_patterns(file_pattern: Any) -> list[tuple[Any, float]]:
    if isinstance(file_pattern, Mapping):
        file_pattern = list(file_pattern.items())
    if not isinstance(file_pattern, list | tuple):
        return [(file_pattern, 1)]
    for pair in file_pattern:
        weight: Any = pair[1] if isinstance(pair, list | tuple) and len(pair) == 2 else None
        real = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not (real and 0 <= weight < math.inf):
            raise ConfigError(
                f"file_pattern holds {pair!r}. Give pairs of a pattern and a weight of 0 or more, "
                "or one pattern with commas between its globs."
            )
    if not any(weight for _, weight in file_pattern):
        raise ConfigError("file_pattern has no weight above 0. Give at least one.")
    return [(pattern, float(weight)) for pattern, weight in file_pattern]


def text_processor(tokenizer: Tokenizer) -> Processor:
    """A text's uncut ids, labels and paddings, keyed by their length."""

    def process(text: str) -> tuple[Mapping[str, Any], int]:
        rows = ids_labels_paddings(tokenizer, [text], 2**31, pad_to_max_length=False)
        return {name: row for name, (row,) in rows.items()}, rows.ids.shape[1]

    return process


def _copied(value: Any) -> Any:
    """An example waits in its bucket, while a processor may fill the same dict or array again."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], list | np.ndarray):
        return list(map(_copied, value))
    return value.copy() if isinstance(value, list | np.ndarray) else value


class Source:
    """Every epoch is a new permutation of all records, or with no seed the files' order."""

    def __init__(self, number: int, pattern: str, processor: Processor, seed: int | None) -> None:
        self.number, self.pattern, self.records = number, pattern, RecordFiles(pattern)
        self.fingerprint = self.records.fingerprint
        if not (size := len(self.records)):
            raise DataError(f"There is no record in {pattern}. Name files that hold some.")
        self.warned = False  # Of a record that is too long.
        self._processor = processor
        try:
            wants_id = "source_id" in inspect.signature(processor).parameters
        except ValueError:  # Some compiled functions have no signature.
            wants_id = False
        self._arguments = {"source_id": number} if wants_id else {}
        self._order = None
        if seed is not None:
            key = derive_key("records", ORDER_VERSION, seed, self.fingerprint)
            self._order = WindowShuffle(size=size, block_items=size, window_blocks=1, key=key)
        self._planned: tuple[int, list[int]] = (-1, [])

    def item_at(self, position: int) -> Item:
        """`position` counts on through the epochs."""
        if self._order is None:
            return self.item(position % len(self.records))
        block, within = divmod(position, _PLANNED_RECORDS)
        if block != self._planned[0]:
            positions = position - within + np.arange(_PLANNED_RECORDS)
            self._planned = block, self._order.items_at(positions).tolist()
        return self.item(self._planned[1][within])

    def item(self, number: int) -> Item:
        record = self.records[number]
        try:
            result = self._processor(record, **self._arguments)
        except Exception as error:
            raise DataError(
                f"{self.records.place(number)}: the processor raised {type(error).__name__}: "
                f"{error}. Correct it, or return a negative key to drop the record."
            ) from error
        if isinstance(result, tuple | list) and len(result) == 2:
            example, key = result
            if isinstance(key, numbers.Integral) and not isinstance(key, bool):
                key = operator.index(key)
                if key < 0:
                    return Item(self.number, number, key, {})
                if isinstance(example, Mapping):
                    return Item(self.number, number, key, _copied(example))
        raise DataError(
            f"{self.records.place(number)}: the processor returned {result!r:.80}. "
            "Return a dict of fields and an integer bucket key."
        )
