"""What a `Trainer` asks of the processes that train together. This one is alone."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


class Ranks:
    rank, world_size = 0, 1

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, in their order. All wait for each other here."""
        return [value]

    def share_buffers(self, model: Any) -> None:
        """Give all ranks the first one's buffers, such as running means."""

    def sum_gradients(self, weights: list[Any]) -> None:
        pass
