"""Drawing tokens from a language model."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from tokenmill.core.keys import derive_key
from tokenmill.models.base import LanguageModel


@torch.no_grad()
def sample_tokens(
    model: LanguageModel,
    prompt: list[int],
    vocab_size: int,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[int]:
    """Tokens without end, each from as much of the text before it as the model has room for."""
    generator = torch.Generator().manual_seed(derive_key(seed, "generate"))
    ids = list(prompt)
    weight = model.output_weight[:vocab_size]  # A padded vocabulary has ids with no text.
    while True:
        window = torch.tensor([ids[-(model.config.max_positions or 0) :]], device=weight.device)
        logits = (weight @ model.hidden_states(window)[0, -1]).cpu().double()
        scores, tokens = logits.topk(min(top_k or len(logits), len(logits)))
        choice = 0
        if temperature > 0:
            chances = ((scores - scores[0]) / temperature).softmax(0)
            choice = int(torch.multinomial(chances, 1, generator=generator))
        ids.append(int(tokens[choice]))
        yield ids[-1]
