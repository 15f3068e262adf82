"""Runs a function on threads, and gives its results in order, in bounded memory."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tokenmill.jobs.overflow import Overflow

Item = TypeVar("Item")
Result = TypeVar("Result")
_PATIENCE_SECONDS = 2  # For a thread that is reading when the work is given up.


def thread_count(workers: int | None) -> int:
    """At most one thread more than the cores: it has work ready while another waits for the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = (cores or 1) + 1
    if workers is None or (most > 2 and workers == cores):
        return most
    return min(workers, most)


class ItemSource(NamedTuple):
    items: Generator[Any, None, None]
    shared: bool  # Whether any thread may read it, even before its turn. If not, the caller's does.


@dataclass(eq=False)
class _Slot:
    """An item's place in the order."""

    lane: _Lane
    number: int  # In its lane.
    weight: float  # In memory.
    item: Any = None
    result: Callable[[], Any] | None = None  # Once it is done. It may raise.


@dataclass(eq=False)
class _Lane:
    """A source that is open, or whose results have not all been given."""

    source: ItemSource
    overflow: Overflow
    reader: threading.Thread | None = None
    ended: bool = False
    slots: deque[_Slot] = field(default_factory=deque)
    given: int = 0
    weight: float = 0


def in_order(
    function: Callable[[Item], Result],
    sources: Iterable[ItemSource],
    workers: int,
    weight: Callable[[Item], float],
    folder: Path,
) -> Generator[Result, None, None]:
    """Like `map` over the items of all sources. An error waits for the results before it.

    An ordinary item weighs 1. Fewer are under way at once when they are heavier. When workers
    lack items because a source is slow to read, they go on to the next sources, and results that
    are far ahead of their turn wait in `folder`.
    """
    return _Lanes(function, sources, workers, weight, folder).results()


