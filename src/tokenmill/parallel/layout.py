"""How a model and its batches are laid out over the ranks. This is the layout of one process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from tokenmill.core.ranks import Ranks, Share
from tokenmill.models.pieces import StoredTensor
from tokenmill.models.storage import write_tensors
from tokenmill.runs.checkpoints import Write


class Layout:
    """All that the driver does differently on several ranks. `DistributedLayout` overrides it.

    A replica is a group of ranks that computes the same rows: one rank, or a tensor-parallel group.
    """

    ranks = Ranks()
    share = Share(0, 1)  # This replica's rows of each batch.
    dropout_key: tuple[int, ...] = ()  # What sets its dropout apart from the other replicas'.
    is_sharded = False  # Whether `split` has also moved the weights to the device.
    splits_weights = False
    leads_replica = True  # Whether this rank reports its replica's metrics.

    def split(self, task: nn.Module, model: nn.Module, dtype: torch.dtype) -> None:
        """Leave this rank its pieces of the weights of `model`, which is part of `task`, and
        computes in `dtype`.
        """

    def freeze_others(self, model: nn.Module, trained: Mapping[str, Tensor]) -> None:
        """Called once it is known which weights are trained."""

    def for_training(self, task: nn.Module, trained: Mapping[str, Tensor]) -> tuple[nn.Module, str]:
        """The module to call in a step, and what the names of `task`'s weights start with in it."""
        return task, ""

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        """The context of a micro-batch's forward and backward pass."""
        return nullcontext()

    def average_gradients(self, trained: Mapping[str, Tensor]) -> None:
        """Average them over the replicas, unless the backward pass has done so."""

    def sum_over_replicas(self, value: Tensor) -> None:
        """Replace `value`, which is on the device, by its sum."""

    def own_piece(self, tensor: Tensor) -> Tensor:
        """This rank's part of a weight or a gradient, in the same memory."""
        return tensor.detach()

    def whole(self, tensor: Tensor) -> Tensor:
        """All ranks' pieces of `tensor` together. Every rank must call this."""
        return tensor

    def holders(self, tensor: Tensor) -> int:
        """How many ranks hold this rank's piece of `tensor`."""
        return 1

    def offset_of(self, tensor: Tensor) -> Sequence[int]:
        """Where this rank's piece starts in `tensor`."""
        return [0] * tensor.ndim

    @torch.no_grad()
    def fill(self, tensor: Tensor, stored: StoredTensor) -> Tensor:
        """Read this rank's piece of `stored` into `tensor`, and return that."""
        stored.copy_to(self.own_piece(tensor), self.offset_of(tensor))
        return tensor

    def joined_rows(self, own: Tensor) -> Tensor:
        """For `writing`: the tensor that has every replica's `own` rows, one below the other."""
        return own

    def writing(self, name: str, tensors: Mapping[str, Tensor], *, copy: bool) -> Write:
        """What writes this rank's part of the file `name`, without a word to the other ranks.

        With `copy`, the tensors may change meanwhile.
        """
        held = on_host(tensors) if copy else tensors
        return lambda folder: write_tensors(folder / name, held)


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}
