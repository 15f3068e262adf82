"""Rows of whole documents. Only a document longer than a row is cut."""

from __future__ import annotations

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.core.jit import kernel
from tokenmill.order.documents import Planner, Window
from tokenmill.order.windows import Rows

_GROUP = 64  # The search for room skips this many sizes at a time.


def one_per_row(seq_length: int, window: Window, key: int) -> Rows:
    """A row for each `seq_length` tokens of a document.

    A piece that its document goes on after holds one more token: its last target.
    """
    counts = -((window.starts - window.stops) // seq_length)
    starts = window.starts.repeat(counts) + ranges_of(np.zeros_like(counts), counts) * seq_length
    stops = np.minimum(starts + seq_length + 1, np.repeat(window.stops, counts))
    return Rows(starts, stops, np.arange(len(starts) + 1), np.zeros_like(starts))


def packed(seq_length: int, window: Window, key: int) -> Rows:
    """The pieces of `one_per_row`, packed by best fit, longest first."""
    starts, stops, _, flags = one_per_row(seq_length, window, key)
    sizes = np.minimum(stops - starts, seq_length)
    longest_first = np.argsort(-sizes, kind="stable")
    rows = np.empty_like(sizes)
    rows[longest_first] = best_fit(sizes[longest_first], seq_length)
    order = np.argsort(rows, kind="stable")  # So a row keeps the window's shuffled order.
    return Rows(starts[order], stops[order], offsets_of(np.bincount(rows)), flags)


def without_long(seq_length: int, planner: Planner, window: Window, key: int) -> Rows:
    fits = window.stops - window.starts <= seq_length
    return planner(Window(*(each[fits] for each in window)), key)


@kernel
def best_fit(sizes: Ints, capacity: int) -> Ints:
    """The row of each size in turn: the fullest that has room; of equals, the last filled."""
    rows = np.empty(len(sizes), np.int64)
    below = np.empty(len(sizes), np.int64)  # Rows with equal room form a stack.
    top = np.full(capacity + 1, -1, np.int64)
    in_group = np.zeros(capacity // _GROUP + 1, np.int64)
    opened = 0
    for item, size in enumerate(sizes):
        if not 0 < size <= capacity:
            raise ValueError("a size must be from 1 to the capacity")
        room = size
        while room < capacity and top[room] < 0:
            room += 1 if in_group[room // _GROUP] else _GROUP - room % _GROUP
        if room < capacity:
            row = top[room]
            top[room] = below[row]
            in_group[room // _GROUP] -= 1
        else:
            row, room = opened, capacity
            opened += 1
        room -= size
        below[row], top[room] = top[room], row
        in_group[room // _GROUP] += 1
        rows[item] = row
    return rows
