"""Benchmark items as n-grams of words, and the documents that hold them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.core.arrays import Ints, offsets_of, ranges_of
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.native import NativeKernel
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.words import Words, powers
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import LINE_BITS, Input, InputPosition, member_path, place_of

_LEAST_WORDS = 3  # Of an item's longest text, and of a question that it begins with.
_ITEMS_NAMED = 8  # For an n-gram that many items share.
_PUNCTUATION = re.compile(r"[^\w\s]|_")
_fill, _find = (NativeKernel(f"{__package__}.kernels", n) for n in ("fill_grams", "find_grams"))


class BenchmarkItem(NamedTuple):
    path: str
    line: int
    texts: list[str]


class GramTable(NamedTuple):
    grams: Any
    slots: Any

    @classmethod
    def of(cls, grams: Any) -> GramTable:
        table = cls(grams, np.full(1 << (4 * len(grams)).bit_length(), -1, np.int32))
        _fill(table)
        return table


@dataclass(frozen=True)
class GramFinder:
    """All that a scan needs. A gram's number is its place among the sorted hashes."""

    grams: GramTable
    endings: GramTable
    sizes: Ints

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.grams.grams.tobytes() + self.sizes.tobytes())

    def find(self, words: Words) -> tuple[Any, Ints]:
        """The grams of each text, end to end, and how many each has."""
        counts, room = np.empty(len(words.offsets) - 1, np.int64), 1 << 12
        fixed = words, self.grams, self.endings, self.sizes, powers(int(self.sizes[0]))
        while True:
            found, holders = np.empty(room, np.int32), np.zeros(len(self.grams.grams), np.int32)
            if (total := _find(*fixed, holders, found, counts)) >= 0:
                return found[:total], counts
            room *= 16


class Benchmarks:
    def __init__(self, files: Any, keys: Sequence[str] | None, settings: Mapping[str, Any]) -> None:
        self.sources = find_inputs(files)
        self.items = [item for source in self.sources for item in _items(source, keys)]
        most = settings["contamination.words"]
        least = min(settings["contamination.min_words"], most)
        texts, owners, fewest = list[str](), list[int](), list[int]()
        for number, item in enumerate(self.items):
            longest = max(map(len, item.texts), default=0)
            for place, text in enumerate(item.texts):
                # Short answers occur everywhere, but a short question is the item itself.
                is_main = len(text) == longest or not (place or text.rstrip()[-1:].isalnum())
                # A copy may have lost its punctuation, which joins the words around it.
                spellings = dict.fromkeys([text, _PUNCTUATION.sub("", text)])
                texts += spellings
                owners += [number] * len(spellings)
                fewest += [min(least, _LEAST_WORDS) if is_main else least] * len(spellings)
        words, item_of = Words.of(Utf8Texts.of(texts)), np.array(owners, np.int64)
        lengths = np.diff(words.offsets)
        used = lengths >= np.array(fewest)
        self.unusable = len(self.items) - len(np.unique(item_of[used]))
        if not used.any():
            raise DataError(
                f"The files of --against have no text of {_LEAST_WORDS} words or more. Check them, "
                "and --against-keys."
            )
        sizes = np.minimum(lengths[used], most)
        counts = lengths[used] - sizes + 1
        stops = ranges_of(words.offsets[:-1][used] + sizes, counts)
        grams, numbers = np.unique(words.grams(stops, sizes.repeat(counts)), return_inverse=True)
        short = words.offsets[1:][used][sizes < sizes.max()]
        endings = np.unique(words.grams(short, np.full(len(short), sizes.min())))
        falling = np.unique(sizes)[::-1].copy()
        self.finder = GramFinder(GramTable.of(grams), GramTable.of(endings), falling)
        pairs = np.unique(numbers * len(self.items) + item_of[used].repeat(counts))
        of_pair, self._items_by_gram = np.divmod(pairs, len(self.items))
        self._gram_offsets = offsets_of(np.bincount(of_pair, minlength=len(grams)))

    def items_of(self, grams: Any, most: int = _ITEMS_NAMED) -> tuple[Ints, Ints]:
        """Up to `most` items of each gram, end to end, and how many each has."""
        firsts = self._gram_offsets[grams]
        counts = np.minimum(self._gram_offsets[grams + 1] - firsts, most)
        return self._items_by_gram[ranges_of(firsts, counts)], counts


def _items(source: Input, keys: Sequence[str] | None) -> Iterator[BenchmarkItem]:
    headers: set[str] = set()
    try:
        for block in source.blocks(keys, InputPosition()):
            records = block.decode()
            if records.bad:
                line, cause = records.bad[0]
                raise DataError(f"{place_of(source.name, line, block.members)}: {cause}. Fix it.")
            rows = list(zip(records.lines, *records.columns.values(), strict=True))
            # Where a table has no header, its first item has been taken for one.
            names = [name for name in map(str, records.columns) if name not in headers]
            if rows and any(
                len(name.split()) >= _LEAST_WORDS or name.endswith("？") for name in names
            ):
                rows.insert(0, (rows[0][0] - (rows[0][0] > 1), *names))
            headers.update(names)
            for line, *values in rows:
                member, line = divmod(line, 1 << LINE_BITS)
                path = member_path(source.path, block.members.get(member, ""))
                yield BenchmarkItem(path, line, _texts_in(values))
    except (ConfigError, DataError) as error:
        message = str(error).replace("--json-keys", "--against-keys")
        if re.search("--(?!against)[a-z]", message):
            message += " That flag is for --input alone: save the benchmark as UTF-8 JSON Lines."
        raise type(error)(message) from None


def _texts_in(values: list[Any]) -> list[str]:
    """At any depth. ASCII without a space is an id, a label or an address."""
    texts, waiting = [], values[::-1]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            texts += [value] if " " in value or "\n" in value or not value.isascii() else []
        elif isinstance(value, Mapping | list | tuple):
            waiting += reversed(list(value.values() if isinstance(value, Mapping) else value))
    return texts


class CommonGrams:
    """Counts the different texts that hold each gram, but only up to the limit."""

    def __init__(self, grams: int, limit: int | None) -> None:
        self.common, self._limit = np.zeros(grams, bool), limit
        self._pairs = np.empty(0, np.uint64)

    def add(self, grams: Any, hashes: Any) -> None:
        """`hashes` has that of the text for each of `grams`."""
        if self._limit is None or not (rare := ~self.common[grams]).any():
            return
        new = grams[rare].astype(np.uint64) << np.uint64(32) | hashes[rare] >> np.uint64(32)
        self._pairs = np.union1d(self._pairs, new)
        held = (self._pairs >> np.uint64(32)).astype(np.int64)
        self.common |= np.bincount(held, minlength=len(self.common)) > self._limit
        self._pairs = self._pairs[~self.common[held]]
