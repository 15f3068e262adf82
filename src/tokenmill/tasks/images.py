"""Labelled images from a folder of IDX files, as MNIST comes, in batches."""

from __future__ import annotations

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints
from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.keys import digest
from tokenmill.core.nested import NestedMap


@dataclass(frozen=True, kw_only=True)
class ImageData:
    # The folder of {train,t10k}-{images-idx3,labels-idx1}-ubyte, each with or without ".gz".
    train: str | None = None
    batch_size: int

    def __post_init__(self) -> None:
        require_counts(self, "data", "batch_size")

    def read(self, part: str) -> Images:
        """The images whose files start with `part`."""
        if not self.train:
            raise ConfigError(
                "data.train is not set. Name a folder of IDX files: --set data.train=FOLDER"
            )
        folder = Path(self.train)
        pixels, labels = (
            _read_idx(folder, f"{part}-images", 3),
            _read_idx(folder, f"{part}-labels", 1),
        )
        if len(pixels) != len(labels) or not pixels.size:
            raise DataError(
                f"{folder} has {len(pixels):,} {part} images and {len(labels):,} labels. "
                "Give it some images, and one label for each."
            )
        return Images(pixels, labels)


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.uint8]  # [images, height, width]
    labels: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint(self) -> str:
        contents = (xxhash.xxh3_128_hexdigest(x.data) for x in (self.pixels, self.labels))
        return digest(self.pixels.shape, *contents)

    def batch(self, indices: Ints) -> NestedMap:
        """Each image has mean 0 and deviation 1, unless it is blank."""
        images = torch.from_numpy(self.pixels[indices, None]).float()
        deviation, mean = torch.std_mean(images, (1, 2, 3), correction=0, keepdim=True)
        return NestedMap(
            images=(images - mean) / deviation.clamp(min=images[0].numel() ** -0.5),
            labels=torch.from_numpy(self.labels[indices]).long(),
        )


def _read_idx(folder: Path, name: str, rank: int) -> NDArray[np.uint8]:
    # Some mirrors have a dot before "idx".
    paths = [folder / f"{name}{dot}idx{rank}-ubyte{end}" for dot in "-." for end in ("", ".gz")]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise DataError(
            f"there is no {paths[0]}, gzipped or not. Set data.train to a folder of IDX files."
        )
    with storage_errors(path):
        content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged ({error}). Fetch it again.") from None
    start = 4 + 4 * rank
    if not content.startswith(bytes([0, 0, 8, rank])) or len(content) < start:
        raise DataError(f"{path} is not an IDX file of bytes in {rank} dimensions. Replace it.")
    shape = np.frombuffer(content, ">u4", rank, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise DataError(
            f"{path} declares the shape {shape} but holds {len(content) - start:,} values. "
            "Fetch it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
