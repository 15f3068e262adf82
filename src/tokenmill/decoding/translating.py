"""Beam search with an encoder-decoder of Lingvo's layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenmill.decoding.beams import BeamSearch, beam_search
from tokenmill.decoding.continuation import without_end
from tokenmill.models.translator import Translator
from tokenmill.tokenizers.base import Tokenizer

# GNMT's weights for length and coverage.
SEARCH = BeamSearch(num_hyps_per_beam=4, length_normalization=0.2, coverage_penalty=0.2)
_AT_ONCE = 64


def source_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return [*text_ids(tokenizer, text), tokenizer.special_ids["eod"]]


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_reference([text], literal=True).ids.tolist()


@torch.no_grad()
def translate(
    model: Translator,
    tokenizer: Tokenizer,
    sources: Sequence[Any],
    search: BeamSearch = SEARCH,
    limit: int | None = None,
) -> list[str]:
    """Each source is a text or frames. Without a `limit`, twice its length and ten is the most."""
    rows = [torch.tensor(source_ids(tokenizer, x) if isinstance(x, str) else x) for x in sources]
    order, texts = sorted(range(len(rows)), key=lambda n: len(rows[n])), [""] * len(rows)
    for start in range(0, len(order), _AT_ONCE):
        numbers = order[start : start + _AT_ONCE]
        found = _search(model, [rows[n] for n in numbers], tokenizer, search, limit)
        for number, ids in zip(numbers, found, strict=True):
            texts[number] = tokenizer.decode(ids).strip()
    return texts


def _search(
    model: Translator,
    rows: list[Tensor],
    tokenizer: Tokenizer,
    search: BeamSearch,
    limit: int | None,
) -> list[list[int]]:
    lengths, device = [len(row) for row in rows], model.softmax.weight.device
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    around = model.encode(pad_sequence(rows, batch_first=True).to(device), real.to(device))

    def step(last: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        around.reorder(parents.to(device))
        log_probs = model.softmax(model.decode(last[:, None].to(device), around))
        assert around.attention is not None
        return log_probs[:, 0, : tokenizer.vocab_size].cpu(), around.attention[:, 0].cpu()

    end, most = tokenizer.special_ids["eod"], limit or 2 * max(lengths) + 10
    found = beam_search(step, [end] * len(rows), [end], most, search, source_lengths=lengths)
    return [without_end(each[0]) for each in found]
