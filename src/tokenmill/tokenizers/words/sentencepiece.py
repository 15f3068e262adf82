"""A SentencePiece `.model` as the arrays that its kernels read."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.utf8 import CODE_POINTS, PADDING, Utf8Texts
from tokenmill.readers.example import proto_fields
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.words.characters import Trie, trie_of
from tokenmill.tokenizers.words.rules import MARKER
from tokenmill.tokenizers.words.tables import (
    LIMIT,
    Added,
    Array,
    Cuts,
    Pairs,
    Prepared,
    Unverified,
    code_points,
    kernel,
    require,
)

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # Fields of the model.
_TYPE, _SPACE_IS_SUFFIX, _BYTE_FALLBACK = (_TRAINER, 3), (_TRAINER, 24), (_TRAINER, 35)
_RULES, _DUMMY_PREFIX, _COLLAPSES, _ESCAPES = ((_NORMALIZER, number) for number in (2, 3, 4, 5))
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# What is known of a character, which is one less than its class.
_KNOWN, _JOINS_LEFT, _JOINS_RIGHT, _JOINS_MARKER = 1, 2, 4, 8
_MARKER_CLASS = 17
_UNKNOWN_PENALTY = 10.0
_MOST_PREFIXES = 64  # The library looks at no more user-defined pieces in one place.


class Normalizer(NamedTuple):
    units: Array  # The rules, as a double-array trie in the layout of Darts.
    replacements: Array  # Each ends in a zero.
    protected: Added  # User-defined pieces, which no rule changes.
    simple: Array  # By two bytes, the first of them low: the one byte that the first becomes, or 0.
    adds_marker: bool
    collapses: bool


class PieceTables(NamedTuple):
    unknown: int
    byte_ids: Array  # Empty unless unknown characters are spelled in bytes.
    char_ids: Array  # For BPE, by code point.
    merges: Pairs


class UnigramTables(NamedTuple):
    unknown: int
    byte_ids: Array
    trie: Trie
    unknown_score: float
    scores: Array  # By id.
    largest_score: float  # In magnitude.
    longest: int  # The characters of a piece.


class SentencePieceModel:
    """The whole text is normalized first. It is then cut wherever no piece can join two sides."""

    short_pieces: Callable[[str], list[str]] | None = None  # Its kernels leave nothing out.
    probes: Sequence[str] = ()

    def __init__(self, tokenizer: SentencePieceTokenizer) -> None:
        try:
            self._read(tokenizer)
        except (DataError, struct.error, ValueError, LookupError) as error:
            raise Unverified from error

    def _read(self, tokenizer: SentencePieceTokenizer) -> None:
        pieces, scores, kinds = list[str](), list[float](), list[int]()
        settings: dict[tuple[int, int], bytes] = {}
        for part, _, message in proto_fields(memoryview(tokenizer.content)):
            if part == _PIECE:
                fields = {number: value for number, _, value in proto_fields(message)}
                pieces.append(str(fields[1], "utf-8"))
                scores += struct.unpack("<f", fields.get(2, bytes(4)))
                kinds.append(fields[3][0] if 3 in fields else _NORMAL)
            elif part in (_TRAINER, _NORMALIZER):
                settings |= {(part, n): bytes(value) for n, _, value in proto_fields(message)}

        def on(setting: tuple[int, int], usually: bool) -> bool:
            return any(settings[setting]) if setting in settings else usually

        require(on(_ESCAPES, True) and not on(_SPACE_IS_SUFFIX, False) and len(pieces) < LIMIT - 2)
        require(_UNUSED not in kinds and np.abs(scores).max() < 1e30)
        ids = {kind: dict[str, int]() for kind in range(_NORMAL, _BYTE + 1)}
        for number, (piece, kind) in enumerate(zip(pieces, kinds, strict=True)):
            ids[kind][piece] = number
        require(all(len(piece) > 1 for piece in (*ids[_CONTROL], *ids[_UNKNOWN])))
        normal, defined = ids[_NORMAL], ids[_USER_DEFINED]
        for piece in defined:
            require(sum(piece[:size] in defined for size in range(len(piece))) < _MOST_PREFIXES)
        (unknown,) = ids[_UNKNOWN].values()
        spellings = (f"<0x{byte:02X}>" for byte in range(256 if on(_BYTE_FALLBACK, False) else 0))
        byte_ids = np.array([ids[_BYTE][spelling] for spelling in spellings], np.int32)
        self._normalizer = _normalizer_of(
            settings.get(_RULES, b""), defined, on(_DUMMY_PREFIX, True), on(_COLLAPSES, True)
        )
        self._tables: tuple[PieceTables | UnigramTables]
        if settings.get(_TYPE) == b"\x02":
            self.kernel, self.added = _BPE, self._normalizer.protected
            self._cuts = _cuts_of(list(normal))
            self._tables = (PieceTables(unknown, byte_ids, *_merges_of(normal, scores, defined)),)
            return
        require(settings.get(_TYPE, b"\x01") == b"\x01")
        self.kernel, self.added = _UNIGRAM, Added.of({})
        self._cuts = _cuts_of([*normal, *defined])
        least = np.float32(min(scores[number] for number in normal.values()))
        for piece, number in defined.items():
            scores[number] = float(np.float32(0.1 * (len(piece.encode()) - 1)))
        trie, _ = trie_of(normal | defined, np.array(scores))
        penalized, by_id = float(least - _UNKNOWN_PENALTY), np.array(scores, np.float32)
        largest = max(abs(penalized), float(np.abs(by_id).max()))
        limits = largest, max(map(len, pieces))
        self._tables = (UnigramTables(unknown, byte_ids, trie, penalized, by_id, *limits),)
        self.probes = [_probe(list(normal), list(defined))]

    def prepare(self, texts: Utf8Texts) -> Prepared:
        size, stops = int(texts.sizes.sum()) + len(texts), np.zeros(len(texts) + 1, np.int64)
        while True:  # A space takes three bytes, and a few characters take far more.
            size = 3 * size + 2 * PADDING
            out = np.empty(size + PADDING, np.uint8)
            given = texts.data, texts.starts, texts.stops
            if outcome := _normalize(self._normalizer, *given, out[:size], stops[1:]):
                require(outcome > 0)
                return Prepared(Utf8Texts(out, stops[:-1], stops[1:]), self._cuts, self._tables)


def _normalizer_of(
    rules: bytes, defined: dict[str, int], adds_marker: bool, collapses: bool
) -> Normalizer:
    size = int.from_bytes(rules[:4], "little")
    units = np.frombuffer(rules[4 : 4 + size] or bytes(4), "<u4").astype(np.uint32)
    replacements = np.frombuffer(rules[4 + size :] + bytes(PADDING), np.uint8)
    str(replacements.data, "utf-8")  # The kernels trust it to be valid.
    simple = np.zeros(1 << 16, np.uint8)
    normalizer = Normalizer(units, replacements, Added.of(defined), simple, adds_marker, collapses)
    _fill_simple(normalizer)
    return normalizer


def _cuts_of(pieces: list[str]) -> Cuts:
    points = code_points("".join(pieces))
    offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
    inner = np.ones(len(points), bool)  # The characters that follow another in their piece.
    inner[offsets[:-1]] = False
    left, right = points[:-1][inner[1:]], points[inner]
    flags = np.zeros(CODE_POINTS, np.uint8)
    flags[points[offsets[:-1][np.diff(offsets) == 1]]] = _KNOWN
    flags[right] |= _JOINS_LEFT
    flags[left] |= _JOINS_RIGHT
    flags[left[right == ord(MARKER)]] |= _JOINS_MARKER
    of_class = np.array([0, *range(16), flags[ord(MARKER)]])
    before, after = of_class[:, None], of_class[None]
    sound = (before & _JOINS_RIGHT == 0) | (after & _JOINS_LEFT == 0)
    sound[:, _MARKER_CLASS] |= of_class & _JOINS_MARKER == 0
    sound &= (before | after) & _KNOWN != 0  # Unknown characters in a row give one id.
    sound[0] = sound[:, 0] = False
    classes = flags + 1
    classes[ord(MARKER)] = _MARKER_CLASS
    return Cuts.of(classes, sound[:, :, None].repeat(len(sound), 2))


def _merges_of(
    normal: dict[str, int], scores: list[float], defined: dict[str, int]
) -> tuple[Array, Pairs]:
    """Any two pieces that spell a third make it, the highest score first."""
    require(set("".join(normal)) <= normal.keys() | defined.keys())
    char_ids = np.full(CODE_POINTS, -1, np.int32)
    chars = {piece: number for piece, number in normal.items() if len(piece) == 1}
    char_ids[code_points("".join(chars))] = list(chars.values())
    rows = [
        (normal[piece[:at]], normal[piece[at:]], number)
        for piece, number in normal.items()
        for at in range(1, len(piece))
        if piece[:at] in normal and piece[at:] in normal
    ]
    left, right, merged = np.array(rows, np.int64).reshape(-1, 3).T
    _, ranks = np.unique(-np.array(scores), return_inverse=True)
    return char_ids, Pairs.of(left, right, ranks[merged], merged)


def _probe(normal: list[str], defined: list[str]) -> str:
    """A long text full of ties, which each version of the library's arithmetic breaks its own way.

    A character three times over has two best paths wherever it also makes a piece twice over.
    """
    draw = random.Random(0)
    runs = [piece[0] * 3 for piece in normal if len(piece) == 2 and piece[0] == piece[1]]
    words = draw.choices(normal, k=12_000) + draw.choices(runs + defined or normal, k=8000)
    draw.shuffle(words)
    return "".join(words).replace(MARKER, " ")


_BPE, _UNIGRAM, _normalize, _fill_simple = (
    kernel("sentencepiece_kernels", name) for name in ("bpe", "unigram", "normalize", "fill_simple")
)
