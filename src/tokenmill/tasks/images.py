"""Labelled images from a folder of IDX files, as MNIST comes, in batches."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from tokenmill.core.arrays import Ints
from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.core.formats import require_version
from tokenmill.core.keys import derive_key, digest
from tokenmill.core.nested import NestedMap
from tokenmill.loader.prefetch import Prefetcher
from tokenmill.order.shuffle import ORDER_VERSION, WindowShuffle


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

    def in_order(self, batch_size: int) -> Iterator[NestedMap]:
        for start in range(0, len(self), batch_size):
            yield self.batch(np.arange(start, min(start + batch_size, len(self))))


class ShuffledImages:
    """Endless batches. Each epoch is a new permutation, and the position is one number."""

    def __init__(self, images: Images, batch_size: int, seed: int, prefetch: int) -> None:
        self._prefetcher: Prefetcher[NestedMap] = Prefetcher(prefetch)
        self._images = images
        self._batch_size = batch_size
        self._order = WindowShuffle(
            size=len(images),
            block_items=len(images),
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
        return self._images.batch(self._order.items_at(positions))

    def state_dict(self) -> dict[str, Any]:
        return {"order_version": ORDER_VERSION, "images_seen": self._position}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        seen = state.get("images_seen")
        if not isinstance(seen, int) or seen < 0:
            raise DataError("the checkpoint holds no position in images. Use a new run folder.")
        found = state.get("order_version")
        require_version(found, "The checkpoint", version=ORDER_VERSION, field="order_version")
        self._prefetcher.reset()
        self._position = seen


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
