"""Extending token ids with a language model, by sampling or by beams, through its cache."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.decoding.beams import BeamSearch, Hypothesis, beam_search
from tokenmill.decoding.sampling import Sampling
from tokenmill.models.base import LanguageModel
from tokenmill.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Context:
    """What a model has read. The first `sep` of its `ids` are a source, or GLM's Part A."""

    ids: list[int]
    positions: list[tuple[int, int]] | None = None  # Each token's position and block position.
    sep: int = 0
    block_step: int = 1  # What each new token adds to the block position.

    def extended(self, token: int) -> Context:
        if self.positions is None:
            return Context([*self.ids, token], sep=self.sep)
        position, block = self.positions[-1]
        positions = [*self.positions, (position, block + self.block_step)]
        return replace(self, ids=[*self.ids, token], positions=positions)


class CachedSteps:
    """A `Step` for `beam_search`. The first call reads each whole context, whose last id it gets.

    Ids from `vocab_size` on only pad the vocabulary: they have no text, and get no probability.
    """

    def __init__(self, model: LanguageModel, contexts: Sequence[Context], vocab_size: int) -> None:
        self._model, self._contexts = model, contexts
        # GPT-2's logits lie near -100, where bf16 has steps of 0.5.
        self._weight, self._vocab_size = model.output_weight[:vocab_size].detach(), vocab_size
        self._weight = self._weight if model.gives_logits else self._weight.float()
        self._memory = model.new_memory(cache=True)

    @torch.no_grad()
    def __call__(self, last: Tensor, parents: Tensor) -> tuple[Tensor, None]:
        order, memory, limit = parents.tolist(), self._memory, self._model.position_limit
        contexts = [self._contexts[row] for row in order]
        if memory.size:
            contexts = [c.extended(t) for c, t in zip(contexts, last.tolist(), strict=True)]
        read = contexts
        texts = (c for c in contexts if c.positions is None and not c.sep)
        if limit is not None and any(len(context.ids) > limit for context in texts):
            # Dropping a text's start moves every position, which outdates the cache.
            read = [Context(context.ids[-limit:]) for context in contexts]
            memory.reset()
        elif order != list(range(len(self._contexts))):
            memory.reorder(parents.to(self._weight.device))
        self._contexts = contexts
        hidden = self._read(read, 1 if memory.size else max(len(c.ids) for c in read))
        logits = hidden.float() if self._model.gives_logits else hidden.float() @ self._weight.T
        log_probs = logits[:, : self._vocab_size].log_softmax(1).cpu()
        if log_probs.isnan().any():
            raise DataError("the model's logits are not finite. Use an earlier checkpoint.")
        return log_probs, None

    def _read(self, contexts: Sequence[Context], width: int) -> Tensor:
        """The final state after the last `width` tokens of each. Short rows pad on the left."""
        ids = torch.zeros(len(contexts), width, dtype=torch.long)
        positions, segments = ids.new_zeros(len(ids), width, 2), torch.zeros_like(ids)
        seps = ids.new_zeros(len(ids))
        for row, context in enumerate(contexts):
            start = max(len(context.ids) - width, 0)
            padding = max(width - len(context.ids), 0)
            ids[row, padding:] = torch.tensor(context.ids[start:])
            segments[row, padding:] = 1
            if context.positions is None:
                positions[row, padding:, 0] = torch.arange(start, len(context.ids))
            else:
                positions[row, padding:] = torch.tensor(context.positions[start:])
            seps[row] = 0 if start or not context.sep else padding + context.sep
        two_axes = contexts[0].positions is not None and self._model.position_axes == 2
        device = self._weight.device
        return self._model.hidden_states(
            ids.to(device),
            position_ids=(positions.transpose(1, 2) if two_axes else positions[..., 0]).to(device),
            segment_ids=None if segments.all() else segments.to(device),
            sep=seps.to(device) if seps.any() else None,
            memory=self._memory,
        )[:, -1]


@dataclass(frozen=True)
class Decoder:
    model: LanguageModel
    vocab_size: int  # The tokenizer's.
    method: Sampling | BeamSearch

    def extend(
        self,
        contexts: Sequence[Context],
        ends: Collection[int],
        limit: int,
        generators: Sequence[torch.Generator],
    ) -> list[Hypothesis]:
        """Up to `limit` new tokens for each context, which draws from its own generator."""
        step = CachedSteps(self.model, contexts, self.vocab_size)
        last = [context.ids[-1] for context in contexts]
        ends = {end for end in ends if end < min(self.vocab_size, self.model.vocab_size)}
        if isinstance(self.method, BeamSearch):
            return [found[0] for found in beam_search(step, last, ends, limit, self.method)]
        drawn: list[list[int]] = [[] for _ in contexts]
        totals = [0.0] * len(contexts)
        active = parents = list(range(len(contexts)))
        while active and len(drawn[active[0]]) < limit:
            log_probs, _ = step(torch.tensor(last), torch.tensor(parents))
            for number, row in zip(active, log_probs, strict=True):
                drawn[number].append(self.method.draw(row, generators[number]))
                totals[number] += float(row[drawn[number][-1]])
            parents = [row for row, number in enumerate(active) if drawn[number][-1] not in ends]
            active = [active[row] for row in parents]
            last = [drawn[number][-1] for number in active]
        return [Hypothesis(ids, x, ids[-1] in ends) for ids, x in zip(drawn, totals, strict=True)]


def without_end(found: Hypothesis) -> list[int]:
    return found.ids[:-1] if found.finished else found.ids


def joined_text(tokenizer: Tokenizer, text: str, ids: list[int], new: list[int]) -> str:
    """`text`, whose tokens are `ids`, and then the text of the tokens `new`.

    Decoding `ids` would not give `text` back: a tokenizer may fold case, width and white space.
    """
    # A token's text can depend on the one before it.
    start, whole = tokenizer.decode(ids), tokenizer.decode(ids + new)
    added = whole[len(start) :] if whole.startswith(start) else tokenizer.decode(new)
    has_its_space = text[-1:].isspace() and not start[-1:].isspace()
    return text + (added.removeprefix(" ") if has_its_space else added)


def require_known(ids: Sequence[int], vocab_size: int) -> None:
    if max(ids) >= vocab_size:
        raise ConfigError(
            f"the prompt has the id {max(ids)}, beyond the model's vocabulary of {vocab_size}. "
            "Use the tokenizer that the model was trained with."
        )
