"""Lingvo's input generator: record files, a processor and length buckets, seeded and resumable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.collate.backends import converter
from tokenmill.core import trees
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.keys import digest
from tokenmill.core.nested import NestedMap
from tokenmill.core.ranks import find_share
from tokenmill.loader.locking import LoaderLock
from tokenmill.order.interleave import whole_weights
from tokenmill.records.assembly import Assembly
from tokenmill.records.buckets import Item
from tokenmill.records.sources import Processor, Source, text_processor, weighted_patterns
from tokenmill.records.state import RecordState
from tokenmill.records.stream import BatchStream, Settings
from tokenmill.tokenizers.base import Tokenizer


class RecordLoader:
    """Batches of examples of similar length, from one file pattern or a weighted list of them.

    `processor` turns a record into a dict of fields and an integer bucket key; a negative key
    drops the record. If it has a parameter `source_id`, that gets the pattern's place in the list.
    A tokenizer in its place turns lines of text into `ids`, `labels` and `paddings`.

    `bucket_batch_limit` is per rank. `batch_hook` gets each batch as NumPy arrays, and the arrays
    in what it returns become `backend`'s tensors.
    """

    def __init__(
        self,
        file_pattern: str | Sequence[tuple[str, float]] | Mapping[str, float],
        processor: Processor | Tokenizer,
        *,
        bucket_upper_bound: Sequence[int],
        bucket_batch_limit: Sequence[int],
        use_within_batch_mixing: bool = False,
        require_sequential_order: bool = False,
        repeat_count: int | None = None,
        flush_every_n: int | None = None,
        bucket_adjust_every_n: int | None = None,
        pad_to_max_seq_length: bool | int = False,
        padding_axis: Mapping[str, int | None] | None = None,
        padding_value: Mapping[str, float] | None = None,
        batch_hook: Callable[[NestedMap], Any] | None = None,
        backend: str = "numpy",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_whole(0, seed=seed)
        patterns = weighted_patterns(file_pattern)
        self._settings = Settings(
            weights=whole_weights([weight for _, weight in patterns]),
            use_within_batch_mixing=bool(use_within_batch_mixing),
            seed=None if require_sequential_order else int(seed),
            repeat_count=repeat_count,
            bucket_upper_bound=_whole_numbers("bucket_upper_bound", bucket_upper_bound, 0),
            bucket_batch_limit=_whole_numbers("bucket_batch_limit", bucket_batch_limit, 1),
            flush_every_n=flush_every_n,
            bucket_adjust_every_n=bucket_adjust_every_n,
        )
        axes, values = _by_field("axis", padding_axis), _by_field("value", padding_value)
        if isinstance(processor, Tokenizer):
            end = processor.special_ids.get("eod", 0)  # Without one, the first record is refused.
            values = {"ids": end, "labels": end, **values}
            processor = text_processor(processor)
        if not callable(processor) or not (batch_hook is None or callable(batch_hook)):
            name = "batch_hook" if callable(processor) else "processor"
            raise ConfigError(f"{name} cannot be called. Give a function.")
        length: int | None = pad_to_max_seq_length
        if isinstance(length, bool):
            length = self._settings.bucket_upper_bound[-1] if length else None
        else:
            require_whole(1, pad_to_max_seq_length=length)
        self._assembly = Assembly(axes, values, length, backend)
        self._hook, self._convert = batch_hook, converter(backend)
        self._share = find_share(rank, world_size)
        self._is_mixture = not isinstance(file_pattern, str)
        self._sources = [
            Source(number, pattern, processor, self._settings.seed)
            for number, (pattern, _) in enumerate(patterns)
        ]
        self._stream, self._ended = self._new_stream(), False
        self._lock = LoaderLock()

    def __iter__(self) -> Iterator[Any]:
        """Goes on from the last batch given. After a pass has ended, it starts again."""
        with self._lock:
            if self._ended:
                self._stream, self._ended = self._new_stream(), False
        while True:
            with self._lock:
                if (items := self._stream.peek()) is None:
                    self._ended = True
                    return
                batch = self._batch(items)
                self._stream.advance()
            yield batch

    @property
    def fingerprint(self) -> str:
        """A hash of the sources' content and weights. The files' names do not count."""
        contents = (source.fingerprint for source in self._sources)
        return digest("record loader/1", *self._settings.weights, *contents)

    def counts(self) -> list[dict[str, int]]:
        """For each source, over all ranks: its records, and how many were read and dropped."""
        return [
            {
                "records": len(source.records),
                "read": cursor.read,
                "dropped_by_processor": cursor.dropped_by_processor,
                "dropped_too_long": cursor.dropped_too_long,
            }
            for source, cursor in zip(self._sources, self._stream.cursors, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """JSON data, the same on every rank."""
        with self._lock:
            return self._stream.state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        """Go on after the state's last batch, on any number of ranks.

        Other files, weights, buckets or seeds need `allow_change`.
        """
        stream = self._new_stream()
        stream.restore(RecordState.from_dict(state), allow_change)
        with self._lock:
            self._stream, self._ended = stream, False

    def _new_stream(self) -> BatchStream:
        return BatchStream(self._sources, self._settings, self._share.world_size)

    def _batch(self, items: list[Item]) -> Any:
        places = [self._sources[item.source].records.place(item.number) for item in items]
        rows = self._share.rows(len(items))
        batch = self._assembly.batch([item.example for item in items], places, rows)
        added = {"bucket_keys": [items[row].key for row in rows]}
        if self._is_mixture:
            added["source_id"] = [items[row].source for row in rows]
        for name, numbers in added.items():
            if name in batch:
                raise DataError(
                    f"{places[0]}: the processor returned the field {name!r}, which the loader "
                    "adds itself. Give the field another name."
                )
            batch[name] = np.array(numbers, np.int64)
        if self._hook is not None and (batch := self._hook(batch)) is None:
            raise ConfigError("batch_hook returned None. Return the batch.")
        return trees.transform(batch, self._tensor)

    def _tensor(self, leaf: Any) -> Any:
        if type(leaf) is tuple:
            return tuple(trees.transform(list(leaf), self._tensor))
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
        return self._convert(np.require(leaf, requirements="C")) if numeric else leaf


def _whole_numbers(name: str, values: Sequence[int], minimum: int) -> list[int]:
    if not isinstance(values, Iterable):
        raise ConfigError(f"{name} is {values!r}. Give a list, with a number for each bucket.")
    values = list(values)
    require_whole(minimum, **{f"{name}[{place}]": value for place, value in enumerate(values)})
    return list(map(int, values))


def _by_field(what: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"padding_{what} is {given!r}. Give a dict by the fields' names.")
    return dict(given or {})
