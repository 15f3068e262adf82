"""The `parallel.*` keys."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    shard: bool = False  # Spread weights and optimizer state over the data-parallel ranks (FSDP2).
    shard_ranks: int | None = None  # Shard within groups of so many, such as a node. Unset: all.
    tensor: int = 1  # Ranks that share each layer's heads and the vocabulary.

    def __post_init__(self) -> None:
        require_counts(self, "parallel", "tensor", "shard_ranks")
        if self.shard_ranks is not None and not self.shard:
            raise ConfigError("parallel.shard_ranks has no effect alone. Set parallel.shard=true.")
        if self.shard_ranks is not None and self.shard_ranks % self.tensor:
            raise ConfigError(
                f"parallel.tensor={self.tensor} does not divide parallel.shard_ranks="
                f"{self.shard_ranks}. Set that to the ranks of one node."
            )

    @property
    def splits_weights(self) -> bool:
        return self.shard or self.tensor > 1

    def sharers(self, replicas: int) -> int:
        """How many of the `replicas` share one copy of the weights, if those are sharded."""
        sharers = min(self.shard_ranks // self.tensor, replicas) if self.shard_ranks else replicas
        if replicas % sharers:
            raise ConfigError(
                f"parallel.shard_ranks={self.shard_ranks} does not divide the number of ranks "
                f"({replicas * self.tensor}). Set it to the ranks of one node."
            )
        return sharers

    def require_divides(self, sizes: Mapping[str, int]) -> None:
        """Refuse a `tensor` that does not divide each of `sizes`."""
        if undivided := [f"{name} ({n})" for name, n in sizes.items() if n % self.tensor]:
            common = math.gcd(*sizes.values())
            fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise ConfigError(
                f"parallel.tensor={self.tensor} does not divide {' or '.join(undivided)}. "
                f"Set parallel.tensor to one of: {fitting}."
            )
