"""How a model and its batches are laid out over the ranks. This is the layout of one process."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from tokenmill.core.ranks import Ranks, Share
from tokenmill.models.storage import write_tensors

T = TypeVar("T")


class Layout:
    """All that the driver does differently on several ranks. `DistributedLayout` overrides it.

    A replica is a group of ranks that computes the same rows: one rank, or a tensor-parallel group.
    """

    ranks = Ranks()
    share = Share(0, 1)  # This replica's rows of each batch.
    dropout_key: tuple[int, ...] = ()  # What sets its dropout apart from the other replicas'.
    is_sharded = False  # Whether `split` has also moved the weights to the device.

    def split(self, task: nn.Module, model: nn.Module) -> None:
        """Leave this rank its pieces of the weights of `model`, which is part of `task`."""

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

    def of_each_replica(self, of_each_rank: list[T]) -> list[T]:
        return of_each_rank

    def own_piece(self, tensor: Tensor) -> Tensor:
        """This rank's part of a weight or a gradient, in the same memory."""
        return tensor.detach()

    def holders(self, tensor: Tensor) -> int:
        """How many ranks hold this rank's piece of `tensor`."""
        return 1

    def split_like(self, whole: Tensor, like: Tensor) -> Tensor:
        """`whole`, which every rank has, laid out as `like` is."""
        return whole

    def joined_rows(self, own: Tensor) -> Tensor:
        """For `write`: the tensor that has every replica's `own` rows, one below the other."""
        return own

    def write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        """Every rank calls this. `read_tensors(path)` gives the whole tensors."""
        write_tensors(path, tensors)
