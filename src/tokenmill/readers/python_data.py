"""Python's iterables, Hugging Face data sets and tables as inputs. A line is a row, from 1."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.readers import records
from tokenmill.readers.records import InputBlock, InputPosition, Wanted


class IterableInput:
    """Texts or mappings. Nothing tells whether they are the same again, so it is a stream."""

    name = path = "<python>"
    size: int | None = None

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def stamp(self) -> str | None:
        return None

    def blocks(
        self, keys: Sequence[str] | None, start: InputPosition, optional: Sequence[str] = ()
    ) -> Iterator[InputBlock]:
        wanted = Wanted.of(keys, optional)
        items = itertools.islice(enumerate(self._items, 1), start.lines, None)
        while True:
            held, size = [], 0
            for number, item in items:
                item, weight = _snapshot(item, 8)
                held.append((number, item))
                if records.fills_block(size := size + weight, len(held)):
                    break
            if not held:
                return
            stop = InputPosition(held[-1][0], held[-1][0])
            yield InputBlock(stop, 0, size, functools.partial(wanted.gather, held, wanted.pick))


def _snapshot(value: Any, levels: int) -> tuple[Any, int]:
    """A copy, since a generator may fill one object again and again, and about its size."""
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else value, len(value) + 16
    if levels and isinstance(value, Mapping):
        copies, size = _snapshot(list(value.values()), levels)
        return dict(zip(value, copies, strict=True)), size
    if levels and isinstance(value, list | tuple):
        pairs = [_snapshot(item, levels - 1) for item in value]
        return [copy for copy, _ in pairs], 16 + sum(size for _, size in pairs)
    return value, 16


class TableInput(IterableInput):
    """A Hugging Face `Dataset`, or a table of pyarrow, pandas or Polars."""

    def stamp(self) -> str | None:
        return getattr(self._items, "_fingerprint", None)

    def blocks(
        self, keys: Sequence[str] | None, start: InputPosition, optional: Sequence[str] = ()
    ) -> Iterator[InputBlock]:
        import pyarrow as pa

        from tokenmill.readers.columnar import batch_blocks, column_names

        table: Any = self._items
        wanted = Wanted.of(keys, optional)
        if not _is_dataset(table):
            yield from batch_blocks(self.name, pa.table(table).to_batches(), wanted, start)
        elif table.format["type"] == "custom":  # A transform makes the rows as they are read.
            yield from super().blocks(keys, start, optional)
        else:
            names = column_names(self.name, wanted, table.column_names)
            table = table.with_format("arrow", columns=names)
            parts = (table[at : at + 1000] for at in range(start.lines, len(table), 1000))
            batches = (batch for part in parts for batch in part.combine_chunks().to_batches())
            yield from batch_blocks(self.name, batches, wanted, start, start.lines)


def _is_dataset(data: object) -> bool:
    return hasattr(data, "_fingerprint") and hasattr(data, "with_format")


def is_table(data: object) -> bool:
    # pandas before 2.2 has only `iloc`. Taken for an iterable, it would give its columns' names.
    converts = hasattr(data, "__arrow_c_stream__") or hasattr(data, "iloc")
    return _is_dataset(data) or (hasattr(data, "columns") and converts)
