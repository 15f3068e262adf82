"""GLM as one would first write it in torch: a dense mask, and logits at every position."""

import torch
from torch import nn
from torch.nn import functional


class PlainBlock(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.out = nn.Linear(hidden, hidden)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU("tanh"),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, states: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv, attn_mask=visible)
        states = states + self.out(mixed.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class PlainGLM(nn.Module):
    def __init__(self, vocab_size: int, length: int, layers: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(length + 1, hidden)
        self.block_positions = nn.Embedding(length + 1, hidden)
        self.blocks = nn.ModuleList(PlainBlock(hidden, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(hidden)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, batch) -> torch.Tensor:
        """The mean loss of a batch of `BlankInfilling`."""
        positions, block_positions = batch.position_ids.unbind(1)
        states = self.tokens(batch.input_ids)
        states = states + self.positions(positions) + self.block_positions(block_positions)
        places = torch.arange(states.shape[1])
        visible = (places <= places[:, None]) | (places < batch.sep[:, None, None, None])
        for block in self.blocks:
            states = block(states, visible)
        logits = functional.linear(self.norm(states), self.tokens.weight).flatten(0, 1)
        losses = functional.cross_entropy(logits, batch.targets.flatten(), reduction="none")
        return (losses * batch.loss_mask.flatten()).sum() / batch.loss_mask.sum()
