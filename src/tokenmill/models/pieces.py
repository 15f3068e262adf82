"""Tensors that several ranks wrote: `NAME.pieces/` stands in for `NAME.safetensors`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tokenmill.core.config import load_config, save_config
from tokenmill.runs.checksums import damaged_file, verify_file

_FORMAT = "tokenmill tensor pieces"
_VERSION = 1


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


def join_pieces(folder: Path, read: Callable[[Path], dict[str, Tensor]]) -> dict[str, Tensor]:
    verify_file(folder / "index.json")
    index = load_config(folder / "index.json", _Index, format=_FORMAT, version=_VERSION).tensors
    ranks = {piece.rank for whole in index.values() for piece in whole.pieces}
    files = {rank: read(piece_file(folder, rank)) for rank in ranks}
    tensors = {}
    for name, whole in index.items():
        try:
            parts = [(piece.offset, files[piece.rank].pop(name)) for piece in whole.pieces]
            tensors[name] = _joined(whole.shape, parts)
        except (LookupError, RuntimeError, ValueError):
            raise damaged_file(folder, f"the pieces of {name} do not fit together") from None
    return tensors


def _joined(shape: tuple[int, ...], parts: list[tuple[tuple[int, ...], Tensor]]) -> Tensor:
    if sum(part.numel() for _, part in parts) != math.prod(shape):
        raise ValueError
    whole = parts[0][1].new_empty(shape)
    covered = whole.new_zeros(shape, dtype=bool)  # type: ignore[call-overload]
    for offset, part in parts:
        if part.numel():
            place = tuple(slice(at, at + n) for at, n in zip(offset, part.shape, strict=True))
            whole[place], covered[place] = part, True
    if not covered.all():
        raise ValueError
    return whole
