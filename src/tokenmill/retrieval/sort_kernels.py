"""Kernels that sort suffixes by induction (SA-IS, by Nong, Zhang and Chan), in linear time.

A suffix is *rising* if it is smaller than the next one, and a *valley* if it is rising and the one
before it is not. Sorted valleys put all other suffixes in order in two sweeps. A symbol carries its
suffix's kind as its lowest bit, so the two kinds have buckets of their own.
"""

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, prefetch, routine

U = np.uint64
_AHEAD = 48


@routine
def classify(text: Any, bounds: Any) -> int:
    """Adds the kind to each symbol, fills the zeroed `bounds` of the buckets, counts valleys."""
    after, rising, valleys = -1, False, 0
    for at in range(len(text) - 1, -1, -1):
        symbol = text[U(at)]
        here = (symbol < after) | ((symbol == after) & rising)
        valleys += rising & (not here)
        after, rising = symbol, here
        text[U(at)] = symbol = 2 * symbol + here
        bounds[U(symbol + 1)] += 1
    for bucket in range(1, len(bounds)):
        bounds[U(bucket)] += bounds[U(bucket - 1)]
    return valleys


@routine
def name_valleys(text: Any, suffixes: Any, bounds: Any, cursors: Any, valleys: int) -> int:
    """Ranks the stretches from valley to valley, and returns how many differ.

    Their ranks, in the order of the text, are left at the end of `suffixes`: a shorter text whose
    suffixes sort as the valleys do.
    """
    size = len(text)
    _clear(suffixes, 0, size)
    _to_ends(bounds, cursors)
    for at in range(1, size):
        _put_before(suffixes, cursors, text[U(at)], at, _is_valley(text, at))
    _induce_falling(text, suffixes, bounds, cursors)
    _induce_rising(text, suffixes, bounds, cursors, True)

    first = size - valleys
    _clear(suffixes, 0, first)
    names, before = 0, -1
    for rank in range(first, size):
        ahead = suffixes[U(min(rank + _AHEAD // 2, size - 1))]
        prefetch(text, ahead)
        prefetch(suffixes, ahead >> 1)
        at = suffixes[U(rank)]
        names += before < 0 or _differ(text, before, at)
        suffixes[U(at >> 1)], before = names, at  # Valleys are at least two apart.
    top = size
    for slot in range(first - 1, -1, -1):
        name = suffixes[U(slot)]
        suffixes[U(top - 1)] = name - 1
        top -= name > 0
    return names


@routine
def sort_from_valleys(text: Any, suffixes: Any, bounds: Any, cursors: Any, valleys: int) -> int:
    """`suffixes` begins with the valleys' numbers in their sorted order, and becomes the result."""
    size = len(text)
    top = size
    for at in range(size - 1, 0, -1):
        suffixes[U(top - 1)] = at
        top -= _is_valley(text, at)
    for rank in range(valleys):
        prefetch(suffixes, top + suffixes[U(min(rank + _AHEAD, valleys - 1))])
        suffixes[U(rank)] = suffixes[U(top + suffixes[U(rank)])]
    _clear(suffixes, valleys, size)
    _to_ends(bounds, cursors)
    for rank in range(valleys - 1, -1, -1):
        prefetch(text, suffixes[U(max(rank - _AHEAD, 0))])
        at = suffixes[U(rank)]
        suffixes[U(rank)] = 0
        _put_before(suffixes, cursors, text[U(at)], at, True)
    _induce_falling(text, suffixes, bounds, cursors)
    _induce_rising(text, suffixes, bounds, cursors, False)
    return 0


@routine
def _induce_falling(text: Any, suffixes: Any, bounds: Any, cursors: Any) -> None:
    size = len(text)
    for bucket in range(len(cursors)):
        cursors[U(bucket)] = bounds[U(bucket)]
    _put_after(suffixes, cursors, text[U(size - 1)], size - 1, True)
    for rank in range(size):
        prefetch(text, suffixes[U(min(rank + _AHEAD, size - 1))] - 1)
        prefetch(cursors, text[U(max(suffixes[U(min(rank + _AHEAD // 3, size - 1))] - 1, 0))])
        at = suffixes[U(rank)] - 1  # Negative for an empty slot, and for the whole text.
        symbol = text[U(max(at, 0))]
        _put_after(suffixes, cursors, symbol, at, (at >= 0) & (symbol & 1 == 0))


@routine
def _induce_rising(text: Any, suffixes: Any, bounds: Any, cursors: Any, gather: bool) -> None:
    """With `gather`, the valleys are left in their order at the end of `suffixes`."""
    size = top = len(text)
    _to_ends(bounds, cursors)
    for rank in range(size - 1, -1, -1):
        prefetch(text, suffixes[U(max(rank - _AHEAD, 0))] - 1)
        prefetch(cursors, text[U(max(suffixes[U(max(rank - _AHEAD // 3, 0))] - 1, 0))])
        at = suffixes[U(rank)] - 1
        symbol = text[U(max(at, 0))]
        _put_before(suffixes, cursors, symbol, at, (at >= 0) & (symbol & 1 == 1))
        if gather:
            suffixes[U(top - 1)] = at + 1
            top -= (at >= 0) & _is_valley(text, max(at, 0) + (at >= 0))


# No branch could be predicted here. So what is not wanted goes to a spare slot after the suffixes.


@inlined
def _put_after(suffixes: Any, cursors: Any, symbol: int, at: int, wanted: bool) -> None:
    slot = cursors[U(symbol)]
    cursors[U(symbol)] = slot + wanted
    suffixes[U(_either(wanted, slot, len(suffixes) - 1))] = at


@inlined
def _put_before(suffixes: Any, cursors: Any, symbol: int, at: int, wanted: bool) -> None:
    slot = cursors[U(symbol)] - wanted
    cursors[U(symbol)] = slot
    suffixes[U(_either(wanted, slot, len(suffixes) - 1))] = at


@inlined
def _either(first: bool, one: int, other: int) -> int:
    return other + (one - other) * first


@inlined
def _is_valley(text: Any, at: int) -> bool:
    return text[U(at)] & ~text[U(max(at - 1, 0))] & 1 == 1


@inlined
def _differ(text: Any, one: int, other: int) -> bool:
    """Whether two stretches differ, from their valleys up to and including the next."""
    if text[U(one)] != text[U(other)]:
        return True
    for step in range(1, len(text) - max(one, other)):
        if text[U(one + step)] != text[U(other + step)]:
            break
        if _is_valley(text, one + step):
            return False
    return True


@inlined
def _clear(suffixes: Any, start: int, stop: int) -> None:
    for slot in range(start, stop):
        suffixes[U(slot)] = 0


@inlined
def _to_ends(bounds: Any, cursors: Any) -> None:
    for bucket in range(len(cursors)):
        cursors[U(bucket)] = bounds[U(bucket + 1)]
