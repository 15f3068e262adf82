"""A row of a batch token by token: each one's text, whether it is masked, and where its loss is."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tokenmill.loader.preview import Row, layout_of, mask_ids
from tokenmill.loader.source import Piece
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.spelling import token_bytes

_known: dict[str, tuple[list[bytes] | None, set[int]]] = {}


def _tables(tokenizer: Tokenizer) -> tuple[list[bytes] | None, set[int]]:
    if (key := tokenizer.fingerprint) not in _known:
        _known[key] = token_bytes(tokenizer), mask_ids(tokenizer)
    return _known[key]


def token_texts(tokenizer: Tokenizer | None, ids: Iterable[int]) -> list[str]:
    """A character of several tokens is with its last. An id without a text shows as its number."""
    spellings = _tables(tokenizer)[0] if tokenizer else None
    decoder, texts = codecs.getincrementaldecoder("utf-8")("replace"), []
    for number in ids:
        if tokenizer is None or not 0 <= number < tokenizer.vocab_size:
            texts.append(f"{number} ")
        elif spellings and spellings[number]:
            texts.append(decoder.decode(spellings[number]))
        else:
            texts.append(tokenizer.decode([number]))
    if texts:
        texts[-1] += decoder.decode(b"", final=True)  # Part of a character.
    return texts


def row_parts(
    row: Row, pieces: Sequence[Piece], tokenizer: Tokenizer | None, losses: Any = None
) -> list[dict[str, Any]]:
    """Each has a `title`, the number of its `piece` if it is one, and for each token its `text`,
    its `role` ("target", "mask" or "input") and, given the row's `losses`, its `loss`.
    """
    masks, parts = _tables(tokenizer)[1] if tokenizer else set(), []
    for title, piece, ids, places in _STRETCHES[layout_of(row)](row, pieces):
        counts = (places >= 0) & (row["loss_mask"][places] != 0)
        roles = np.where(counts, "target", np.where(np.isin(ids, list(masks)), "mask", "input"))
        part: dict[str, Any] = {
            "title": title,
            "piece": piece,
            "text": token_texts(tokenizer, ids.tolist()),
        }
        part["role"] = roles.tolist()
        if losses is not None:
            own = zip(losses[places].tolist(), counts.tolist(), strict=True)
            part["loss"] = [round(loss, 3) if counted else None for loss, counted in own]
        parts.append(part)
    return parts


# A title, a piece's number, ids, and for each id the place of its loss, or -1.
_Stretches = Iterator[tuple[str, int | None, Any, Any]]


def _read(title: str, ids: Any) -> tuple[str, None, Any, Any]:
    return title, None, ids, np.full(len(ids), -1)


def _predicted(title: str, row: Row, start: int, stop: int) -> tuple[str, None, Any, Any]:
    return title, None, row["targets"][start:stop], np.arange(start, stop)


def _causal(row: Row, pieces: Sequence[Piece]) -> _Stretches:
    targets, start = row["targets"], 0
    ids = np.append(row["input_ids"], targets[-1])

    def ends_apart(at: int) -> bool:
        """In streams, a document's last target is the end token, and not what follows it."""
        return 0 < at < len(ids) and row["loss_mask"][at - 1] and targets[at - 1] != ids[at]

    for number, piece in enumerate(pieces):
        stop = min(start + piece.stop - piece.start, len(ids))
        own, places = ids[start:stop], np.arange(start, stop) - 1
        if ends_apart(start):
            places[0] = -1
        if ends_apart(stop):
            own, places = np.append(own, targets[stop - 1]), np.append(places, stop - 1)
        yield "", number, own, places
        start = stop


def _length(row: Row) -> int:
    return int(row["sep"] if "sep" in row else row["attention_mask"].sum())


def _masked(row: Row, pieces: Sequence[Piece]) -> _Stretches:
    yield _read("Input", row["input_ids"][: _length(row)])
    yield _predicted("Targets", row, 0, _length(row))


def _encoder_and_decoder(row: Row, pieces: Sequence[Piece]) -> _Stretches:
    yield _read("Encoder", row["input_ids"][: _length(row)])
    yield _predicted("Decoder", row, 0, len(np.trim_zeros(row["loss_mask"], "b")))


def _two_parts(row: Row, pieces: Sequence[Piece]) -> _Stretches:
    yield _read("Part A", row["input_ids"][: _length(row)])
    yield _predicted("Part B", row, _length(row), len(np.trim_zeros(row["position_ids"][1], "b")))


_STRETCHES = {
    "causal": _causal,
    "masked": _masked,
    "encoder and decoder": _encoder_and_decoder,
    "two parts": _two_parts,
}
