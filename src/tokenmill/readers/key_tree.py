"""The wanted keys as arrays for `kernels.py`, and the numbers that it shares with its callers."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, offsets_of

USUAL, BLANK, ODD = range(3)  # The states of a line. An odd one is left to Python.
# The kinds of a node. A rival is a key with a dot in its name, which wins over a nested key.
OBJECT, TEXT, SCALAR, RIVAL = range(4)
_MOST_NODES = 62  # A word has a bit for each.


class KeyTree(NamedTuple):
    """Node 0 is the record, and each other node a key in its parent."""

    kinds: Ints
    parents: Ints
    names: Bytes  # End to end.
    offsets: Ints
    required: int  # A bit for each node that a record must have.


@functools.cache
def key_tree(
    keys: tuple[str, ...], texts: tuple[str, ...]
) -> tuple[KeyTree, dict[str, int]] | None:
    """With each key's node. Keys that are not `texts` are scalars. None if no tree can say it."""
    kinds: dict[tuple[str, ...], int] = {(): OBJECT}
    for key in keys:
        path = tuple(key.split("."))
        own = {path[:size]: OBJECT for size in range(1, len(path))}
        own[path] = TEXT if key in texts else SCALAR
        for first in range(len(path)):
            for stop in range(first + 2, len(path) + 1):
                own[(*path[:first], ".".join(path[first:stop]))] = RIVAL
        if any(kinds.setdefault(each, kind) != kind for each, kind in own.items()):
            return None
    if len(kinds) > _MOST_NODES:
        return None
    nodes = {path: node for node, path in enumerate(kinds)}
    names = ["".join(path[-1:]).encode(errors="surrogatepass") for path in kinds]
    tree = KeyTree(
        np.array(list(kinds.values()), np.int64),
        np.array([nodes[path[:-1]] for path in kinds], np.int64),
        np.frombuffer(b"".join(names), np.uint8),
        offsets_of(np.array(list(map(len, names)))),
        sum(1 << nodes[path] for path, kind in kinds.items() if path and kind != RIVAL),
    )
    return tree, {key: nodes[tuple(key.split("."))] for key in keys}
