"""Lingvo's three vocabulary formats, and its rows of ids, labels and paddings."""

from __future__ import annotations

import heapq
import random
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import derive_key
from tokenmill.core.nested import NestedMap
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import Encoded, Tokenizer
from tokenmill.tokenizers.described import Described
from tokenmill.tokenizers.vocab_files import read_lines

_ROLES = ("unk", "bos", "eos")
_SPECIALS = ("<unk>", "<s>", "</s>")
_WORD_START = "▁"
_CACHED_WORD_CHARS = 64


class _Pieces(Described):
    """`pieces` are tokens with their ids."""

    def __init__(self, pieces: list[tuple[str, int]], **more: Any) -> None:
        super().__init__(pieces=pieces, **more)
        self._ids = dict(pieces)
        self.pieces = {number: piece for piece, number in pieces}
        self.vocab_size = 1 + max(self.pieces)
        spellings = _SPECIALS if "<unk>" in self._ids else map(str.upper, _SPECIALS)
        found = [self._ids.get(token, usual) for usual, token in enumerate(spellings)]
        self.special_ids = self._roles(dict(zip(_ROLES, found, strict=True)))
        self._unk = self.special_ids["unk"]
        self.control_ids = frozenset()

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        encoded = Encoded.from_each(map(self._encode, texts))
        if literal and self.control_ids:  # As ordinary text, they are words that nothing lists.
            encoded.ids[np.isin(encoded.ids, list(self.control_ids))] = self._unk
        return encoded

    def _spelled(self, ids: list[int]) -> Iterator[str]:
        return (self.pieces.get(number, self.pieces[self._unk]) for number in ids)

    def token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)


class VocabFile(_Pieces):
    """Whole words between delimiters. An empty delimiter gives characters."""

    kind = "lingvo-vocab"

    def __init__(self, *, pieces: list[tuple[str, int]], delimiter: str) -> None:
        super().__init__(pieces, delimiter=delimiter)
        self.delimiter = delimiter
        self.control_ids = frozenset({self.special_ids["bos"], self.special_ids["eos"]})

    def _encode(self, text: str) -> list[int]:
        words: Iterable[str] = text.split(self.delimiter) if self.delimiter else text
        return [self._ids.get(word, self._unk) for word in words if word.strip()]

    def _decode(self, ids: list[int]) -> str:
        return self.delimiter.join(self._spelled(ids))


class Bpe(_Pieces):
    """Looks each word up in a table of ready ids."""

    kind = "lingvo-bpe"

    def __init__(self, *, pieces: list[tuple[str, int]], words: dict[str, list[int]]) -> None:
        super().__init__(pieces, words=words)
        self._words = words

    def _encode(self, text: str) -> list[int]:
        unknown = [self._unk]
        return [n for word in text.split(" ") if word for n in self._words.get(word, unknown)]

    def _decode(self, ids: list[int]) -> str:
        pieces = (p.replace("@@", "") if "@@" in p else p + " " for p in self._spelled(ids))
        return "".join(pieces).removesuffix(" ")


