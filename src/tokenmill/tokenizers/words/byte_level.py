"""Byte-level BPE behind any sequence of splits whose patterns never look behind."""

from __future__ import annotations

import re
import threading
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.utf8 import CODE_POINTS, PADDING, Utf8Texts, survey
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import pieces_of, steps_of
from tokenmill.tokenizers.vocab_files import BYTE_SPELLINGS, GPT2_PATTERN
from tokenmill.tokenizers.words.patterns import Pattern, Tree, parse, provable_cuts
from tokenmill.tokenizers.words.tables import (
    BOUNDARY,
    DOUBTFUL_ID,
    DROPPED,
    LIMIT,
    Added,
    Array,
    Cuts,
    Pairs,
    Prepared,
    Spellings,
    Unverified,
    code_points,
    kernel,
    require,
)

_FLAGS = ("single_word", "lstrip", "rstrip")
_BY_CHARACTER = ("Digits", "Punctuation")  # Their names serve as their atoms.
_MOST_CLASSES = 64
_SHORT_CHARS = 128  # About so much text around a doubtful place goes to the reference.
_SEARCH_CHARS = 256, 1 << 16  # At first, and at most.
_find_merges = kernel("byte_level_kernels", "find_merges")


class Splits(NamedTuple):
    classes: Array  # By code point.
    byte_classes: Array  # Of the characters that spell the bytes.
    automata: Array  # One below the other.
    steps: Array  # For each: its first row, the mark of a match, and that of a gap.
    first_on_bytes: int  # The steps from this one on come after `ByteLevel`.


class ByteTables(NamedTuple):
    byte_ids: Array
    merges: Pairs
    joins: Array  # Whether any merge joins two bytes, the first of them high. Then so for four.
    by_character: Array  # The ids of a character of three bytes by itself, once they are known.
    words: Spellings  # For a model that looks up whole words first.
    word_ids: Array


