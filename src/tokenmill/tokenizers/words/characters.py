"""A model over characters (WordPiece, Unigram, WordLevel or BPE) as its kernel's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.core.utf8 import CODE_POINTS, Utf8Texts, survey
from tokenmill.tokenizers.words import tables
from tokenmill.tokenizers.words.rules import Rules
from tokenmill.tokenizers.words.tables import (
    LIMIT,
    Added,
    Array,
    Pairs,
    Prepared,
    code_points,
    empty_table,
    kernel,
    require,
)

_KINDS = {
    "WordPiece": tables.WORDPIECE,
    "Unigram": tables.UNIGRAM,
    "BPE": tables.BPE,
    "WordLevel": tables.WORDLEVEL,
}
_UNKNOWN_PENALTY = 10.0


class Trie(NamedTuple):
    codes: Array  # By code point: from 1 for those in the trie, the commonest first.
    cells: Array  # A double array. By node: its parent, and the base of its children's codes.
    scores: Array  # By node, in the last column; minus infinity where no token ends.
    ids: Array  # By node.


class ModelTables(NamedTuple):
    characters: Array
    forms: Array
    starts_spelling: Array  # By code point.
    trie: Trie
    merges: Pairs
    byte_ids: Array
    suffix: Array


class Options(NamedTuple):
    kind: int
    unknown: int
    unknown_score: float
    fuses_unknowns: bool
    falls_back: bool
    whole_words: bool
    continuation: int  # The node after the prefix of a word's later tokens.
    longest_word: int
    prefix: int
    drops_spaces: bool
    marks_spaces: bool
    splits_at_marker: bool
    collapses: bool
    strips: bool


class CharacterModel:
    kernel = kernel("character_kernels", "encode")
    short_pieces: Callable[[str], list[str]] | None = None
    probes: Sequence[str] = ()

    def __init__(self, reference: Any, rules: Rules) -> None:
        self._rules, self._tables = rules, _tables_of(reference, rules)
        self.added = Added.of({})  # A piece that holds one is deferred.

    def prepare(self, texts: Utf8Texts) -> Prepared:
        self._rules.learn(survey(texts, self._rules.cuts.classes)[0])
        return Prepared(texts, self._rules.cuts, self._tables)


def _tables_of(reference: Any, rules: Rules) -> tuple[ModelTables, Options]:
    # As the library holds it: its parser rounds some scores otherwise than the file has them.
    model = msgspec.json.decode(reference.model.__getstate__())
    require(model["type"] in _KINDS)
    vocab = model["vocab"]
    scores: Any = np.zeros(1)
    if model["type"] == "Unigram":
        scores = np.array([score for _, score in vocab], np.float64)
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
        unknown = model["unk_id"]
    else:
        unknown = vocab.get(model["unk_token"])
    prefix = model.get("continuing_subword_prefix") or ""
    suffix = model.get("end_of_word_suffix") or ""
    byte_ids = [vocab.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
    falls_back = bool(model.get("byte_fallback"))
    require(not falls_back or not (prefix or suffix))
    require(np.abs(scores).max(initial=0) < 1e200)  # No sum may reach infinity.
    require(vocab and max(vocab.values()) < LIMIT)

    spellings = sorted(rules.spellings)
    trie, continuation = trie_of(vocab, scores, prefix, spellings)
    starts_spelling = np.zeros(CODE_POINTS, np.uint8)
    starts_spelling[[ord(spelling[0]) for spelling in spellings]] = 1

    merges = [(vocab[a], vocab[b], vocab[a + b[len(prefix) :]]) for a, b in model.get("merges", [])]
    require(len(merges) < LIMIT - 1 and len(set(vocab.values())) == len(vocab))
    left, right, merged = np.array(merges, np.int64).reshape(-1, 3).T

    arrays = ModelTables(
        rules.characters,
        rules.forms,
        starts_spelling,
        trie,
        Pairs.of(left, right, np.arange(len(merges)), merged),
        np.array(byte_ids, np.int32),
        code_points(suffix),
    )
    return arrays, Options(
        kind=_KINDS[model["type"]],
        unknown=-1 if unknown is None else unknown,
        unknown_score=float(scores.min()) - _UNKNOWN_PENALTY,
        fuses_unknowns=bool(model.get("fuse_unk")),
        falls_back=falls_back,
        whole_words=bool(model.get("ignore_merges")),
        continuation=continuation,
        longest_word=min(model.get("max_input_chars_per_word", 0), 1 << 62),
        prefix=rules.prefix,
        drops_spaces=rules.drops_spaces,
        marks_spaces=rules.has_metaspace,
        splits_at_marker=rules.splits_at_marker,
        collapses=rules.collapses,
        strips=rules.strips,
    )


def trie_of(
    vocab: Mapping[str, int], scores: Array, prefix: str = "", spellings: Sequence[str] = ()
) -> tuple[Trie, int]:
    """With the node after `prefix`. `scores` are by id, and `spellings` have their own root."""
    roots = np.repeat([tables.VOCABULARY, tables.SPELLINGS], [len(vocab) + 1, len(spellings)])
    codes, cells, nodes = _lay_out([*vocab, prefix, *spellings], roots)
    node_scores = cells.view(np.float64)  # In the same line of the CPU's cache as the node.
    node_scores[:, 1] = -np.inf
    node_scores[nodes[: len(vocab)], 1] = scores.take(list(vocab.values()), mode="clip")
    node_ids = np.full(len(cells), -1, np.int32)
    node_ids[nodes[: len(vocab)]] = list(vocab.values())
    node_ids[nodes[len(vocab) + 1 :]] = 0
    return Trie(codes, cells, node_scores, node_ids), int(nodes[len(vocab)])


def _lay_out(keys: list[str], roots: Ints) -> tuple[Any, Any, Ints]:
    """A trie's `codes` and `cells`, and the node at which each key ends."""
    points = code_points("".join(keys))
    counts = np.bincount(points)
    alphabet = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    require(len(alphabet))
    codes = np.zeros(CODE_POINTS, np.int32)
    codes[alphabet] = np.arange(len(alphabet)) + 1
    offsets = offsets_of(np.fromiter(map(len, keys), np.int64, len(keys)))
    ends, edges = np.empty(len(keys), np.int64), empty_table(len(points))
    count = _fill_trie(edges, codes[points], offsets, roots, ends)
    require(count < LIMIT)
    edges = np.sort(edges[edges >= 0])
    fields = [edges >> shift & LIMIT - 1 for shift in (42, 21, 0)]
    places, size, used = np.arange(count), count + len(alphabet), -1
    while used < 0:
        size *= 2
        cells = np.zeros((size, 4), np.int32)
        cells[:, 0] = -1
        used = _place_nodes(cells, places, *fields, len(alphabet) + 1)
    return codes, cells[:used].copy(), places[ends]


_fill_trie, _place_nodes = (kernel("character_kernels", n) for n in ("fill_trie", "place_nodes"))
