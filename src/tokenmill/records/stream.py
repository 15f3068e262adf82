"""Which examples make each global batch: mixing, dropping, bucketing, and taking that up again."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.order.interleave import Interleave
from tokenmill.records.buckets import Buckets, Item
from tokenmill.records.sources import Source
from tokenmill.records.state import FORMAT, RecordCursor, RecordState, Reference, SavedBuckets

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides the batches, beside the records, the processor and the number of ranks."""

    weights: list[int]
    use_within_batch_mixing: bool
    seed: int | None  # None reads in order.
    repeat_count: int | None
    bucket_upper_bound: list[int]
    bucket_batch_limit: list[int]
    flush_every_n: int | None
    bucket_adjust_every_n: int | None

    def __post_init__(self) -> None:
        bounds, limits = self.bucket_upper_bound, self.bucket_batch_limit
        if not bounds or len(bounds) != len(limits):
            raise ConfigError(
                f"bucket_upper_bound is {bounds} and bucket_batch_limit is {limits}. "
                "Give at least one bound, and a limit for each."
            )
        if bounds != sorted(bounds):
            raise ConfigError(f"bucket_upper_bound is {bounds}. Give it in ascending order.")
        for name in "repeat_count", "flush_every_n", "bucket_adjust_every_n":
            if (value := getattr(self, name)) is not None:
                require_whole(1, **{name: value})
                object.__setattr__(self, name, int(value))
        if self.repeat_count and len(self.weights) > 1:
            raise ConfigError(
                "The sources of a mixture repeat for ever. Leave out repeat_count, or give one "
                "pattern with commas between its globs."
            )