class ByteLevel:
    """What such a tokenizer does before its model. Characters are classified as they appear."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        normalizers = [step["type"] for step in steps_of(tokenizer.spec.get("normalizer"))]
        steps = steps_of(tokenizer.spec.get("pre_tokenizer"))
        places = [n for n, step in enumerate(steps) if step["type"] == "ByteLevel"]
        require(len(places) == 1 and normalizers in ([], ["NFC"]))
        self.composes, self._added = bool(normalizers), tokenizer.added
        self.adds_space = steps[places[0]].get("add_prefix_space", True)
        require(not (self.adds_space and places[0]))  # It would add one to every word.
        require(not self.composes or all(_composed(token["content"]) for token in self._added))
        self._first_on_bytes = places[0] + 1
        if not steps[places[0]].get("use_regex", True):
            del steps[places[0]]
            self._first_on_bytes -= 1
        self._steps = list(map(_step, steps))
        self._atoms = sorted(set[str]().union(*(step[0].atoms for step in self._steps)))
        self._classes = [frozenset[str]()] * 2  # END and INSIDE.
        self._lock = threading.Lock()
        # Where NFC changes nothing, whatever the neighbours. Zero until the character is met.
        self.stable = np.zeros(CODE_POINTS, np.uint8)
        self._known = np.zeros(CODE_POINTS, np.uint8)
        self._current: tuple[Cuts, Splits] | None = None

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> ByteLevel | None:
        # The reference names what is invalid.
        with suppress(Unverified, LookupError, TypeError, AttributeError, RecursionError):
            return cls(tokenizer)
        return None

    def learn(self, points: Iterable[int] = ()) -> tuple[Cuts, Splits]:
        """Tables that know these characters too. Those that other threads hold do not change."""
        with self._lock:
            first = () if self._current else (*range(128), *map(ord, BYTE_SPELLINGS))
            new = sorted({point for point in chain(first, points) if not self._known[point]})
            if self._current and not new:
                return self._current
            chars = list(map(chr, new))
            matched = (_matched(atom, chars) for atom in self._atoms)
            rows = list(
                zip(chars, *(map(each.__contains__, chars) for each in matched), strict=True)
            )
            kinds = {
                row: frozenset(compress(self._atoms, row)) for row in {row[1:] for row in rows}
            }
            found = [kinds[row[1:]] for row in rows]
            numbers = {atoms: number for number, atoms in enumerate(self._classes) if number > 1}
            classes = self._classes + [each for each in dict.fromkeys(found) if each not in numbers]
            require(len(classes) <= _MOST_CLASSES)
            numbers = {atoms: number for number, atoms in enumerate(classes)}
            known = self._known.copy()
            known[new] = [numbers[each] for each in found]
            if self.composes:
                self.stable[new] = list(map(_stable, chars))
            if self._current and len(classes) == len(self._classes):
                cuts, splits = self._current
                self._current = cuts._replace(classes=known), splits._replace(classes=known)
            else:
                self._current = self._tables(known, classes)
            self._known, self._classes = known, classes
            return self._current

    def _tables(self, known: Array, classes: list[frozenset[str]]) -> tuple[Cuts, Splits]:
        automata = [pattern.automaton(classes) for pattern, _, _ in self._steps]
        cuts = Cuts.of(known, provable_cuts(automata[: self._first_on_bytes], len(classes)))
        firsts = offsets_of(np.array(list(map(len, automata)), np.int64))
        steps = [(first, *step[1:]) for first, step in zip(firsts, self._steps, strict=False)]
        return cuts, Splits(
            known,
            known[code_points(BYTE_SPELLINGS)],
            np.concatenate([*automata, np.empty((0, len(classes)), np.int32)]),
            np.array(steps, np.int64).reshape(-1, 3),
            self._first_on_bytes,
        )

    def find_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """See `long_texts.FindCut`."""
        size, margin = _SEARCH_CHARS[0], 2 * self._reach + 3
        with suppress(Unverified):
            while start < len(text):
                begin = max(start - margin, 0)
                sound = self._sound(text[begin : start + size + margin])
                if (inside := sound[start - begin :][:size]).any():
                    at = start + int(inside.argmax())
                    return at, at
                start, size = start + size, min(4 * size, _SEARCH_CHARS[1])
        return None

    def short_pieces(self, text: str) -> list[str]:
        pieces: list[str] = []
        for part in pieces_of(text, self.find_cut, _SEARCH_CHARS[1]):
            cuts = np.flatnonzero(self._sound(part))
            chosen = cuts[np.diff(cuts // _SHORT_CHARS, prepend=0) > 0].tolist()
            pieces += map(part.__getitem__, map(slice, [0, *chosen], [*chosen, None]))
        return pieces

    def _sound(self, text: str) -> Array:
        """For each character, whether the text may be cut before it."""
        points = code_points(text)
        cuts, _ = self.learn(np.unique(points[self._known[points] == 0]).tolist())
        classes, sound = cuts.classes[points].astype(np.int64), np.zeros(len(text), bool)
        pairs = classes[:-2] << cuts.bits | classes[1:-1]
        sound[1:-1] = cuts.table[pairs << cuts.bits | classes[2:]]
        if self.adds_space:
            sound &= points == ord(" ")
        if any(token.get("lstrip") or token.get("rstrip") for token in self._added):
            sound[1:] &= ~np.char.isspace(points[:-1].view("U1"))
        for match in self._any_added.finditer(text):  # Another may overlap it.
            sound[max(match.start() - 2, 0) : match.end() + self._reach + 1] = False
        if self.composes:  # NFC may change a class, or complete an added token.
            reach = 2 + self._reach * any(token.get("normalized") for token in self._added)
            before = offsets_of(self.stable[points] == 0)
            places = np.arange(len(text))
            after = before.take(places + reach + 1, mode="clip")
            sound &= after == before.take(places - reach, mode="clip")
        return sound

    @cached_property
    def _reach(self) -> int:
        return max((len(token["content"]) for token in self._added), default=0)

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        spellings = sorted(filter(None, (token["content"] for token in self._added)), key=len)
        return re.compile("|".join(map(re.escape, reversed(spellings))) or "(?!)")


def _step(step: dict[str, Any]) -> tuple[Pattern, int, int]:
    """Its pattern, and the marks of a match and of a gap."""
    kind, behavior = step["type"], step.get("behavior", "Isolated")
    tree: Tree
    if kind in _BY_CHARACTER:
        tree = ("atom", kind)
        behavior = behavior if step.get("individual_digits", True) else "Contiguous"
    elif kind == "ByteLevel":
        tree = parse(GPT2_PATTERN)
    else:
        require(kind == "Split")
        spelled = "".join(rf"\x{{{ord(char):x}}}" for char in step["pattern"].get("String", ""))
        tree = parse(spelled or step["pattern"]["Regex"])
    if behavior == "Contiguous":
        require(tree[0] == "atom")
        tree, behavior = ("all", [tree, ("loop", tree, True)]), "Isolated"
    if behavior == "Isolated":
        return Pattern(tree), BOUNDARY, BOUNDARY
    require(behavior == "Removed")
    return Pattern(tree), *((BOUNDARY, DROPPED) if step.get("invert") else (DROPPED, BOUNDARY))


def _matched(atom: str, chars: list[str]) -> set[str]:
    """Those of `chars` that the reference takes for `atom`, by its own Unicode tables."""
    step = _asker(atom)
    if atom in _BY_CHARACTER:
        return {char for char in chars if len(step.pre_tokenize_str(char * 2)) == 2}
    return set(chars) - set(step.normalize_str("".join(chars)))


@lru_cache(256)
def _asker(atom: str) -> Any:
    from tokenizers import Regex, normalizers, pre_tokenizers

    if atom in _BY_CHARACTER:
        return pre_tokenizers.Digits(True) if atom == "Digits" else pre_tokenizers.Punctuation()
    try:
        return normalizers.Replace(Regex(atom), "")
    except Exception as error:
        raise Unverified from error


def _composed(text: str) -> bool:
    return unicodedata.is_normalized("NFC", text)


def _stable(char: str) -> bool:
    joins = unicodedata.category(char) in ("Mn", "Mc", "Me", "Cn") or "\u1160" <= char <= "\u11ff"
    return not joins and _composed(char)


class ByteLevelModel:
    kernel = kernel("byte_level_kernels", "encode")
    probes: Sequence[str] = ()

    def __init__(self, tokenizer: HuggingFaceTokenizer, parts: ByteLevel) -> None:
        self._parts = parts
        self.short_pieces: Callable[[str], list[str]] | None = parts.short_pieces
        self.added = Added.of(_added_ids(tokenizer.added, plain=not parts.adds_space))
        try:
            self._tables = _tables_of(tokenizer.spec["model"])
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise Unverified from error  # The reference names what is invalid.

    def prepare(self, texts: Utf8Texts) -> Prepared:
        parts, doubtful = self._parts, []
        if parts.adds_space:
            texts = Utf8Texts.of([text if text[:1] in " " else f" {text}" for text in texts])
        cuts, splits = parts.learn()
        if new := survey(texts, cuts.classes)[0]:
            cuts, splits = parts.learn(new)
        if parts.composes:
            doubtful = [
                n for n in survey(texts, parts.stable)[1].tolist() if not _composed(texts[n])
            ]
        return Prepared(texts, cuts, (splits, self._tables), doubtful)


def _added_ids(tokens: list[dict[str, Any]], *, plain: bool) -> dict[str, int]:
    """The reference looks for those that are not `normalized` first. That matters only where one
    of them begins inside one that is, since otherwise the leftmost wins in either case.
    """
    early = [token["content"] for token in tokens if not token.get("normalized")]
    beginnings = {each[:size] for each in early for size in range(1, len(each) + 1)}
    ids = {}
    for token in tokens:
        content = token["content"]
        doubtful = not plain or any(map(token.get, _FLAGS))
        if token.get("normalized") and early:
            doubtful |= any(content[at:] in beginnings for at in range(1, len(content)))
            doubtful |= any(each in content for each in early)
        ids[content] = DOUBTFUL_ID if doubtful else token["id"]
    require("" not in ids and len(ids) == len(tokens))
    return ids


def _tables_of(model: dict[str, Any]) -> ByteTables:
    require(model.get("type", "BPE") == "BPE")
    require(not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix"))))
    vocab, merges = model["vocab"], model["merges"]
    ids = np.fromiter(vocab.values(), np.int64, len(vocab))
    require(ids.min() >= 0 and ids.max() < LIMIT - 2 and np.bincount(ids).max() == 1)
    require(len(merges) < LIMIT - 1)
    spelled = _bytes_spelled("".join(vocab))
    offsets = offsets_of(np.fromiter(map(len, vocab), np.int64, len(vocab)))
    usable = np.diff(offsets_of(spelled < 0)[offsets]) == 0  # The others spell no bytes.
    tokens = Spellings.of(spelled.astype(np.uint8), offsets[:-1][usable], offsets[1:][usable])
    as_strings = bool(merges) and isinstance(merges[0], str)
    halves = _bytes_spelled(" ".join(merges if as_strings else chain.from_iterable(merges)) + " ")
    stops = np.flatnonzero(halves < 0)[: None if merges else 0]
    require(len(stops) == 2 * len(merges))
    found, joins = np.empty((3, len(merges)), np.int64), np.zeros(1 << 17, np.uint8)
    require(_find_merges(tokens, halves.astype(np.uint8), stops, found, joins))
    left, right, merged = ids[usable][found]
    return ByteTables(
        np.array([vocab.get(spelling, -1) for spelling in BYTE_SPELLINGS], np.int32),
        Pairs.of(left, right, np.arange(len(merges)), merged),
        joins,
        np.zeros(1 << 16, np.uint64),
        tokens,
        ids[usable] if model.get("ignore_merges") else ids[:0],
    )


def _bytes_spelled(text: str) -> Array:
    """The byte of each character, or -1, and then padding."""
    byte_of = np.full(ord(max(BYTE_SPELLINGS)) + 2, -1, np.int16)
    byte_of[code_points(BYTE_SPELLINGS)] = np.arange(256)
    return byte_of.take(code_points(text + "!" * PADDING), mode="clip")
