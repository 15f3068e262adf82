"""Asks for the chunks of remote corpora ahead: the next batches', and the next window's."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.corpus.cached_window import CachedWindow
from tokenmill.corpus.chunk_cache import ChunkCache, chunk_cache
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.plan import Draw, KnowsWindows, Plan, SourceWindow
from tokenmill.order.pieces import OrderWindow

_STEPS = 4
_ROWS_BETWEEN_LOOKS = 256  # At where the sources are in their windows, for every 8 sources.
# The next window is fetched bit by bit over this part of a window, so a short run wastes nothing.
_FETCH_FROM, _FETCH_UNTIL = 0.5, 0.9


@dataclass
class _Held:
    """A source's windows in the cache."""

    samples: range  # Of the current one.
    current: CachedWindow
    coming: CachedWindow | None
    earlier: CachedWindow | None  # A thread may still be building one of its batches.


class FetchAhead:
    def __init__(self, corpora: Sequence[Corpus], batch_size: int) -> None:
        self._corpora, self._batch_size = corpora, batch_size
        stores = {corpus.store for corpus in corpora if corpus.store.remote}
        self._remote_bytes = sum(x.num_tokens * (x.dtype.itemsize + x.has_mask) for x in stores)
        rows = _ROWS_BETWEEN_LOOKS * (len(corpora) // 8 + 1)
        self._steps_between_looks = max(rows // batch_size, 1)
        self._lock = threading.Lock()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return FetchAhead, (self._corpora, self._batch_size)

    def reset(self) -> None:
        """For when steps come to hold other rows."""
        self._cache: ChunkCache | None = None
        self._downloads, self._asked = -1, range(0)
        self._looked_at: int | None = None
        self._held: dict[int, _Held] = {}

    def __call__(self, plan: Plan, step: int, draw: Draw) -> None:
        """Before `draw`, that of `step`, is read. With a warm cache this costs next to nothing."""
        if not self._remote_bytes:
            return
        with self._lock:
            if self._cache is not chunk_cache():  # A forked process has a new one.
                self.reset()
                self._cache = chunk_cache()
            due = self._looked_at is None or step - self._looked_at >= self._steps_between_looks
            if due and isinstance(plan, KnowsWindows):
                self._looked_at = step
                self._follow_windows(plan.windows(step))
        self._request_steps(plan, step, draw)

    def _request_steps(self, plan: Plan, step: int, draw: Draw) -> None:
        if self._downloads == chunk_cache().downloads:
            return
        self._downloads = chunk_cache().downloads
        asked, self._asked = self._asked, range(step, step + _STEPS + 1)
        for coming in self._asked:
            if coming not in asked:
                if (own := draw if coming == step else plan.draw(coming)) is None:
                    return
                for part in own.parts:
                    part.corpus.request(*part.pieces[:2])

    def _follow_windows(self, sources: Sequence[SourceWindow]) -> None:
        """Sources get room in turn for their current windows, and then for the next ones."""
        limit = chunk_cache().limit
        room, held = limit, {}
        fresh: list[CachedWindow] = []
        for source in sources:
            if room > 0:
                held[source.number] = self._moved_on(source, fresh)
                room -= held[source.number].current.needed_bytes
        self._held = held
        windows = [x for each in held.values() for x in (each.current, each.coming) if x]
        # Whole chunks also serve later windows, so they are kept where there is room for them.
        whole = min(self._remote_bytes, sum(each.whole_bytes for each in windows)) <= limit
        for window in fresh:
            window.reserve(whole=whole)
        room = limit - sum(each.current.cached_bytes for each in held.values())
        for source in sources:
            if (own := held.get(source.number)) and own.coming:
                done = (source.sample - own.samples.start) / len(own.samples)
                share = (done - _FETCH_FROM) / (_FETCH_UNTIL - _FETCH_FROM)
                size = max(own.coming.cached_bytes, 1)
                own.coming.request(share if whole else min(share, room / size))
                room -= size

    def _moved_on(self, source: SourceWindow, fresh: list[CachedWindow]) -> _Held:
        """The source's windows now. Those that are new are added to `fresh`."""
        before, samples = self._held.get(source.number), source.window.samples
        if before and before.samples == samples:
            return before

        def cached(window: OrderWindow) -> CachedWindow:
            fresh.append(CachedWindow(source.corpus.remote_ranges(*window.ranges())))
            return fresh[-1]

        if before and before.coming and before.samples.stop == samples.start:
            current = before.coming
        else:
            current = cached(source.window)
        if before:
            before.current.release()
        following = source.following()
        coming = cached(following) if following else None
        return _Held(samples, current, coming, before.current if before else None)
