"""Rows of a batch as text: what is masked, what has loss, and at which positions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby, pairwise
from typing import Any

import numpy as np
from rich.text import Text

from tokenmill.core.files import StrPath
from tokenmill.core.text import printable
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.loader import Loader
from tokenmill.loader.source import Piece
from tokenmill.objectives.base import Objective
from tokenmill.tokenizers.base import Tokenizer

LOSS, MASK, NOTE = "green", "bold magenta", "dim"
_SHOWN_ORIGINS = 4
Row = Mapping[str, Any]


def preview(
    corpus: Corpus | StrPath, objective: Objective, *, rows: int = 2, step: int = 1, seed: int = 0
) -> Text:
    """The batch of `step`, as text for `rich.print`; `str` of it has no colours."""
    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    loader = Loader(corpus, objective, batch_size=rows, seed=seed, world_size=1)
    own = getattr(objective, "tokenizer", None)
    pen = _Pen(own(corpus) if own and corpus.tokenizer else corpus.tokenizer)
    pen.masks.update(getattr(objective, "sentinel_ids", None) or ())
    batch = loader.batch_at(step)
    legend = ("«has loss»", LOSS), "  ", ("[position, mask]", MASK), "  ", ("notes", NOTE)
    lines = [Text.assemble(*legend)]
    for number, pieces in enumerate(loader.trace(step)):
        row = {key: values[number] for key, values in batch.items()}
        lines += [Text(), Text(_heading(number, row, objective, pieces), "bold")]
        lines += _LINES[layout_of(row)](pen, row)
    return Text("\n").join(lines)


def _origin(piece: Piece) -> str:
    if piece.path is None:
        return f"document {piece.document}"
    return f"{piece.path.removeprefix(os.getcwd() + os.sep)}:{piece.line}"


def _heading(number: int, row: Row, objective: Any, pieces: Sequence[Piece]) -> str:
    facts = [f"{len(row['input_ids'])} wide", f"{np.count_nonzero(row['loss_mask'])} with loss"]
    if "mode" in row:
        facts.append(f"{objective.MODES[row['mode']]} mode")
    facts += [word for key, word in (("reset", "reset"), ("is_random", "swapped")) if row.get(key)]
    origins = list(dict.fromkeys(map(_origin, pieces)))
    if (more := len(origins) - _SHOWN_ORIGINS) > 0:
        origins[_SHOWN_ORIGINS:] = [f"{more} more"]
    return printable(f"Row {number}: {', '.join(facts)}; from {', '.join(origins) or 'padding'}")


def mask_ids(tokenizer: Tokenizer) -> set[int]:
    ids = tokenizer.special_ids
    masks = {ids[role] for role in ("mask", "gmask", "smask", "dblock") if role in ids}
    for spelling, first in (("<extra_id_{}>", 0), ("[MASK{}]", 1)):  # Sentinels.
        for number in count(first):
            if (found := tokenizer.token_to_id(spelling.format(number))) is None:
                break
            masks.add(found)
    return masks


class _Pen:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.masks = mask_ids(tokenizer) if tokenizer else set()

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None or max(ids, default=0) >= self._tokenizer.vocab_size:
            return " ".join(map(str, ids))
        return self._tokenizer.decode(ids)

    def words(self, ids: Any, start: int = 0, stop: int | None = None) -> str:
        """The text of a stretch, with the space that the token before it calls for."""
        before, own = ids[max(start - 1, 0) : start].tolist(), ids[start:stop].tolist()
        lead, both = self._decode(before), self._decode(before + own)
        text = both[len(lead) :] if both.startswith(lead) else self._decode(own)
        return printable(text).replace("\n", "\\n").replace("\t", "\\t")

    def with_loss(self, ids: Any, loss: Any) -> Text:
        line = Text()
        for start, stop in _runs(loss != 0):
            words = self.words(ids, start, stop)
            line.append(*((f"«{words}»", LOSS) if loss[start] else (words, None)))
        return line

    def with_masks(self, ids: Any, positions: Any, masked: Any) -> Text:
        line = Text()
        for start, stop in _runs(masked):
            if not masked[start]:
                line.append(self.words(ids, start, stop))
                continue
            for at in range(start, stop):
                line.append(f" [{positions[at]}, {self.words(ids[at : at + 1]).strip()}]", MASK)
        return line


def _runs(values: Any) -> list[tuple[int, int]]:
    sizes = [len(list(run)) for _, run in groupby(values.tolist())]
    return list(pairwise(np.cumsum([0, *sizes]).tolist()))


def _span(positions: Any) -> str:
    first, last = positions[0], positions[-1]
    return f"{first}" if first == last else f"{first}-{last}"


def _noted(note: str, *parts: Text | str | tuple[str, str]) -> Text:
    return Text.assemble((f"{note}: ", NOTE), *parts)


def _real_length(row: Row, ids: str = "input_ids") -> int:
    """Padding lies last, and repeats one id without loss."""
    last = row[ids][-1]
    real = np.flatnonzero((row[ids] != last) | (row["loss_mask"] != 0))
    return int(real[-1]) + 1 if len(real) else 0


def layout_of(row: Row) -> str:
    if "decoder_input_ids" in row:
        return "encoder and decoder"
    if "sep" in row and row["position_ids"].ndim == 2 and row["position_ids"][1].any():
        return "two parts"
    return "masked" if "sep" in row or "token_type_ids" in row else "causal"


def _causal(pen: _Pen, row: Row) -> Iterator[Text]:
    """A line for each segment: its first input, then the targets."""
    length = _real_length(row)
    for start, stop in _runs(row.get("segment_ids", np.arange(len(row["targets"])) < length)):
        if start >= length:
            yield _noted("padding", f"{stop - start} tokens")
            continue
        ids = np.append(row["input_ids"][start:stop], row["targets"][stop - 1])
        loss = np.append(0, row["loss_mask"][start:stop])
        shown = len(ids) - (loss[-1] == 0)
        note = f"positions {_span(row['position_ids'][start:stop])}"
        yield _noted(note, pen.with_loss(ids[:shown], loss[:shown]))


def _masked(pen: _Pen, row: Row) -> Iterator[Text]:
    length = int(row["sep"] if "sep" in row else row["attention_mask"].sum())
    positions = np.atleast_2d(row["position_ids"])[0]
    loss = row["loss_mask"][:length]
    yield _noted("inputs", pen.with_masks(row["input_ids"], positions, loss != 0))
    yield _noted("targets", pen.with_loss(row["targets"], loss))


def _encoder_and_decoder(pen: _Pen, row: Row) -> Iterator[Text]:
    length = int(row["sep"] if "sep" in row else row["attention_mask"].sum())
    inputs, answer = row["input_ids"][:length], _real_length(row, "targets")
    positions = np.atleast_2d(row["position_ids"])[0]
    masked = np.isin(inputs, list(pen.masks))
    yield _noted("encoder", pen.with_masks(inputs, positions, masked))
    yield _noted("decoder", pen.with_loss(row["targets"], row["loss_mask"][:answer]))


def _two_parts(pen: _Pen, row: Row) -> Iterator[Text]:
    ids, (positions, blocks), sep = row["input_ids"], row["position_ids"], int(row["sep"])
    end = int(np.flatnonzero(blocks)[-1]) + 1
    masked = np.isin(ids[:sep], list(pen.masks)) | np.isin(positions[:sep], positions[sep:end])
    yield _noted("Part A", pen.with_masks(ids, positions, masked))
    opens = (blocks[1:end] < blocks[: end - 1]) | (ids[1:end] == ids[sep])
    starts = {sep, *(np.flatnonzero(opens | (np.diff(positions[:end]) != 0)) + 1).tolist()}
    for start, stop in pairwise([*sorted(at for at in starts if at >= sep), end]):
        block = slice(start, stop)
        where = f"position {_span(positions[block])}, block positions {_span(blocks[block])}"
        targets = pen.with_loss(row["targets"][block], row["loss_mask"][block])
        yield _noted(f"Part B, {where}", pen.words(ids[block]), (" | ", NOTE), targets)


_LINES = {
    "causal": _causal,
    "masked": _masked,
    "encoder and decoder": _encoder_and_decoder,
    "two parts": _two_parts,
}