class BatchStream:
    def __init__(self, sources: Sequence[Source], settings: Settings, world_size: int) -> None:
        self._sources, self._settings, self._world_size = sources, settings, world_size
        self.cursors = [RecordCursor(fingerprint=source.fingerprint) for source in sources]
        self._interleave, self._mixed = Interleave(settings.weights), 0
        self._within = settings.use_within_batch_mixing
        limits = [limit * world_size for limit in settings.bucket_batch_limit]
        every = settings.flush_every_n, settings.bucket_adjust_every_n
        self._buckets = [
            Buckets(settings.bucket_upper_bound, limits, *every)
            for _ in range(1 if self._within else len(sources))
        ]
        self._dropped_in_a_row = [0] * len(sources)

    def peek(self) -> list[Item] | None:
        """The next batch, or None at the end. An error leaves the stream before its record."""
        buckets = self._due_buckets()
        while not buckets.ready:
            source = self._sources[self._due_source()]
            passes = self._settings.repeat_count
            if passes and self.cursors[source.number].read >= passes * len(source.records):
                buckets.flush()
                break
            self._read(source, buckets)
        return buckets.ready[0] if buckets.ready else None

    def advance(self) -> None:
        """Pass the batch that `peek` gave."""
        self._due_buckets().ready.popleft()
        self._mixed += not self._within

    def _due_source(self) -> int:
        return next(self._interleave.deal(self._mixed, [0]))[0]

    def _due_buckets(self) -> Buckets:
        return self._buckets[0 if self._within else self._due_source()]

    def _read(self, source: Source, buckets: Buckets) -> None:
        number, size = source.number, len(source.records)
        cursor = self.cursors[number]
        whole_epoch = cursor.read % size == 0 and self._dropped_in_a_row[number] >= size
        if whole_epoch and not self._settings.repeat_count:
            raise DataError(
                f"Every record of {source.pattern} is dropped: {cursor.dropped_by_processor:,} by "
                f"the processor, and {cursor.dropped_too_long:,} for a key above "
                f"{buckets.bounds[-1]}. Correct the processor, or raise bucket_upper_bound."
            )
        item = source.item_at(cursor.read)
        cursor.read += 1
        self._mixed += self._within
        if self._keeps(item):
            self._dropped_in_a_row[number] = 0
            buckets.accept(item)
        else:
            self._dropped_in_a_row[number] += 1

    def _keeps(self, item: Item) -> bool:
        cursor, last = self.cursors[item.source], self._settings.bucket_upper_bound[-1]
        if item.key < 0:
            cursor.dropped_by_processor += 1
        elif item.key > last:
            if not (source := self._sources[item.source]).warned:
                source.warned = True
                _log.warning(
                    "%s is dropped: its key %d is above the last bucket_upper_bound, %d. "
                    "Further ones are only counted.",
                    source.records.place(item.number),
                    item.key,
                    last,
                )
            cursor.dropped_too_long += 1
        return 0 <= item.key <= last

    def state(self) -> RecordState:
        return RecordState(
            settings=asdict(self._settings),
            world_size=self._world_size,
            mixed=self._mixed,
            sources=self.cursors,
            buckets=[
                SavedBuckets(
                    bounds=each.bounds,
                    accepted=each.accepted,
                    histogram=sorted(each.histogram.items()),
                    ready=[[item[:3] for item in batch] for batch in each.ready],
                    waiting=[item[:3] for item in each.waiting()],
                )
                for each in self._buckets
            ],
        )

    def restore(self, state: RecordState, allow_change: bool) -> None:
        """Bring a new stream to `state`. Waiting records go through the processor again."""
        now = asdict(self._settings)
        changes = {
            name: f"{name} was {state.settings.get(name)} and is {value}"
            for name, value in now.items()
            if state.settings.get(name) != value
        }
        sources = self._take_cursors(state.sources)
        if sources != list(self._sources):
            changes["sources"] = "the files hold other records, or come in another order"
        if changes and not allow_change:
            raise ConfigError(
                f"The state is from another record loader: {'; '.join(changes.values())}. "
                "Undo that, or pass allow_change=True to go on with it."
            )
        if not changes.keys() & {"sources", "weights", "use_within_batch_mixing"}:
            self._mixed = state.mixed
        bucketing = {"bucket_upper_bound", "bucket_adjust_every_n", "use_within_batch_mixing"}
        if not changes.keys() & {"sources", *bucketing}:
            self._take_counts(state.buckets)
        same_batches = not changes and state.world_size == self._world_size
        for saved in state.buckets:
            for references in saved.ready:
                items = self._items(references, sources, allow_change)
                self._hold(items, as_batch=same_batches)
            self._hold(self._items(saved.waiting, sources, allow_change), as_batch=False)

    def _take_cursors(self, cursors: list[RecordCursor]) -> list[Source | None]:
        """The source that each cursor belongs to, known by its content."""
        free, found = list(self._sources), list[Source | None]()
        for cursor in cursors:
            source = next((s for s in free if s.fingerprint == cursor.fingerprint), None)
            found.append(source)
            if source:
                free.remove(source)
                self.cursors[source.number] = cursor
        return found

    def _take_counts(self, saved: list[SavedBuckets]) -> None:
        if len(saved) != len(self._buckets):
            raise FORMAT.damaged("its buckets do not match its sources")
        for each, buckets in zip(saved, self._buckets, strict=True):
            bounds, last = each.bounds, buckets.bounds[-1]
            fits = len(bounds) == len(buckets.bounds) and bounds == sorted(bounds)
            if not fits or bounds[-1] != last or any(key > last for key, _ in each.histogram):
                raise FORMAT.damaged("its bounds do not match its settings")
            buckets.bounds, buckets.accepted = bounds, each.accepted
            buckets.histogram = Counter(dict(each.histogram))

    def _items(
        self, references: list[Reference], sources: list[Source | None], allow_change: bool
    ) -> list[Item]:
        items, gone = [], 0
        for owner, number, key in references:
            if owner >= len(sources):
                raise FORMAT.damaged("an example waits from a source that it does not have")
            if (source := sources[owner]) is None:
                gone += 1
                continue
            if number >= len(source.records):
                raise FORMAT.damaged(f"record {number} waits, which {source.pattern} does not have")
            item = source.item(number)
            if item.key != key and not allow_change:
                raise ConfigError(
                    f"{source.records.place(number)} had the key {key}, and now has {item.key}. "
                    "Make the processor depend on its record alone, or pass allow_change=True."
                )
            if self._keeps(item):
                items.append(item)
        if gone:
            _log.warning("%d waiting examples are left out: their source is gone.", gone)
        return items

    def _hold(self, items: list[Item], *, as_batch: bool) -> None:
        for item in items:
            buckets = self._buckets[0 if self._within else item.source]
            if as_batch:
                buckets.ready.append(items)
                return
            buckets.place(item)
