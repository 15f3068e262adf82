"""A tokenizer's model as the arrays that the kernels read."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.tokenizers.words import kernels
from tokenmill.tokenizers.words.kernels import ModelTables, Options
from tokenmill.tokenizers.words.rules import Rules, require

_KINDS = {
    "WordPiece": kernels.WORDPIECE,
    "Unigram": kernels.UNIGRAM,
    "BPE": kernels.BPE,
    "WordLevel": kernels.WORDLEVEL,
}
_UNKNOWN_PENALTY = 10.0


def tables_of(reference: Any, rules: Rules) -> tuple[ModelTables, Options]:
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
    require(vocab and max(vocab.values()) < kernels.LIMIT)

    spellings = sorted(rules.spellings)
    keys = [*vocab, prefix, *spellings]
    roots = np.repeat([kernels.VOCABULARY, kernels.SPELLINGS], [len(vocab) + 1, len(spellings)])
    codes, cells, nodes = _trie(keys, roots)
    node_scores = cells.view(np.float64)  # In the same line of the CPU's cache as the node.
    node_scores[:, 1] = -np.inf
    node_scores[nodes[: len(vocab)], 1] = scores.take(list(vocab.values()), mode="clip")
    node_ids = np.full(len(cells), -1, np.int32)
    node_ids[nodes[: len(vocab)]] = list(vocab.values())
    node_ids[nodes[len(vocab) + 1 :]] = 0
    starts_spelling = np.zeros(0x110000, np.uint8)
    starts_spelling[[ord(spelling[0]) for spelling in spellings]] = 1

    merges = [(vocab[a], vocab[b], vocab[a + b[len(prefix) :]]) for a, b in model.get("merges", [])]
    require(len(merges) < kernels.LIMIT)
    left, right, merged = np.array(merges, np.int64).reshape(-1, 3).T.copy()
    pairs = _empty_table(len(merges))
    kernels.fill_pairs(pairs, left, right)

    arrays = ModelTables(
        rules.characters,
        rules.forms,
        starts_spelling,
        codes,
        cells,
        node_scores,
        node_ids,
        pairs,
        merged,
        np.array(byte_ids, np.int32),
        _code_points(suffix),
    )
    return arrays, Options(
        kind=_KINDS[model["type"]],
        unknown=-1 if unknown is None else unknown,
        unknown_score=float(scores.min()) - _UNKNOWN_PENALTY,
        fuses_unknowns=bool(model.get("fuse_unk")),
        falls_back=falls_back,
        whole_words=bool(model.get("ignore_merges")),
        continuation=int(nodes[len(vocab)]),
        longest_word=min(model.get("max_input_chars_per_word", 0), 1 << 62),
        skip=rules.skip,
        prefix=rules.prefix,
        drops_spaces=rules.drops_spaces,
        marks_spaces=rules.has_metaspace,
        splits_at_marker=rules.splits_at_marker,
        collapses=rules.collapses,
        strips=rules.strips,
    )


def _trie(keys: list[str], roots: Ints) -> tuple[Any, Any, Ints]:
    """The model's `codes` and `cells`, and the node at which each key ends."""
    points = _code_points("".join(keys))
    counts = np.bincount(points)
    alphabet = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    require(len(alphabet))
    codes = np.zeros(0x110000, np.int32)
    codes[alphabet] = np.arange(len(alphabet)) + 1
    offsets = offsets_of(np.fromiter(map(len, keys), np.int64, len(keys)))
    ends, edges = np.empty(len(keys), np.int64), _empty_table(len(points))
    count = kernels.fill_trie(edges, codes[points], offsets, roots, ends)
    require(count < kernels.LIMIT)
    edges = np.sort(edges[edges >= 0])
    fields = [edges >> shift & kernels.LIMIT - 1 for shift in (42, 21, 0)]
    places, size, used = np.arange(count), count + len(alphabet), -1
    while used < 0:
        size *= 2
        cells = np.zeros((size, 4), np.int32)
        cells[:, 0] = -1
        used = kernels.place_nodes(cells, places, *fields, len(alphabet) + 1)
    return codes, cells[:used].copy(), places[ends]


def _empty_table(entries: int) -> Ints:
    return np.full(1 << (2 * entries + 1).bit_length(), -1, np.int64)


def _code_points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le"), np.int32).copy()
