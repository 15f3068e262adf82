"""torch, on one device for each process."""

from __future__ import annotations

import atexit
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import distributed

from tokenmill.core.ranks import Ranks, connect
from tokenmill.models.devices import find_device, upload
from tokenmill.trainer.drivers.base import Framework


class TorchFramework(Framework):
    name = "torch"
    library = torch
    tensor_type = torch.Tensor

    def _place_model(self, device: Any) -> None:
        if device is None:
            self.device = next(self.model.parameters(), torch.empty(0)).device
        else:
            accelerator = torch.accelerator.current_accelerator()
            if isinstance(device, int):
                device = f"{accelerator or 'cuda'}:{device}"
            self.device = find_device(str(device), "device")
            self.model.to(self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.fp16)

    def _join(self) -> Ranks:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)  # Collectives take the current device.
        if not distributed.is_initialized():
            connect(distributed)
            atexit.register(_leave)
        for weight in self.model.parameters() if self.optimizers else ():
            distributed.broadcast(weight.detach(), 0)
        return Ranks(distributed.get_rank(), distributed.get_world_size())

    def _place(self, tensor: Any) -> Any:
        return tensor.to(self.device) if tensor.is_sparse else upload(tensor, self.device)

    def _seed(self, key: int) -> None:
        if self.device.type == "cpu":  # Seeding absent devices queues a call each time.
            torch.default_generator.manual_seed(key)
        else:
            torch.manual_seed(key)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.float16) if self.fp16 else super().autocast()

    def backward(self, loss: Any) -> None:
        self._scaler.scale(loss).backward()

    def finish_gradients(self, factor: float) -> None:
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        super().finish_gradients(factor)

    def gradients(self) -> list[Any]:
        weights = [w for group in self._groups() for w in group["params"] if w.grad is not None]
        for weight in weights:
            if weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
        return [w.grad.values() if w.grad.is_sparse else w.grad for w in weights]

    def gradient_norm(self) -> float:
        norms = [torch.linalg.vector_norm(gradient.float()) for gradient in self.gradients()]
        return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0

    def step(self) -> None:
        for optimizer in self.optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()

    def to_array(self, tensor: Any) -> tuple[NDArray[Any], str | None]:
        tensor = tensor.detach().cpu().to_dense()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy(), "bfloat16"
        return tensor.numpy(), None

    def from_array(self, array: NDArray[Any], dtype: str | None) -> Any:
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if dtype else tensor

    def optimizer_state(self) -> Any:
        return {"optimizers": super().optimizer_state(), "scaler": self._scaler.state_dict()}

    def load_optimizer_state(self, state: Any) -> None:
        super().load_optimizer_state(state["optimizers"])
        # Saving drops strides, and a fused optimizer takes them to be those of the weight.
        for optimizer in self.optimizers:
            for weight, slots in getattr(optimizer, "state", {}).items():
                if isinstance(weight, torch.Tensor) and not weight.is_contiguous():
                    for name, value in slots.items():
                        if isinstance(value, torch.Tensor) and value.shape == weight.shape:
                            slots[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def share_buffers(self) -> None:
        for buffer in self.model.buffers() if self.ranks.size > 1 else ():
            distributed.broadcast(buffer, 0)

    def _sum_gradients(self, weights: list[Any]) -> None:
        """Once a step, after accumulation. DDP would need every rank to run backward through
        `forward` equally often, which a `train_step` method or a batch without loss does not.

        A weight that no rank has used keeps no gradient, so that it does not decay.
        """
        own = [None if weight.grad is None else weight.grad.is_sparse for weight in weights]
        pending = []
        for weight, sparse in zip(weights, zip(*self.ranks.gather(own), strict=True), strict=True):
            if set(sparse) - {None} == {True}:
                weight.grad = self._sparse_sum(weight)
            elif set(sparse) != {None}:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = gradient.to_dense()
                pending.append(distributed.all_reduce(weight.grad, async_op=True))
        for work in pending:
            work.wait()

    def _sparse_sum(self, weight: torch.Tensor) -> torch.Tensor:
        """NCCL reduces no sparse tensors, so the ranks exchange the rows that they have used."""
        own = None if weight.grad is None else weight.grad.coalesce().cpu()
        parts = self.ranks.gather(None if own is None else (own.indices(), own.values()))
        indices, values = zip(*filter(None, parts), strict=True)
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), weight.shape, check_invariants=False
        )
        return total.coalesce().to(weight.device)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
