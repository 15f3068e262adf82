"""Stored tensors, of which any part can be read alone.

`NAME.pieces/` stands in for `NAME.safetensors` where several ranks wrote it, or it has shards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import add, sub
from pathlib import Path

from torch import Tensor

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import DataError
from tokenmill.runs.checksums import damaged_file, verify_file

_FORMAT = "tokenmill tensor pieces"
_VERSION = 1
_Read = Callable[[Path], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class StoredPiece:
    rank: int  # Whose file holds it, under the tensor's name.
    offset: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Whole:
    shape: tuple[int, ...]
    pieces: tuple[StoredPiece, ...]


@dataclass(frozen=True, kw_only=True)
class _Index:
    tensors: dict[str, Whole]


def pieces_folder(path: Path) -> Path:
    return path.with_suffix(".pieces")


def piece_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.safetensors"


def write_index(folder: Path, tensors: dict[str, Whole]) -> None:
    save_config(folder / "index.json", _Index(tensors=tensors), format=_FORMAT, version=_VERSION)


class StoredTensor:
    """A tensor in mapped files. Only what is copied from it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self._tensor = tensor

    def whole(self) -> Tensor:
        """It may be the file's own pages: copy it to keep it."""
        return self._tensor

    def copy_to(self, target: Tensor, offset: Sequence[int]) -> None:
        """Fill `target` with the part of its shape that starts at `offset`."""
        target.copy_(self._tensor[_slices(offset, target.shape)])


class _PiecedTensor(StoredTensor):
    def __init__(self, folder: Path, name: str, whole: Whole, read: _Read) -> None:
        self.shape, self._pieces = whole.shape, whole.pieces
        self._folder, self._name, self._read = folder, name, read

    def whole(self) -> Tensor:
        try:
            first = self._tensor_of(self._pieces[0])
            joined = first.new_empty(self.shape)
        except (LookupError, RuntimeError):
            raise self._misfit() from None
        self.copy_to(joined, [0] * len(self.shape))
        return joined

    def copy_to(self, target: Tensor, offset: Sequence[int]) -> None:
        copied: dict[tuple[int, ...], int] = {}
        for piece, stops in self._extents():
            starts = list(map(max, piece.offset, offset))
            ends = map(min, stops, map(add, offset, target.shape))
            sizes = list(map(sub, ends, starts))
            if min(sizes, default=1) <= 0 or not (part := self._tensor_of(piece)).numel():
                continue
            if list(part.shape) != list(map(sub, stops, piece.offset)):
                raise self._misfit()
            within_part = _slices(list(map(sub, starts, piece.offset)), sizes)
            target[_slices(list(map(sub, starts, offset)), sizes)].copy_(part[within_part])
            copied[piece.offset] = math.prod(sizes)
        if sum(copied.values()) != target.numel():
            raise self._misfit()

    def _extents(self) -> Iterator[tuple[StoredPiece, list[int]]]:
        """Each piece, and where it ends. Pieces form a grid, so no file is opened for this."""
        if any(len(piece.offset) != len(self.shape) for piece in self._pieces):
            raise self._misfit()
        cuts = (
            sorted({size, *(piece.offset[axis] for piece in self._pieces)})
            for axis, size in enumerate(self.shape)
        )
        following = [dict(pairwise(each)) for each in cuts]
        for piece in self._pieces:
            yield (
                piece,
                [after.get(at, at) for after, at in zip(following, piece.offset, strict=True)],
            )

    def _tensor_of(self, piece: StoredPiece) -> Tensor:
        if (found := self._read(piece_file(self._folder, piece.rank)).get(self._name)) is None:
            raise self._misfit()
        return found

    def _misfit(self) -> DataError:
        return damaged_file(self._folder, f"the pieces of {self._name} do not fit together")


def open_pieces(folder: Path, read: _Read) -> dict[str, StoredTensor]:
    """A rank's file is opened, by `read`, once a piece of it is needed."""
    verify_file(folder / "index.json")
    index = load_config(folder / "index.json", _Index, format=_FORMAT, version=_VERSION).tensors
    read_once = cache(read)
    return {name: _PiecedTensor(folder, name, whole, read_once) for name, whole in index.items()}


def _slices(offset: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, sizes, strict=True))
