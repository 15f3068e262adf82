"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.core.config import require
from tokenmill.core.errors import require_whole
from tokenmill.core.keys import derive_key


def seeded_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_key(seed, "generate"))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.8  # 0 always takes the likeliest token.
    top_k: int | None = 40  # None or 0 keeps all.
    top_p: float | None = (
        None  # Of those, the fewest with more probability. None, 0 or 1 keeps all.
    )

    def __post_init__(self) -> None:
        temperature = self.temperature
        require(0 <= temperature < math.inf, "temperature", temperature, "0 or more")
        require_whole(0, top_k=self.top_k or 0)
        require(0 <= (self.top_p or 0) <= 1, "top_p", self.top_p, "a number from 0 to 1")

    def probabilities(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that can be drawn from `logits` [vocabulary], and their probabilities."""
        if self.temperature == 0:
            return logits.argmax()[None], torch.ones(1, dtype=torch.float64)
        scores, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((scores.double() - scores[0]) / self.temperature).softmax(0)
        if self.top_p and self.top_p < 1:
            kept = int((probabilities.cumsum(0) <= self.top_p).sum()) + 1
            tokens, probabilities = tokens[:kept], probabilities[:kept] / probabilities[:kept].sum()
        return tokens, probabilities

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        tokens, probabilities = self.probabilities(logits)
        return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