class Wpm(_Pieces):
    """Merges the neighbours that join into the lowest id, the leftmost first."""

    kind = "lingvo-wpm"

    def __init__(self, *, pieces: list[tuple[str, int]], merge_prob: float, seed: int) -> None:
        super().__init__(pieces, merge_prob=merge_prob, seed=seed)
        self._merge_prob, self._seed = merge_prob, seed
        self._cached = lru_cache(1 << 16)(self._merged)

    def _encode(self, text: str) -> list[int]:
        # Keyed by the text, so that a corpus does not depend on blocks, threads or kills.
        draws = random.Random(derive_key(self._seed, "wpm", text)) if self._merge_prob < 1 else None
        ids: list[int] = []
        for word in text.split():
            repeats = draws is None and len(word) <= _CACHED_WORD_CHARS
            ids += self._cached(word) if repeats else self._merged(word, draws)
        return ids

    def _merged(self, word: str, draws: random.Random | None = None) -> list[int]:
        """A heap of pairs keeps text without spaces from taking quadratic time."""
        word, ids = _WORD_START + word, self._ids
        ends = list(range(1, len(word) + 1))  # Of the piece that starts here; 0 if none does.
        before = list(range(-1, len(word)))
        pairs: list[tuple[int, int, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (middle := ends[left]) < len(word):
                end = ends[middle]
                if word[left:end] in ids and word[left:middle] in ids and word[middle:end] in ids:
                    heapq.heappush(pairs, (ids[word[left:end]], left, middle, end))

        for left in range(len(word)):
            offer(left)
        while pairs:
            _, left, middle, end = heapq.heappop(pairs)
            if ends[left] != middle or ends[middle] != end:
                continue
            if draws and draws.random() >= self._merge_prob:
                break
            ends[left], ends[middle], before[end] = end, 0, left
            offer(before[left])
            offer(left)
        return [ids.get(word[start:end], self._unk) for start, end in enumerate(ends) if end]

    def _decode(self, ids: list[int]) -> str:
        return "".join(self._spelled(ids)).replace(_WORD_START, " ").strip()


def vocab_file(path: StrPath, *, delimiter: str = " ", ids_from_file: bool = True) -> VocabFile:
    pieces: list[tuple[str, int]] = []
    for number, line in enumerate(read_lines(path), 1):
        token, *columns = line.split("\t")
        if line and not ids_from_file:
            pieces.append((token, len(pieces)))
        elif line:
            if not columns or not _is_id(columns[0], 1 << 31):
                raise DataError(
                    f"{path}, line {number}: {excerpt(line)} is not a token, a tab and an id. "
                    "Fix it, or add ,ids_from_file=false to count the lines."
                )
            pieces.append((token, int(columns[0])))
    upper = tuple(map(str.upper, _SPECIALS))
    if {token for token, _ in pieces} & {*_SPECIALS, *upper} not in ({*_SPECIALS}, {*upper}):
        raise DataError(
            f"{path} must hold either {' '.join(_SPECIALS)} or {' '.join(upper)}. Fix the file."
        )
    return VocabFile(pieces=pieces, delimiter=delimiter)


def bpe(words_path: StrPath, *, codes: str = "") -> Bpe:
    if not codes:
        raise ConfigError(f"{words_path} needs its codes file. Add ,codes=FILE.")
    pieces = [(line.partition(" ")[0], n) for n, line in enumerate(read_lines(codes))]
    if len(pieces) < len(_SPECIALS):
        raise DataError(f"{codes} lacks even the three special tokens. Name the codes file.")
    words = {}
    for number, line in enumerate(read_lines(words_path), 1):
        if fields := line.split(" ") if line else None:
            ids = fields[1].split(",") if len(fields) > 1 else [""]
            if not all(_is_id(each, len(pieces)) for each in ids):
                raise DataError(
                    f"{words_path}, line {number}: {excerpt(line)} is not a word and ids of "
                    f"{codes}, joined by commas. Name the two files of one tokenizer."
                )
            words[fields[0]] = list(map(int, ids))
    return Bpe(pieces=pieces, words=words)


def wpm(path: StrPath, *, merge_prob: float = 1.0, seed: int = 0) -> Wpm:
    if not 0 <= merge_prob <= 1:
        raise ConfigError(f"merge_prob is {merge_prob}. Give a number from 0 to 1.")
    pieces = [(line.partition("\t")[0], n) for n, line in enumerate(read_lines(path))]
    if missing := [token for token in _SPECIALS if token not in dict(pieces)]:
        raise DataError(f"{path} has no line {missing[0]}. Name a Wpm vocabulary.")
    return Wpm(pieces=pieces, merge_prob=merge_prob, seed=seed)


def _is_id(text: str, limit: int) -> bool:
    return text.strip().isdecimal() and len(text) < 20 and int(text) < limit


def ids_labels_paddings(
    tokenizer: Tokenizer,
    texts: Iterable[str],
    max_length: int,
    *,
    append_eos: bool = True,
    pad_to_max_length: bool = True,
) -> NestedMap:
    """Lingvo's `ids` (begin token first), `labels` (end token last) and `paddings` (1 on padding).

    Each is [texts, max_length], cut or filled with the end token.
    """
    require_whole(1, max_length=max_length)
    roles = tokenizer.special_ids
    if "eod" not in roles:
        raise ConfigError("The tokenizer has no end token to fill rows with. Use one that has.")
    rows = tokenizer.encode_batch(texts)
    longest = 1 + max(map(len, rows), default=0)
    width = max_length if pad_to_max_length else min(max_length, longest)
    tokens = np.full((len(rows), width + 1), roles["eod"], np.int32)
    tokens[:, 0] = roles.get("bos", roles.get("cls", roles["eod"]))
    for into, row in zip(tokens, rows, strict=True):
        into[1 : 1 + len(row)] = row[:width]
    real = np.array([len(row) + append_eos for row in rows], np.int64)
    paddings = (np.arange(width) >= real[:, None]).astype(np.float32)
    return NestedMap(ids=tokens[:, :-1].copy(), labels=tokens[:, 1:].copy(), paddings=paddings)
