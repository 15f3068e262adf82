"""Jittor, whose optimizers compute and hold the gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jittor
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError
from tokenmill.trainer.drivers.base import Framework


class JittorFramework(Framework):
    name = "jittor"
    library = jittor
    tensor_type = jittor.Var
    _accumulating = False

    def _place_model(self, device: Any) -> None:
        if device not in (None, "cpu", "cuda", "cuda:0", 0):
            raise ConfigError(f"device is {device!r}. Jittor takes 'cpu' or 'cuda'.")
        if device is not None:
            jittor.flags.use_cuda = int(device != "cpu")

    def _place(self, tensor: Any) -> Any:
        return tensor

    def _seed(self, key: int) -> None:
        jittor.sync_all()  # Work is lazy: what is still queued must draw from the old seed.
        jittor.set_seed(key % 2**31)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = self.model.is_training()
        self.model.eval()
        try:
            with jittor.no_grad():
                yield
        finally:
            if training:
                self.model.train()

    def zero_grad(self) -> None:
        super().zero_grad()
        self._accumulating = False

    def backward(self, loss: Any) -> None:
        for optimizer in self.optimizers:
            count = optimizer.n_step
            optimizer.backward(loss, retain_graph=optimizer is not self.optimizers[-1])
            if self._accumulating:  # It counts each call as a step, which skews Adam's correction.
                optimizer.n_step = count
        self._accumulating = True

    def gradients(self) -> list[Any]:
        return [
            gradient
            for group in self._groups()
            for weight, gradient in zip(group["params"], group["grads"], strict=True)
            if not weight.is_stop_grad()
        ]

    def scale_gradients(self, factor: float) -> None:
        for gradient in self.gradients():
            gradient.update(gradient * factor)

    def clamp_gradients(self, limit: float) -> None:
        for gradient in self.gradients():
            gradient.update(gradient.clamp(-limit, limit))

    def _rate_holders(self) -> list[dict[str, Any]]:
        """A group without a rate of its own uses the optimizer's."""
        shared = [vars(optimizer) for optimizer in self.optimizers]
        return shared + [group for group in self._groups() if "lr" in group]

    def rates(self) -> list[float]:
        return [holder["lr"] for holder in self._rate_holders()]

    def set_rates(self, rates: Sequence[float]) -> None:
        for holder, rate in zip(self._rate_holders(), rates, strict=True):
            holder["lr"] = rate

    def from_array(self, array: NDArray[Any], dtype: str | None) -> Any:
        return jittor.array(array, dtype=str(array.dtype)).stop_grad()

    def _set_weights(self, weights: dict[str, Any]) -> None:
        self.model.load_parameters({name: value.numpy() for name, value in weights.items()})

    def optimizer_state(self) -> Any:
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "grads")}
            for group in self._groups()
        ]
        return {"steps": [optimizer.n_step for optimizer in self.optimizers], "groups": groups}

    def load_optimizer_state(self, state: Any) -> None:
        for optimizer, count in zip(self.optimizers, state["steps"], strict=True):
            optimizer.n_step = count
        for group, saved in zip(self._groups(), state["groups"], strict=True):
            group.update(saved)
