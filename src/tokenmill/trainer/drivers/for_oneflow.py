"""OneFlow, in eager mode on one device."""

from __future__ import annotations

from typing import Any

import oneflow
from numpy.typing import NDArray

from tokenmill.core.keys import derive_key
from tokenmill.trainer.drivers.base import Framework


class OneFlowFramework(Framework):
    name = "oneflow"
    library = oneflow
    tensor_type = oneflow.Tensor

    def _place_model(self, device: Any) -> None:
        if device is not None:
            self.model.to(f"cuda:{device}" if isinstance(device, int) else device)
        self.device = next(iter(self.model.parameters()), oneflow.zeros(1)).device

    def _place(self, tensor: Any) -> Any:
        return tensor.to(self.device)

    def _seed(self, key: int) -> None:
        oneflow.manual_seed(key)
        for position, module in enumerate(self._modules()):  # Each Dropout has its own generator.
            if hasattr(getattr(module, "generator", None), "manual_seed"):
                module.generator.manual_seed(derive_key(key, position))

    def gradients(self) -> list[Any]:
        return [w.grad for group in self._groups() for w in group.parameters if w.grad is not None]

    def from_array(self, array: NDArray[Any], dtype: str | None) -> Any:
        return oneflow.tensor(array)
