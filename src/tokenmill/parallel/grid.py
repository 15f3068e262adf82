"""Which rank holds which piece of a tensor, and which writes it. No rank needs to ask another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from torch import Tensor
from torch.distributed.tensor import DTensor

from tokenmill.models.pieces import StoredPiece, Whole


@dataclass(frozen=True)
class Spread:
    """A tensor's shape, and for each axis of the grid that cuts it, the dimension that it cuts."""

    shape: tuple[int, ...]
    cuts: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Spread:
        if not isinstance(tensor, DTensor):
            return cls(tuple(tensor.shape), ())
        axes = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
        cuts = [(axis, each.dim) for axis, each in axes if not each.is_replicate()]  # type: ignore[attr-defined]
        # A weight is split over the tensor-parallel ranks first, and then sharded. Rows are dealt
        # to the replicas in their order.
        return cls(tuple(tensor.shape), tuple(sorted(cuts, key=lambda cut: cut[0] != "tensor")))


@dataclass(frozen=True)
class RankGrid:
    """Ranks count along the last axis first."""

    sizes: Mapping[str, int]

    def coordinates(self, rank: int) -> dict[str, int]:
        found = {}
        for axis, size in reversed([*self.sizes.items()]):
            rank, found[axis] = divmod(rank, size)
        return found

    def _rank_at(self, coordinates: Mapping[str, int]) -> int:
        rank = 0
        for axis, size in self.sizes.items():
            rank = rank * size + coordinates[axis]
        return rank

    def piece_at(self, spread: Spread, coordinates: Mapping[str, int]) -> tuple[list[int], int]:
        """Its offset and its number of values. Pieces are cut as by `torch.chunk`."""
        offset, shape = [0] * len(spread.shape), list(spread.shape)
        for axis, dimension in spread.cuts:
            step = math.ceil(shape[dimension] / self.sizes[axis])
            start = min(step * coordinates[axis], shape[dimension])
            offset[dimension] += start
            shape[dimension] = min(step, shape[dimension] - start)
        return offset, math.prod(shape)

    def is_written_by(self, spread: Spread, first_writer: int, rank: int) -> bool:
        """Of the ranks that hold one piece, the one in line with `first_writer` writes it."""
        own, first, cut = self.coordinates(rank), self.coordinates(first_writer), dict(spread.cuts)
        in_line = all(own[axis] == first[axis] for axis in self.sizes if axis not in cut)
        return in_line and (rank == first_writer or self.piece_at(spread, own)[1] > 0)

    def whole(self, spread: Spread, first_writer: int) -> Whole:
        return Whole(shape=spread.shape, pieces=tuple(self._pieces(spread, first_writer)))

    def _pieces(self, spread: Spread, first_writer: int) -> Iterator[StoredPiece]:
        axes, first = [axis for axis, _ in spread.cuts], self.coordinates(first_writer)
        for along in product(*(range(self.sizes[axis]) for axis in axes)):
            coordinates = first | dict(zip(axes, along, strict=True))
            offset, values = self.piece_at(spread, coordinates)
            if values or coordinates == first:
                yield StoredPiece(rank=self._rank_at(coordinates), offset=tuple(offset))
