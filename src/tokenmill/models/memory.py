"""What a language model remembers from one call to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError

_FORGOTTEN = -1  # The segment of tokens that nothing may attend to.


class Memory:
    """The past of each row. `model.new_memory()` makes one, and each call given it extends it.

    As a `cache` it holds each layer's keys and values, which is exact while the weights stay as
    they are. Otherwise it holds each layer's inputs, as Transformer-XL does in training. An LSTM
    keeps its state either way. No gradient flows into the past.

    A token sees remembered tokens of its own segment only. Input without segment ids is segment 1,
    so padding on the left of a prompt is hidden by giving it segment 0.
    """

    def __init__(self, length: int | None, *, cache: bool) -> None:
        self.length = length  # The most tokens kept. None: all.
        self.cache = cache
        self.layers: list[tuple[Tensor, ...]] = []  # Each tensor is [rows, size, ...].
        self.segment_ids: Tensor | None = None  # [rows, size]. None: all are 1.

    @property
    def size(self) -> int:
        """The number of tokens that each row holds now."""
        return self.layers[0][0].shape[1] if self.layers else 0

    def reset(self) -> None:
        self.layers, self.segment_ids = [], None

    def hide(self, rows: Tensor) -> None:
        """Forget the rows where the bool [rows] `rows` is true. All rows keep their size."""
        if self.layers:
            self._require_rows(len(rows))
            segments = self._segments()
            self.segment_ids = segments.masked_fill(rows.to(segments.device)[:, None], _FORGOTTEN)

    def reorder(self, rows: Tensor) -> None:
        """Row i becomes the old row `rows[i]`. Rows may be repeated or left out."""
        self.layers = [tuple(tensor[rows] for tensor in layer) for layer in self.layers]
        if self.segment_ids is not None:
            self.segment_ids = self.segment_ids[rows]

    def state_dict(self) -> dict[str, Tensor]:
        """Contiguous tensors, each with the rows on its first axis. Empty for an empty memory."""
        tensors = {
            f"{number}.{part}": tensor.contiguous()
            for number, layer in enumerate(self.layers)
            for part, tensor in enumerate(layer)
        }
        return {**tensors, "segment_ids": self._segments().contiguous()} if tensors else {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `state_dict`. The tensors stay on the device they are on."""
        self.reset()
        while f"{(number := len(self.layers))}.0" in tensors:
            names = sorted(name for name in tensors if name.startswith(f"{number}."))
            self.layers.append(tuple(tensors[name] for name in names))
        if self.layers:
            self.segment_ids = tensors["segment_ids"]

    # The models call these.

    def joined_segments(self, input_ids: Tensor, segment_ids: Tensor | None) -> Tensor | None:
        """[rows, size + length]: the past's segment ids, then the input's. None: all are 1."""
        if not self.layers:
            return segment_ids
        self._require_rows(len(input_ids))
        if segment_ids is None and self.segment_ids is None:
            return None
        own = torch.ones_like(input_ids) if segment_ids is None else segment_ids
        return torch.cat([self._segments(), own], 1)

    def keep(self, layers: Sequence[tuple[Tensor, ...]], segment_ids: Tensor | None) -> None:
        """Replace the content with the last `length` tokens of these."""
        if self.length == 0:
            return
        last = slice(None if self.length is None else -self.length, None)
        self.layers = [tuple(tensor[:, last].detach() for tensor in layer) for layer in layers]
        self.segment_ids = None if segment_ids is None else segment_ids[:, last].clone()

    def _segments(self) -> Tensor:
        if self.segment_ids is not None:
            return self.segment_ids
        first = self.layers[0][0]
        return first.new_ones(first.shape[:2], dtype=torch.long)

    def _require_rows(self, rows: int) -> None:
        if (held := len(self.layers[0][0])) != rows:
            raise ConfigError(
                f"the memory holds {held} rows and the input {rows}. Keep the number of rows "
                "from one call to the next, or reset the memory."
            )
