"""Joins a document's parts into one sequence, with a loss mask."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.prepare.selection import Texts
from tokenmill.tokenizers.base import Encode, Encoded

Decode = Callable[[Tokens], str]


def joined(source: Texts, parts: Encoded) -> tuple[Encoded, Bytes]:
    """Each part keeps the ids that it has alone."""
    tokens = {at: [part.token] for at, part in enumerate(source.parts) if part.token is not None}
    if tokens:
        parts = parts.replacing(list(tokens), Encoded.from_lists(list(tokens.values())))
    bounds = offsets_of(parts.lengths)[offsets_of(source.per_document)]
    return Encoded(parts.ids, np.diff(bounds)), _mask(source, parts.lengths)


def as_whole_texts(source: Texts, encode: Encode, decode: Decode) -> tuple[Encoded, Bytes]:
    """Each document gets the ids of its whole text. A token across an edge has loss."""
    spans = [slice(*edges) for edges in pairwise(offsets_of(source.per_document).tolist())]
    wholes = encode(["".join(source.texts[span]) for span in spans])
    parts = encode(list(source.texts))
    lengths, offsets = parts.lengths.copy(), offsets_of(parts.lengths)
    for span, whole in zip(spans, wholes.rows(), strict=True):
        if not np.array_equal(whole, parts.ids[offsets[span.start] : offsets[span.stop]]):
            starts = encode(list(accumulate(source.texts[span]))).rows()
            ends = [
                _end(whole, ids, part.loss, decode)
                for ids, part in zip(starts, source.parts[span], strict=True)
            ]
            lengths[span] = np.diff(np.maximum.accumulate([0, *ends]))
    return wholes, _mask(source, lengths)


def _end(whole: Tokens, start: Tokens, loss: bool, decode: Decode) -> int:
    """Where in `whole` a part ends, given the ids of the text up to there."""
    differ = np.flatnonzero(whole[: len(start)] != start[: len(whole)])
    if not len(differ):
        return min(len(start), len(whole))
    first = end = int(differ[0])
    rest = decode(start[first:])  # The part's last characters, which `whole` cuts otherwise.
    while end < len(whole):
        so_far = decode(whole[first : end + 1]).rstrip("\ufffd")  # Half a character is no misfit.
        if not rest.startswith(so_far):
            break
        end += 1
        if decode(whole[first:end]) == rest:
            return end
    return min(end + loss, len(whole))


def _mask(source: Texts, lengths: Ints) -> Bytes:
    return np.repeat(np.array([part.loss for part in source.parts], np.uint8), lengths)


def ends_with_loss(source: Texts) -> Bytes:
    """For each document, whether its last part has loss: then so has its end token."""
    pairs = zip(source.per_document.cumsum().tolist(), source.per_document.tolist(), strict=True)
    return np.array([count > 0 and source.parts[stop - 1].loss for stop, count in pairs], np.uint8)
