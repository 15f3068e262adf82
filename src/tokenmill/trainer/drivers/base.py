"""What `Trainer` and `Evaluator` ask of a framework. The defaults suit those modelled on torch."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.collate.backends import converter
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.ranks import Ranks, find_share


class Framework(ABC):
    name: str
    library: ModuleType
    tensor_type: type

    def __init__(self, model: Any, optimizers: Sequence[Any], device: Any, fp16: bool) -> None:
        self.model, self.optimizers, self.fp16 = model, optimizers, fp16
        self._convert = converter(self.name)
        self._place_model(device)
        self.ranks = self._join() if find_share(None, None).world_size > 1 else Ranks()

    def _join(self) -> Ranks:
        raise ConfigError(f"Several ranks were launched, but {self.name} trains on one. Use torch.")

    @abstractmethod
    def _place_model(self, device: Any) -> None:
        """None leaves the model where it is, and a number names a GPU."""

    @abstractmethod
    def _place(self, tensor: Any) -> Any: ...

    @abstractmethod
    def _seed(self, key: int) -> None: ...

    @abstractmethod
    def gradients(self) -> list[Any]: ...

    def move(self, batch: Any) -> Any:
        """The batch with its tensors, and its arrays of numbers, on the model's device."""
        if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
            batch = self._convert(batch)
        if isinstance(batch, self.tensor_type):
            return self._place(batch)
        if isinstance(batch, Mapping):
            return {key: self.move(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            return getattr(batch, "_make", type(batch))(map(self.move, batch))
        return batch

    def seed(self, key: int) -> None:
        """Seed the global generators, which dropout and other libraries' loaders draw from."""
        random.seed(key)
        np.random.seed(key % 2**32)
        self._seed(key)

    def draw_seed(self) -> int:
        return int(self.library.randint(0, 2**31 - 1, (1,)).item())

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _modules(self) -> list[Any]:
        return list(self.model.modules())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._modules()]
        self.model.eval()
        try:
            with self.library.no_grad():
                yield
        finally:
            for module, training in modes:  # Parents come first, so each child has the last word.
                module.train() if training else module.eval()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def backward(self, loss: Any) -> None:
        loss.backward()

    def finish_gradients(self, factor: float) -> None:
        """Called once between a step's last `backward` and whatever reads the gradients."""
        if factor != 1:
            self.scale_gradients(factor)

    def sum_over_ranks(self, factor: float) -> None:
        """Scale this rank's gradients, then add those of all others."""
        self.scale_gradients(factor)
        self._sum_gradients([w for group in self._groups() for w in group["params"]])

    def _sum_gradients(self, weights: list[Any]) -> None:
        raise NotImplementedError("a framework whose ranks can join defines this")

    def share_buffers(self) -> None:  # noqa: B027 - one rank has nothing to share.
        """Give all ranks the first one's buffers, such as running means."""

    def gradient_norm(self) -> float:
        return math.sqrt(sum((grad * grad).sum().item() for grad in self.gradients()))

    def scale_gradients(self, factor: float) -> None:
        for gradient in self.gradients():
            gradient.mul_(factor)

    def clamp_gradients(self, limit: float) -> None:
        for gradient in self.gradients():
            gradient.clamp_(-limit, limit)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _groups(self) -> list[Any]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups()]

    def set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._groups(), rates, strict=True):
            group["lr"] = rate

    def to_array(self, tensor: Any) -> tuple[NDArray[Any], str | None]:
        """The values, and the name of their type if NumPy lacks it."""
        return tensor.numpy(), None

    @abstractmethod
    def from_array(self, array: NDArray[Any], dtype: str | None) -> Any: ...

    def weights(self) -> dict[str, Any]:
        """A copy of the model's state, off the device."""

        def copied(tensor: Any) -> Any:
            array, dtype = self.to_array(tensor)
            return self.from_array(array.copy(), dtype)

        return {
            name: copied(value) if isinstance(value, self.tensor_type) else value
            for name, value in self.model.state_dict().items()
        }

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        ours, theirs = (
            {name: list(getattr(value, "shape", ())) for name, value in state.items()}
            for state in (self.model.state_dict(), weights)
        )
        for name in ours | theirs:  # Paddle and Jittor would only warn, and go on.
            if ours.get(name) != theirs.get(name):
                raise DataError(
                    f"{name} is {ours.get(name, 'absent')} in the model, but "
                    f"{theirs.get(name, 'absent')} in the checkpoint. Build the model as it was."
                )
        self._set_weights(dict(weights))

    def _set_weights(self, weights: dict[str, Any]) -> None:
        self.model.load_state_dict(weights)

    def optimizer_state(self) -> Any:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_optimizer_state(self, state: Any) -> None:
        for optimizer, saved in zip(self.optimizers, state, strict=True):
            optimizer.load_state_dict(saved)
