"""Log-likelihoods of many requests, with the tokens that they share computed once.

Requests that begin alike make a tree, whose nodes lie in one row, each after its parent. A node
sees only its ancestors. Logits are taken only at the nodes that predict a target.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.errors import DataError
from tokenmill.core.progress import StatusLine
from tokenmill.core.ranks import Ranks, Share
from tokenmill.evaluate.requests import Scored
from tokenmill.models.base import LanguageModel
from tokenmill.models.products import linear
from tokenmill.models.transformer import Transformer

_log = logging.getLogger(__name__)
_CPU_TOKENS, _DEVICE_TOKENS = 1024, 16384  # In a batch.
_CPU_LOGITS, _DEVICE_LOGITS = 1 << 20, 1 << 27  # Held at once. A CPU's stay in its cache.
_MOST_NODES = 8192  # A tree's mask is their square.
_MOST_PADDING = 1.1


@dataclass
class _Tree:
    sep: int
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    # For each target: its request, the node that predicts it, and its id.
    requests: list[int] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)

    def ends(self) -> list[int]:
        """For each node, the place after its last descendant."""
        ends, open_nodes = [len(self.ids)] * len(self.ids), list[int]()
        for node, depth in enumerate(self.depths):
            while len(open_nodes) > depth:
                ends[open_nodes.pop()] = node
            open_nodes.append(node)
        return ends


def _trees(requests: Sequence[Scored], model: LanguageModel) -> Iterator[_Tree]:
    """In sorted order, a request joins the last one's tree if that saves more than it costs."""
    # Transformer-XL's attention goes by places in the row, and an LSTM has none.
    branches = isinstance(model, Transformer) and not model.biases_scores
    # A token costs as much in the matrices as attending to this many others does.
    token_cost = 6 * model.output_weight.shape[1]
    tree, path, last = None, list[int](), Scored([], [])
    for number in sorted(range(len(requests)), key=lambda n: requests[n].fed):
        fed, targets, sep = request = requests[number]
        shared = _common_length(fed, last.fed)
        if sep != last.sep or shared < sep or not (branches or shared == len(last.fed)):
            shared = 0  # All of Part A sees its end.
        new, size = len(fed) - shared, len(tree.ids) if tree else 0
        if not tree or shared * token_cost <= 2 * new * size or (new and size + new > _MOST_NODES):
            if tree:
                yield tree
            tree, shared = _Tree(sep), 0
        path[shared:] = range(len(tree.ids), len(tree.ids) + len(fed) - shared)
        tree.ids += fed[shared:]
        tree.depths += range(shared, len(fed))
        tree.requests += [number] * len(targets)
        tree.nodes += path[-len(targets) :]
        tree.targets += targets
        last = request
    if tree:
        yield tree


