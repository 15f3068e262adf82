"""Batches of examples that can be read by their numbers: images, BERT's records, labelled rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import DataError
from tokenmill.core.formats import require_version
from tokenmill.core.keys import derive_key
from tokenmill.core.nested import NestedMap
from tokenmill.loader.prefetch import Prefetcher
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle

_SEEN = "images_seen"  # Under its stored name, for examples of any kind.


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Ints) -> NestedMap:
        """Arrays or tensors, with a row for each of `indices`."""


def _tensors(examples: Examples, indices: Ints) -> NestedMap:
    return NestedMap({key: torch.as_tensor(x) for key, x in examples.batch(indices).items()})


def in_order(examples: Examples, batch_size: int, most: int | None = None) -> Iterator[NestedMap]:
    for start in range(0, len(examples), batch_size)[:most]:
        yield _tensors(examples, np.arange(start, min(start + batch_size, len(examples))))


class ShuffledBatches:
    """Endless batches. Each epoch is a new permutation, and the position is one number."""

    def __init__(self, examples: Examples, batch_size: int, seed: int, prefetch: int) -> None:
        self._prefetcher: Prefetcher[NestedMap] = Prefetcher(prefetch)
        self._examples = examples
        self._batch_size = batch_size
        self._order = WindowShuffle(
            size=len(examples),
            block_items=len(examples),
            window_blocks=1,
            key=derive_key(seed, "order"),
        )
        self._position = 0

    def __iter__(self) -> Iterator[NestedMap]:
        while True:
            step, shift = divmod(self._position, self._batch_size)
            batch = self._prefetcher.get(step, partial(self._batch, shift))
            self._position += self._batch_size
            yield batch

    def _batch(self, shift: int, step: int) -> NestedMap:
        """`shift` is not 0 after a resume at another batch size."""
        positions = np.arange(self._batch_size) + step * self._batch_size + shift
        return _tensors(self._examples, self._order.items_at(positions))

    def state_dict(self) -> dict[str, Any]:
        return {"order_version": ORDER_VERSION, _SEEN: self._position}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        seen = state.get(_SEEN)
        if not isinstance(seen, int) or seen < 0:
            raise DataError("the checkpoint holds no position in this data. Use a new run folder.")
        found = state.get("order_version")
        require_version(found, "The checkpoint", version=ORDER_VERSION, field="order_version")
        self._prefetcher.reset()
        self._position = seen