class _Lanes(Generic[Item, Result]):
    def __init__(
        self,
        function: Callable[[Item], Result],
        sources: Iterable[ItemSource],
        workers: int,
        weight: Callable[[Item], float],
        folder: Path,
    ) -> None:
        self._function, self._weight, self._workers = function, weight, workers
        self._coming = deque(_Lane(source, Overflow(folder)) for source in sources)
        self._lanes: deque[_Lane] = deque()
        self._handed: deque[_Slot] = deque()  # Read by the caller's thread.
        self._window, self._most_weight = workers + 2, 16 + 2 * workers
        # How many items may be under way. It grows only while the caller lacks results, so that a
        # slow disk holds the workers back instead of filling the overflow.
        self._allowed = float(self._window)
        self._running = 0.0  # The weight in `function`.
        self._idle, self._caller_waits, self._stopped = 0, False, False
        lock = threading.RLock()  # Ctrl-C cannot interrupt the taking back of this kind.
        self._for_workers, self._for_caller = threading.Condition(lock), threading.Condition(lock)
        self._for_room = threading.Condition(lock)

    def results(self) -> Generator[Result, None, None]:
        threads = []
        try:
            for number in range(self._workers):
                thread = threading.Thread(
                    target=self._work, name=f"tokenmill_{number}", daemon=True
                )
                thread.start()
                threads.append(thread)
            while result := self._next_result():
                yield result()
                del result
        finally:
            self._stop(threads)

    def _next_result(self) -> Callable[[], Result] | None:
        while True:
            with self._for_caller:
                while not (slot := self._first_done()) and not (lane := self._for_the_caller()):
                    if not self._lanes:
                        return None
                    self._caller_waits = True
                    self._wake_worker()
                    self._for_caller.wait()
                    self._caller_waits = False
                if slot:
                    return self._give(slot)
                assert lane is not None
                lane.reader = threading.current_thread()
            if slot := self._read(lane, Exception):
                with self._for_workers:
                    self._handed.append(slot)
                    self._for_workers.notify()

    def _first_done(self) -> _Slot | None:
        while self._lanes and self._lanes[0].ended and not self._lanes[0].slots:
            self._lanes.popleft().overflow.close()
        slots = self._lanes[0].slots if self._lanes else None
        return slots[0] if slots and slots[0].result else None

    def _give(self, slot: _Slot) -> Callable[[], Result] | None:
        slot.lane.slots.popleft()
        slot.lane.given += 1
        slot.lane.weight -= slot.weight
        self._allowed = max(self._allowed - 1 / 8, self._window)
        self._wake_worker()
        result, slot.result = slot.result, None  # A worker may still hold the slot.
        return result

    def _open_next(self) -> _Lane:
        self._lanes.append(self._coming.popleft())
        return self._lanes[-1]

    def _in_turn(self) -> _Lane | None:
        """The first lane that has not ended."""
        first = next((lane for lane in self._lanes if not lane.ended), None)
        return first or (self._open_next() if self._coming else None)

    def _load(self, last: _Lane | None = None) -> tuple[int, float]:
        """The number and the weight of the slots in all lanes, or in those up to `last`."""
        count, weight = 0, 0.0
        for lane in self._lanes:
            count, weight = count + len(lane.slots), weight + lane.weight
            if lane is last:
                break
        return count, weight

    def _may_read(self, first: _Lane) -> bool:
        """Later lanes cannot take away the window of the lane in turn."""
        limits = (self._load(first), self._window), (self._load(), self._allowed)
        fits = (count < most and weight <= self._most_weight for (count, weight), most in limits)
        return not first.reader and any(fits)

    def _for_the_caller(self) -> _Lane | None:
        first = self._in_turn()
        return first if first and not first.source.shared and self._may_read(first) else None

    def _for_a_worker(self, others_idle: int) -> _Lane | None:
        """One idle worker is the spare of `thread_count`, and waits for the lane in turn."""
        if not (first := self._in_turn()) or not first.source.shared:
            return None
        if self._may_read(first):
            return first
        count, weight = self._load()
        if not others_idle or weight > self._most_weight:
            return None
        if first.reader and self._caller_waits:
            self._allowed = max(self._allowed, count + 1)
        if count >= self._allowed:
            return None
        unfinished = [lane for lane in self._lanes if not lane.ended]
        free = next((lane for lane in unfinished if not lane.reader), None)
        room = len(self._lanes) < 2 * self._workers and 2 * len(unfinished) <= self._workers
        if not free and self._coming and room:
            free = self._open_next()
        return free if free and free.source.shared else None

    def _wake_worker(self) -> None:
        """Only one that has work, since waking a thread takes the GIL from the others."""
        if self._idle and self._for_a_worker(self._idle - 1):
            self._for_workers.notify()

    def _read(self, lane: _Lane, caught: type[BaseException]) -> _Slot | None:
        """The slot of the lane's next item, if it has one."""
        slot = _Slot(lane, 0, 0)
        try:
            slot.item = next(lane.source.items)
            slot.weight = max(self._weight(slot.item), 1)
        except StopIteration:
            pass
        except caught as error:
            slot.result = _raising(error)
        with self._for_workers:
            lane.reader, lane.ended = None, not slot.weight
            if slot.weight or slot.result:
                slot.number = lane.given + len(lane.slots)
                lane.slots.append(slot)
                lane.weight += slot.weight
            if slot.result:
                self._coming.clear()
            if lane.ended:
                self._for_caller.notify()
            self._wake_worker()
            return slot if slot.weight else None

    def _work(self) -> None:
        while True:
            with self._for_workers:
                lane = None
                while not (
                    self._stopped or self._handed or (lane := self._for_a_worker(self._idle))
                ):
                    self._idle += 1
                    self._for_workers.wait()
                    self._idle -= 1
                if self._stopped:
                    return
                slot = None if lane else self._handed.popleft()
                if lane:
                    lane.reader = threading.current_thread()
                    self._wake_worker()
            if lane:
                slot = self._read(lane, BaseException)
            if slot:
                self._run(slot)

    def _run(self, slot: _Slot) -> None:
        weight = kept = slot.weight
        with self._for_room:  # Several lanes may each have found a huge item.
            self._for_room.wait_for(lambda: self._running <= self._most_weight)
            if self._stopped:
                return
            self._running += weight
        try:
            value, slot.item = self._function(slot.item), None
            result = _giving(value)
            if self._overflows(slot):
                result, kept = slot.lane.overflow.put(value), 0
        except BaseException as error:
            result = _raising(error)
        with self._for_caller:
            slot.result, slot.weight = result, kept
            slot.lane.weight -= weight - kept
            self._running -= weight
            self._for_room.notify_all()
            if slot.number == slot.lane.given:
                self._for_caller.notify()

    def _overflows(self, slot: _Slot) -> bool:
        with self._for_workers:
            before = self._load(slot.lane)[0] - len(slot.lane.slots)
            far = before + slot.number - slot.lane.given >= self._window
            return far and self._load()[1] - self._running > self._window  # The weight of results.

    def _stop(self, threads: list[threading.Thread]) -> None:
        """Reading can take minutes, as when it skips to a place in a compressed file."""
        with self._for_workers:
            self._stopped = True
            self._for_workers.notify_all()
            reading = {lane.reader for lane in self._lanes}
        for thread in threads:
            thread.join(_PATIENCE_SECONDS if thread in reading else None)
        for lane in self._lanes:
            lane.overflow.close()
            if lane.reader not in threads:
                lane.source.items.close()


def _giving(value: Result) -> Callable[[], Result]:
    return lambda: value


def _raising(error: BaseException) -> Callable[[], Any]:
    def result() -> None:
        raise error

    return result