def _common_length(one: list[int], other: list[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _batches(trees: Iterator[_Tree], budget: int) -> list[list[_Tree]]:
    """The longest first, so that a lack of memory shows at once."""
    batches: list[list[_Tree]] = []
    tokens = 0
    for tree in sorted(trees, key=lambda tree: -len(tree.ids)):
        padded = (len(batches[-1]) + 1) * len(batches[-1][0].ids) if batches else 0
        if not 0 < padded <= min(budget, _MOST_PADDING * (tokens + len(tree.ids))):
            batches.append([])
            tokens = 0
        batches[-1].append(tree)
        tokens += len(tree.ids)
    return batches


@dataclass(frozen=True)
class TreeScorer:
    """`probe` calls a function with the model. Each replica of `share` takes some batches."""

    model: LanguageModel
    device: torch.device
    block_step: int
    probe: Callable[[Callable[[LanguageModel], Any]], Any] | None = None
    share: Share = field(default_factory=lambda: Share(0, 1))
    ranks: Ranks = field(default_factory=Ranks)

    @torch.no_grad()
    def __call__(self, requests: Sequence[Scored], title: str) -> list[tuple[float, bool]]:
        """For each request, its targets' summed log-probability and whether all were the best."""
        is_tight = self.device.type == "cpu" or self.model.gives_logits
        budget = _CPU_TOKENS if is_tight else _DEVICE_TOKENS
        batches = _batches(_trees(requests, self.model), budget)
        sums, (rank, size) = np.zeros((2, len(requests))), self.share
        turns, line = range(rank, len(batches) + -len(batches) % size, size), StatusLine(_log)
        for turn in turns:  # Sharded weights need as many passes on each rank.
            batch = batches[min(turn, len(batches) - 1)]
            score = partial(self._score, batch)
            values = (self.probe(score) if self.probe else score(self.model)).cpu().double().numpy()
            owners = [number for tree in batch for number in tree.requests]
            for total, own in zip(sums, values, strict=True) if turn < len(batches) else ():
                np.add.at(total, owners, own)
            line.show(
                f"{title}: {turn // size + 1:,} of {len(turns):,} batches", turn / len(batches)
            )
        # The ranks of a replica have the same sums.
        totals, misses = np.sum([*dict(self.ranks.gather((rank, sums))).values()], axis=0)
        if self.probe is None and np.isnan(totals).any():
            raise DataError("the model's logits are not finite. Use an earlier checkpoint.")
        return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))

    def _score(self, batch: list[_Tree], model: LanguageModel) -> Tensor:
        """[2, targets]: each one's log-probability, and 1 if another token was likelier."""
        width = len(batch[0].ids)
        table = np.zeros((3, len(batch), width), np.int64)
        table[2] = np.arange(width) + 1  # Padding sees only itself.
        for row, tree in enumerate(batch):
            table[:, row, : len(tree.ids)] = tree.ids, tree.depths, tree.ends()
        ids, positions, ends = torch.from_numpy(table).to(self.device)
        sep = torch.tensor([[tree.sep] for tree in batch]).to(self.device)
        if batch[0].sep and isinstance(model, Transformer):
            blocks = (positions - sep) * self.block_step + 1
            both = torch.stack([positions.minimum(sep - 1), blocks * (positions >= sep)], 1)
            positions = both if model.position_axes == 2 else both[:, 0]
        if not isinstance(model, Transformer):
            sources = sep[:, 0] if batch[0].sep else None
            hidden = model.hidden_states(ids, position_ids=positions, sep=sources)
        elif batch[0].sep or any(tree.depths[-1] + 1 < len(tree.ids) for tree in batch):
            keys = torch.arange(width, device=self.device)
            ancestors = (keys <= keys[:, None]) & (keys[:, None] < ends[:, None])
            hidden = model.states_under(ancestors | (keys < sep[:, None]), ids, positions)
        else:
            hidden = model.hidden_states(ids, position_ids=positions)
        nodes = [row * width + node for row, tree in enumerate(batch) for node in tree.nodes]
        distinct, rows = np.unique(nodes, return_inverse=True)
        targets = [target for tree in batch for target in tree.targets]
        index = (torch.as_tensor(x).to(self.device) for x in (distinct, rows, targets))
        weight: Any = None if model.gives_logits else model.output_weight.float()
        weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        with torch.autocast(self.device.type, enabled=False):
            return at_targets(hidden.flatten(0, 1)[next(index)].float(), weight, *index)


def at_targets(states: Tensor, weight: Tensor | None, rows: Tensor, targets: Tensor) -> Tensor:
    """Goes through the vocabulary in slices, so each weight is read once for all the states.

    Without a `weight`, the states are the logits.
    """
    size = states.shape[1] if weight is None else len(weight)
    step = max((_CPU_LOGITS if states.is_cpu else _DEVICE_LOGITS) // len(states), 1)
    chosen, highs, sums = states.new_zeros(len(targets)), [], []
    for first in range(0, size, step):
        part = slice(first, first + step)
        logits = states[:, part] if weight is None else linear(states, weight[part])
        here = logits[rows, (targets - first).clamp(0, logits.shape[1] - 1)]
        chosen = torch.where(targets >= first, here, chosen)
        highs.append(logits.amax(1))
        sums.append(logits.sub_(highs[-1][:, None]).exp_().sum(1))
    best = (high := torch.stack(highs)).amax(0)
    total = (torch.stack(sums) * (high - best).exp()).sum(0)
    below = chosen - best[rows]
    # Where all logits are equal, as in a head of zeros, none is the model's choice.
    missed = (below < 0) | (total[rows] >= size)
    return torch.stack([below - total.log()[rows], missed.float()])
