"""What the engine hands to its kernels. This module loads no numba."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import Utf8Texts

Array = Any  # numba types them when it compiles.

LIMIT = 1 << 21  # An entry of a hash table packs two keys and a value, each below this.
DOUBTFUL_ID = LIMIT - 1  # An added token that the reference must place.
DEAD, START = 0, 1  # States of a split's automaton.
END, INSIDE = 0, 1  # The classes of a text's end, and of a character's later bytes.
BOUNDARY, DROPPED = 1, 2  # What a split makes of a byte.
WORDPIECE, UNIGRAM, BPE, WORDLEVEL = range(4)
VOCABULARY, SPELLINGS = 0, 1  # The roots of a trie of characters.
WINDOW_BYTES = 1024  # So much text is cut at a time, and its rows of the cache fetched together.
SHORT_WORD = 48  # Up to so many symbols are merged without a heap.
# A kernel gives these in place of a count of ids.
DEFERRED, NEEDS_WORK, NEEDS_IDS, NEEDS_DEFERRED = -1, -2, -3, -4


class Unverified(Exception):
    """The tokenizer has a part that the engine is not verified for."""


def require(condition: object) -> None:
    if not condition:
        raise Unverified


def kernel(module: str, name: str) -> NativeKernel:
    return NativeKernel(f"{__package__}.{module}", name)


class Cuts(NamedTuple):
    """Where a tokenizer starts afresh, by the classes of three characters: before the second."""

    classes: Array  # By code point. Zero until the character is first met.
    table: Array
    bits: int  # Of a class, in an index of the table.
    skip: int  # The bytes after a cut that belong to no piece.

    @classmethod
    def of(cls, classes: Array, cube: Array, skip: int = 0) -> Cuts:
        bits = (len(cube) - 1).bit_length()
        table = np.zeros((1 << bits,) * 3, np.uint8)
        table[: len(cube), : len(cube), : len(cube)] = cube
        return cls(classes, table.ravel(), bits, skip)


class Pairs(NamedTuple):
    """A hash table from two numbers to a rank, and to a second value."""

    entries: Array
    values: Array  # By slot.
    sieve: Array  # A bit for each hash. Being small, it rules most pairs out without a wait.

    @classmethod
    def of(cls, firsts: Ints, seconds: Ints, ranks: Ints, values: Ints) -> Pairs:
        """Of equal pairs, the last counts."""
        columns = np.stack([firsts, seconds, ranks, values]).astype(np.int64)
        require(columns.max(initial=0) < LIMIT)
        entries = empty_table(len(firsts))
        pairs = cls(
            entries, np.empty(len(entries), np.int32), np.zeros(len(entries) // 2, np.uint8)
        )
        _fill_pairs(pairs, columns)
        return pairs


class Added(NamedTuple):
    """The tokens that are cut out of a text first: the leftmost, and of those the longest."""

    starts: Array  # By two bytes, the first of them low: whether one may begin so.
    trie: Pairs  # From a node and a byte to a node, and to one more than the id that ends there.
    any: bool
    shared_bits: int  # Those in which all pairs of `starts` agree,
    shared_values: int  # and what they are.

    @classmethod
    def of(cls, ids: Mapping[str, int]) -> Added:
        starts = np.zeros((256, 256), np.uint8)
        nodes: dict[tuple[int, int], int] = {}
        ends = {}
        for token, number in ids.items():
            spelling, node = token.encode(), 0
            starts[spelling[1] if len(spelling) > 1 else slice(None), spelling[0]] = 1
            for byte in spelling:
                node = nodes.setdefault((node, byte), len(nodes) + 1)
            ends[node] = min(number + 1, DOUBTFUL_ID)
        rows = [(*edge, node, ends.get(node, 0)) for edge, node in nodes.items()]
        trie, pairs = Pairs.of(*np.array(rows, np.int64).reshape(-1, 4).T), np.flatnonzero(starts)
        ones, zeros = (int(np.bitwise_and.reduce(each)) & 0xFFFF for each in (pairs, ~pairs))
        return cls(starts.ravel(), trie, bool(ids), ones | zeros, ones)


class Spellings(NamedTuple):
    """A hash table from the bytes of a token to its place among the tokens."""

    slots: Array
    data: Array
    starts: Array
    stops: Array

    @classmethod
    def of(cls, data: Array, starts: Ints, stops: Ints) -> Spellings:
        """`data` is padded like that of `Utf8Texts`."""
        spellings = cls(empty_table(len(starts)), data, starts.copy(), stops.copy())
        _fill_spellings(spellings)
        return spellings


class Cache(NamedTuple):
    """From a piece to its ids. Threads share it: a row is claimed atomically, and never changes."""

    rows: Array  # Four words each: two of key, and two of ids and their count.
    store: Array  # Long keys, and the ids that do not fit in their rows.
    stored: Array  # How many words of that are taken.


class Scratch(NamedTuple):
    """Room for one piece. Only what is touched takes memory."""

    chars: Array
    classes: Array
    marks: Array
    best: Array
    links: Array
    tokens: Array
    heap: Array
    cuts: Array
    queue: Array

    @classmethod
    def of(cls, size: int) -> Scratch:
        # BPE begins with up to four ids for a character, and offers three merges for each id.
        return cls(
            np.empty(size, np.int32),
            np.empty(size, np.uint8),
            np.empty(size, np.uint8),
            np.empty(size, np.float64),
            np.empty(4 * size, np.int32),
            np.empty(4 * size, np.int32),
            np.empty(12 * size, np.int64),
            np.empty(WINDOW_BYTES + 16, np.int64),
            np.empty(4 * (WINDOW_BYTES + 16), np.uint64),
        )


class KernelCall(NamedTuple):
    """The texts of one call, and what comes of them."""

    data: Array
    starts: Array
    stops: Array
    ids: Array
    ends: Array  # The count of ids after each text.
    deferred: Array  # For each piece that is left out: its text, start, stop, and the ids before.
    # Text, byte (-1 before a text), ids, deferred rows, rows added to the cache, and the room that
    # is needed. A call that returns a need goes on from there.
    progress: Array
    carried: Array  # Two numbers that go from piece to piece, for a model that needs them.


class Prepared(NamedTuple):
    texts: Utf8Texts  # As the kernel reads them.
    cuts: Cuts
    tables: tuple[Any, ...]
    doubtful: Sequence[int] = ()  # The texts that the kernel cannot be trusted with.


class Family(Protocol):
    """The tables and the kernel of one kind of tokenizer."""

    kernel: NativeKernel  # Takes the tables, `Cuts`, `Added`, `Cache`, `Scratch` and `KernelCall`.
    added: Added
    probes: Sequence[str]  # Texts on which it must agree with the installed reference.
    # Cuts a text that needs the reference. None if that can take the kernel's own pieces.
    short_pieces: Callable[[str], list[str]] | None

    def prepare(self, texts: Utf8Texts) -> Prepared: ...


def empty_table(entries: int) -> Ints:
    return np.full(1 << (2 * entries + 1).bit_length(), -1, np.int64)


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


_fill_pairs, _fill_spellings = (
    kernel("shared_kernels", name) for name in ("fill_pairs", "fill_spellings")
)
