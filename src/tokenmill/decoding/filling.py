"""GLM's blank filling: the prompt is Part A, and each blank becomes a block of Part B."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenmill.core.errors import ConfigError
from tokenmill.decoding.continuation import (
    Context,
    Decoder,
    joined_text,
    require_known,
    without_end,
)
from tokenmill.models.base import LanguageModel
from tokenmill.tokenizers.base import Tokenizer

_TASK_MASKS = {"gmask": "[gMASK]", "smask": "[sMASK]"}
_MASK = re.compile(r"\s*\[[gs]?MASK\]")  # It swallows white space, which the model writes itself.


@dataclass(frozen=True)
class _Blank:
    index: int  # In the prompt's ids.
    opener: int
    position: int


@dataclass
class _Prompt:
    texts: list[str]  # Before, between and after the blanks.
    pieces: list[list[int]]  # One for each id. A blank's becomes its filling.
    blanks: list[_Blank]
    context: Context
    finished: bool = True


class Filler:
    """`objective` holds the settings of the `BlankInfilling` that the model was trained with."""

    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, objective: Mapping[str, Any]
    ) -> None:
        for layout in ("masked_lm", "encoder_decoder"):
            if objective.get(layout):
                raise ConfigError(f"the model was trained with {layout}, so it writes no text.")
        self._ids = ids = tokenizer.special_ids
        size = decoder.model.vocab_size
        if any(ids.get(role, size) >= size for role in ("cls", "mask", "sop", "eop", "eos")):
            raise ConfigError(
                "the tokenizer lacks the commands that this GLM was trained with. Name one that "
                "has them, as in --tokenizer glm:google-bert/bert-base-uncased."
            )
        self._decoder, self._tokenizer, self._objective = decoder, tokenizer, objective
        self._task_mask = objective.get("task_mask", False) and ids.get("gmask", size) < size

    def fill(
        self, prompts: Sequence[str], limit: int, generators: Sequence[torch.Generator]
    ) -> list[tuple[str, bool]]:
        """Each prompt with its blanks filled from the left, and whether all of them ended."""
        rows = [self._laid_out(prompt) for prompt in prompts]
        if not self._objective.get("no_block_position"):  # Block positions end with their table.
            limit = min(limit, (self._decoder.model.position_limit or limit + 1) - 1)
        ends = self._ids["eop"], self._ids["eos"]
        for turn in range(max(len(row.blanks) for row in rows)):
            active = [number for number, row in enumerate(rows) if turn < len(row.blanks)]
            contexts = [_opened(rows[n].context, rows[n].blanks[turn]) for n in active]
            found = self._decoder.extend(contexts, ends, limit, [generators[n] for n in active])
            for number, context, filling in zip(active, contexts, found, strict=True):
                row = rows[number]
                row.pieces[row.blanks[turn].index] = without_end(filling)
                row.finished &= filling.finished
                row.context = context
                for token in without_end(filling):
                    row.context = self._within_table(row.context.extended(token))
        return [(self._text(row), row.finished) for row in rows]

    def _text(self, row: _Prompt) -> str:
        text = row.texts[0]
        for blank, after in zip(row.blanks, row.texts[1:], strict=True):
            before = [token for piece in row.pieces[: blank.index] for token in piece]
            filled = joined_text(self._tokenizer, text, before, row.pieces[blank.index])
            text = filled + after if filled else after.lstrip()
        return text

    def _within_table(self, context: Context) -> Context:
        """The last token of a filling that the table cut short has no block position to be at."""
        assert context.positions is not None
        limit = self._decoder.model.position_limit
        if limit is None or context.positions[-1][1] < limit:
            return context
        return replace(context, ids=context.ids[:-1], positions=context.positions[:-1])

    def _laid_out(self, prompt: str) -> _Prompt:
        special = self._ids
        for spelling in () if self._task_mask else _TASK_MASKS.values():
            if spelling in prompt:
                raise ConfigError(f"the model was trained without {spelling}. Write [MASK].")
        masks = {special[role] for role in ("mask", *(_TASK_MASKS if self._task_mask else ()))}
        ids = self._tokenizer.encode(prompt)
        if appended := masks.isdisjoint(ids):
            ids.append(special["gmask" if self._task_mask else "mask"])
        suffix = self._task_mask and ids[-1] == special["gmask"]
        part_a = [special["cls"], *ids] + ([] if suffix else [special["eos"]])
        room = self._decoder.model.config.max_positions
        if room is not None and len(part_a) >= room:
            raise ConfigError(
                f"the prompt takes {len(part_a)} positions with its commands, and the model has "
                f"room for {room - 1}. Shorten it."
            )
        require_known(part_a, self._decoder.model.vocab_size)
        blanks = [_Blank(i, special["sop"], i + 1) for i, id_ in enumerate(ids) if id_ in masks]
        texts = _MASK.split(prompt) + [""] * appended
        if len(texts) != len(blanks) + 1:
            raise ConfigError("the prompt spells a mask in another way. Write each as [MASK].")
        if self._objective.get("sentinel_token"):
            for turn, blank in enumerate(blanks[: len(blanks) - (suffix or appended)]):
                mask, opener = self._sentinel(turn)
                blanks[turn] = _Blank(blank.index, opener, self._objective["seq_length"])
                if ids[blank.index] == special["mask"]:
                    part_a[blank.index + 1] = mask
        positions = [(position, 0) for position in range(len(part_a))]
        step = 0 if self._objective.get("no_block_position") else 1
        context = Context(part_a, positions, len(part_a), step)
        return _Prompt(texts, [[id_] for id_ in ids], blanks, context)

    def _sentinel(self, turn: int) -> tuple[int, int]:
        if turn == 0:
            return self._ids["mask"], self._ids["sop"]
        mask, opener = map(
            self._tokenizer.token_to_id, (f"[MASK{turn}]", f"<|startofpiece{turn}|>")
        )
        if mask is None or opener is None:
            raise ConfigError(f"the model has sentinels for {turn} blanks. Write no more.")
        return mask, opener


def _opened(context: Context, blank: _Blank) -> Context:
    positions = [*(context.positions or ()), (blank.position, 1)]
    return replace(context, ids=[*context.ids, blank.opener], positions=positions)


@torch.no_grad()
def unmasked(model: LanguageModel, tokenizer: Tokenizer, prompt: str) -> str:
    """`prompt` with a masked model's likeliest token for each mask, from the left."""
    (before, after), mask = tokenizer.template(), tokenizer.special_ids.get("mask")
    spelling = "" if mask is None else tokenizer.decode([mask])
    if not spelling or spelling not in prompt:
        raise ConfigError(f"this model only fills blanks. Put {spelling or 'one'} in the prompt.")
    texts, ids = prompt.split(spelling), [*before, *tokenizer.encode(prompt), *after]
    text, device = texts[0].rstrip(), model.output_weight.device
    for at, following in zip([n for n, x in enumerate(ids) if x == mask], texts[1:], strict=True):
        logits = model(torch.tensor([ids], device=device))[0, at, : tokenizer.vocab_size].cpu()
        logits[list(tokenizer.control_ids)] = -torch.inf
        ids[at] = int(logits.argmax())
        text = joined_text(tokenizer, text.rstrip(), ids[len(before) : at], [ids[at]]) + following
    return text
