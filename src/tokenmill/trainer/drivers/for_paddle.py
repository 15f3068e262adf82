"""Paddle, in dynamic mode on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError
from tokenmill.trainer.drivers.base import Framework

_paddle: Any = paddle


class PaddleFramework(Framework):
    name = "paddle"
    library = paddle
    tensor_type = paddle.Tensor

    def _place_model(self, device: Any) -> None:
        if device is not None:
            name = f"gpu:{device}" if isinstance(device, int) else str(device)
            try:
                self.model.to(device=_paddle.set_device(name.replace("cuda", "gpu")))
            except ValueError as error:
                raise ConfigError(f"device={device!r} cannot be used: {error}") from None
        self.device = next(iter(self.model.parameters()), _paddle.zeros([1])).place

    def _place(self, tensor: Any) -> Any:
        return tensor if tensor.place._equals(self.device) else tensor.to(self.device)

    def _seed(self, key: int) -> None:
        _paddle.seed(key)

    def _modules(self) -> list[Any]:
        return self.model.sublayers(include_self=True)

    def _weights(self) -> list[Any]:
        entries = [entry for optimizer in self.optimizers for entry in optimizer._parameter_list]
        return [
            w for entry in entries for w in (entry["params"] if type(entry) is dict else [entry])
        ]

    def gradients(self) -> list[Any]:
        gradients = [weight.grad for weight in self._weights() if weight.grad is not None]
        if any(gradient.is_selected_rows() for gradient in gradients):
            raise ConfigError(
                "Paddle cannot scale sparse gradients, as clipping and accumulation need. "
                "Build the Embedding with sparse=False."
            )
        return gradients

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.clear_grad(set_to_zero=False)

    def scale_gradients(self, factor: float) -> None:
        with _paddle.no_grad():
            for gradient in self.gradients():
                gradient.scale_(factor)

    def clamp_gradients(self, limit: float) -> None:
        with _paddle.no_grad():
            for gradient in self.gradients():
                gradient.clip_(-limit, limit)

    def rates(self) -> list[float]:
        return [optimizer.get_lr() for optimizer in self.optimizers]

    def set_rates(self, rates: Sequence[float]) -> None:
        for optimizer, rate in zip(self.optimizers, rates, strict=True):
            if isinstance(optimizer._learning_rate, float):
                optimizer.set_lr(rate)
            else:  # A scheduler, beside which `set_lr` is refused.
                optimizer._learning_rate.last_lr = rate

    def from_array(self, array: NDArray[Any], dtype: str | None) -> Any:
        return _paddle.to_tensor(array, place="cpu")  # bfloat16 travels as uint16, both ways.

    def _set_weights(self, weights: dict[str, Any]) -> None:
        self.model.set_state_dict(weights)

    def optimizer_state(self) -> Any:
        return {"names": [w.name for w in self._weights()], "states": super().optimizer_state()}

    def load_optimizer_state(self, state: Any) -> None:
        # Keys start with a weight's name, which depends on how many layers the process has made.
        names = dict(zip(state["names"], (w.name for w in self._weights()), strict=True))

        def renamed(key: str) -> str:
            old = max(filter(key.startswith, names), key=len, default="")
            return names.get(old, "") + key[len(old) :]

        for optimizer, saved in zip(self.optimizers, state["states"], strict=True):
            if masters := saved.get("master_weights"):
                saved["master_weights"] = {renamed(key): value for key, value in masters.items()}
            optimizer.set_state_dict({renamed(key): value for key, value in saved.items()})
